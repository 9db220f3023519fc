"""Tables of text with a header: families, groups, and lists of images."""

import collections
import csv
import itertools
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence.columns import names_models, names_rows, names_subjects, plain_name
from rfxbms.io import text, workbook
from rfxbms.io.faults import naming, parsing
from rfxbms.io.header import SAMPLE_SIZE, Row, find_notes
from rfxbms.io.limits import check_cells

_PATH_NAME = re.compile("(file|image|map)(path|file|name)?")
_SYNONYMS = {
    "subject": names_subjects,
    "model": names_models,
    "path": lambda name: bool(_PATH_NAME.fullmatch(plain_name(name))),
}
_USUAL_NAMES = ("subject", "model", "path", "group", "family", "condition")
_MOST_TITLES = 6


def _positions(wanted: str, names: Row) -> list[int]:
    """The columns that have this name, or else a synonym of it."""
    same = [k for k, name in enumerate(names) if plain_name(name) == plain_name(wanted)]
    is_synonym = _SYNONYMS.get(wanted, lambda name: False)
    return same or [k for k, name in enumerate(names) if is_synonym(name)]


def _read_rows(path: Path, encoding: str | None, sheet: str | None) -> list[Row]:
    if path.suffix.lower() in workbook.SUFFIXES:
        return [workbook.as_text(row) for row in workbook.read_cells(path, sheet).values()]
    lines = list(text.read_lines(path, encoding)[0].values())
    sample = lines[:SAMPLE_SIZE]
    num_cut = {mark: sum(len(row) > 1 for row in text.split(sample, mark)) for mark in "\t;,|"}
    delimiter = max(num_cut, key=num_cut.__getitem__)
    delimiter = delimiter if 2 * num_cut[delimiter] > len(sample) else "\t"
    with parsing("a table"):
        # One reader takes all the lines, since a cell in quotes can have a line break.
        rows = csv.reader(
            (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True
        )
        return [[cell.replace("\n", " ").strip() for cell in row] for row in rows]


def _find_header(rows: list[Row], required: Sequence[str]) -> int:
    """The first row that is as wide as the table. Known names tell it from a wide title."""
    later = rows[len(rows) // 2 :]
    width = min(sum(map(bool, row)) for row in later)
    # The column of a saved index has no name.
    has_index = width > 1 and all(row[0].isdecimal() for row in later)
    wide = [
        i for i, row in enumerate(rows) if sum(map(bool, row)) + (has_index or not row[0]) >= width
    ]

    def rank(index: int) -> tuple[int, bool]:
        row = rows[index]
        is_usual = rows.count(row) == 1 and any(_positions(name, row) for name in _USUAL_NAMES)
        return sum(bool(_positions(name, row)) for name in required), is_usual

    return max(wide[:_MOST_TITLES], key=rank)


def _as_frame(names: Row, body: list[Row]) -> pd.DataFrame:
    if not body:
        raise InputError(f"there are no rows below the header {quoted(names)}")
    check_cells(len(body) * max(map(len, body)))
    columns = itertools.zip_longest(*body, fillvalue="")
    if all(len(row) == len(names) + 1 and row[0].isdecimal() for row in body):
        names = ["", *names]  # R leaves the row names' column out of its header.
    filled = [
        (name or "", column or ("",) * len(body))
        for name, column in itertools.zip_longest(names, columns)
        if any(column or ()) or name
    ]
    if len(filled) > 1 and names_rows(filled[0][0]) and all(map(str.isdecimal, filled[0][1])):
        del filled[0]
    for name, column in filled[1:]:
        if not name:
            raise InputError(
                f"the column that holds {next(filter(None, column))!r} has no name; check for a "
                "delimiter inside a cell"
            )
    # An index of text is a list of labels, such as the subjects'.
    filled = [(name or "subject", column) for name, column in filled]
    if repeated := [
        n for n, count in collections.Counter(n for n, _ in filled).items() if count > 1
    ]:
        raise InputError(f"there is more than one column named {quoted(repeated)}")
    return pd.DataFrame(dict(filled))


def with_usual_names(frame: pd.DataFrame, required: Sequence[str]) -> pd.DataFrame:
    """The table with these columns under these names, whatever their letter case or synonym."""
    names = list(map(str, frame.columns))
    for wanted in required:
        positions = _positions(wanted, names)
        if not positions:
            raise InputError(f"there is no column named {wanted!r}, only {quoted(names)}")
        if len(positions) > 1:
            rivals = quoted([names[k] for k in positions])
            raise InputError(f"each of the columns {rivals} could be {wanted!r}; rename one")
        names[positions[0]] = wanted
    return frame.set_axis(names, axis=1)


def read_labels(
    path: str | PathLike[str],
    required: Sequence[str] = (),
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a table as stripped text. A blank cell is an empty string.

    Each required column comes back under that name, whatever its letter case or synonym.
    """
    with naming(path):
        rows = _read_rows(Path(path).expanduser(), encoding, sheet)
        if any(
            sum(map(bool, row)) > 1 for row in rows
        ):  # In a single column, a long label is like a note.
            rows = rows[: len(rows) - len(find_notes(reversed(rows[1:])))]
        header = _find_header(rows[:SAMPLE_SIZE], required)
        return with_usual_names(_as_frame(rows[header], rows[header + 1 :]), required)
