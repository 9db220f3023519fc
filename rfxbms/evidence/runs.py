"""Subjects with several rows: refuse them, or add them up."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence.coded import Coded
from rfxbms.evidence.columns import Column, names_rows
from rfxbms.evidence.table import Evidence

_MOST_NAMED = 3


def _telling_columns(keys: np.ndarray, others: Sequence[Column]) -> list[str]:
    """The columns of labels that tell rows with equal keys apart, the best one first."""
    num_keys = len(pd.unique(keys))
    ranked = []
    for column in others:
        if not (names_rows(column.name) or column.has_fractions):
            codes, levels = column.coded
            if (num_told := len(pd.unique(keys * len(levels) + codes))) > num_keys:
                ranked.append((num_told < len(keys), len(levels), column.name))
    ranked.sort(key=lambda rank: rank[:2])
    return [name for *_, name in ranked[: 1 if ranked and not ranked[0][0] else _MOST_NAMED]]


def repeated_rows(what: str, keys: np.ndarray, others: Sequence[Column]) -> InputError:
    """The error for rows whose whole-number keys repeat, such as those for `what`."""
    telling = _telling_columns(keys, others)
    cause = f"they differ in {quoted(telling)}" if telling else "no column tells them apart"
    example = f" {telling[0]}=..." if telling else ""
    return InputError(
        f"there is more than one row for {what}, and {cause}; choose rows with where= "
        f"(--where{example}), or add them up with sum_runs=True (--sum-runs)"
    )


def add_runs(table: Evidence) -> Evidence:
    """Add up each subject's rows of log evidences. With a missing run, the sum is missing."""
    rows, subjects = Coded.of(table.subjects)
    sums = np.zeros((len(subjects), len(table.models)))
    with np.errstate(invalid="ignore", over="ignore"):
        np.add.at(sums, rows, table.values)
    return dataclasses.replace(table, values=sums, subjects=tuple(subjects))
