"""A table as it stood in its source, whatever the format, and the changes that users ask for."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence import cells
from rfxbms.evidence import columns as naming
from rfxbms.evidence.coded import Coded
from rfxbms.evidence.columns import Column, NumberFormat, columns_of, find_column
from rfxbms.evidence.table import counted, labels
from rfxbms.io.header import Row
from rfxbms.io.request import Request

# A single letter, or a genotype such as "Aa", "L/l" or "AaBB".
_CASE_MATTERS = re.compile(r".|((\w)/?\2)+")


class Sheet(NamedTuple):
    """A table before its layout is known. Without a header, pandas' numbers name its columns."""

    frame: pd.DataFrame
    numbers: NumberFormat = NumberFormat()
    left_out: tuple[str, ...] = ()
    metric: str | None = None  # where the format itself says what the values are
    is_file: bool = True

    def columns(self) -> list[Column]:
        """The levels of the index, if there is one, and the columns."""
        return columns_of(self.frame, self.is_file)


def without_blank_columns(frame: pd.DataFrame, names: Row | None) -> pd.DataFrame:
    """Name the columns, and drop those that have neither a name nor a value."""
    padded = [*(names or []), *[""] * frame.shape[1]][: frame.shape[1]]
    kept = [k for k, name in enumerate(padded) if name or frame.iloc[:, k].notna().any()]
    frame = frame.iloc[:, kept]
    frame.columns = (
        pd.RangeIndex(len(kept)) if names is None else pd.Index([padded[k] for k in kept])
    )
    return frame


def refuse_gaps(frame: pd.DataFrame, line_numbers: Sequence[int]) -> None:
    """In a single column, to pass over a missing value would give later ones to other subjects."""
    steps = np.diff(line_numbers) if frame.shape[1] == 1 else np.empty(0)
    if len(set(steps)) > 1:
        line = line_numbers[int(steps.argmax())]
        raise InputError(
            f"the blank line after line {line} could be a missing value; "
            "write NA there, or delete it"
        )


def labelled(values: np.ndarray, subjects: Sequence[str], models: Sequence[str]) -> pd.DataFrame:
    """A matrix with such labels as it has."""
    index = pd.Index(subjects, name="subject") if subjects else None
    return pd.DataFrame(values, index, list(models) or None).infer_objects()


def transposed(sheet: Sheet) -> Sheet:
    """The sheet with its header as the subjects, and its first column of labels as the models."""
    columns = sheet.columns()
    is_label = [c.is_label or c.is_text or naming.names_models(c.name) for c in columns]
    if columns and columns[0].is_numeric and naming.counts_rows(columns[0].series.to_numpy()):
        is_label[0] = True
    names = [column for column, found in zip(columns, is_label, strict=True) if found]
    names.sort(key=lambda column: (not column.is_text, column.is_row_count))
    kept = [column for column in columns if column not in names]
    if not kept:
        raise InputError("there are no subjects: no column holds numbers")
    has_subjects = not naming.are_positions(labels(sheet.frame.columns))
    frame = labelled(
        np.array([column.series.to_numpy() for column in kept], object),
        [column.name for column in kept] if has_subjects else (),
        names[0].labels() if names and not names[0].is_row_count else (),
    )
    left_out = [column.describe() for column in names[1:] if not column.is_index]
    return sheet._replace(frame=frame, left_out=(*sheet.left_out, *left_out), is_file=True)


def meaning(label: str) -> str | float:
    """What "Spatial" shares with "spatial", and "01" with "1"."""
    number = cells.to_number(label, ".")[0]
    if not np.isnan(number):
        return number
    folded = unicodedata.normalize("NFKC", label).casefold()
    return label if _CASE_MATTERS.fullmatch(folded) else folded.rstrip(".")


def levels(found: Sequence[str], column: str, describe: Callable[[int], str]) -> list[str]:
    """Labels of groups or families, each spelled as it first was. None may be missing."""
    spellings: dict[str | float, str] = {}
    usual = {}
    for label in dict.fromkeys(found):
        if cells.is_missing(label):
            what = f"has {label!r}, which marks a missing value," if label else "is blank"
            raise InputError(f"column {column!r} {what} for {describe(found.index(label))}")
        usual[label] = spellings.setdefault(meaning(label), label)
        if usual[label] != label and cells.is_number(label):
            raise InputError(
                f"column {column!r} has {usual[label]!r} and {label!r}, which could be one label "
                "or two; write them alike, or add a letter"
            )
    return [usual[label] for label in found]


def matches(name: str, found: Coded, wanted: Sequence[str]) -> np.ndarray:
    """Which rows have one of the wanted labels."""
    meanings = list(map(meaning, found.names))
    for text in wanted:
        if meaning(text) not in meanings:
            raise InputError(f"{name} is never {text!r}, only {quoted(found.names)}")
    kept = set(map(meaning, wanted))
    return np.array([each in kept for each in meanings], bool)[found.codes]


def describe_rest(count: int, noun: str, where: dict[str, Sequence[str]]) -> tuple[str, ...]:
    """A note of what a filter left out."""
    conditions = " and ".join(f"{name}={' or '.join(kept)}" for name, kept in where.items())
    return (f"{counted(count, noun)} without {conditions}",) if count else ()


def filtered(sheet: Sheet, request: Request) -> Sheet:
    """The rows that meet every condition of `where`."""
    columns = sheet.columns()
    is_kept = np.ones(len(sheet.frame), bool)
    spent = []
    for name, wanted in request.where.items():
        column = find_column(name, columns)
        is_kept &= matches(column.describe(), column.coded, wanted)
        if not (column.is_label or column.is_text or request.is_label(column.name)):
            spent.append(column)
    if not is_kept.any():
        raise InputError("no row meets all the conditions of where= (--where)")
    # A column of conditions is no model, and row numbers with gaps must not pass for IDs.
    own = [column for column in columns if not column.is_index]
    frame = sheet.frame.iloc[is_kept, [not (c in spent or c.is_row_count) for c in own]]
    if all(column.is_row_count for column in columns if column.is_index):
        frame = frame.reset_index(drop=True)
    rest = describe_rest(int((~is_kept).sum()), "row", request.where)
    return sheet._replace(frame=frame, left_out=sheet.left_out + rest)
