"""NumPy's NPY and NPZ files. Nothing is unpickled."""

import functools
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from rfxbms.io.faults import parsing
from rfxbms.io.limits import check_archive, check_bytes
from rfxbms.io.request import Request
from rfxbms.io.sheet import Sheet
from rfxbms.io.variables import Array, from_variables


def _array(open_file: Callable[[], IO[bytes]]) -> Array:
    """An array as its header declares it."""
    with open_file() as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)

    def load() -> np.ndarray:
        check_bytes(math.prod(shape) * dtype.itemsize, "the array")
        with open_file() as file:
            values = npy.read_array(file, allow_pickle=False)
        return values.astype(str) if dtype.kind == "S" else values

    if dtype.hasobject:
        return Array("object")
    return Array("text" if dtype.kind in "US" else "numbers", shape, load)


def read_npy(path: Path, request: Request, num_axes: int) -> Sheet:
    """Read the one array of an NPY file."""
    with parsing("an NPY file"):
        return from_variables({"array": _array(lambda: path.open("rb"))}, request, num_axes)


def read_npz(path: Path, request: Request, num_axes: int) -> Sheet:
    """Read one of the arrays of an NPZ file."""
    with parsing("an NPZ file"), zipfile.ZipFile(path) as archive:
        check_archive(path)
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        tree = {name[:-4]: _array(functools.partial(archive.open, name)) for name in names}
        return from_variables(tree, request, num_axes)
