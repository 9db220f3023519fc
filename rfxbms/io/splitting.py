"""Cut a study into its groups or conditions."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rfxbms.errors import InputError, quoted
from rfxbms.evidence.coded import Coded
from rfxbms.evidence.columns import find_column, find_name, names_subjects
from rfxbms.evidence.matching import rows_for
from rfxbms.evidence.table import Evidence
from rfxbms.io.faults import naming
from rfxbms.io.labels import read_labels
from rfxbms.io.request import Request
from rfxbms.io.sheet import meaning
from rfxbms.io.sources import load


def _levels(labels: Sequence[str], column: str) -> Coded:
    if "" in labels:
        raise InputError(
            f"column {column!r} is blank in row {labels.index('') + 1} below the header"
        )
    spellings: dict[str | float, str] = {}
    return Coded.of([spellings.setdefault(meaning(label), label) for label in labels])


def combinations(path: str, columns: Sequence[str], request: Request) -> list[tuple[str, ...]]:
    """The distinct values that these columns of a table take together."""
    with naming(path):
        found = load(path, request).columns()
        coded = [_levels(find_column(name, found).labels(), name) for name in columns]
    return list(
        dict.fromkeys(zip(*(np.array(c.names, object)[c.codes] for c in coded), strict=True))
    )


def split_by_file(table: Evidence, path: str, column: str | None) -> dict[str, Evidence]:
    """Each group's table, by a file with a row for each subject and a column of groups."""
    frame = read_labels(path)
    with naming(path):
        ids = [name for name in frame.columns if names_subjects(name)]
        rest = [name for name in frame.columns if name not in ids]
        if column is None and len(rest) != 1:
            raise InputError(f"name the column of groups with --by, one of {quoted(rest)}")
        column = rest[0] if column is None else rest[find_name(column, rest, "column")]
        if table.has_subject_labels and not ids:
            raise InputError(f"{table.source} labels its subjects, so add a column named 'subject'")
        order = rows_for(table, list(frame[ids[0]]) if ids else None, len(frame))
        groups = _levels(list(frame[column]), column)
    codes, subjects = groups.codes[order], np.array(table.subjects, object)
    return {
        groups.names[g]: dataclasses.replace(
            table, values=table.values[codes == g], subjects=tuple(subjects[codes == g])
        )
        for g in np.unique(codes)
    }
