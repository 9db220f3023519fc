"""From a table with a row for each subject and model."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence import columns as naming
from rfxbms.evidence.coded import Coded
from rfxbms.evidence.columns import Column, NumberFormat, find_column, find_name
from rfxbms.evidence.runs import repeated_rows
from rfxbms.evidence.summaries import labelled_summaries
from rfxbms.evidence.table import Evidence, counted

# A table with more cells than this for each value comes from columns that were named wrongly.
_MOST_CELLS_PER_VALUE = 100


def _cells(subjects: Coded, models: Coded) -> np.ndarray:
    return subjects.codes * len(models.names) + models.codes


def describe_row(subjects: Coded, models: Coded, row: int) -> str:
    """Whose value a row holds, for messages."""
    return f"subject {subjects.at(row)!r}, model {models.at(row)!r}"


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


def _has_same_cells(before: np.ndarray, after: np.ndarray) -> bool:
    return np.array_equal(before, after) or len(pd.unique(before)) == len(pd.unique(after))


def pivot(
    subjects: Coded, models: Coded, values: np.ndarray, others: Sequence[Column], sum_runs: bool
) -> Evidence:
    """Put each value in its cell. `others` may tell why a cell has several.

    With `sum_runs`, a subject gets a row for each run, which the caller adds up.
    """
    # "RL" and "rl" are one model, unless a subject has both; and likewise for subjects.
    cells = _cells(subjects, models)
    if _has_same_cells(cells, _cells(subjects, folded := models.without_case())):
        models = folded
    if _has_same_cells(cells, _cells(folded := subjects.without_case(), models)):
        subjects = folded
    if len(subjects.names) * len(models.names) > _MOST_CELLS_PER_VALUE * len(values):
        raise InputError(
            f"{len(subjects.names):,} subjects and {len(models.names):,} models have only "
            f"{len(values):,} values; check which column names the subjects and which the models"
        )
    cells = _cells(subjects, models)
    rows, owners = subjects.codes, np.arange(len(subjects.names))
    if (is_repeated := np.bincount(cells) > 1).any():
        if not sum_runs:
            row = int(is_repeated[cells].argmax())
            raise repeated_rows(describe_row(subjects, models, row), cells, others)
        rows, owners = _rows_of_runs(subjects, models)
    table = np.full((len(owners), len(models.names)), np.nan)
    table[rows, models.codes] = values
    return Evidence(table, tuple(np.array(subjects.names, object)[owners]), tuple(models.names))


def is_chosen(found: Coded, models: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Which rows are of the models that the user asked for, and a note of the other models."""
    wanted = [find_name(name, found.names, "model") for name in models]
    others = [f"model {name!r}" for k, name in enumerate(found.names) if k not in wanted]
    return np.isin(found.codes, wanted), others


def choose_models(table: Evidence, models: Sequence[str]) -> Evidence:
    """The table with only these models, in this order."""
    order = [find_name(name, table.models, "model") for name in models]
    _, left_out = is_chosen(Coded.of(table.models), models)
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
            f"if the table has a row for each subject and model, name its {role} column with "
            f"{role}= (--{role}), one of {quoted([c.name for c in among if c.name], 40)}; "
            "otherwise name the models' columns with models= (--models)"
        )
    return found[0] if stated is None else find_column(stated, among)


def _data_rows(subjects: Coded, models: Coded) -> tuple[np.ndarray, list[str]]:
    """Which rows hold data, and a note of those that sum them up."""
    is_summary = labelled_summaries(subjects.names)
    notes = [f"row {label!r}" for label in itertools.compress(subjects.names, is_summary)]
    is_data = ~is_summary[subjects.codes]
    if len(is_data) and not subjects.at(-1) and labelled_summaries([models.at(-1) or "sum"])[0]:
        is_data[-1] = False
        notes.append("the last row, which names no subject")
    for noun, found in (("subject", subjects), ("model", models)):
        if (
            "" in found.names
            and (is_blank := is_data & (found.codes == found.names.index(""))).any()
        ):
            raise InputError(f"row {is_blank.argmax() + 1} below the header names no {noun}")
    return is_data, notes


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

    is_data, left_out = _data_rows(who.coded, which.coded)
    rows = np.flatnonzero(is_data)
    if models is not None:
        is_wanted, unwanted = is_chosen(which.rows(rows).coded, models)
        rows, left_out = rows[is_wanted], left_out + unwanted
    subjects, names = who.rows(rows).coded, which.rows(rows).coded
    values = numbers.read([what.rows(rows)], lambda row, _: describe_row(subjects, names, row))
    table = pivot(subjects, names, values[:, 0], [column.rows(rows) for column in rest], sum_runs)
    left_out += [column.describe() for column in rest if not column.is_index]
    table = dataclasses.replace(table, left_out=tuple(left_out))
    return table if models is None else choose_models(table, models)
