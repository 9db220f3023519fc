"""`read_evidence`: from what a user's fitting code saved to a labelled table of log evidences."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rfxbms.errors import InputError
from rfxbms.evidence import layout
from rfxbms.evidence.checks import check_shape
from rfxbms.evidence.columns import has_header
from rfxbms.evidence.long import choose_models, from_long
from rfxbms.evidence.runs import add_runs
from rfxbms.evidence.table import Evidence, numbered_models
from rfxbms.evidence.wide import from_wide
from rfxbms.io.faults import naming
from rfxbms.io.metrics import settle_metric, to_log_evidence
from rfxbms.io.pieces import describe_source, is_in_pieces, read_pieces
from rfxbms.io.request import Request
from rfxbms.io.sheet import Sheet
from rfxbms.io.sources import is_path, load


def _read_wide(sheet: Sheet, request: Request) -> Evidence:
    models = request.models
    if models is None:
        layout.refuse_long(sheet.columns(), request.subject)
    # Without a header, "model2" is known only once the IDs are left out.
    numbered = () if has_header(sheet.frame) else numbered_models(sheet.frame.shape[1])
    is_by_number = sheet.is_file and models is not None and set(models) <= set(numbered)
    table = from_wide(
        sheet.frame,
        is_file=sheet.is_file,
        subject=request.subject,
        models=None if is_by_number else models,
        sum_runs=request.sum_runs,
        numbers=sheet.numbers,
    )
    if request.sum_runs and not table.has_subject_labels:
        raise InputError("to add up runs, name the column of IDs with subject= (--subject)")
    return choose_models(table, models) if is_by_number else table


def _read_table(source: Any, request: Request) -> Evidence:
    sheet = load(source, request)
    metric = settle_metric(request.metric, sheet.metric)
    columns = sheet.columns()
    is_stated_long = request.model is not None or request.value is not None
    if not is_stated_long and request.subject is None:
        layout.refuse_transposed(sheet.frame, columns)
    if is_stated_long or layout.is_long(columns, request.subject, request.models):
        table = from_long(
            columns,
            metric,
            subject=request.subject,
            model=request.model,
            value=request.value,
            models=request.models,
            sum_runs=request.sum_runs,
            numbers=sheet.numbers,
        )
    else:
        table = _read_wide(sheet, request)
    return dataclasses.replace(table, metric=metric, left_out=sheet.left_out + table.left_out)


def read_evidence(
    source: Any,
    *,
    metric: str | None = None,
    subject: str | None = None,
    model: str | None = None,
    value: str | None = None,
    models: Sequence[str] | None = None,
    where: Mapping[str, Any] | None = None,
    sum_runs: bool = False,
    transpose: bool = False,
    variable: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Evidence:
    """Read each subject's fit of each model, and convert it to log evidence.

    Parameters
    ----------
    source
        A table, wide or long: a CSV, TSV, text, XLSX, NPY, NPZ or MAT file, a DataFrame or an
        array. Or a table in pieces: a list with a file for each model, a pattern such as
        ``"sub-{subject}/{model}.mat"``, ``{model: source}`` or ``{model: {subject: source}}``.
        In a mapping, a source may be an ArviZ fit.
    metric
        What the values are: "log-evidence", "free-energy", "elpd", "bic", "aic", "deviance",
        "nll" or "weights". Only SPM's own files and ArviZ fits need none.
    subject, model, value
        The columns that hold the IDs, the models' names and the values, unless their names are
        plain. A wide table has only the first.
    models
        The models to keep, in this order.
    where
        For each column or pattern field that is named, the value or values to keep.
    sum_runs
        Add up the log evidences of rows with the same subject and model.
    transpose
        The source has a row for each model and a column for each subject.
    variable
        A dotted path in a MAT file, an array of an NPZ file, or a fit's log likelihood.
    sheet
        The name of a sheet in a workbook.
    decimal, encoding
        The decimal mark where the numbers leave it open, and the encoding if it is not UTF-8.

    Raises
    ------
    InputError
        If the source is faulty, or could be read in more than one way.

    Examples
    --------
    >>> import pandas as pd
    >>> fits = pd.DataFrame({"subject": [7, 7], "model": ["rl", "wsls"], "bic": [210.0, 231.0]})
    >>> read_evidence(fits, metric="bic").values
    array([[-105. , -115.5]])
    """
    request = Request(
        metric=metric,
        subject=subject,
        model=model,
        value=value,
        models=models,
        where=where,
        sum_runs=sum_runs,
        transpose=transpose,
        variable=variable,
        sheet=sheet,
        decimal=decimal,
        encoding=encoding,
    )
    if isinstance(source, list | tuple) and len(source) == 1 and is_path(source[0]):
        source = source[0]
    if is_in_pieces(source):
        table, name = read_pieces(source, request), describe_source(source)
    else:
        name = str(source) if is_path(source) else ""
        with naming(name):
            table = _read_table(source, request)
    with naming(name):
        table = to_log_evidence(table, table.metric)
        table = add_runs(table) if sum_runs else table
        check_shape(table)
    return dataclasses.replace(table, source=name)
