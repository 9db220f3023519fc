"""Delimited text: CSV, TSV, or columns set apart by spaces."""

import csv
import io
import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from rfxbms.errors import InputError
from rfxbms.evidence import cells
from rfxbms.evidence.columns import NumberFormat, names_models, names_rows, names_subjects
from rfxbms.evidence.table import counted
from rfxbms.io.header import SAMPLE_SIZE, Row, find_top
from rfxbms.io.limits import check_bytes

_SPACES = " "
_BLANK = ' \t,;|"\u00a0\x1a'
_TWO_NUMBERS = re.compile(r"\d\s+[-+\u2212]?\d+$")
_COMMENTED_ROW = re.compile(r"[#%](?=[ -]).*(?<![\w.])\d+[.,]\d")
_MISSING = [form for token in cells.MISSING for form in (token, token.lower())]


class Sheet(NamedTuple):
    """A table as it stood in a file. Without a header, pandas' numbers name its columns."""

    frame: pd.DataFrame
    numbers: NumberFormat = NumberFormat()
    left_out: tuple[str, ...] = ()


def split(lines: list[str], delimiter: str) -> list[Row]:
    """The stripped cells of each line."""
    if delimiter == _SPACES:
        lines = [line.replace("\t", " ").strip() for line in lines]
    rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines)
    try:
        return [[cell.strip() for cell in row] for row in rows]
    except csv.Error as error:
        raise InputError(f"the rows do not form a table: {error}") from error


def _delimiter(lines: list[str]) -> str:
    """The first delimiter that cuts most of the later lines into cells, one of them a number."""
    later = lines[len(lines) // 2 :]
    for delimiter in ("\t", ";", "|", ",", _SPACES):
        rows = split(later, delimiter)
        fitting = [
            row
            for row in rows
            if len(row) > 1
            and any(map(cells.is_number, row))
            # Decimal commas among spaces leave cells such as "5 -2".
            and not (
                delimiter == ","
                and _TWO_NUMBERS.search(row[1])
                and not re.search("[^-+\u2212\\d\\s]", row[1])
            )
        ]
        if 2 * len(fitting) >= len(rows):
            return delimiter
    return max(",\t;", key="".join(later).count)


def read_lines(path: Path, encoding: str | None) -> tuple[list[str], tuple[str, ...]]:
    """The lines that are not blank, and a note of the rows that were commented out."""
    check_bytes(path.stat().st_size)
    encoding = encoding or "utf-8-sig"
    try:
        content = path.read_text(encoding)
    except UnicodeError as error:
        raise InputError(
            f"the file is not {encoding.removesuffix('-sig')} text; save it as CSV UTF-8, or state "
            "its encoding (--encoding): utf-16 for Excel's Unicode text, cp1252 for its plain CSV"
        ) from error
    except LookupError as error:
        raise InputError(f"{encoding!r} is not a text encoding") from error
    lines = [line for line in content.split("\n") if line.strip(_BLANK)]
    total = len(lines)
    lines = [line for line in lines if not _COMMENTED_ROW.match(line)]
    if not lines:
        raise InputError("the file is empty")
    # NumPy's savetxt starts its header with a comment sign.
    lines[:SAMPLE_SIZE] = [line.removeprefix("# ") for line in lines[:SAMPLE_SIZE]]
    return lines, (counted(total - len(lines), "commented line"),) if total > len(lines) else ()


def _used_width(row: Row) -> int:
    return len(row) - len(list(itertools.takewhile(lambda cell: not cell, reversed(row))))


def _fit_names(names: Row, body: list[Row]) -> Row:
    """One name for each column. R leaves the row names' column out of its header."""
    used = [_used_width(row) for row in body]
    names = names[: _used_width(names)]
    starts = [row[0] for row in body]
    has_row_names = len(set(starts)) == len(starts) and all(
        cell.isdecimal() or not cells.is_number(cell) for cell in starts
    )
    if body and set(used) == {len(names) + 1} and has_row_names and not names_subjects(names[0]):
        return ["", *names]
    longest = max(body, key=_used_width, default=names)
    if _used_width(longest) > len(names) or max(map(len, body), default=len(names)) < len(names):
        raise InputError(
            f"the header has {len(names)} names, but the row that starts with {longest[0]!r} has "
            f"{_used_width(longest)} values; check for a delimiter inside a number or a name"
        )
    return names


def without_blank_columns(frame: pd.DataFrame, names: Row | None) -> pd.DataFrame:
    """Name the columns, and drop those that have neither a name nor a value."""
    padded = [*(names or []), *[""] * frame.shape[1]][: frame.shape[1]]
    kept = [k for k, name in enumerate(padded) if name or frame.iloc[:, k].notna().any()]
    frame = frame.iloc[:, kept]
    frame.columns = (
        pd.RangeIndex(len(kept)) if names is None else pd.Index([padded[k] for k in kept])
    )
    return frame


def read_text(path: Path, encoding: str | None, decimal: str | None) -> Sheet:
    """Read the table in a text file."""
    lines, comments = read_lines(path, encoding)
    try:
        delimiter = _delimiter(lines[:SAMPLE_SIZE])
        rows = split(lines[:SAMPLE_SIZE], delimiter)
        top = find_top(rows)
        body = rows[top.first_data_row :]
        names = top.names and _fit_names(top.names, body)
        width = max(map(len, [names or [], *body]))
        is_label = (names_subjects, names_rows, names_models)
        labels = [k for k, name in enumerate(names or []) if any(test(name) for test in is_label)]
        missing: Any = {k: [""] if k in labels else _MISSING for k in range(width)}
        frame = pd.read_csv(
            io.BytesIO("\n".join(lines[top.first_data_row :]).encode()),
            sep=r"\s+" if delimiter == _SPACES else delimiter,
            names=range(width),
            dtype=dict.fromkeys(labels, str),
            na_values=missing,
            keep_default_na=False,
            skipinitialspace=True,
            decimal=decimal or ".",
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise InputError(f"the rows do not form a table: {str(error).strip()}") from error
    numbers = NumberFormat(decimal, "," if delimiter == ";" else None)
    return Sheet(without_blank_columns(frame, names), numbers, top.left_out + comments)
