"""Delimited text: CSV, TSV, or columns set apart by spaces."""

import csv
import io
import itertools
import re
from pathlib import Path
from typing import Any

import pandas as pd

from rfxbms.errors import InputError
from rfxbms.evidence import cells
from rfxbms.evidence.columns import NumberFormat, names_subjects
from rfxbms.evidence.table import counted
from rfxbms.io.header import SAMPLE_SIZE, Row, find_top
from rfxbms.io.limits import check_bytes, check_cells
from rfxbms.io.request import Request
from rfxbms.io.sheet import Sheet, refuse_gaps, without_blank_columns

_LONGEST_LINE = 1_000_000
_SPACES = " "
_BLANK = ' \t,;|"\u00a0\x1a'
_COMMA_BETWEEN_DIGITS = re.compile(r"[^.]*\d,\d[^.]*")
_TWO_NUMBERS = re.compile(r"\d\s+[-+\u2212]?\d+$")
_COMMENTED_ROW = re.compile(r"[#%](?=[ -]).*(?<![\w.])\d+[.,]\d")
_MISSING = [form for token in cells.MISSING for form in (token, token.lower())]


def split(lines: list[str], delimiter: str) -> list[Row]:
    """The stripped cells of each line."""
    if delimiter == _SPACES:
        lines = [line.replace("\t", " ").strip() for line in lines]
    rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines)
    try:
        return [[cell.strip() for cell in row] for row in rows]
    except csv.Error as error:
        raise InputError(f"the rows do not form a table: {error}") from error


def _delimiter(lines: list[str], decimal: str | None, num_axes: int) -> str:
    """The first delimiter that cuts most of the later lines into cells, one of them a number."""
    later = lines[len(lines) // 2 :]
    if num_axes < 2 and decimal != "." and all(cells.decimal_marks(line) for line in later):
        if decimal == ",":
            return ";"
        for line in filter(_COMMA_BETWEEN_DIGITS.fullmatch, later):
            raise InputError(
                f"the comma in {line} could be a decimal mark or separate two columns; state the "
                'decimal mark with decimal="," or "." (--decimal)'
            )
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


def read_lines(path: Path, encoding: str | None) -> tuple[dict[int, str], tuple[str, ...]]:
    """The lines that are not blank, by number, and a note of the rows that were commented out."""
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
    check_cells(sum(map(content.count, "\n\t;,")))
    lines = {n: line for n, line in enumerate(content.split("\n"), 1) if line.strip(_BLANK)}
    if max(map(len, lines.values()), default=0) > _LONGEST_LINE:
        raise InputError(f"a line is too long: the limit is {_LONGEST_LINE:,} characters")
    total = len(lines)
    lines = {n: line for n, line in lines.items() if not _COMMENTED_ROW.match(line)}
    if not lines:
        raise InputError("the file is empty")
    # NumPy's savetxt starts its header with a comment sign.
    for number in itertools.islice(lines, SAMPLE_SIZE):
        lines[number] = lines[number].removeprefix("# ")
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


def read_text(path: Path, request: Request, num_axes: int) -> Sheet:
    """Read the table in a text file."""
    numbered, comments = read_lines(path, request.encoding)
    lines = list(numbered.values())
    decimal = request.decimal
    try:
        delimiter = _delimiter(lines[:SAMPLE_SIZE], decimal, num_axes)
        rows = split(lines[:SAMPLE_SIZE], delimiter)
        top = find_top(rows)
        body = rows[top.first_data_row :]
        names = top.names and _fit_names(top.names, body)
        width = max(map(len, [names or [], *body]))
        check_cells(width * len(lines))
        labels = [k for k, name in enumerate(names or []) if request.is_label(name)]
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
    frame = without_blank_columns(frame, names)
    refuse_gaps(frame, list(numbered)[top.first_data_row :])
    return Sheet(frame, numbers, top.left_out + comments)
