"""Rows and columns that hold sums or means, and so are neither subjects nor models."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from rfxbms.evidence.columns import Column, plain_name

_WORDS = ("sum", "total", "mean", "average", "avg", "median", "std", "stdev")
_SUMMARY = re.compile(f"(grand|group|column|overall)?({'|'.join(_WORDS)})s?")

# These are also people's initials.
_SPREAD = re.compile("sd|sem?")

# These are also names of models. pandas calls the margin of a pivot table "All".
_OTHER_COLUMN = re.compile("all|best|m(in|ax)(imum)?")

# A row is taken for a footer by its values if it matches by chance less often than this.
_COINCIDENCE = 1e-4

# As many as pandas' `describe` gives.
MOST_FOOTERS = 8


def labelled_summaries(subjects: Sequence[str]) -> np.ndarray:
    """Which rows are labelled as summaries. "SD" is one only where it follows another."""
    is_summary = np.zeros(len(subjects), bool)
    text = "".join(subjects).casefold()
    if any(word in text for word in (*_WORDS, "dev")):
        for row, name in enumerate(map(plain_name, subjects)):
            follows = row > 0 and is_summary[row - 1] and _SPREAD.fullmatch(name)
            is_summary[row] = bool(follows or _SUMMARY.fullmatch(name))
    return is_summary


def _is_row_summary(own: np.ndarray, others: np.ndarray) -> bool:
    if others.shape[1] < 2 or not len(others):
        return False
    spread = others.std(axis=1, ddof=1)
    summaries = [f(others, axis=1) for f in (np.sum, np.mean, np.median, np.std, np.min, np.max)]
    summaries += [spread, spread / np.sqrt(others.shape[1])]
    return bool(np.isclose(own, summaries, rtol=1e-5, atol=0.02).all(axis=-1).any())


def summary_columns(columns: list[Column], values: np.ndarray) -> np.ndarray:
    """Which columns are named like a summary of the others and hold one. "mean" can be a model."""
    names = [plain_name(column.name) for column in columns]
    is_usual = np.array([bool(_SUMMARY.fullmatch(n) or _SPREAD.fullmatch(n)) for n in names])
    is_named = is_usual | [bool(_OTHER_COLUMN.fullmatch(name)) for name in names]
    is_summary = np.zeros(len(names), bool)
    for k in np.flatnonzero(is_named):
        complete = values[np.isfinite(values).all(axis=1)]
        is_summary[k] = any(
            _is_row_summary(complete[:, k], complete[:, ~is_out & (np.arange(len(names)) != k)])
            for is_out in (is_named, is_usual)
        )
    return is_summary


def _statistics(above: np.ndarray, is_labelled: bool) -> Iterator[tuple[np.ndarray, float]]:
    """What a footer may hold, each with the number of rounding errors that it gathers."""
    counts, sums = np.count_nonzero(~np.isnan(above), axis=0), np.nansum(above, axis=0)
    yield sums / counts, 2
    yield sums, 1 + np.sqrt(len(above))
    # Without a label, a row that equals a quantile is more likely a subject who is listed twice.
    if is_labelled:
        spread = np.nanstd(above, axis=0, ddof=1)
        quantiles = np.nanquantile(above, [0, 0.25, 0.5, 0.75, 1], axis=0)
        for each in (counts, spread, spread / np.sqrt(counts), np.nanstd(above, 0), *quantiles):
            yield each, 2


def _sums_up(row: np.ndarray, above: np.ndarray, is_labelled: bool) -> bool:
    """Whether a row is a statistic of those above it, as far as its decimals show."""
    if not np.isfinite(row).all() or (np.isfinite(above).sum(axis=0) < 2).any():
        return False
    decimals = next((d for d in range(6) if (np.round(row, d) == row).all()), 6)
    rounding = 0.51 * 10.0**-decimals + 1e-12 * np.abs(row)
    for statistic, num_errors in _statistics(above, is_labelled):
        tolerance = num_errors * rounding
        if (np.abs(row - statistic) <= tolerance).all():
            scale = np.maximum(np.nanstd(above, 0), np.abs(statistic - np.nanmean(above, 0)))
            if np.prod(tolerance / np.maximum(scale, tolerance)) < _COINCIDENCE:
                return True
    return False


def num_footers(values: np.ndarray, subjects: Sequence[str], may_be_unlabelled: bool) -> int:
    """How many of the last rows, which have these labels, hold statistics of the others."""
    for count in range(min(len(subjects), len(values) - 2), 0, -1):
        last = subjects[-count:]
        if all(last):  # A subject whose values were imputed can equal the mean.
            is_possible = not any(label[-1].isdigit() for label in last)
        else:
            is_possible = may_be_unlabelled and count <= 2 and not any(last)
        with np.errstate(invalid="ignore", over="ignore"):
            if is_possible and all(
                _sums_up(row, values[:-count], all(last)) for row in values[-count:]
            ):
                return count
    return 0
