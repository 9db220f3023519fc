"""`method="exact"`: the true posterior, summed over every count vector."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rfxbms.core import exact as kernels
from rfxbms.core import frequencies as core
from rfxbms.core.frequencies import DirichletMixture
from rfxbms.engines.solution import Solution
from rfxbms.errors import InputError
from rfxbms.frequencies import over_alpha
from rfxbms.runtime.batching import map_rows, padded_size


class Size(NamedTuple):
    """What a table of some shape costs, or a limit on that."""

    models: int  # the recursion is unrolled over them, so they set the time to compile
    values: float  # states × K: the memory, and the exceedance integrals
    operations: float  # states × K × N: the recursion

    @classmethod
    def of(cls, num_subjects: int, num_models: int) -> "Size":
        values = kernels.num_states(num_subjects, num_models) * num_models
        return cls(num_models, values, values * num_subjects)

    def is_within(self, limit: "Size") -> bool:
        return all(mine <= most for mine, most in zip(self, limit, strict=True))


LIMIT = Size(models=256, values=3e7, operations=4e9)

# Up to here the recursion is about as fast as sampling, or faster.
AFFORDABLE = Size(models=64, values=2e6, operations=1e8)

# Past this, for a whole batch, a compile costs less than working on padding.
_WORTH_PADDING = Size(models=LIMIT.models, values=5e6, operations=3e8)


class _Plan(NamedTuple):
    """All that tables of one shape and prior share."""

    size: int  # subjects, with the padding
    lattice: kernels.Lattice
    in_log_space: bool
    alpha: np.ndarray  # (states, K)
    statistics: np.ndarray  # (2 K, padded states): expected frequencies, then exceedances

    def run(self, kernel: Callable[..., Any], tables: np.ndarray, *shared: Any) -> Any:
        # The recursion gathers whole rows of a chunk, so it gains from more than fit the cache.
        values = max(len(self.lattice.log_prior) // 8, 1024)
        return map_rows(
            kernel,
            (tables,),
            self.lattice,
            *shared,
            values_per_row=values,
            num_subjects=self.size,
            in_log_space=self.in_log_space,
        )


@functools.lru_cache(maxsize=8)
def _plan(num_subjects: int, size: int, prior: tuple[float, ...]) -> _Plan:
    counts = kernels.count_vectors(num_subjects, len(prior))
    alpha = counts + np.array(prior)
    alpha.flags.writeable = False
    log_prior = kernels.log_assignment_prior(counts, np.array(prior))
    statistics = [alpha / alpha[0].sum(), over_alpha(core.exceedance_probability, alpha)]
    padding = (0, kernels.num_states(size, len(prior)) - len(counts))
    lattice = kernels.Lattice(
        kernels.predecessors(size, len(prior)),
        np.pad(log_prior, padding, constant_values=-np.inf),
        num_subjects,
    )
    return _Plan(
        size,
        lattice,
        kernels.needs_log_space(log_prior, num_subjects, len(prior)),
        alpha,
        np.ascontiguousarray(np.pad(np.hstack(statistics).T, ((0, 0), padding))),
    )


def _plan_for(tables: np.ndarray, prior: np.ndarray) -> _Plan:
    num_tables, num_subjects, num_models = tables.shape
    size = padded_size(num_subjects)
    padded = Size.of(size, num_models)
    if not padded._replace(operations=padded.operations * num_tables).is_within(_WORTH_PADDING):
        size = num_subjects
    return _plan(num_subjects, size, tuple(prior))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ExactSolution(Solution):
    """One Dirichlet for each count vector. A dropped subject counts as one with flat evidence."""

    method = "exact"

    @property
    def num_components(self) -> int:
        return kernels.num_states(*self.tables.shape[1:])

    def posterior(self, rows: slice) -> DirichletMixture:
        plan = _plan_for(self.tables, self.prior)
        weights, _ = plan.run(kernels.exact_weights, self.tables[rows])
        with np.errstate(divide="ignore"):
            return DirichletMixture(np.log(weights[:, : self.num_components]), plan.alpha)

    def attribution(self) -> np.ndarray:
        shares = _plan_for(self.tables, self.prior).run(kernels.exact_attribution, self.tables)
        return np.asarray(shares[:, : self.tables.shape[1]])


def solve(tables: np.ndarray, prior: np.ndarray) -> ExactSolution:
    """Run the recursion for every table."""
    _, num_subjects, num_models = tables.shape
    if not Size.of(num_subjects, num_models).is_within(LIMIT):
        digits = math.log10(kernels.num_states(num_subjects, num_models))
        raise InputError(
            f"{num_subjects} subjects and {num_models} models, with 10^{digits:.1f} count vectors, "
            'are past the size limit of "exact"; method "gibbs" samples the same posterior'
        )
    plan = _plan_for(tables, prior)
    means, log_evidence = plan.run(kernels.exact_means, tables, plan.statistics)
    np.minimum(means, 1, out=means)  # rounding can pass 1
    return ExactSolution(
        tables=tables,
        prior=prior,
        expected_frequency=means[:, :num_models],
        exceedance_probability=means[:, num_models:],
        log_evidence=log_evidence,
        converged=np.ones(len(tables), bool),
    )
