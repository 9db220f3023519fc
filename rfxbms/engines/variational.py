"""`method="vb"`: the variational approximation that SPM, VBA and MACS report."""

import dataclasses

import numpy as np
from scipy.special import digamma

from rfxbms.core import frequencies as core
from rfxbms.core.frequencies import DirichletMixture
from rfxbms.core.likelihood import attribute
from rfxbms.core.variational import Iteration, variational_posterior
from rfxbms.engines.solution import Solution
from rfxbms.frequencies import over_alpha
from rfxbms.runtime.batching import map_rows, subjects_to_compile_for


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class VariationalSolution(Solution):
    """One Dirichlet for each table."""

    method = "vb"
    alpha: np.ndarray = dataclasses.field()

    @property
    def num_components(self) -> int:
        return 1

    def posterior(self, rows: slice) -> DirichletMixture:
        alpha = self.alpha[rows, None]
        return DirichletMixture(np.zeros(alpha.shape[:-1]), alpha)

    def attribution(self) -> np.ndarray:
        size = subjects_to_compile_for(self.tables)
        rows = (self.tables, digamma(self.alpha))
        shares = map_rows(attribute, rows, values_per_row=size * len(self.prior), num_subjects=size)
        return np.asarray(shares[:, : self.tables.shape[1]])

    def likeliest_frequency(self) -> np.ndarray:
        return over_alpha(core.likeliest_frequency, self.alpha)


def solve(tables: np.ndarray, prior: np.ndarray) -> VariationalSolution:
    """Iterate every table to its fixed point."""
    size = subjects_to_compile_for(tables)
    fit = map_rows(
        variational_posterior,
        (tables,),
        prior,
        values_per_row=size * len(prior),
        num_subjects=size,
        iteration=Iteration.fastest_for(prior.min()),
    )
    return VariationalSolution(
        tables=tables,
        prior=prior,
        expected_frequency=fit.alpha / fit.alpha.sum(axis=-1, keepdims=True),
        exceedance_probability=over_alpha(core.exceedance_probability, fit.alpha),
        log_evidence=fit.log_evidence,
        converged=fit.converged,
        alpha=fit.alpha,
    )
