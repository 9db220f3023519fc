"""Find the header and the first row of data in the top rows of a sheet or a text file."""

import collections
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from rfxbms.errors import InputError
from rfxbms.evidence import cells
from rfxbms.evidence.columns import names_models, names_rows, names_subjects

# The rows that are looked at.
SAMPLE_SIZE = 100

Row = list[str]

# Three words, a colon after the first, or a comment sign. A subject's label has none of these.
_NOTE = re.compile(r"\S+ \S+ \S|\w+: |[#%*] ?[^\W\d]")


class Top(NamedTuple):
    """How a table starts."""

    names: Row | None
    first_data_row: int
    left_out: tuple[str, ...]


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _numeric_columns(rows: list[Row]) -> list[int]:
    """The columns that hold mostly numbers in the later half of the rows that hold any."""
    numeric = [[k for k, cell in enumerate(row) if cells.is_number(cell)] for row in rows]
    numeric = [row for row in numeric if row]
    later = numeric[len(numeric) // 2 :]
    tally = collections.Counter(k for row in later for k in row)
    return [k for k, count in tally.items() if 2 * count >= len(later)]


def _names_a_label(row: Row) -> bool:
    return any(
        names_subjects(cell) or names_models(cell) or (cell and names_rows(cell)) for cell in row
    )


def _is_text(cell: str) -> bool:
    return not cells.is_number(cell) and not cells.is_missing(cell)


def _is_header(row: Row, numeric_columns: list[int], width: int, margin: int) -> bool:
    """Whether a row is wide enough, and has names where the data have numbers."""
    if _filled(row) < max(min(2, width), (width + 1) // 2):
        return False
    has_names = any(_is_text(row[k]) for k in numeric_columns if k < len(row))
    has_values = any(cells.is_number(cell) and not cell.isdecimal() for cell in row)
    return (has_names and not has_values) or (
        _names_a_label(row[margin : margin + 1]) and _filled(row) > 1
    )


def _is_numbered_header(row: Row, below: list[Row]) -> bool:
    """Whether a first row of numbers names the columns, as pandas' 0, 1, 2 does."""
    if not (row and below and all(below)):
        return False
    if not row[0] and all(r[0] and (r[0].isdecimal() or _is_text(r[0])) for r in below):
        return True
    names, rest = [cell for cell in row if cell], [cell for r in below for cell in r if cell]
    counts_up = any(names == [str(k + start) for k in range(len(names))] for start in (0, 1))
    if len(names) > 1 and counts_up and not all(cell.isdecimal() for cell in rest):
        return True
    # Models named 10, 20, 30 or 0.1, 0.5, 0.9 stand out from the values, but so might a subject.
    rises = all(map(cells.is_number, names)) and _is_rising(names)
    has_other_sign = all(cells.tidy(c).startswith("-") for c in rest) and not names[0].startswith(
        "-"
    )
    is_only_whole = all(cell.isdecimal() for cell in names) and not any(c.isdecimal() for c in rest)
    if len(names) > 1 and (
        counts_up or (rises and len(below) > 1 and (has_other_sign or is_only_whole))
    ):
        raise InputError(
            f"the first row ({', '.join(names[:4])}) could be a header or a subject; "
            "add a header in which the models' names have a letter"
        )
    return False


def _is_rising(numbers: Row) -> bool:
    values = [cells.to_number(cell, "," if "," in cell else ".")[0] for cell in numbers]
    return all(low < high for low, high in itertools.pairwise(values))


def find_top(rows: list[Row]) -> Top:
    """Pass over any title. The rows are stripped, and none is blank."""
    numeric_columns = _numeric_columns(rows)
    if not numeric_columns:
        return Top(rows[0], 1, ())
    with_numbers = [row for row in rows if any(map(cells.is_number, row))]
    width = collections.Counter(map(_filled, reversed(with_numbers))).most_common(1)[0][0]

    # A table need not start in the first column.
    margin = min(next(k for k, cell in enumerate(row) if cell) for row in with_numbers[-2:])

    candidates: list[int] = []
    for index, row in enumerate(rows):
        if _is_header(row, numeric_columns, width, margin) and not (
            candidates and any(map(cells.is_number, row)) and _filled(rows[candidates[-1]]) >= width
        ):
            candidates.append(index)
        elif 2 * sum(cells.is_number(row[k]) for k in numeric_columns if k < len(row)) > len(
            numeric_columns
        ):
            break
    if candidates:
        # Of two rows of text, the first is a title, unless only it names the subjects' column.
        header = max(
            candidates, key=lambda i: (_filled(rows[i]) >= width - 1, _names_a_label(rows[i]), i)
        )
        names, below = rows[header], next(iter(rows[header + 1 :]), [""])
        # pandas gives the index's name a row of its own where the columns have several levels.
        if names_subjects(below[0]) and _filled(below) == 1 and names_models(names[0]):
            return Top([below[0], *names[1:]], header + 2, _titles(rows[:header]))
        return Top(names, header + 1, _titles(rows[:header]))

    first = next(
        index for index, row in enumerate(rows) if any(cell and not _is_text(cell) for cell in row)
    )
    if _is_numbered_header(rows[first][margin:], [row[margin:] for row in rows[first + 1 :]]):
        return Top(rows[first], first + 1, _titles(rows[:first]))
    return Top(None, first, _titles(rows[:first]))


def _titles(rows: list[Row]) -> tuple[str, ...]:
    return tuple(f"the line {' '.join(filter(None, row))[:40]!r}" for row in rows)


def _is_note(row: Row) -> bool:
    text = "".join(row)
    return _filled(row) == 1 and _is_text(text) and bool(_NOTE.match(text))


def find_notes(from_last: Iterable[Row]) -> tuple[str, ...]:
    """The lines of prose that end a table, described like titles. The last row comes first."""
    return _titles(list(itertools.takewhile(_is_note, from_last))[::-1])
