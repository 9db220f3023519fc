"""From one file, array or DataFrame to a sheet."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rfxbms.errors import InputError
from rfxbms.evidence.checks import as_evidence
from rfxbms.evidence.columns import NumberFormat
from rfxbms.io import workbook
from rfxbms.io.npy import read_npy, read_npz
from rfxbms.io.request import Request
from rfxbms.io.sheet import Sheet, filtered, labelled, transposed
from rfxbms.io.text import read_text
from rfxbms.io.variables import as_matrix

_OTHER_FORMATS = {
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "a pickle can run code and is never loaded"),
    **dict.fromkeys(
        (".xls", ".xlsb", ".ods", ".numbers", ".rds", ".rda", ".rdata", ".sav", ".dta", ".json"),
        "this format is not read",
    ),
    **dict.fromkeys((".parquet", ".feather", ".h5", ".hdf5", ".nc"), "this format is not read"),
    **dict.fromkeys((".zip", ".gz"), "the file is compressed"),
}


def is_path(source: object) -> bool:
    """Whether the source names a file or a pattern."""
    return isinstance(source, str | PathLike)


def _read_mat(path: Path, request: Request, num_axes: int) -> Sheet:
    from rfxbms.io.matlab import read_mat  # SciPy and h5py are slow to import.

    return read_mat(path, request, num_axes)


_ARRAY_READERS = {".mat": _read_mat, ".npy": read_npy, ".npz": read_npz}


def _from_file(path: Path, request: Request, num_axes: int) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{_OTHER_FORMATS[suffix]}; save the table as CSV, XLSX, MAT or NPY")
    if suffix in _ARRAY_READERS:
        return _ARRAY_READERS[suffix](path, request, num_axes)
    if suffix in workbook.SUFFIXES:
        sheet = workbook.read_workbook(path, request)
    else:
        sheet = read_text(path, request, num_axes)
    return transposed(sheet) if request.transpose else sheet


def _from_memory(source: Any, request: Request) -> Sheet:
    if isinstance(source, pd.Series):
        source = source.to_frame("value")
    if isinstance(source, pd.DataFrame):
        sheet = Sheet(source, NumberFormat(request.decimal), is_file=False)
        return transposed(sheet) if request.transpose else sheet
    if hasattr(source, "dims"):
        table = as_evidence(source)
        subjects = table.subjects if table.has_subject_labels else ()
        models = table.models if table.has_model_names else ()
        return Sheet(labelled(as_matrix(table.values, False), subjects, models))
    try:
        values = np.asanyarray(source)
    except ValueError as error:
        raise InputError("every subject needs one value for each model") from error
    if values.ndim == 0 and values.dtype.kind == "O":
        raise InputError(f"expected a file, an array or a DataFrame, not {type(source).__name__}")
    return Sheet(labelled(as_matrix(values, request.transpose), (), ()))


def load(source: Any, request: Request, num_axes: int = 2) -> Sheet:
    """The source's table, transposed and filtered as the user asked.

    `num_axes` is 2 where a whole table is expected, 1 for a model's values and 0 for one value.
    """
    if is_path(source):
        sheet = _from_file(Path(source).expanduser(), request, num_axes)
    else:
        sheet = _from_memory(source, request)
    if not len(sheet.frame):
        raise InputError("there are no subjects")
    return filtered(sheet, request) if request.where else sheet
