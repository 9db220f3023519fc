"""What every method returns."""

import abc
import dataclasses
from typing import ClassVar

import numpy as np

from rfxbms.core.frequencies import DirichletMixture
from rfxbms.core.likelihood import LogEvidence
from rfxbms.core.mode import posterior_mode
from rfxbms.runtime.batching import map_rows, subjects_to_compile_for


@dataclasses.dataclass(frozen=True)
class MonteCarlo:
    """How well a sampler did on each table."""

    exceedance_error: np.ndarray
    log_evidence_error: np.ndarray
    omnibus_risk_error: np.ndarray
    num_draws: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Solution(abc.ABC):
    """The posterior of B tables. What is cheap is in the fields, and the rest in the methods."""

    method: ClassVar[str]

    tables: np.ndarray  # (B, N, K)
    prior: np.ndarray  # (K,)
    expected_frequency: np.ndarray  # (B, K)
    exceedance_probability: np.ndarray  # (B, K)
    log_evidence: LogEvidence  # (B,)
    converged: np.ndarray  # (B,)
    alpha: np.ndarray | None = None
    monte_carlo: MonteCarlo | None = None

    @property
    @abc.abstractmethod
    def num_components(self) -> int:
        """The most components that a table's posterior has."""

    @abc.abstractmethod
    def posterior(self, rows: slice) -> DirichletMixture:
        """The posterior of some of the tables. Its alpha has no batch axis if they share it."""

    @abc.abstractmethod
    def attribution(self) -> np.ndarray:
        """Each subject's probability of each model, (B, N, K)."""

    def likeliest_frequency(self) -> np.ndarray:
        """The mode of the true posterior, which needs no integral and so no approximation."""
        size = subjects_to_compile_for(self.tables)
        values = max(size, len(self.prior)) * len(self.prior) ** 2 // 4
        return np.asarray(
            map_rows(
                posterior_mode, (self.tables,), self.prior, values_per_row=values, num_subjects=size
            )
        )

    def shortfall(self) -> str:
        """What was not reached, where a table has not converged."""
        return "the iteration was still moving when it reached its limit"
