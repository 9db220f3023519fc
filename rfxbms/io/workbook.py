"""Excel workbooks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rfxbms.errors import InputError, quoted
from rfxbms.evidence.columns import find_name
from rfxbms.io.faults import parsing
from rfxbms.io.header import Row
from rfxbms.io.limits import check_archive, check_cells

SUFFIXES = (".xlsx", ".xlsm")


def as_text(row: tuple[Any, ...]) -> Row:
    """The cells as a text file would have them."""
    return ["" if cell is None else " ".join(str(cell).split()) for cell in row]


def _filled_rows(worksheet: Any) -> Iterator[tuple[Any, ...]]:
    # The size that a sheet declares is often wrong, in either direction.
    worksheet.reset_dimensions()
    num_filled = width = num_cells = 0
    for row in worksheet.iter_rows(values_only=True):
        num_cells += max(len(row), 1)
        check_cells(max(num_cells, num_filled * width))
        if any(cell is not None and str(cell).strip() for cell in row):
            num_filled, width = num_filled + 1, max(width, len(row))
            yield row


def _choose_sheet(worksheets: list[Any], sheet: str | None) -> Any:
    if sheet is not None:
        return worksheets[find_name(str(sheet), [each.title for each in worksheets], "sheet")]
    visible = [each for each in worksheets if each.sheet_state == "visible"]
    filled = [each for each in visible if next(_filled_rows(each), None)]
    if len(filled) > 1:
        names = quoted([each.title for each in filled])
        raise InputError(f"there are several sheets, {names}; choose one with sheet= (--sheet)")
    return (filled or worksheets)[0]


def read_cells(path: Path, sheet: str | None) -> list[tuple[Any, ...]]:
    """The rows of a sheet that are not blank. A formula gives the value that was saved with it."""
    import openpyxl

    with parsing("an Excel workbook"), path.open("rb") as file:
        check_archive(path)
        with contextlib.closing(
            openpyxl.load_workbook(file, read_only=True, data_only=True)
        ) as book:
            rows = list(_filled_rows(_choose_sheet(book.worksheets, sheet)))
    if not rows:
        raise InputError("the sheet is empty")
    return rows
