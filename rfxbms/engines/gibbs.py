"""`method="gibbs"`: the true posterior, sampled until its errors are small enough."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from rfxbms.core import gibbs as kernels
from rfxbms.core.frequencies import DirichletMixture
from rfxbms.core.sampling import random_key
from rfxbms.engines.solution import MonteCarlo, Solution
from rfxbms.runtime.batching import (
    Collector,
    across,
    named_jit,
    pad_rows,
    pad_subjects,
    padded_size,
)
from rfxbms.runtime.devices import devices, on_cpu, run_tasks
from rfxbms.runtime.progress import progress_bar

# Enough for the spread between chains to give a standard error to within a tenth.
_FEWEST_CHAINS = 64

# An accelerator is kept busy with about so many cells (tables × chains × N × K) at a time.
_ACCELERATOR_CELLS = 2**25
_MOST_ACCELERATOR_CHAINS = 1024
_MOST_ACCELERATOR_TABLES = 1024

# Independent draws reach any standard error e within 1 / (4 e²). The default budget is a multiple
# of that: as large as so many operations pay for, within these bounds.
_BUDGET_OPERATIONS = 2e6
_BUDGET_MULTIPLES = (10, 400)


class Settings(NamedTuple):
    """What decides a run, beside the table and the prior."""

    seed: int
    goal: kernels.Goal
    num_chains: int
    group_size: int  # the tables that run side by side


def _settings(
    tables: np.ndarray, seed: int, standard_error: float, max_sweeps: int | None
) -> Settings:
    num_tables, num_subjects, num_models = tables.shape
    fit = (
        1 << max(_ACCELERATOR_CELLS // (num_subjects * num_models), _FEWEST_CHAINS).bit_length() - 1
    )
    if num_tables == 1:
        num_chains = _FEWEST_CHAINS if on_cpu() else min(fit, _MOST_ACCELERATOR_CHAINS)
        group_size = 1
    else:
        num_chains = _FEWEST_CHAINS
        enough = 1 << (num_tables - 1).bit_length()
        per_device = 1 if on_cpu() else min(fit // num_chains, _MOST_ACCELERATOR_TABLES, enough)
        group_size = per_device * len(devices())
    if max_sweeps is None:
        operations = (num_subjects + 200) * (num_models + 20)  # in one sweep of one chain
        multiple = np.clip(_BUDGET_OPERATIONS / operations, *_BUDGET_MULTIPLES)
        max_sweeps = max(multiple / (4 * standard_error**2) / num_chains, 1000)
    return Settings(seed, kernels.Goal(standard_error, float(max_sweeps)), num_chains, group_size)


def _over_group(function: Callable[..., Any], targets: tuple[Any, ...]) -> Callable[..., Any]:
    """Compile `function(*rows, *shared)` for a group of tables."""

    def on_one_device(rows: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
        def one_table(row: tuple[Any, ...]) -> Any:
            return function(*row, *shared)

        # A table that runs alone can skip the branches that it does not take.
        return lax.map(one_table, rows) if len(rows[-1]) == 1 else jax.vmap(one_table)(rows)

    return named_jit(across(targets, on_one_device), function)


@functools.cache
def _compiled(
    num_chains: int, has_even_prior: bool, targets: tuple[Any, ...]
) -> tuple[Callable[..., Any], ...]:
    def start_run(index: Array, table: Array, prior: Array, seed: int) -> kernels.Run:
        key = jax.random.fold_in(random_key(seed), index)
        return kernels.start_run(key, table, prior, num_chains=num_chains)

    def advance_run(*arguments: Any) -> tuple[kernels.Run, kernels.Estimate]:
        return kernels.advance_run(*arguments, has_even_prior=has_even_prior)

    return _over_group(start_run, targets), _over_group(advance_run, targets)


class _Outcome(NamedTuple):
    estimate: kernels.Estimate  # with a leading axis of one row
    counts: np.ndarray | None  # (chains, draws, K)


def _sample_group(
    tables: np.ndarray,
    indices: np.ndarray,
    prior: np.ndarray,
    settings: Settings,
    keeps_counts: bool,
    advance_bar: Callable[[float], object],
) -> list[_Outcome]:
    """Run some of the tables side by side. Each one's outcome is taken when it finishes."""
    targets = devices() if settings.group_size > 1 else devices()[:1]
    start, advance = _compiled(settings.num_chains, bool(np.ptp(prior) == 0), targets)
    padded = pad_rows(indices, settings.group_size)
    group = pad_subjects(tables[padded], padded_size(tables.shape[1]))
    run = start((padded, group), (prior, settings.seed))

    outcomes: dict[int, _Outcome] = {}
    rounds: list[list[np.ndarray]] = [[] for _ in indices]
    count_type = np.min_scalar_type(tables.shape[1])
    shown = 0.0
    while len(outcomes) < len(indices):
        run, estimate = advance((run, group), (prior, settings.goal))
        has_tally, is_finished = np.asarray(run.has_tally), np.asarray(run.is_finished)
        for row in set(range(len(indices))) - outcomes.keys():
            if keeps_counts and has_tally[row]:
                rounds[row].append(np.asarray(run.counts)[row].astype(count_type))
            else:
                rounds[row].clear()
            if is_finished[row]:
                counts = np.concatenate(rounds[row]).transpose(2, 0, 1) if keeps_counts else None
                mine = jax.tree.map(lambda part, row=row: np.asarray(part)[[row]], estimate)
                outcomes[row] = _Outcome(mine, counts)
        progress = np.where(has_tally, np.minimum(np.asarray(estimate.progress), 1), 0)
        done = len(indices) if len(outcomes) == len(indices) else progress[: len(indices)].sum()
        advance_bar(max(done - shown, 0))
        shown = max(done, shown)
    return [outcomes[row] for row in range(len(indices))]


def _sample(
    tables: np.ndarray,
    indices: np.ndarray,
    prior: np.ndarray,
    settings: Settings,
    keeps_counts: bool,
    receive: Callable[[int, _Outcome], None],
) -> None:
    """Hand each table's outcome to `receive`. It depends on the seed and the table's index."""

    def run_group(start: int) -> None:
        group = indices[start : start + settings.group_size]
        outcomes = _sample_group(tables, group, prior, settings, keeps_counts, advance_bar)
        for index, outcome in zip(group, outcomes, strict=True):
            receive(index, outcome)

    with progress_bar("sampling", len(indices)) as advance_bar:
        run_tasks(run_group, range(0, len(indices), settings.group_size))


def mixture_of_counts(counts: Sequence[np.ndarray], prior: np.ndarray) -> DirichletMixture:
    """For each table, the mixture of Dir(α₀ + n) over its draws of n, filled up to one size."""
    distinct = [np.unique(n.reshape(-1, len(prior)), axis=0, return_counts=True) for n in counts]
    size = max(len(vectors) for vectors, _ in distinct)
    log_weights = np.full((len(counts), size), -np.inf)
    for row, (_, repeats) in zip(log_weights, distinct, strict=True):
        row[: len(repeats)] = np.log(repeats / repeats.sum())
    return DirichletMixture(
        log_weights, prior + [pad_rows(vectors, size) for vectors, _ in distinct]
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class GibbsSolution(Solution):
    """One Dirichlet for each count vector that was drawn."""

    method = "gibbs"
    monte_carlo: MonteCarlo = dataclasses.field()
    settings: Settings
    shares: np.ndarray
    kept_counts: np.ndarray | None

    @property
    def num_components(self) -> int:
        return int(self.monte_carlo.num_draws.max())

    def counts(self, rows: slice) -> list[np.ndarray]:
        """The draws of some tables. A batch's would fill the memory, so they are drawn again."""
        if self.kept_counts is not None:
            return [self.kept_counts]
        indices = np.arange(len(self.tables))[rows]
        outcomes: dict[int, Any] = {}
        _sample(self.tables, indices, self.prior, self.settings, True, outcomes.__setitem__)
        return [outcomes[index].counts for index in indices]

    def posterior(self, rows: slice) -> DirichletMixture:
        return mixture_of_counts(self.counts(rows), self.prior)

    def attribution(self) -> np.ndarray:
        return self.shares

    def shortfall(self) -> str:
        errors, goal = self.monte_carlo, self.settings.goal
        return (
            f"after {goal.max_sweeps:,.0f} sweeps of each chain the standard errors were up to "
            f"{errors.exceedance_error.max():.2g} for the exceedance probabilities (target "
            f"{goal.standard_error:g}), {errors.omnibus_risk_error.max():.2g} for the omnibus risk "
            f"(target {kernels.OMNIBUS_RISK_ERROR:g}) and {errors.log_evidence_error.max():.2g} "
            "for the log evidence, and the chains may not have settled; raise max_sweeps"
        )


def solve(
    tables: np.ndarray, prior: np.ndarray, seed: int, standard_error: float, max_sweeps: int | None
) -> GibbsSolution:
    """Sample every table until it reaches the standard error, or its budget of sweeps."""
    settings = _settings(tables, seed, standard_error, max_sweeps)
    collector = Collector(len(tables))
    kept: list[np.ndarray | None] = [None]

    def receive(index: int, outcome: _Outcome) -> None:
        collector.put(index, outcome.estimate)
        kept[0] = outcome.counts

    _sample(tables, np.arange(len(tables)), prior, settings, len(tables) == 1, receive)
    found = collector.whole
    return GibbsSolution(
        tables=tables,
        prior=prior,
        expected_frequency=found.expected_frequency,
        exceedance_probability=found.exceedance_probability,
        log_evidence=found.log_evidence,
        converged=found.converged,
        monte_carlo=MonteCarlo(
            found.standard_error,
            found.log_evidence_error,
            found.omnibus_risk_error,
            found.num_draws.astype(int),
        ),
        settings=settings,
        shares=found.attribution[:, : tables.shape[1]],
        kept_counts=kept[0],
    )
