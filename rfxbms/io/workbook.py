"""Excel workbooks."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence import cells
from rfxbms.evidence.columns import NumberFormat, find_name
from rfxbms.io.faults import parsing
from rfxbms.io.header import SAMPLE_SIZE, Row, find_notes, find_top
from rfxbms.io.limits import check_archive, check_cells
from rfxbms.io.request import Request
from rfxbms.io.sheet import Sheet, refuse_gaps, without_blank_columns

SUFFIXES = (".xlsx", ".xlsm")


def as_text(row: tuple[Any, ...]) -> Row:
    """The cells as a text file would have them."""
    return ["" if cell is None else " ".join(str(cell).split()) for cell in row]


def _filled_rows(worksheet: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    # The size that a sheet declares is often wrong, in either direction.
    worksheet.reset_dimensions()
    num_filled = width = num_cells = 0
    for number, row in enumerate(worksheet.iter_rows(values_only=True), 1):
        num_cells += max(len(row), 1)
        check_cells(max(num_cells, num_filled * width))
        if any(cell is not None and str(cell).strip() for cell in row):
            num_filled, width = num_filled + 1, max(width, len(row))
            yield number, row


def _has_numbers(worksheet: Any) -> bool:
    top = itertools.islice(_filled_rows(worksheet), SAMPLE_SIZE)
    return any(cells.is_number(cell) for _, row in top for cell in as_text(row))


def _choose_sheet(worksheets: list[Any], sheet: str | None, needs_numbers: bool) -> Any:
    if sheet is not None:
        return worksheets[find_name(str(sheet), [each.title for each in worksheets], "sheet")]
    visible = [each for each in worksheets if each.sheet_state == "visible"]
    filled = [each for each in visible if next(_filled_rows(each), None)]
    if len(filled) > 1 and needs_numbers:
        filled = list(filter(_has_numbers, filled)) or filled
    if len(filled) > 1:
        names = quoted([each.title for each in filled])
        raise InputError(f"there are several sheets, {names}; choose one with sheet= (--sheet)")
    return (filled or worksheets)[0]


def read_cells(
    path: Path, sheet: str | None, needs_numbers: bool = False
) -> dict[int, tuple[Any, ...]]:
    """The rows that are not blank, by number. A formula gives the value that was saved with it."""
    import openpyxl

    with parsing("an Excel workbook"), path.open("rb") as file:
        check_archive(path)
        with contextlib.closing(
            openpyxl.load_workbook(file, read_only=True, data_only=True)
        ) as book:
            rows = dict(_filled_rows(_choose_sheet(book.worksheets, sheet, needs_numbers)))
    if not rows:
        raise InputError("the sheet is empty")
    return rows


def read_workbook(path: Path, request: Request) -> Sheet:
    """Read the table in one sheet."""
    numbered = read_cells(path, request.sheet, needs_numbers=True)
    width = max(map(len, numbered.values()))
    rows = [(*row, *[None] * (width - len(row))) for row in numbered.values()]
    top = find_top([as_text(row) for row in rows[:SAMPLE_SIZE]])
    notes = find_notes(map(as_text, reversed(rows[top.first_data_row :])))
    body = slice(top.first_data_row, len(rows) - len(notes))
    frame = pd.DataFrame(rows[body], columns=range(width))
    frame = without_blank_columns(frame, top.names)
    refuse_gaps(frame, list(numbered)[body])
    return Sheet(frame, NumberFormat(request.decimal), top.left_out + notes)
