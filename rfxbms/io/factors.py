"""Tables that sort the models into families, in one way for each factor."""

import os
from collections.abc import Mapping
from typing import Any

from rfxbms.errors import InputError, quoted
from rfxbms.evidence.families import Families, are_among, check_families
from rfxbms.evidence.table import index_labels, labels
from rfxbms.io.faults import naming


def _is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or hasattr(source, "columns")


def _from_table(
    table: Any, models: tuple[str, ...], factor: str | None, is_choice: bool, encoding: str | None
) -> dict[str, Any]:
    """Each factor's labels, by model."""
    import pandas as pd  # it is slow to import

    from rfxbms.evidence.columns import Column, find_name, names_models
    from rfxbms.io.labels import read_labels
    from rfxbms.io.sheet import levels

    frame = table if hasattr(table, "columns") else read_labels(table, ["model"], encoding)
    with naming("" if frame is table else table):
        named = [name for name in frame.columns if names_models(str(name))]
        if named := named or [name for name, c in frame.items() if set(labels(c)) == set(models)]:
            frame = frame.set_index(named[0])
            frame.index = labels(frame.index)
        if is_choice:
            frame = frame[are_among(frame.index, models)]
        columns = [Column(labels([name])[0], series) for name, series in frame.items()]
        if factor is not None:
            columns = [columns[find_name(factor, [each.name for each in columns], "factor")]]
        rows = index_labels(frame.index, models)

        def describe(row: int) -> str:
            return f"model {rows[row]!r}" if rows else f"row {row + 1}"

        return {c.name: pd.Series(levels(c.labels(), c.name, describe), rows) for c in columns}


def read_factors(
    source: Any,
    models: tuple[str, ...],
    factor: str | None = None,
    is_choice: bool = False,
    encoding: str | None = None,
) -> dict[str, Families]:
    """The checked families of each factor, from a file, a DataFrame or a mapping.

    Of a table, `factor` takes one column. With `is_choice`, the user chose the models among
    others, whose rows are passed over.
    """
    is_table = _is_table(source)
    factors = _from_table(source, models, factor, is_choice, encoding) if is_table else source
    with naming(source if isinstance(source, str | os.PathLike) else ""):
        if not isinstance(factors, Mapping) or not factors:
            raise InputError("there are no factors: each needs a column beside 'model'")
        checked = {}
        for name, families in factors.items():
            with naming(f"factor {name!r}" if len(factors) > 1 else ""):
                checked[str(name)] = check_families(families, models)
    return checked


def read_families(source: Any, models: tuple[str, ...]) -> Families | None:
    """The checked families, from anything that `families=` takes."""
    if source is None or isinstance(source, Families):
        return source
    if not _is_table(source):
        return check_families(source, models)
    factors = read_factors(source, models)
    if len(factors) > 1:
        raise InputError(
            f"there are several factors, {quoted(list(factors))}; pass one of them, or get a "
            "result for each with rfxbms.by_factor"
        )
    return factors.popitem()[1]
