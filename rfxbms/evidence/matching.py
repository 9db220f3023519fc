"""Several tables of one study, with their models and subjects matched by label."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rfxbms.errors import InputError, listing, quoted
from rfxbms.evidence.checks import as_evidence, check_shape, in_order_of, real_values
from rfxbms.evidence.table import Evidence, labels


def label_of(key: Any) -> str:
    """The name of a group or a condition. That of a factorial design's cell is a tuple."""
    return ", ".join(labels(key if isinstance(key, tuple) else [key]))


def named_tables(tables: Any, noun: str) -> dict[str, Evidence]:
    """Two or more float tables with the models in one order. Their errors say which table it is."""
    if not isinstance(tables, Mapping) or len(tables) < 2:
        raise InputError(f"give at least 2 {noun}s, as a mapping from each one's name to its table")
    named: dict[str, Evidence] = {}
    for key, source in tables.items():
        if (name := label_of(key)) in named:
            raise InputError(f"two {noun}s are named {name!r}")
        try:
            table = as_evidence(source)
        except InputError as error:
            raise InputError(f"{noun} {name!r}: {error}") from error
        origin = f"{noun} {name!r}" + (f" ({table.source})" if table.source else "")
        table = dataclasses.replace(table, source=origin)
        check_shape(table)
        table = dataclasses.replace(table, values=real_values(table))
        named[name] = in_order_of(next(iter(named.values()), table).models, table)
    return named


def _row_numbers(subjects: Sequence[str]) -> dict[str, int]:
    rows = {name: row for row, name in enumerate(subjects)}
    if repeated := [name for row, name in enumerate(subjects) if rows[name] != row]:
        raise InputError(f"subject {quoted(repeated)} has more than one row")
    return rows


def rows_for(
    table: Evidence, found: Sequence[str] | None, size: int, dropped: Sequence[str] = ()
) -> np.ndarray:
    """Each subject's row in another table, which has so many rows, with these labels or none."""
    if found is None:
        if size != len(table.subjects):
            advice = " after dropping; label the rows" if dropped else ""
            raise InputError(f"there are {size} rows for {len(table.subjects)} subjects{advice}")
        return np.arange(size)
    rows = _row_numbers(found)
    if not table.has_subject_labels and rows.keys() != {*table.subjects, *dropped}:
        raise InputError("these subjects have labels, but those of the log evidences have none")
    if absent := [name for name in table.subjects if name not in rows]:
        raise InputError(f"there is no row for subject {quoted(absent)}")
    return np.array([rows[name] for name in table.subjects])


def with_same_subjects(tables: list[Evidence], missing: str) -> list[Evidence]:
    """The tables with their rows in one order. With missing="drop", absent subjects get NaN."""
    unlabelled = [table.source for table in tables if not table.has_subject_labels]
    if len(unlabelled) == len(tables):
        if len({len(table.subjects) for table in tables}) > 1:
            sizes = [f"{table.source} has {len(table.subjects)}" for table in tables]
            raise InputError(
                f"subjects without labels must be the same in number: {listing(sizes)}"
            )
        return tables
    if unlabelled:
        raise InputError(
            f"the subjects cannot be matched: {listing(unlabelled)} has no labels for them, but "
            "the others do; give every table labels, or none"
        )
    everyone = tuple(dict.fromkeys(name for table in tables for name in table.subjects))
    matched = []
    for table in tables:
        try:
            rows = _row_numbers(table.subjects)
        except InputError as error:
            raise table.error(str(error)) from error
        if missing != "drop" and (absent := [name for name in everyone if name not in rows]):
            raise table.error(
                f"there is no subject {quoted(absent)}; to leave such subjects out, use "
                'missing="drop" (--missing drop)'
            )
        order = np.array([rows.get(name, -1) for name in everyone])
        values = np.where(order[:, None] < 0, np.nan, table.values[..., order, :])
        matched.append(dataclasses.replace(table, values=values, subjects=everyone))
    return matched
