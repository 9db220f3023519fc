"""Numbers as people and spreadsheets write them."""

import contextlib
import numbers
import re
from typing import Any

import numpy as np

# "null" and "none" are not here, since they are common names for models.
MISSING = ("", "NA", "N/A", "NaN", "<NA>", "#N/A", "#NUM!", "#VALUE!", "#DIV/0!", ".")
_MISSING = {token.lower() for token in MISSING}

# The Unicode minus, and the dashes that word processors put in its place.
_MINUS_SIGNS = str.maketrans("\u2212\u2013\u2012\u2010\u2011", "-----")
_GROUPING_SPACE = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f\u2009](?=\d{3}(\D|$))")
_NUMBER = re.compile(r"[+-]?((\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|inf(inity)?|∞)", re.IGNORECASE)
_COMPLEX = re.compile(r"\(?([+-]?[\d.,]+(e[+-]?\d+)? ?[+-] ?|[+-])[\d.,]+(e[+-]?\d+)?[ij]\)?", re.I)
_GROUPED = {
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_OTHER_MARK = {".": ",", ",": "."}


def tidy(cell: str) -> str:
    """The cell without outer spaces, unusual minus signs, or spaces that group digits."""
    return _GROUPING_SPACE.sub("", cell.strip().translate(_MINUS_SIGNS))


def is_missing(cell: str) -> bool:
    """Whether the cell is empty, or says that it has no value."""
    return cell.strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    """Whether the cell is a number with either decimal mark, or a complex one."""
    text = tidy(cell)
    if _NUMBER.fullmatch(text):
        return any(not np.isnan(to_number(text, mark)[0]) for mark in ".,")
    return bool(_COMPLEX.fullmatch(text))


def decimal_marks(cell: str) -> str:
    """The decimal marks with which the cell is a number: one, both or neither."""
    return "".join(mark for mark in ".," if to_number(cell, mark)[1])


def to_number(cell: Any, decimal: str) -> tuple[float, bool]:
    """The cell's value, and whether it is a real number or missing. Otherwise the value is NaN."""
    if not isinstance(cell, str):
        cell = cell.item() if getattr(cell, "shape", None) == () else cell
        is_real = isinstance(cell, numbers.Number) and not isinstance(cell, bool)
        with contextlib.suppress(OverflowError):
            if is_real and complex(cell).imag == 0:
                return complex(cell).real, True
        return np.nan, is_missing(str(cell)) or cell is None
    text = tidy(cell)
    if not _NUMBER.fullmatch(text):
        return np.nan, is_missing(text)
    grouping = _OTHER_MARK[decimal]
    if grouping in text and not _GROUPED[grouping].fullmatch(text):
        return np.nan, False
    try:
        return float(text.replace(grouping, "").replace(decimal, ".").replace("∞", "inf")), True
    except ValueError:
        return np.nan, False
