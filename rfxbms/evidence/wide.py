"""From a table with a row for each subject, among whose columns are the models."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from rfxbms.errors import InputError
from rfxbms.evidence import columns as naming
from rfxbms.evidence import summaries
from rfxbms.evidence.coded import Coded
from rfxbms.evidence.columns import Column, NumberFormat, columns_of, find_column
from rfxbms.evidence.runs import repeated_rows
from rfxbms.evidence.table import Evidence, labels

_BASELINE = re.compile("chance|random|guess|null|baseline", re.IGNORECASE)

_CHOOSE = "name the models with models= (--models) or the IDs with subject= (--subject)"


def _subject_column(columns: list[Column], subject: str | None) -> Column | None:
    """The best label for the rows: a stated or named ID, then text, then a saved index."""
    if subject is not None:
        return find_column(subject, columns)
    own = [column for column in columns if not column.is_index]
    levels = [column for column in columns if column.is_index]
    named = (c for c in (*own, *levels) if c.holds_subjects)
    unique_text = (c for c in own if c.is_text and not c.series.dropna().duplicated().any())
    indices = (c for c in own[:1] if naming.names_rows(c.name))
    return next(itertools.chain(named, unique_text, indices), None) or _joined(levels)


def _joined(levels: list[Column]) -> Column | None:
    """The levels of an index as one label."""
    if len(levels) < 2:
        return next(iter(levels), None)
    keys = zip(*(level.labels() for level in levels), strict=True)
    return Column("", pd.Series(["/".join(key) for key in keys], dtype=object), is_index=True)


def _refuse_fractions(column: Column) -> None:
    """A column that is named like an ID but holds values like a model's could be either."""
    if column.has_fractions and not column.is_index:
        what = (
            f"column {column.name!r} is named like an ID" if column.name else "a column has no name"
        )
        raise InputError(f"{what}, but holds values like a model's; rename it, or {_CHOOSE}")


def _sort_columns(
    columns: list[Column], subject: str | None, models: Sequence[str] | None
) -> tuple[Column | None, list[Column]]:
    """The column that labels the rows, if any, and the models' columns."""
    if models is not None:
        chosen = [find_column(name, columns) for name in models]
        return _subject_column([c for c in columns if c not in chosen], subject), chosen
    identifier = _subject_column(columns, subject)
    for column in columns:
        if column.is_label and (subject is None or column is not identifier):
            _refuse_fractions(column)
    rest = [column for column in columns if column is not identifier]
    return identifier, [c for c in rest if not (c.is_label or c.is_text)]


def _read_rows(
    columns: list[Column], subjects: Sequence[str], numbers: NumberFormat, is_file: bool
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The subjects' values, the positions of their rows, and the rows that sum them up."""
    is_summary = summaries.labelled_summaries(subjects)
    footers = [f"row {label!r}" for label in itertools.compress(subjects, is_summary)]
    rows = np.flatnonzero(~is_summary)
    values = numbers.read(
        [column.rows(rows) for column in columns],
        lambda i, k: f"subject {subjects[rows[i]] or str(i + 1)!r}, model {columns[k].name!r}",
    )
    last = [subjects[row] for row in rows[-summaries.MOST_FOOTERS :]]
    if count := summaries.num_footers(values, last, may_be_unlabelled=is_file):
        footers += [f"row {label!r}" for label in last[-count:] if label] or [
            "the sums or means in the last " + ("row" if count == 1 else "two rows")
        ]
        values, rows = values[:-count], rows[:-count]
    return values, rows, footers


def _starts_with_row_count(kept: list[Column], values: np.ndarray, is_file: bool) -> bool:
    """Whether the first column of a table without a header numbers its rows."""
    # In memory, a float column that starts 0.0, 1.0 is more likely a model than an index.
    is_plain = is_file or (len(kept) > 2 and (kept[0].series.dtype.kind != "f" or len(values) > 4))
    return is_plain and len(kept) > 1 and naming.counts_rows(values[:, 0])


def _refuse_ambiguous(kept: list[Column], values: np.ndarray, is_numbered: bool) -> None:
    is_stored_whole = np.array([column.series.dtype.kind != "f" for column in kept])
    # A matrix stores its IDs as floats, like everything else.
    is_stored_whole[0] |= is_numbered
    suspects = [kept[k] for k in np.flatnonzero(naming.could_identify(values, is_stored_whole))]
    suspects = [column for column in suspects if not _BASELINE.search(column.name)]
    if suspects:
        raise InputError(
            f"{', '.join(column.describe() for column in suspects[:8])}: whole numbers like these "
            f"could be IDs or a model's values; {_CHOOSE}, in read_evidence"
        )


def _label_rows(
    identifier: Column | None, others: list[Column], may_repeat: bool, sum_runs: bool
) -> tuple[tuple[str, ...], bool]:
    """The subjects' labels, and whether they say more than where each row stands."""
    subjects = identifier.labels() if identifier else ()
    if not identifier or not any(subjects):
        return (), False
    if not all(subjects):
        if sum_runs:
            raise InputError(f"{identifier.describe()} is blank in row {subjects.index('') + 1}")
        subjects = tuple(label or f"row {row + 1}" for row, label in enumerate(subjects))
    if sum_runs or len(set(subjects)) == len(subjects):
        return subjects, not identifier.is_row_count
    if may_repeat or naming.names_rows(identifier.name):
        return subjects, False
    keys, distinct = Coded.of(subjects)
    raise repeated_rows(f"subject {distinct[np.bincount(keys).argmax()]!r}", keys, others)


def from_wide(
    frame: pd.DataFrame,
    *,
    is_file: bool = False,
    subject: str | None = None,
    models: Sequence[str] | None = None,
    sum_runs: bool = False,
    numbers: NumberFormat | None = None,
) -> Evidence:
    """Take the models' columns, and leave out IDs, text, and rows of sums or means.

    With `sum_runs`, a subject may have several rows, which the caller adds up.
    """
    has_header = naming.has_header(frame)
    is_numbered = is_file and not has_header
    columns = columns_of(frame, is_file)
    identifier, kept = _sort_columns(columns, subject, models)
    if not kept:
        raise InputError("there are no models: no column holds numbers")
    subjects = identifier.labels() if identifier else ("",) * len(frame)
    values, rows, footers = _read_rows(kept, subjects, numbers or NumberFormat(), is_file)

    if models is None and len(values):
        is_summary = summaries.summary_columns(kept, values)
        if is_summary.any():
            kept, values = list(itertools.compress(kept, ~is_summary)), values[:, ~is_summary]
        is_unlabelled = not identifier or identifier.is_index
        if not has_header and is_unlabelled and _starts_with_row_count(kept, values, is_file):
            identifier, kept, values = kept[0], kept[1:], values[:, 1:]
        _refuse_ambiguous(kept, values, is_numbered)

    others = [column for column in columns if column not in kept]
    # A DataFrame's index repeats after concat or resampling, and each row is still a subject.
    may_repeat = bool(identifier and identifier.is_index and frame.index.nlevels == 1)
    subjects, has_labels = _label_rows(
        identifier and identifier.rows(rows),
        [column.rows(rows) for column in others],
        may_repeat and not is_file,
        sum_runs,
    )
    left_out = [
        column.describe() + (" (subject IDs)" if column is identifier else "")
        for column in others
        if not column.is_index
    ]
    names = tuple(column.name for column in kept)
    return Evidence(
        values,
        subjects,
        () if is_numbered and models is None else names,
        left_out=(*left_out, *footers),
        has_subject_labels=has_labels,
        has_model_names=not (is_numbered or naming.are_positions(labels(frame.columns))),
    )
