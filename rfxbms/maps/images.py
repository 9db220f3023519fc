"""One image: its header first, and later its volumes, in the type that they are stored in."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener
from nibabel.volumeutils import array_from_file

from rfxbms.errors import InputError
from rfxbms.maps.catalogue import is_path
from rfxbms.maps.spaces import STRUCTURE, Grid, Space, Surface

# A cube of 512 voxels a side, which holds a head at 0.5 mm.
MAX_VOXELS = 2**27

_KINDS = "a NIfTI, Analyze or GIFTI image"


class Scaling(NamedTuple):
    """How a file's stored numbers stand for values."""

    slope: float = 1.0
    intercept: float = 0.0

    def widen(self, stored: np.ndarray) -> np.ndarray:
        """The values, worked out in float64."""
        values = stored.astype(np.float64)
        return values if self == (1, 0) else values * self.slope + self.intercept

    def zero(self, dtype: np.dtype) -> float:
        """The stored number that stands for 0. With an intercept, integers only come near it."""
        exact = -self.intercept / self.slope
        return exact if dtype.kind == "f" else round(exact)


@contextlib.contextmanager
def _as_input_error() -> Iterator[None]:
    """nibabel, gzip and the XML parser raise errors of every type on a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None)
        details = " ".join(str(error).split())
        raise InputError(reason or f"it is damaged, or is not {_KINDS} ({details})") from error


class Image(NamedTuple):
    """An image whose header is fit to use."""

    space: Space
    num_volumes: int
    scaling: Scaling
    data: Any  # an array, or nibabel's proxy for one in a file
    files: tuple[Path, ...]

    def volumes(self) -> Iterator[np.ndarray]:
        """Each volume as a flat array. A compressed file is unpacked once, a volume at a time."""
        data, size = self.data, self.space.size
        with _as_input_error():
            if not isinstance(data, ArrayProxy):
                stack = data.reshape(*self.space.shape, -1, order="F")
                yield from (stack[..., k].ravel(order="F") for k in range(self.num_volumes))
                return
            with ImageOpener(data.file_like) as stream:
                for volume in range(self.num_volumes):
                    offset = data.offset + volume * size * data.dtype.itemsize
                    yield array_from_file((size,), data.dtype, stream.fobj, offset, mmap=False)
                stream.read(1)  # gzip verifies its checksum only at the end


def _load(source: Any) -> Any:
    if not is_path(source):
        return source
    path = os.path.expanduser(source)  # noqa: PTH111
    if not Path(path).is_file():
        raise InputError("there is no such file")
    return nib.load(path)


def _files(image: Any) -> tuple[Path, ...]:
    names = (holder.filename for holder in image.file_map.values())
    return tuple(Path(name).resolve() for name in names if name)


def _surface_of(image: Any) -> Surface:
    metas = [image.meta, *(array.meta for array in image.darrays)]
    structure = next((meta[STRUCTURE] for meta in metas if STRUCTURE in meta), "")
    return Surface((len(image.darrays[0].data),), structure)


def _from_gifti(image: Any) -> Image:
    if not image.darrays or image.get_arrays_from_intent("pointset"):
        raise InputError("it holds no values; a surface's geometry goes in mesh= (--mesh)")
    data = np.column_stack([array.data for array in image.darrays])
    return Image(_surface_of(image), data.shape[1], Scaling(), data, _files(image))


def _from_volumes(image: Any) -> Image:
    data, shape = image.dataobj, tuple(map(int, image.shape))
    if sum(size > 1 for size in shape[3:]) > 1:
        raise InputError(f"its shape is {shape}, but it may have only one axis of subjects")
    affine = image.header.get_best_affine() if image.affine is None else image.affine
    if not np.isfinite(affine).all() or not np.linalg.det(affine):
        raise InputError(f"its affine, {affine[:3].tolist()}, cannot be inverted")
    grid = Grid((*shape, 1, 1)[:3], affine, image.header)
    is_stored = isinstance(data, ArrayProxy)
    scaling = Scaling(float(data.slope), float(data.inter)) if is_stored else Scaling()
    if is_stored and is_path(data.file_like) and not Path(data.file_like).is_file():
        raise InputError(f"there is no such file as {data.file_like}, which holds its data")
    data = data if is_stored else np.asarray(data)
    return Image(grid, math.prod(shape[3:]), scaling, data, _files(image))


def open_image(source: Any) -> Image:
    """Check the header of a file or a nibabel image. GIFTI has none apart from its data."""
    with _as_input_error():
        loaded = _load(source)
        if not isinstance(loaded, nib.GiftiImage | nib.AnalyzeImage):
            raise InputError(f"it is not {_KINDS}")
        image = (_from_gifti if isinstance(loaded, nib.GiftiImage) else _from_volumes)(loaded)
    if image.data.dtype.kind == "c":
        raise InputError("it holds complex values; a fit that gives one has failed")
    if image.data.dtype.kind not in "buif":
        raise InputError(f"it holds values of type {image.data.dtype}, not numbers")
    if min(image.data.shape) < 1 or image.space.size > MAX_VOXELS:
        raise InputError(
            f"its shape is {image.data.shape}, but it must have from 1 to {MAX_VOXELS:,} voxels"
        )
    return image


def open_mesh(source: Any) -> Surface:
    """The geometry of a surface, from a GIFTI file or image."""
    with _as_input_error():
        image = _load(source)
        parts: list[Any] = [
            image.get_arrays_from_intent(intent) if isinstance(image, nib.GiftiImage) else []
            for intent in ("pointset", "triangle")
        ]
        if not all(part and part[0].data.shape[1:] == (3,) for part in parts):
            raise InputError("it is not a GIFTI surface with coordinates and triangles")
        coordinates, triangles = (part[0].data for part in parts)
        is_vertex = (triangles >= 0) & (triangles < len(coordinates))
        if not (triangles.size and is_vertex.all() and np.isfinite(coordinates).all()):
            raise InputError("its triangles refer to vertices that have no coordinates")
    structure = _surface_of(image).structure
    return Surface((len(coordinates),), structure, coordinates, triangles.astype(int))
