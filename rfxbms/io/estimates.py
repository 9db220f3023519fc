"""Each subject's parameter estimates under each model, put in the order of a table."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, quoted
from rfxbms.evidence import long
from rfxbms.evidence.arguments import real_array
from rfxbms.evidence.checks import as_evidence, describe_cells
from rfxbms.evidence.columns import (
    Column,
    NumberFormat,
    columns_of,
    find_column,
    find_name,
    has_header,
    names_metric,
)
from rfxbms.evidence.matching import rows_for
from rfxbms.evidence.table import Evidence, labels
from rfxbms.io.faults import naming
from rfxbms.io.request import Request
from rfxbms.io.sheet import meaning
from rfxbms.io.sources import is_path, load

# Each parameter's estimates, (N, K), with NaN where there is none.
Estimates = dict[str, np.ndarray]


def _parameters(columns: list[Column], wanted: Sequence[str] | None) -> list[Column]:
    numeric = [column for column in columns if not (column.is_label or column.is_text)]
    if wanted is None:
        return [column for column in numeric if not names_metric(column.name)]
    return [column for column in numeric if column.name.casefold() in wanted]


def _aligned(wide: Evidence, table: Evidence, dropped: Sequence[str]) -> np.ndarray:
    """The values, with the table's subjects and models on their last two axes."""
    subjects = wide.subjects if wide.has_subject_labels else None
    rows = rows_for(table, subjects, len(wide.subjects), dropped)
    if not wide.has_model_names and len(wide.models) != len(table.models):
        raise InputError(f"there are {len(wide.models)} columns for {len(table.models)} models")
    names = wide.models if wide.has_model_names else table.models
    return wide.values[..., rows, :][..., [find_name(m, names, "model") for m in table.models]]


def _key_column(role: str, stated: str | None, found: list[Column], among: list[Column]) -> Column:
    if stated is None and not found:
        raise InputError(f"a table of estimates needs a column named {role!r}")
    return find_column(stated, among) if stated else found[0]


def _from_long(
    source: Any, request: Request, table: Evidence, dropped: Sequence[str], wanted: Any
) -> Estimates:
    sheet = load(source, request)
    columns = sheet.columns()
    keys = [
        _key_column("subject", request.subject, long.subject_columns(columns), columns),
        _key_column("model", request.model, long.model_columns(columns), columns),
    ]
    who, which = (key.coded for key in keys)
    if (is_repeated := pd.MultiIndex.from_arrays([who.codes, which.codes]).duplicated()).any():
        first = long.describe_row(who, which, int(is_repeated.argmax()))
        raise InputError(
            f"{first} has more than one row of estimates; give a "
            "table with one row for each, or in Python choose the rows with where="
        )
    numbered = long.pivot(who, which, np.arange(len(who.codes)), (), False)
    rows = _aligned(numbered, table, dropped)
    # Only a blank cell means that a model lacks a parameter. A row that is not there is a slip.
    if (is_lacking := np.isnan(rows) & ~np.isneginf(table.values)).any():
        raise InputError(f"there is no row of estimates for {describe_cells(table, is_lacking)}")

    rest = [column for column in columns if column not in keys]
    if wanted is None and request.metric:
        stated = request.value and find_column(request.value, rest)
        evidence = stated or long.named_value_column(rest, request.metric)
        rest = [column for column in rest if column is not evidence]
    rows = np.nan_to_num(rows, nan=-1).astype(int)
    estimates = {}
    for column in _parameters(rest, wanted):
        values = sheet.numbers.read([column], lambda row, _: long.describe_row(who, which, row))
        estimates[column.name] = np.append(values, np.nan)[rows]  # row -1 is the NaN
    return estimates


def _as_frame(part: Any, model: str, table: Evidence) -> pd.DataFrame:
    """One model's estimates, with a row for each subject."""
    if "subject" in getattr(part, "dims", ()):
        has_labels, part = "subject" in part.coords, part.transpose("subject", ...)
        part = part.reset_coords(drop=True)
        part = (
            part.to_series() if len(part.dims) == 1 and hasattr(part, "name") else part.to_pandas()
        )
        part = part if has_labels else part.reset_index(drop=True)
    is_by_subject = isinstance(part, Mapping) and not set(labels(part)).isdisjoint(table.subjects)
    try:
        frame = (
            pd.DataFrame(list(part.values()), labels(part)) if is_by_subject else pd.DataFrame(part)
        )
    except (TypeError, ValueError) as error:
        raise InputError("the estimates are no table with a row for each subject") from error
    # A column of a subjects × models table is named after its model.
    if labels(frame.columns) == (model,) or not has_header(frame):
        frame = frame.set_axis(_numbered(frame.shape[1]), axis=1)
    return frame


def _id_column(columns: list[Column], stated: str | None, table: Evidence) -> Column | None:
    """The one that is named so, or holds the subjects' labels, or else holds any labels."""
    if stated:
        return find_column(stated, columns)
    subjects = set(table.subjects)
    known = (c for c in columns if table.has_subject_labels and subjects <= set(c.coded.names))
    others = (c for c in columns if c.is_index or (c.is_text and not c.repeats))
    return next(itertools.chain(long.subject_columns(columns), known, others), None)


def _of_model(
    part: Any, model: str, stated: str | None, table: Evidence, dropped: Sequence[str], wanted: Any
) -> dict[str, np.ndarray]:
    frame = _as_frame(part, model, table)
    if frame.shape == (0, 0):  # a model without parameters
        return {}
    columns = columns_of(frame)
    ids = _id_column(columns, stated, table)
    index = labels(frame.index) if hasattr(part, "iloc") else ()
    if not ids and index != table.subjects and set(index) == set(table.subjects):
        raise InputError(
            "the rows are numbered from 0, and so are the subjects, but in another order; add a "
            "column named 'subject'"
        )
    rows = rows_for(table, ids.labels() if ids else None, len(frame), dropped)
    return {
        column.name: NumberFormat().read([column], lambda row, _: f"row {row + 1}")[rows, 0]
        for column in _parameters([each for each in columns if each is not ids], wanted)
    }


def _from_models(
    source: Mapping[Any, Any],
    request: Request,
    table: Evidence,
    dropped: Sequence[str],
    wanted: Any,
) -> Estimates:
    estimates: Estimates = {}
    parts, unnamed = list(source.values()), set()
    for k, model in enumerate(table.models):
        part = parts[find_name(model, labels(source), "model")]
        with naming(f"model {model!r}"):
            own = _of_model(part, model, request.subject, table, dropped, wanted)
        if own and list(own) == _numbered(len(own)):
            unnamed.add(len(own))
        # "Rate" is the "rate" of an earlier model, unless this one has both.
        spellings = {meaning(name): name for name in estimates if name not in own}
        for name, values in own.items():
            usual = name if name in estimates else spellings.pop(meaning(name), name)
            estimates.setdefault(usual, np.full(table.values.shape, np.nan))[:, k] = values
    if len(unnamed) > 1:
        raise InputError("the models have different numbers of parameters, so name the columns")
    return estimates


def _numbered(count: int) -> list[str]:
    return [f"parameter{number}" for number in range(1, count + 1)]


def _from_array(source: Any, table: Evidence, dropped: Sequence[str], names: Any) -> Estimates:
    if hasattr(source, "dims"):
        if hasattr(source, "data_vars"):
            numeric = [name for name, each in source.items() if each.dtype.kind in "iuf"]
            kept = [name for name in numeric if names or not names_metric(str(name))]
            if not kept:
                return {}
            source = source[kept].to_dataarray("parameter")
        wide = as_evidence(source)
        given = [labels(each) for each in wide.batch.values() if each.dtype.kind in "OU"]
    else:
        values = real_array("the estimates", source)
        if values.ndim not in (2, 3) or values.shape[1] != len(table.models):
            raise InputError(
                f"the estimates have shape {values.shape}, but need (subjects, {len(table.models)} "
                "models), or a third axis of parameters too"
            )
        wide, given = Evidence(np.moveaxis(np.atleast_3d(values), 2, 0)), []
    if wide.values.ndim > 3:
        raise InputError("beside 'subject' and 'model', the estimates may have only one dimension")
    values = real_array("the estimates", _aligned(wide, table, dropped))
    values = values.reshape(-1, *table.values.shape)
    names = given[0] if given else names or _numbered(len(values))
    if len(names) != len(values):
        raise InputError(f"there are {len(values)} parameters, but {len(names)} names for them")
    return dict(zip(names, values, strict=True))


def read_estimates(
    source: Any, parameters: Any, table: Evidence, dropped: Sequence[str], request: Request
) -> Estimates:
    """`average_parameters` describes the source."""
    names = None if parameters is None else labels(np.atleast_1d(parameters).tolist())
    wanted = names and [name.casefold() for name in names]
    with naming(source if is_path(source) else ""):
        if is_path(source) or isinstance(source, pd.DataFrame):
            found = _from_long(source, request, table, dropped, wanted)
        elif request.where:
            raise InputError("where= needs the estimates in one table")
        elif isinstance(source, Mapping) and not hasattr(source, "dims"):
            found = _from_models(source, request, table, dropped, wanted)
        else:
            found = _from_array(source, table, dropped, names)
        have = {name.casefold() for name in found}
        if (lacking := [name for name in names or () if name.casefold() not in have]) or not found:
            raise InputError(f"there are no numbers for any parameter {quoted(lacking)}".strip())
    if names is None:
        return found
    keys = [list(found)[find_name(name, list(found), "parameter")] for name in names]
    return {key: found[key] for key in keys}
