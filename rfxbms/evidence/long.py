"""From a table with a row for each subject and model."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence import columns as naming
from rfxbms.evidence.columns import Column, NumberFormat, find_column, find_name
from rfxbms.evidence.runs import repeated_rows
from rfxbms.evidence.summaries import labelled_summaries
from rfxbms.evidence.table import Evidence, counted

# A table with more cells than this for each value comes from columns that were named wrongly.
_MOST_CELLS_PER_VALUE = 100


class Coded(NamedTuple):
    """Labels, as positions in a list of the distinct ones in order of first appearance."""

    codes: np.ndarray
    names: list[str]

    @classmethod
    def of(cls, labels: Sequence[str] | np.ndarray) -> "Coded":
        """Code some labels."""
        codes, names = pd.factorize(np.asarray(labels, object))
        return cls(codes, list(names))

    def without_case(self) -> "Coded":
        """Labels that differ only in letter case as one, spelled as it first was."""
        folded = Coded.of([name.casefold() for name in self.names])
        _, firsts = np.unique(folded.codes, return_index=True)
        return Coded(folded.codes[self.codes], [self.names[k] for k in firsts])


def _cells(subjects: Coded, models: Coded) -> np.ndarray:
    return subjects.codes * len(models.names) + models.codes


def _rows_of_runs(subjects: Coded, models: Coded) -> tuple[np.ndarray, np.ndarray]:
    """A row for each run of each subject: where each value goes, and whose each row is."""
    cells = _cells(subjects, models)
    shape = len(subjects.names), len(models.names)
    counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
    num_runs = counts.max(axis=1)
    for i, k in np.argwhere((counts > 0) & (counts < num_runs[:, None]))[:1]:
        raise InputError(
            f"subject {subjects.names[i]!r} has {counted(counts[i, k], 'run')} of model "
            f"{models.names[k]!r} but {num_runs[i]} of {models.names[counts[i].argmax()]!r}, so "
            "their sums cannot be compared"
        )
    runs = pd.Series(cells).groupby(cells).cumcount().to_numpy()
    starts = num_runs.cumsum() - num_runs
    return starts[subjects.codes] + runs, np.repeat(np.arange(shape[0]), num_runs)


def pivot(
    subjects: Coded, models: Coded, values: np.ndarray, others: Sequence[Column], sum_runs: bool
) -> Evidence:
    """Put each value in its cell. `others` may tell why a cell has several.

    With `sum_runs`, a subject gets a row for each run, which the caller adds up.
    """
    num_cells = len(pd.unique(_cells(subjects, models)))
    # "RL" and "rl" are one model, unless a subject has both; and likewise for subjects.
    if len(pd.unique(_cells(subjects, models.without_case()))) == num_cells:
        models = models.without_case()
    if len(pd.unique(_cells(subjects.without_case(), models))) == num_cells:
        subjects = subjects.without_case()
    if len(subjects.names) * len(models.names) > _MOST_CELLS_PER_VALUE * num_cells:
        raise InputError(
            f"{len(subjects.names):,} subjects and {len(models.names):,} models have only "
            f"{num_cells:,} values; check which column names the subjects and which the models"
        )
    rows, owners = subjects.codes, np.arange(len(subjects.names))
    if num_cells < len(values):
        if not sum_runs:
            cells = _cells(subjects, models)
            i, k = divmod(cells[pd.Series(cells).duplicated().argmax()], len(models.names))
            what = f"subject {subjects.names[i]!r}, model {models.names[k]!r}"
            raise repeated_rows(what, cells, others)
        rows, owners = _rows_of_runs(subjects, models)
    table = np.full((len(owners), len(models.names)), np.nan)
    table[rows, models.codes] = values
    return Evidence(table, tuple(subjects.names[i] for i in owners), tuple(models.names))


def is_chosen(names: Sequence[str], models: Sequence[str]) -> np.ndarray:
    """Which of the names are among the models that the user asked for."""
    coded = Coded.of(names)
    return np.isin(coded.codes, [find_name(name, coded.names, "model") for name in models])


def choose_models(table: Evidence, models: Sequence[str]) -> Evidence:
    """The table with only these models, in this order."""
    order = [find_name(name, table.models, "model") for name in models]
    left_out = [f"model {name!r}" for k, name in enumerate(table.models) if k not in order]
    return dataclasses.replace(
        table,
        values=table.values[:, order],
        models=tuple(table.models[k] for k in order),
        left_out=(*table.left_out, *left_out),
    )


def subject_columns(columns: Sequence[Column]) -> list[Column]:
    """The columns whose names say that they hold the subjects."""
    return [column for column in columns if column.holds_subjects]


def model_columns(columns: Sequence[Column]) -> list[Column]:
    """The columns that hold the models' names. One with fractions is a model named "model"."""
    named = [c for c in columns if naming.names_models(c.name) and not c.has_fractions]
    return sorted(named, key=lambda column: not column.is_text)


def named_value_column(columns: Sequence[Column], metric: str) -> Column | None:
    """The one column that is named after the metric, or else plainly "value"."""
    for named in (
        [column for column in columns if naming.names_metric(column.name, metric)],
        [column for column in columns if naming.plain_name(column.name) == "value"],
    ):
        if named:
            return named[0] if len(named) == 1 else None
    return None


def _column(role: str, stated: str | None, found: list[Column], among: list[Column]) -> Column:
    if stated is None and not found:
        raise InputError(
            f"the table has a row for each subject and model; name its {role} column with "
            f"{role}= (--{role}), one of {quoted([c.name for c in among if c.name], 40)}"
        )
    return found[0] if stated is None else find_column(stated, among)


def _data_rows(subjects: np.ndarray, models: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Which rows hold data, and a note of those that sum them up."""
    is_summary = labelled_summaries(subjects.tolist())
    notes = [f"row {label!r}" for label in dict.fromkeys(subjects[is_summary])]
    if len(subjects) and subjects[-1] == "" and labelled_summaries([models[-1] or "sum"])[0]:
        is_summary[-1] = True
        notes.append("the last row, which names no subject")
    for noun, labels in (("subject", subjects), ("model", models)):
        for row in np.flatnonzero((labels == "") & ~is_summary)[:1]:
            raise InputError(f"row {row + 1} below the header names no {noun}")
    return ~is_summary, notes


def from_long(
    columns: list[Column],
    metric: str,
    *,
    subject: str | None,
    model: str | None,
    value: str | None,
    models: Sequence[str] | None,
    sum_runs: bool,
    numbers: NumberFormat,
) -> Evidence:
    """Make a column of each model. The three columns are found by name unless they are stated."""
    who = _column("subject", subject, subject_columns(columns), columns)
    rest = [column for column in columns if column is not who]
    which = _column("model", model, model_columns(rest), rest)
    rest.remove(which)
    numeric = [c for c in rest if not (c.is_label or c.is_text or c in model_columns(rest))]
    named = numeric[0] if len(numeric) == 1 else named_value_column(numeric, metric)
    what = _column("value", value, [named] if named else [], rest if value else numeric)
    rest.remove(what)

    subjects, names = np.array(who.labels(), object), np.array(which.labels(), object)
    is_kept, left_out = _data_rows(subjects, names)
    rows = np.flatnonzero(is_kept)
    if models is not None:
        is_wanted = is_chosen(names[rows].tolist(), models)
        left_out += [f"model {name!r}" for name in dict.fromkeys(names[rows[~is_wanted]])]
        rows = rows[is_wanted]
    subjects, names = subjects[rows], names[rows]
    values = numbers.read(
        [what.rows(rows)], lambda i, _: f"subject {subjects[i]!r}, model {names[i]!r}"
    )
    others = [column.rows(rows) for column in rest]
    table = pivot(Coded.of(subjects), Coded.of(names), values[:, 0], others, sum_runs)
    left_out += [column.describe() for column in rest if not column.is_index]
    table = dataclasses.replace(table, left_out=tuple(left_out))
    return table if models is None else choose_models(table, models)
