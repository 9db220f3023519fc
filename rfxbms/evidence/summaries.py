"""Rows and columns that hold sums or means, and so are neither subjects nor models."""

import re
from collections.abc import Sequence

import numpy as np

from rfxbms.evidence.columns import Column, plain_name

_WORDS = ("sum", "total", "mean", "average", "avg", "median", "std", "stdev")
_SUMMARY = re.compile(f"(grand|group|column|overall)?({'|'.join(_WORDS)})s?")

# These are also people's initials.
_SPREAD = re.compile("sd|sem?")

# An unlabelled row is taken for a footer if it matches by chance less often than this.
_COINCIDENCE = 1e-4


def labelled_summaries(subjects: Sequence[str]) -> np.ndarray:
    """Which rows are labelled as summaries. "SD" is one only where it follows another."""
    is_summary = np.zeros(len(subjects), bool)
    text = "".join(subjects).casefold()
    if any(word in text for word in (*_WORDS, "dev")):
        for row, name in enumerate(map(plain_name, subjects)):
            follows = row > 0 and is_summary[row - 1] and _SPREAD.fullmatch(name)
            is_summary[row] = bool(follows or _SUMMARY.fullmatch(name))
    return is_summary


def summary_columns(columns: list[Column], values: np.ndarray) -> np.ndarray:
    """Which columns are named like a summary of the others and hold one. "mean" can be a model."""
    names = [plain_name(column.name) for column in columns]
    is_named = np.array([bool(_SUMMARY.fullmatch(n) or _SPREAD.fullmatch(n)) for n in names])
    if not is_named.any():
        return is_named
    complete = values[np.isfinite(values).all(axis=1)]
    others = complete[:, ~is_named]
    if others.shape[1] < 2 or not len(others):
        return np.zeros_like(is_named)
    spread = others.std(axis=1, ddof=1)
    summaries = [others.sum(1), others.mean(1), np.median(others, 1), spread, others.std(axis=1)]
    summaries.append(spread / np.sqrt(others.shape[1]))
    matches = np.isclose(complete.T[:, None], summaries, rtol=1e-5, atol=0.02).all(axis=-1)
    return np.asarray(is_named & np.any(matches, axis=1))


def _sums_up(row: np.ndarray, above: np.ndarray) -> bool:
    """Whether a row is the sum or the mean of those above it, as far as its decimals show."""
    with np.errstate(invalid="ignore", over="ignore"):
        sums = above.sum(axis=0)
    if len(above) < 2 or not np.isfinite([row, sums]).all():
        return False
    decimals = next((d for d in range(6) if (np.round(row, d) == row).all()), 6)
    rounding = 0.51 * 10.0**-decimals + 1e-12 * np.abs(row)
    for total, tolerance, scale in (
        (sums / len(above), 2 * rounding, lambda: above.std(axis=0)),
        (sums, rounding * (1 + np.sqrt(len(above))), lambda: np.abs(sums - above[0])),
    ):
        is_equal = (np.abs(row - total) <= tolerance).all()
        if is_equal and np.prod(tolerance / np.maximum(scale(), tolerance)) < _COINCIDENCE:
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
