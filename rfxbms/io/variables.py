"""Find the table among the variables of a MAT or NumPy file."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from rfxbms.errors import InputError, listing
from rfxbms.evidence.columns import find_name, names_models, names_subjects
from rfxbms.evidence.table import labels
from rfxbms.io.limits import check_cells
from rfxbms.io.request import Request
from rfxbms.io.sheet import Sheet, labelled, transposed

# Where SPM keeps log evidences: in a comparison and in one DCM. GCM is a cell array of DCMs.
_SPM_VARIABLES = ("BMS.DCM.rfx.F", "BMS.DCM.ffx.F", "DCM.F")

# A struct in an HDF5 file can hold itself.
_MOST_VARIABLES = 10_000
_MOST_LEVELS = 8


class Array(NamedTuple):
    """A variable that is read only if it is needed. The elements of "cells" are nodes."""

    kind: Literal["numbers", "text", "cells", "object"]
    shape: tuple[int, ...] = ()
    load: Callable[[], np.ndarray] = lambda: np.empty(0)

    def read(self) -> np.ndarray:
        """The values, unless there are too many."""
        check_cells(math.prod(self.shape))
        return self.load()

    @property
    def num_long_axes(self) -> int:
        """0 for a scalar, 1 for a vector and 2 for a matrix, however they were stored."""
        return sum(size > 1 for size in self.shape)


Node: TypeAlias = "Array | Mapping[str, Node]"


def _arrays(node: Node, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Array]]:
    if isinstance(node, Array):
        yield ".".join(path), node
    elif len(path) < _MOST_LEVELS:
        for name in node:
            yield from _arrays(node[name], (*path, name))


def _survey(node: Node) -> dict[str, Array]:
    return dict(itertools.islice(_arrays(node), _MOST_VARIABLES))


def _describe(arrays: Mapping[str, Array]) -> str:
    """The variables with their sizes, the matrices first."""
    ranked = sorted(arrays.items(), key=lambda item: -item[1].num_long_axes)
    sizes = [
        f"{name} ({' × '.join(map(str, array.shape or [1]))})"
        if array.kind in ("numbers", "cells")
        else f"{name} ({array.kind})"
        for name, array in ranked
    ]
    return listing(sizes) or "nothing"


def _joined(parts: list[np.ndarray], shape: tuple[int, ...], where: str) -> np.ndarray:
    """The values in a cell or struct array: numbers in its shape, or vectors side by side."""
    if all(part.size <= 1 for part in parts):
        return np.reshape([part.item() if part.size else np.nan for part in parts], shape)
    shapes = {part.shape for part in parts}
    if len(shapes) == 1 and max(shape) == len(parts) and max(parts[0].shape) == parts[0].size:
        return np.vstack(parts) if parts[0].shape[0] == 1 else np.hstack(parts)
    raise InputError(f"the elements of {where} are neither numbers nor vectors of one length")


def _values(node: Node, names: Sequence[str], where: str) -> np.ndarray:
    """Follow the names down from a node, and into each element of a cell or struct array."""
    if not isinstance(node, Array):
        if not names:
            raise InputError(
                f"{where} is a struct; name one of its fields: {_describe(_survey(node))}"
            )
        fields = list(node)
        name = fields[find_name(names[0], fields, f"field of {where}" if where else "variable")]
        return _values(node[name], names[1:], f"{where}.{name}".lstrip("."))
    if node.kind == "cells":
        parts, size = [], 0
        for element in node.read().flat:
            parts.append(_values(element, names, where))
            check_cells(size := size + parts[-1].size)
        return parts[0] if len(parts) == 1 else _joined(parts, node.shape, where)
    if node.kind == "object":
        raise InputError(
            f"{where or 'the array'} is an object, such as a MATLAB table or a pickled array, and "
            "objects are never loaded; save it as a matrix of numbers or as CSV"
        )
    if 0 in node.shape:
        return np.empty((0, 0))
    if names or node.kind == "text":
        lack = f"has no field {names[0]!r}" if names else "holds text, not numbers"
        raise InputError(f"{where or 'the array'} {lack}")
    return node.read()


def _only_candidate(arrays: Mapping[str, Array], num_axes: int) -> str:
    """The one variable that could hold the values."""
    numeric = [
        name
        for name, array in arrays.items()
        if array.kind != "text" and 0 not in array.shape and not _is_label(name.split(".")[-1])
    ]
    large = [
        name
        for name in numeric
        if arrays[name].num_long_axes >= num_axes and arrays[name].kind == "numbers"
    ]
    for candidates in (numeric, large):
        if len(candidates) == 1:
            return candidates[0]
    raise InputError(
        f"choose a variable with variable= (--variable); the file holds {_describe(arrays)}"
    )


def _is_label(name: str) -> bool:
    return names_subjects(name) or names_models(name)


def _labels(array: Array, may_be_numbers: bool) -> tuple[str, ...]:
    """The labels in a list of text, or none if the variable is something else."""
    if array.kind == "text" or (array.kind == "numbers" and may_be_numbers):
        return labels(array.read().ravel().tolist())
    elements = array.read().ravel() if array.kind == "cells" else ()
    found = [_labels(e, may_be_numbers) if isinstance(e, Array) else () for e in elements]
    return tuple(itertools.chain(*found)) if all(len(each) == 1 for each in found) else ()


def _labels_beside(
    arrays: Mapping[str, Array], variable: str, shape: tuple[int, ...]
) -> dict[str, tuple[int, tuple[str, ...]]]:
    """The variables beside or above the table that label one of its axes, with that axis."""
    found = {}
    for path, array in arrays.items():
        parent, _, name = path.rpartition(".")
        is_near = path != variable and (not parent or variable.startswith(f"{parent}."))
        if is_near and _is_label(name) and len(names := _labels(array, names_subjects(name))) > 1:
            axis = int(names_models(name))
            if len(names) == shape[axis]:
                found[path] = axis, names
            elif len(names) == shape[1 - axis] and min(shape) > 1:
                raise InputError(
                    f"{path} has {len(names)} labels, but the table would have {shape[0]} subjects "
                    f"and {shape[1]} models; add or remove transpose=True (--transpose)"
                )
    return found


def as_matrix(values: np.ndarray, transpose: bool) -> np.ndarray:
    """The values with two axes. A vector is one column."""
    if 0 in values.shape:
        raise InputError("there are no values")
    values = values if values.ndim == 2 else values.squeeze()
    if values.ndim > 2:
        raise InputError(
            f"the array has shape {values.shape}, but must be a table with a row for each subject "
            "and a column for each model"
        )
    values = values if values.ndim == 2 else values.reshape(-1, 1)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    return values.T if transpose else values


def _full_name(tree: Mapping[str, Node], variable: str) -> list[str]:
    """The parts of a dotted path, which may leave out the name of the file's only struct."""
    if variable in tree:
        return [variable]
    names = variable.split(".")
    structs = [name for name in tree if not isinstance(tree[name], Array)]
    is_at_top = names[0].casefold() in map(str.casefold, tree)
    return [*structs, *names] if len(structs) == 1 and not is_at_top else names


def from_variables(tree: Mapping[str, Any], request: Request, num_axes: int) -> Sheet:
    """The table in a file's variables. Unless one is named, it has `num_axes` long axes."""
    arrays = _survey(tree)
    of_spm = [path for path in _SPM_VARIABLES if path in arrays]
    if "GCM" in arrays and arrays["GCM"].kind == "cells":
        of_spm.append("GCM.F")
    chosen = request.variable or next(iter(of_spm), None) or _only_candidate(arrays, num_axes)
    names = _full_name(tree, chosen)
    variable = ".".join(names)
    values = _values(tree, names, "")
    if values.dtype.names:
        sheet = Sheet(pd.DataFrame(values.ravel()))
        return transposed(sheet) if request.transpose else sheet

    values = as_matrix(values, request.transpose)
    if num_axes < 2 and len(values) == 1:
        values = values.T
    beside = _labels_beside(arrays, variable, values.shape)
    by_axis = dict(beside.values())
    frame = labelled(values, by_axis.get(0, ()), by_axis.get(1, ()))
    if variable in of_spm:
        return Sheet(frame, metric="log-evidence")
    is_alone = request.variable or set(arrays) <= {variable, *beside}
    return Sheet(frame, left_out=() if is_alone else (f"every variable but {variable}",))
