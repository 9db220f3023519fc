"""Tables that sort the models into families, in one way for each factor."""

import os
from collections.abc import Mapping
from typing import Any

from rfxbms.errors import InputError, quoted
from rfxbms.evidence.families import Families, check_families
from rfxbms.evidence.table import labels


def _is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or hasattr(source, "columns")


def _columns(table: Any) -> tuple[dict[str, Any], str]:
    """Each factor's labels by model, and how a message about the table starts."""
    from rfxbms.evidence.columns import names_models  # pandas is slow to import
    from rfxbms.io.labels import read_labels

    origin = "" if hasattr(table, "columns") else f"{table}: "
    frame = read_labels(table, ["model"]) if origin else table
    if named := [name for name in frame.columns if names_models(str(name))]:
        frame = frame.set_index(named[0])
        frame.index = labels(frame.index)
    return dict(zip(labels(frame.columns), (c for _, c in frame.items()), strict=True)), origin


def read_factors(source: Any, models: tuple[str, ...]) -> dict[str, Families]:
    """The checked families of each factor, from a file, a DataFrame or a mapping."""
    factors, origin = _columns(source) if _is_table(source) else (source, "")
    if not isinstance(factors, Mapping) or not factors:
        raise InputError(f"{origin}there are no factors: each needs a column beside 'model'")
    checked = {}
    for name, families in factors.items():
        try:
            checked[str(name)] = check_families(families, models)
        except InputError as error:
            where = f"factor {name!r}: " if len(factors) > 1 else ""
            raise InputError(f"{origin}{where}{error}") from error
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
