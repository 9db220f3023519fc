"""Each subject's parameter estimates under each model, put in the order of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence import long
from rfxbms.evidence.arguments import real_array
from rfxbms.evidence.columns import Column, NumberFormat, columns_of, find_column, find_name
from rfxbms.evidence.matching import rows_for
from rfxbms.evidence.table import Evidence, labels
from rfxbms.io.faults import naming
from rfxbms.io.request import Request
from rfxbms.io.sources import is_path, load

# Each parameter's estimates, (N, K), with NaN where there is none.
Estimates = dict[str, np.ndarray]


def _parameters(columns: list[Column], wanted: Sequence[str] | None) -> list[Column]:
    numeric = [column for column in columns if not (column.is_label or column.is_text)]
    return numeric if wanted is None else [c for c in numeric if c.name.casefold() in wanted]


def _from_long(
    source: Any, request: Request, table: Evidence, dropped: Sequence[str], wanted: Any
) -> Estimates:
    sheet = load(source, request)
    columns = sheet.columns()
    keys = []
    for role, stated, found in (
        ("subject", request.subject, long.subject_columns(columns)),
        ("model", request.model, long.model_columns(columns)),
    ):
        if stated is None and not found:
            raise InputError(f"a table of estimates needs a column named {role!r}")
        keys.append(find_column(stated, columns) if stated else found[0])
    who, which = (key.coded for key in keys)
    rest = [column for column in columns if column not in keys]
    estimates = {}
    for column in _parameters(rest, wanted):
        values = sheet.numbers.read(
            [column], lambda row, _: f"subject {who.at(row)!r}, model {which.at(row)!r}"
        )
        wide = long.choose_models(long.pivot(who, which, values[:, 0], rest, False), table.models)
        estimates[column.name] = wide.values[
            rows_for(table, wide.subjects, len(wide.values), dropped)
        ]
    return estimates


def _from_models(
    source: Mapping[Any, Any], table: Evidence, dropped: Sequence[str], wanted: Any
) -> Estimates:
    estimates: Estimates = {}
    parts = list(source.values())
    for k, model in enumerate(table.models):
        part = parts[find_name(model, labels(source), "model")]
        is_named = isinstance(part, pd.DataFrame | Mapping)
        frame = pd.DataFrame(part)
        if not is_named:
            frame.columns = pd.Index(_numbered(frame.shape[1]))
        columns = columns_of(frame)
        ids = long.subject_columns(columns) or [column for column in columns if column.is_index]
        with naming(f"model {model!r}"):
            rows = rows_for(table, ids[0].labels() if ids else None, len(frame), dropped)
            for column in _parameters(columns, wanted):
                values = NumberFormat().read([column], lambda row, _: f"row {row + 1}")[rows, 0]
                estimates.setdefault(column.name, np.full(table.values.shape, np.nan))[:, k] = (
                    values
                )
    return estimates


def _numbered(count: int) -> list[str]:
    return [f"parameter{number}" for number in range(1, count + 1)]


def _from_array(source: Any, table: Evidence, dropped: Sequence[str], names: Any) -> Estimates:
    values = real_array("the estimates", source)
    if values.ndim not in (2, 3) or values.shape[1] != len(table.models):
        raise InputError(
            f"the estimates have shape {values.shape}, but need (subjects, {len(table.models)} "
            "models), or a third axis of parameters too"
        )
    values = np.atleast_3d(values)[rows_for(table, None, len(values), dropped)]
    names = names or _numbered(values.shape[2])
    if len(names) != values.shape[2]:
        raise InputError(f"there are {values.shape[2]} parameters, but {len(names)} names for them")
    return dict(zip(names, np.moveaxis(values, 2, 0), strict=True))


def read_estimates(
    source: Any, parameters: Any, table: Evidence, dropped: Sequence[str], request: Request
) -> Estimates:
    """`average_parameters` describes the source."""
    names = None if parameters is None else labels(np.atleast_1d(parameters).tolist())
    wanted = names and [name.casefold() for name in names]
    with naming(source if is_path(source) else ""):
        if isinstance(source, Mapping):
            found = _from_models(source, table, dropped, wanted)
        elif is_path(source) or isinstance(source, pd.DataFrame):
            found = _from_long(source, request, table, dropped, wanted)
        else:
            found = _from_array(source, table, dropped, names)
        have = {name.casefold() for name in found}
        if (lacking := [name for name in names or () if name.casefold() not in have]) or not found:
            raise InputError(f"there are no numbers for any parameter {quoted(lacking)}".strip())
    if names is None:
        return found
    keys = [list(found)[find_name(name, list(found), "parameter")] for name in names]
    return {key: found[key] for key in keys}
