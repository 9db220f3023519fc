"""Tell a table with a row for each subject from one that is long or transposed."""

import string
from collections.abc import Sequence

import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence import columns as naming
from rfxbms.evidence.columns import Column, columns_of, find_column
from rfxbms.evidence.long import model_columns, subject_columns
from rfxbms.evidence.table import Evidence
from rfxbms.evidence.wide import from_wide

_AS_LONG = (
    "for a table with a row for each subject and model, name its columns with subject=, model= "
    "and value= (--subject, --model, --value) in read_evidence; otherwise name the models with "
    "models= (--models)"
)


def is_long(
    columns: list[Column], subject: str | None = None, models: Sequence[str] | None = None
) -> bool:
    """Whether a column says which model each row is about. It may instead name the winner."""
    subjects = subject_columns(columns) if subject is None else [find_column(subject, columns)]
    found = model_columns([column for column in columns if column not in subjects])
    if not found:
        return False
    if subjects and subjects[0].repeats:
        return True
    names = {naming.plain_name(column.name) for column in columns}
    return not set(map(naming.plain_name, models or filter(None, found[0].coded.names))) <= names


def _are_named_after_subjects(columns: list[Column]) -> bool:
    """Whether the columns are such as "sub-01" and "sub-02", and the rows' labels are not."""
    names = [c.name for c in columns if not (c.is_label or c.is_text)]
    if len(names) < 2 or any(map(str.isdecimal, names)) or not naming.look_like_subjects(names):
        return False
    # "S1" and "P2" could be models, so with those the rows' labels decide.
    rows = [column.coded.names for column in columns if column.is_text]
    is_plain = naming.names_subjects(names[0].rstrip(string.digits))
    return (is_plain or bool(rows)) and not any(map(naming.look_like_subjects, rows))


def refuse_transposed(frame: pd.DataFrame, columns: list[Column]) -> None:
    """Refuse a table whose labels say that each row is a model."""
    has_model_rows = any(not column.repeats for column in model_columns(columns))
    has_subject_columns = naming.names_subjects(str(frame.columns.name))
    has_subject_columns = has_subject_columns or _are_named_after_subjects(columns)
    if (has_model_rows or has_subject_columns) and not subject_columns(columns):
        raise InputError(
            "each row is a model, and no column names the subjects; if each column is a subject, "
            "use transpose=True (--transpose) in read_evidence; otherwise give the subjects' IDs "
            "a column named 'subject'"
        )


def refuse_long(columns: list[Column], subject: str | None = None) -> None:
    """Refuse a table that has no column named "model", but is long to judge by the others."""
    named = [c for c in columns if naming.names_metric(c.name.partition("/")[0])]
    if measures := [column.name for column in named if not column.is_text]:
        raise InputError(f"column {quoted(measures)} is a measure of fit, not a model; {_AS_LONG}")
    if subject is not None or any(not column.is_index for column in subject_columns(columns)):
        return  # Whether they repeat is checked with their labels.
    factors = [
        column
        for column in columns
        if (column.series.dtype.kind in "iu" or column.is_text)
        and 1 < len(column.coded.names) <= len(column.series) / 2
    ]
    if len(factors) > 1 and any(column.is_text for column in factors):
        keys = set(zip(*(column.labels() for column in factors), strict=True))
        if len(keys) == len(factors[0].series):
            names = quoted([column.name for column in factors])
            raise InputError(f"the columns {names} label the rows only together; {_AS_LONG}")


def from_frame(frame: pd.DataFrame) -> Evidence:
    """A DataFrame that is passed to an analysis, and so must be wide and hold log evidences."""
    columns = columns_of(frame)
    refuse_transposed(frame, columns)
    if is_long(columns):
        raise InputError(
            "the DataFrame has a row for each subject and model; pass read_evidence(frame, "
            "metric=...), which finds its columns and converts its values"
        )
    refuse_long(columns)
    return from_wide(frame)
