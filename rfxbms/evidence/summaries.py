"""Rows and columns that hold sums or means, and so are neither subjects nor models."""

import re
from collections.abc import Sequence

import numpy as np

from rfxbms.evidence.columns import Column, plain_name

_SUMMARY = re.compile(
    r"[\W_]*(grand|group|column|overall)?[\W_]*"
    r"(sums?|totals?|means?|averages?|avg|medians?|std|st\W*dev)[\W_]*",
    re.IGNORECASE,
)

# These are also people's initials.
_SPREAD = re.compile("sd|sem?")

# An unlabelled row is taken for a footer if it matches by chance less often than this.
_COINCIDENCE = 1e-4


def labelled_summaries(subjects: Sequence[str]) -> np.ndarray:
    """Which rows are labelled as summaries. "SD" is one only where it follows another."""
    is_summary = np.fromiter(map(bool, map(_SUMMARY.fullmatch, subjects)), bool, len(subjects))
    if is_summary.any():
        for row in range(is_summary.argmax() + 1, len(subjects)):
            if is_summary[row - 1] and _SPREAD.fullmatch(plain_name(subjects[row])):
                is_summary[row] = True
    return is_summary


def summary_columns(columns: list[Column], values: np.ndarray) -> np.ndarray:
    """Which columns are named like a summary of the others and hold one. "mean" can be a model."""
    names = [plain_name(column.name) for column in columns]
    is_named = np.array([bool(_SUMMARY.fullmatch(n) or _SPREAD.fullmatch(n)) for n in names])
    complete = values[np.isfinite(values).all(axis=1)]
    others = complete[:, ~is_named]
    if not is_named.any() or others.shape[1] < 2 or not len(others):
        return np.zeros_like(is_named)
    spread = others.std(axis=1, ddof=1)
    summaries = [others.sum(1), others.mean(1), np.median(others, 1), spread, others.std(axis=1)]
    summaries.append(spread / np.sqrt(others.shape[1]))
    matches = np.isclose(complete.T[:, None], summaries, rtol=1e-5, atol=0.02).all(axis=-1)
    return np.asarray(is_named & np.any(matches, axis=1))


def _sums_up(row: np.ndarray, above: np.ndarray) -> bool:
    """Whether a row is the sum or the mean of those above it, as far as its decimals show."""
    if len(above) < 2 or not (np.isfinite(row).all() and np.isfinite(above).all()):
        return False
    decimals = next((d for d in range(6) if (np.round(row, d) == row).all()), 6)
    rounding = 0.51 * 10.0**-decimals + 1e-12 * np.abs(row)
    spread = above.std(axis=0)
    for total, tolerance, scale in (
        (above.mean(axis=0), 2 * rounding, spread),
        (above.sum(axis=0), rounding * (1 + np.sqrt(len(above))), np.abs(above[1:].sum(axis=0))),
    ):
        chance = np.prod(tolerance / np.maximum(scale, tolerance))
        if (np.abs(row - total) <= tolerance).all() and chance < _COINCIDENCE:
            return True
    return False


def num_unlabelled_footers(values: np.ndarray, subjects: Sequence[str]) -> int:
    """How many of the last rows have no label, and hold the sums or the means of the others."""
    for count in (2, 1):
        is_unlabelled = not any(subjects[-count:])
        if (
            is_unlabelled
            and len(values) > count
            and all(_sums_up(row, values[:-count]) for row in values[-count:])
        ):
            return count
    return 0
