"""Read a DataFrame's columns as numbers, and tell the ones that identify subjects from models."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, listing, quoted
from rfxbms.evidence import cells
from rfxbms.evidence.coded import Coded
from rfxbms.evidence.table import labels

_PERSON = "sub|subj|subjects?|sbj|participants?|patients?|person|ppt?|vp|animal"
_LABEL = "ids?|idx|index|no|nr|num|number|code|name|label"
_SUBJECT_NAME = re.compile(
    f"({_PERSON})({_LABEL})?|subjs|subs|(sub|subject)(names|labels)|[ps]?id|({_LABEL})({_PERSON})"
)
_SUBJECT_ID = re.compile(rf"({_PERSON}|s|p)?\d+")
_ROW_NUMBER_NAME = re.compile(r"|unnamed\d+|index|idx|row(names?)?|level0")
_RUN_NAME = re.compile(f"(run|session|ses|block|fold)({_LABEL})?")
_MODEL_NAME = re.compile(f"models?({_LABEL})?s?")

# The usual names of a column that holds each metric. They find a column, never the metric.
_EVIDENCE_NAME = "(cv)?lme|log(model)?evidence|freeenergy|elpd(loo|waic)?"
_METRIC_NAMES = {
    **dict.fromkeys(("log-evidence", "free-energy", "elpd"), _EVIDENCE_NAME),
    "bic": "bic",
    "aic": "aicc?",
    "deviance": "deviance",
    "nll": "nll|neg(ative)?(ll|loglik(elihood)?)",
    "weights": "weights?",
}

# A cell such as "(12.5)" or "tensor(-12.5)" is a number that cannot be read, and not a label.
_FRACTION = re.compile(r"(?<![\w.:])\d+[.,]\d+(?![\d.])")

# A shorter run of whole numbers can be chance.
_FEWEST_ROWS_TO_JUDGE = 5


def plain_name(name: str) -> str:
    """A name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def names_subjects(name: str) -> bool:
    """Whether a column of this name says who each row is."""
    return bool(_SUBJECT_NAME.fullmatch(plain_name(name)))


def look_like_subjects(names: Sequence[str]) -> bool:
    """Whether all the labels are such as "sub-01", "S2" or "103"."""
    return all(_SUBJECT_ID.fullmatch(plain_name(name)) for name in names)


def names_rows(name: str) -> bool:
    """Whether a column of this name is a saved index."""
    return name in ("", "...1") or bool(
        plain_name(name) and _ROW_NUMBER_NAME.fullmatch(plain_name(name))
    )


def names_runs(name: str) -> bool:
    """Whether a column of this name says which run or session each row is."""
    return bool(_RUN_NAME.fullmatch(plain_name(name)))


def names_models(name: str) -> bool:
    """Whether a column of this name says which model each row is."""
    return bool(_MODEL_NAME.fullmatch(plain_name(name)))


def names_metric(name: str, metric: str | None = None) -> bool:
    """Whether a column of this name holds that metric, or without one, any measure of fit."""
    measures = f"{_EVIDENCE_NAME}|bic|aicc?|waic|deviance|{_METRIC_NAMES['nll']}|loglik(elihood)?"
    return bool(re.fullmatch(_METRIC_NAMES[metric] if metric else measures, plain_name(name)))


def find_name(wanted: str, names: Sequence[str], noun: str) -> int:
    """The position of a name: as it is written, or else without letter case and spaces."""
    for form in (str, lambda name: "".join(name.split()).casefold()):
        matches = [i for i, name in enumerate(names) if form(name) == form(wanted)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"there is more than one {noun} named {wanted!r}")
    raise InputError(f"there is no {noun} named {wanted!r}, only {quoted(names, 40)}")


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One column of a table, or one level of a DataFrame's index."""

    name: str
    series: pd.Series
    is_index: bool = False

    @property
    def is_numeric(self) -> bool:
        """Whether the values are stored as real numbers, and not as text."""
        return self.series.dtype.kind in "iuf"

    @functools.cached_property
    def is_text(self) -> bool:
        """Whether there are cells with values, and none of them is a number."""
        if self.is_numeric:
            return False
        texts = self.coded.names
        if all(map(cells.is_missing, texts)) or self._fractions():
            return False
        return not any(cells.is_number(t) for t in texts if t[:1] in "iI" or not t[0].isalpha())

    @functools.cached_property
    def has_fractions(self) -> bool:
        """Whether some value is not a whole number, as a model's are and a label's are not."""
        if self.is_numeric:
            return bool((self.series % 1 > 0).any())
        marked = self._fractions()
        return any(cells.to_number(text.replace(",", "."), ".")[0] % 1 > 0 for text in marked)

    def _fractions(self) -> list[str]:
        return [t for t in self.coded.names if ("." in t or "," in t) and _FRACTION.search(t)]

    @functools.cached_property
    def coded(self) -> Coded:
        """The cells as text. A missing one is empty."""
        is_mixed = self.series.dtype == object  # Its cells may be lists, which have no hash.
        codes, distinct = pd.factorize(
            self.series.map(_hashable) if is_mixed else self.series, use_na_sentinel=False
        )
        texts = Coded.of(labels(distinct.astype(object).where(distinct.notna(), "").tolist()))
        return Coded(texts.codes[codes], texts.names)

    @property
    def repeats(self) -> bool:
        """Whether two rows have the same label."""
        return len(self.coded.names) < len(self.series)

    @property
    def holds_subjects(self) -> bool:
        """Whether the name says that the column holds IDs. With fractions, "PID" is a model."""
        is_acronym = plain_name(self.name) in ("pid", "sid") and self.has_fractions
        return names_subjects(self.name) and not is_acronym

    @property
    def is_label(self) -> bool:
        """Whether the name says that the column labels the rows."""
        is_run = names_runs(self.name) and not self.has_fractions
        return self.is_index or is_run or self.holds_subjects or names_rows(self.name)

    @property
    def is_row_count(self) -> bool:
        """Whether the column is a saved index that only numbers the rows."""
        if not names_rows(self.name) or self.repeats:
            return False
        size = len(self.series)
        return any(self.coded.names == list(map(str, range(n, n + size))) for n in (0, 1))

    def rows(self, which: np.ndarray) -> "Column":
        """The column with only the rows at these rising positions."""
        if len(which) == len(self.series):
            return self
        return dataclasses.replace(self, series=self.series.iloc[which])

    def describe(self) -> str:
        """The column, as messages and the list of what was left out name it."""
        if re.fullmatch(r"column \d+", self.name):
            return self.name
        return f"column {self.name!r}" if self.name else "the unnamed index column"

    def labels(self) -> tuple[str, ...]:
        """Each row's label."""
        return tuple(np.array(self.coded.names, object)[self.coded.codes])


def _hashable(cell: object) -> object:
    return cell if isinstance(cell, Hashable) else str(cell)


def has_header(frame: pd.DataFrame) -> bool:
    """Columns that pandas numbered count as having no header."""
    return frame.columns.dtype.kind not in "iu"


def _flat_names(header: pd.Index) -> tuple[str, ...]:
    """One name for each column of a header with levels. `pivot` adds one that says nothing."""
    keys = [labels(key) for key in header]
    full = [key for key in keys if all(key)]
    varies = [len(set(level)) > 1 for level in zip(*full, strict=True)]
    return tuple(
        "/".join(itertools.compress(key, varies) if all(key) else filter(None, key)) for key in keys
    )


def columns_of(frame: pd.DataFrame, is_file: bool = False) -> list[Column]:
    """The levels of a frame's index, unless pandas made it up, and then its columns."""
    names = _flat_names(frame.columns) if frame.columns.nlevels > 1 else labels(frame.columns)
    if is_file and not has_header(frame):
        names = tuple(f"column {k + 1}" for k in range(len(names)))
    index = frame.index
    levels = [
        Column("" if name is None else str(name), pd.Series(index.get_level_values(k)), True)
        for k, name in enumerate(index.names)
        if name is not None or not index.equals(pd.RangeIndex(len(index)))
    ]
    return [*levels, *(Column(name, frame.iloc[:, k]) for k, name in enumerate(names))]


def find_column(wanted: object, columns: Sequence[Column]) -> Column:
    """The column that the user named."""
    return columns[find_name(str(wanted), [column.name for column in columns], "column")]


def _decimal_mark(columns: Sequence[Column], usual: str | None) -> str:
    """The mark with which all the numbers make sense. `usual` settles a tie."""
    examples: dict[str, str] = {}
    for column in columns:
        if column.is_numeric:
            fractions = column.series[column.series % 1 > 0]
            texts = [str(value) for value in fractions[:100]]
        else:
            texts = [cell for cell in column.series.tolist() if isinstance(cell, str)]
        for text in texts:
            if "," in text or ("." in text and "." not in examples):
                marks = cells.decimal_marks(text)
                examples.setdefault(marks if "," in text or marks == "." else "grouped", text)
    if "." in examples and "," in examples:
        raise InputError(
            f"some numbers have a decimal point ({examples['.']}) and others a decimal comma "
            f"({examples[',']}); use one of the two"
        )
    if "," in examples or "." in examples or ".," not in examples:
        return "," if "," in examples else "."
    if usual is None:
        raise InputError(
            f"the comma in {examples['.,']} could be a decimal mark or separate thousands; state "
            'the decimal mark with decimal="," or "." (--decimal)'
        )
    return usual


@dataclasses.dataclass(frozen=True)
class NumberFormat:
    """What is known of a source's decimal mark."""

    stated: str | None = None
    usual: str | None = None  # in such a file, such as the comma where cells end in semicolons

    def read(self, columns: Sequence[Column], describe: Callable[[int, int], str]) -> np.ndarray:
        """The columns as floats, (rows, columns). `describe` names a cell by row and column."""
        has_text = not all(column.is_numeric for column in columns)
        mark = self.stated or (_decimal_mark(columns, self.usual) if has_text else ".")
        values = np.empty((len(columns), len(columns[0].series) if columns else 0))
        faults: list[tuple[int, int]] = []
        for k, column in enumerate(columns):
            if column.is_numeric:
                values[k] = column.series.to_numpy(np.float64, na_value=np.nan)
            elif len(column.series):
                values[k], is_good = zip(
                    *(cells.to_number(c, mark) for c in column.series.tolist()), strict=True
                )
                faults += [(row, k) for row, good in enumerate(is_good) if not good]
        if faults:
            named = [
                f"{str(columns[k].series.iloc[i])[:40]!r} at {describe(i, k)}"
                for i, k in faults[:5]
            ]
            where = listing(named, len(faults), "; ")
            raise InputError(f"text or complex values where real numbers must be: {where}")
        return values.T


def counts_rows(values: np.ndarray) -> bool:
    """Whether the values are 0, 1, 2, ... or 1, 2, 3, ..."""
    return len(values) > 1 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _is_whole(values: np.ndarray) -> np.ndarray:
    return np.asarray(((values == np.round(values)) | np.isnan(values)).all(axis=0))


def could_identify(values: np.ndarray, is_stored_whole: np.ndarray) -> np.ndarray:
    """Which columns of a table look like IDs, ages or group codes beside the others."""
    if not _is_whole(values[:_FEWEST_ROWS_TO_JUDGE]).any():
        return np.zeros(values.shape[1], bool)
    is_whole = _is_whole(values)
    is_count = is_whole & ~(values < 0).any(axis=0) & (values > 0).any(axis=0)
    is_long = len(values) >= _FEWEST_ROWS_TO_JUDGE
    suspects = np.zeros(values.shape[1], bool)
    for k in np.flatnonzero(is_count):
        own, others = values[~np.isnan(values[:, k]), k], np.delete(values, k, axis=1)
        # One blank cell makes pandas store whole numbers as floats.
        is_typed_whole = is_stored_whole[k] or _FEWEST_ROWS_TO_JUDGE <= len(own) < len(values)
        has_other_sign = bool((others < 0).all(axis=0).any())
        stands_out = has_other_sign or not np.delete(is_whole, k).all()
        is_distinct = len(np.unique(own)) == len(own)
        is_unlikely = is_long and (is_distinct or (has_other_sign and own.min() > 0))
        # In a table of whole numbers, IDs come first, and count the rows or lie apart.
        lies_apart = not ((others >= own.min()) & (others <= own.max())).any()
        leads = (
            k == 0
            and is_long
            and is_distinct
            and (counts_rows(own) or (lies_apart and (np.diff(own) > 0).all()))
        )
        suspects[k] = leads or (stands_out and (is_typed_whole or is_unlikely))
    return suspects


def are_positions(names: Sequence[str]) -> bool:
    """Whether the names, but for an index's, are the 0, 1, 2, ... that pandas makes up."""
    given = [name for name in names if name]
    return given == [str(k) for k in range(len(given))]
