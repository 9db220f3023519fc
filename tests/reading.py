"""One small study, and ways to save it, for the tests of `read_evidence`."""

import h5py
import numpy as np
import pandas as pd

from rfxbms import read_evidence
from tests.support import close, noise

SUBJECTS, MODELS = ("s1", "s2", "s10", "s11"), ("rl", "null", "wsls_2")
TABLE = noise(4, 3).round(4)


def read(source, **options):
    return read_evidence(source, **{"metric": "log-evidence", **options})


def wide(values=TABLE):
    return pd.DataFrame(values, pd.Index(SUBJECTS, name="subject"), MODELS).reset_index()


def long(values=TABLE):
    return wide(values).melt("subject", var_name="model", value_name="lme")


def assert_is_study(evidence, values=TABLE):
    assert (evidence.subjects, evidence.models) == (SUBJECTS, MODELS)
    assert (evidence.has_subject_labels, evidence.has_model_names) == (True, True)
    close(evidence.values, values, 1e-12)


def _store(group, name, value):
    if isinstance(value, dict):
        item, kind = group.create_group(name), "struct"
        for field, content in value.items():
            _store(item, field, content)
    else:
        data, kind = np.atleast_2d(value), "double"
        if isinstance(value, str):
            data, kind = np.array([list(map(ord, value))], np.uint16), "char"
        elif data.dtype.kind == "c":
            data = np.rec.fromarrays([data.real, data.imag], names="real,imag")
        elif data.dtype.kind == "O":
            refs = group.file.require_group("#refs#")
            elements = [_store(refs, str(len(refs)), each).ref for each in data.flat]
            data, kind = np.array(elements, h5py.ref_dtype).reshape(data.shape), "cell"
        item = group.create_dataset(name, data=data.T)
    item.attrs["MATLAB_class"] = np.bytes_(kind)
    return item


def save_mat73(path, variables):
    """As MATLAB's save -v7.3 does: HDF5 after a header, with the axes in reverse."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            _store(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
