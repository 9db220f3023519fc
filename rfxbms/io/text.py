"""Delimited text: CSV, TSV, or columns set apart by spaces."""

import csv
import io
import itertools
import re
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from rfxbms.errors import InputError
from rfxbms.evidence import cells
from rfxbms.evidence.columns import NumberFormat, names_subjects
from rfxbms.evidence.table import counted
from rfxbms.io.header import SAMPLE_SIZE, Row, find_notes, find_top
from rfxbms.io.limits import check_bytes, check_cells
from rfxbms.io.request import Request
from rfxbms.io.sheet import Sheet, refuse_gaps, without_blank_columns

_LONGEST_LINE = 1_000_000
_SPACES = " "
_BLANK = ' \t,;|"\u00a0\x1a\n'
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
    for delimiter in (*(mark for mark in "\t;|," if mark in "".join(later)), _SPACES):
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


def read_lines(
    path: Path, encoding: str | None, most: int | None = None
) -> tuple[dict[int, str], tuple[str, ...]]:
    """The lines that are not blank, by number, and a note of the rows that were commented out."""
    check_bytes(path.stat().st_size)
    lines: dict[int, str] = {}
    num_comments = 0
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    raise InputError(f"a line is too long: the limit is {len(line):,} characters")
                check_cells(number)
                if _COMMENTED_ROW.match(line):
                    num_comments += 1
                elif line.strip(_BLANK):
                    # NumPy's savetxt starts its header with a comment sign.
                    lines[number] = line.removeprefix("# ").removesuffix("\n")
                    if len(lines) == most:
                        break
    except UnicodeError as error:
        raise InputError(
            f"the file is not {encoding or 'utf-8'} text; save it as CSV UTF-8, or state "
            "its encoding (--encoding): utf-16 for Excel's Unicode text, cp1252 for its plain CSV"
        ) from error
    except LookupError as error:
        raise InputError(f"{encoding!r} is not a text encoding") from error
    if not lines:
        raise InputError("the file is empty")
    return lines, (counted(num_comments, "commented line"),) if num_comments else ()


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


def _number_format(body: list[Row], delimiter: str, decimal: str | None) -> NumberFormat:
    """What the first rows show of the decimal mark. pandas is far quicker where it is told."""
    marked = [cell for row in body for cell in row if "," in cell]
    if decimal is None and delimiter != "," and "," in map(cells.decimal_marks, marked):
        has_points = any("." in cell and cells.is_number(cell) for row in body for cell in row)
        decimal = None if has_points else ","
    return NumberFormat(decimal, "," if delimiter == ";" else None)


def _parse(source: Path | io.BytesIO, **options: Any) -> pd.DataFrame:
    with warnings.catch_warnings():
        # Cells are read one by one where a column has both numbers and text.
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        return pd.read_csv(source, keep_default_na=False, skipinitialspace=True, **options)


def _parse_in_place(path: Path, num_skipped: int, options: dict[str, Any]) -> pd.DataFrame | None:
    """The rest of a long file, read several times faster, unless it has lines to leave out."""
    try:
        frame = _parse(path, skiprows=num_skipped, compression=None, **options)
    except (pd.errors.ParserError, UnicodeError):
        return None
    first, last = frame.iloc[:, 0], frame.iloc[:, -1]
    starts = "" if first.dtype.kind in "iuf" else "".join(map(str, first.unique().tolist()))
    has_blanks = frame[last.isna()].iloc[:, 1:].isna().all(axis=1).any()
    return None if has_blanks or "#" in starts or "%" in starts else frame


def _parse_lines(lines: list[str], options: dict[str, Any]) -> pd.DataFrame:
    check_cells(len(options["names"]) * len(lines))
    try:
        return _parse(io.BytesIO("\n".join(lines).encode()), **options)
    except pd.errors.ParserError as error:
        raise InputError(f"the rows do not form a table: {str(error).strip()}") from error


def read_text(path: Path, request: Request, num_axes: int) -> Sheet:
    """Read the table in a text file. Its first lines show how it is laid out."""
    can_reread = path.is_file()  # unlike a pipe
    numbered, comments = read_lines(path, request.encoding, SAMPLE_SIZE if can_reread else None)
    sample = list(numbered.values())[:SAMPLE_SIZE]
    delimiter = _delimiter(sample, request.decimal, num_axes)
    rows = split(sample, delimiter)
    top = find_top(rows)
    body = rows[top.first_data_row :]
    names = top.names and _fit_names(top.names, body)
    width = max(map(len, [names or [], *body]))
    numbers = _number_format(body, delimiter, request.decimal)
    labels = [k for k, name in enumerate(names or []) if request.is_label(name)]
    options = {
        "sep": r"\s+" if delimiter == _SPACES else delimiter,
        "names": range(width),
        "dtype": dict.fromkeys(labels, str),
        "na_values": {k: [""] if k in labels else _MISSING for k in range(width)},
        "decimal": numbers.stated or ".",
    }
    frame = None
    if len(numbered) == SAMPLE_SIZE and can_reread:
        check_cells(width * len(sample) * path.stat().st_size // sum(map(len, sample)))
        has_open_quote = any(line.count('"') % 2 for line in sample)
        if body and width > 1 and not (comments or has_open_quote or request.encoding):
            frame = _parse_in_place(path, list(numbered)[top.first_data_row] - 1, options)
        if frame is None:
            numbered, comments = read_lines(path, request.encoding)
    notes: tuple[str, ...] = ()
    if frame is None:
        lines = list(numbered.values())[top.first_data_row :]
        notes = find_notes(split([line], delimiter)[0] for line in reversed(lines))
        frame = _parse_lines(lines[: len(lines) - len(notes)], options)
    frame = without_blank_columns(frame, names)
    refuse_gaps(frame, list(numbered)[top.first_data_row :][: len(frame)])
    return Sheet(frame, numbers, top.left_out + comments + notes)
