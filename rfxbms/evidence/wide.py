"""From a table with a row for each subject, among whose columns are the models."""

import collections
import itertools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence import columns as naming
from rfxbms.evidence.columns import Column, NumberFormat, columns_of
from rfxbms.evidence.table import Evidence, labels

_SUMMARY = re.compile(
    r"(grand|group|column|overall)?(sums?|totals?|means?|averages?|avg|medians?|std|stdev)"
)

# These are also people's initials.
_SPREAD = re.compile("sd|sem?")

_BASELINE = re.compile("chance|random|guess|null|baseline", re.IGNORECASE)

# An unlabelled row is taken for a footer if it matches by chance less often than this.
_COINCIDENCE = 1e-4

_CHOOSE = "name the models with models= (--models) or the IDs with subject= (--subject)"


def _num_labelled_footers(subjects: Sequence[str]) -> int:
    """The last rows that are labelled as summaries. Only "SD" by itself could be a subject."""
    names = [naming.plain_name(label) for label in subjects[-8:]]
    footers = list(
        itertools.takewhile(lambda n: _SUMMARY.fullmatch(n) or _SPREAD.fullmatch(n), names[::-1])
    )
    while footers and _SPREAD.fullmatch(footers[-1]):
        footers.pop()
    return len(footers)


def _summary_columns(columns: list[Column], values: np.ndarray) -> np.ndarray:
    """Which columns are named like a summary of the others and hold one. "mean" can be a model."""
    names = [naming.plain_name(column.name) for column in columns]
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


def _num_unlabelled_footers(values: np.ndarray, subjects: Sequence[str]) -> int:
    for count in (2, 1):
        is_unlabelled = not any(subjects[-count:])
        if (
            is_unlabelled
            and len(values) > count
            and all(_sums_up(row, values[:-count]) for row in values[-count:])
        ):
            return count
    return 0


def _subject_column(columns: list[Column], subject: str | None) -> Column | None:
    """The best label for the rows: a stated or named ID, then text, then a saved index."""
    if subject is not None:
        return columns[
            naming.find_name(str(subject), [column.name for column in columns], "column")
        ]
    named = [column for column in columns if naming.names_subjects(column.name)]
    unique_text = [c for c in columns if c.is_text and not c.series.dropna().duplicated().any()]
    indices = [column for column in columns[:1] if naming.names_rows(column.name)]
    return next(iter([*named, *unique_text, *indices]), None)


def _refuse_fractions(column: Column) -> None:
    """A column that is named like an ID but holds values like a model's could be either."""
    values = pd.to_numeric(column.series, errors="coerce")
    if (values % 1 > 0).any():
        what = (
            f"column {column.name!r} is named like an ID" if column.name else "a column has no name"
        )
        raise InputError(f"{what}, but holds values like a model's; rename it, or {_CHOOSE}")


def _is_label(column: Column) -> bool:
    return naming.names_subjects(column.name) or naming.names_rows(column.name)


def _index_labels(frame: pd.DataFrame) -> tuple[str, ...]:
    is_nested = isinstance(frame.index, pd.MultiIndex)
    return labels(["/".join(labels(key)) for key in frame.index] if is_nested else frame.index)


def _check_unique(subjects: Sequence[str], identifier: Column) -> None:
    repeated = [name for name, count in collections.Counter(subjects).items() if name and count > 1]
    if repeated:
        raise InputError(
            f"column {identifier.name!r} has more than one row for subject {quoted(repeated)}; "
            "choose rows with where= (--where), or add them up with sum_runs=True (--sum-runs)"
        )


def _sort_columns(
    columns: list[Column], subject: str | None, models: Sequence[str] | None
) -> tuple[Column | None, list[Column]]:
    """The column that labels the rows, if any, and the models' columns."""
    if models is not None:
        names = [column.name for column in columns]
        chosen = [columns[naming.find_name(str(name), names, "column")] for name in models]
        return _subject_column([c for c in columns if c not in chosen], subject), chosen
    identifier = _subject_column(columns, subject)
    for column in columns:
        if _is_label(column) and (subject is None or column is not identifier):
            _refuse_fractions(column)
    rest = [column for column in columns if column is not identifier]
    return identifier, [c for c in rest if not (_is_label(c) or c.is_text)]


def _read_rows(
    columns: list[Column], subjects: Sequence[str], numbers: NumberFormat, is_file: bool
) -> tuple[np.ndarray, list[str]]:
    """The subjects' values, and the footers that follow them."""
    size = len(subjects) - _num_labelled_footers(subjects)
    footers = [f"row {label!r}" for label in subjects[size:]]
    values = numbers.read(
        [Column(column.name, column.series.iloc[:size]) for column in columns],
        lambda row, k: f"subject {subjects[row] or str(row + 1)!r}, model {columns[k].name!r}",
    )
    if is_file and (count := _num_unlabelled_footers(values, subjects[:size])):
        footers.append("the sums or means in the last " + ("row" if count == 1 else "two rows"))
        values = values[:-count]
    return values, footers


def from_frame(
    frame: pd.DataFrame,
    *,
    is_file: bool = False,
    subject: str | None = None,
    models: Sequence[str] | None = None,
    numbers: NumberFormat | None = None,
) -> Evidence:
    """Take the models' columns, and leave out IDs, text, and rows of sums or means.

    Columns that pandas numbered count as having no header.
    """
    has_header = frame.columns.dtype.kind not in "iu"
    is_numbered = is_file and not has_header
    columns = columns_of(frame)
    if is_numbered:
        columns = [Column(f"column {k + 1}", c.series) for k, c in enumerate(columns)]
    identifier, kept = _sort_columns(columns, subject, models)
    if not kept:
        raise InputError("there are no models: no column holds numbers")
    unlabelled = ("",) * len(frame) if is_file else _index_labels(frame)
    subjects = identifier.labels() if identifier else unlabelled
    values, footers = _read_rows(kept, subjects, numbers or NumberFormat(), is_file)

    if models is None and len(values):
        is_summary = _summary_columns(kept, values)
        kept, values = list(itertools.compress(kept, ~is_summary)), values[:, ~is_summary]
        # In memory, a float column that starts 0.0, 1.0 is more likely a model than an index.
        is_plain = is_file or (
            len(kept) > 2 and (kept[0].series.dtype.kind != "f" or len(values) > 4)
        )
        if (
            not has_header
            and not identifier
            and is_plain
            and len(kept) > 1
            and naming.counts_rows(values[:, 0])
        ):
            identifier, kept = kept[0], kept[1:]
            subjects, values = labels(values[:, 0].tolist()), values[:, 1:]
        _refuse_ambiguous(kept, values)
    subjects = subjects[: len(values)]
    if identifier and not naming.names_rows(identifier.name):
        _check_unique(subjects, identifier)

    left_out = [
        describe_column(column) + (" (subject IDs)" if column is identifier else "")
        for column in columns
        if column not in kept
    ]
    return Evidence(
        values,
        tuple(label or str(row + 1) for row, label in enumerate(subjects)),
        () if is_numbered else tuple(column.name for column in kept),
        left_out=(*left_out, *footers),
    )


def describe_column(column: Column) -> str:
    """A column, as the list of what was left out names it."""
    if re.fullmatch(r"column \d+", column.name):
        return column.name
    return f"column {column.name!r}" if column.name else "the unnamed index column"


def _refuse_ambiguous(kept: list[Column], values: np.ndarray) -> None:
    is_stored_whole = np.array([column.series.dtype.kind != "f" for column in kept])
    suspects = [kept[k] for k in np.flatnonzero(naming.could_identify(values, is_stored_whole))]
    suspects = [column for column in suspects if not _BASELINE.search(column.name)]
    if suspects:
        raise InputError(
            f"{', '.join(map(describe_column, suspects[:8]))}: whole numbers like these could be "
            f"IDs or a model's values; {_CHOOSE}, in read_evidence"
        )
