"""The log evidences of a model-recovery simulation, from which studies are resampled."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rfxbms.errors import InputError, quoted
from rfxbms.evidence.checks import as_evidence, check_evidence, in_order_of
from rfxbms.evidence.table import Evidence, labels, numbered_models


@dataclasses.dataclass(frozen=True, eq=False)
class Recovery:
    """Simulated subjects, grouped by the model that generated them."""

    names: tuple[str, ...]
    rows: np.ndarray  # (all subjects, K)
    sizes: np.ndarray  # (K,) the subjects of each generating model

    @property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def confusion(self) -> np.ndarray:
        """How often each model (column) fits best for each generating one (row). Ties share."""
        is_best = self.rows == self.rows.max(axis=1, keepdims=True)
        shares = is_best / is_best.sum(axis=1, keepdims=True)
        return np.add.reduceat(shares, self._starts) / self.sizes[:, None]

    def resample(self, rng: np.random.Generator, counts: np.ndarray) -> np.ndarray:
        """Tables (studies, N, K) that have so many subjects (studies, K) of each model."""
        models = np.repeat(np.tile(np.arange(len(self.names)), len(counts)), counts.ravel())
        picked = self._starts[models] + rng.integers(self.sizes[models])
        return self.rows[picked.reshape(len(counts), -1)]


def _split(recovery: Any) -> tuple[tuple[str, ...], list[Any]]:
    """The generating models, and a table for each."""
    if isinstance(recovery, Mapping):
        return labels(recovery), list(recovery.values())
    stack = as_evidence(recovery)
    shape = stack.values.shape
    if len(shape) != 3 or shape[0] != shape[2]:
        raise InputError(
            f"recovery has shape {shape}, but must be (K, subjects, K), or map each generating "
            "model to the log evidences of the subjects that were simulated from it"
        )
    given = [
        labels(names)
        for names in stack.batch.values()
        if names.dtype.kind in "OU" or set(labels(names)) == set(stack.models)
    ]
    tables = [Evidence(values, stack.subjects, stack.models) for values in stack.values]
    return given[0] if given else stack.models, tables


def _checked_rows(table: Any, names: tuple[str, ...], missing: str) -> np.ndarray:
    evidence = check_evidence(table, missing).single("each generating model")
    is_unlabelled = evidence.models == numbered_models(len(names))
    if is_unlabelled and set(names) != set(evidence.models):
        return evidence.values
    if set(names) != set(evidence.models):
        raise evidence.error(
            f"the columns are {quoted(evidence.models)}, but the generating models are "
            f"{quoted(names)}; each model needs both a column and a table"
        )
    return in_order_of(names, evidence).values


def check_recovery(recovery: Any, missing: str) -> Recovery:
    """Check every table, and put its columns in the order of the generating models."""
    names, tables = _split(recovery)
    if len(set(names)) < max(len(names), 2):
        raise InputError(
            "recovery needs one table for each of at least 2 different generating models, but has "
            f"{quoted(names) or 'none'}"
        )
    parts = []
    for name, table in zip(names, tables, strict=True):
        try:
            parts.append(_checked_rows(table, names, missing))
        except InputError as error:
            raise InputError(f"recovery for {name!r}: {error}") from error
    return Recovery(names, np.concatenate(parts), np.array([len(part) for part in parts]))
