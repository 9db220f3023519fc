"""Where the values of an image lie: on a grid of voxels, or on the vertices of a surface.

A position counts voxels in the order of a NIfTI file, with the first axis running fastest.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import nibabel as nib
import numpy as np

# In millimetres. A header keeps its affine in float32, or as a quaternion that loses more.
_AFFINE_TOLERANCE = 1e-3

_LONGEST_NIFTI1_AXIS = 2**15 - 1
_SPATIAL_FIELDS = (
    "qform_code sform_code quatern_b quatern_c quatern_d qoffset_x qoffset_y qoffset_z "
    "srow_x srow_y srow_z"
)
STRUCTURE = "AnatomicalStructurePrimary"


@dataclasses.dataclass(frozen=True, eq=False)
class Space(abc.ABC):
    """What the images of a study share."""

    suffix: ClassVar[str]
    point: ClassVar[str]
    points: ClassVar[str]

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of voxels or vertices."""
        return math.prod(self.shape)

    def counted(self, count: int) -> str:
        """Such as "1 voxel" or "1,200 vertices"."""
        return f"{count:,} {self.point if count == 1 else self.points}"

    def unmask(self, values: np.ndarray, positions: np.ndarray, outside: float) -> np.ndarray:
        """From (..., positions) to (*shape, ...), in the same type."""
        whole = np.full((*values.shape[:-1], self.size), outside, values.dtype)
        whole[..., positions] = values
        return whole.T.reshape(*self.shape, *values.shape[:-1], order="F")

    def difference(self, usual: "Space") -> str:
        """How this space differs from the usual one, or nothing."""
        if self.shape != usual.shape:
            return f"its shape is {self.shape}, not {usual.shape}"
        return self._other_difference(usual)

    @abc.abstractmethod
    def _other_difference(self, usual: Any) -> str: ...

    @abc.abstractmethod
    def image(self, values: np.ndarray) -> Any:
        """A nibabel image of values that have this shape."""

    @abc.abstractmethod
    def clusters(self, is_inside: np.ndarray) -> np.ndarray:
        """A number for each position, which marked ones share if they are connected."""


@dataclasses.dataclass(frozen=True, eq=False)
class Grid(Space):
    """The voxels of a NIfTI or Analyze image."""

    suffix, point, points = ".nii.gz", "voxel", "voxels"

    affine: np.ndarray
    header: Any

    def _other_difference(self, usual: "Grid") -> str:
        if np.abs(self.affine - usual.affine).max() <= _AFFINE_TOLERANCE:
            return ""
        mine, theirs = (grid.affine[:3].round(4).tolist() for grid in (self, usual))
        return f"its affine is {mine}, not {theirs}"

    def image(self, values: np.ndarray) -> Any:
        kind = nib.Nifti1Image if max(self.shape) <= _LONGEST_NIFTI1_AXIS else nib.Nifti2Image
        if not isinstance(self.header, nib.Nifti1Header):
            return kind(values, self.affine)
        # The rest of the input's header, such as its scaling and intent, is not true of a result.
        header = kind.header_class()
        header.set_data_shape(self.shape)
        header.set_data_dtype(values.dtype)
        for field in _SPATIAL_FIELDS.split():
            header[field] = self.header[field]
        header["pixdim"][:4] = self.header["pixdim"][:4]
        header["xyzt_units"] = self.header["xyzt_units"] % 8  # the higher bits are for time
        return kind(values, self.affine, header)

    def clusters(self, is_inside: np.ndarray) -> np.ndarray:
        from scipy import ndimage

        return np.asarray(ndimage.label(is_inside.reshape(self.shape[::-1]))[0].ravel())


@dataclasses.dataclass(frozen=True, eq=False)
class Surface(Space):
    """The vertices of a GIFTI image. Their coordinates and triangles come from a mesh."""

    suffix, point, points = ".func.gii", "vertex", "vertices"

    structure: str
    coordinates: Any = None
    triangles: Any = None

    def _other_difference(self, usual: "Surface") -> str:
        if len({self.structure, usual.structure} - {""}) < 2:
            return ""
        return f"it is of {self.structure!r}, not {usual.structure!r}"

    def image(self, values: np.ndarray) -> Any:
        # GIFTI has no float64.
        array = nib.gifti.GiftiDataArray(values.astype(np.float32))
        meta = nib.gifti.GiftiMetaData({STRUCTURE: self.structure} if self.structure else {})
        return nib.GiftiImage(meta=meta, darrays=[array])

    def clusters(self, is_inside: np.ndarray) -> np.ndarray:
        from scipy.sparse import coo_array, csgraph

        edges = np.stack([self.triangles.ravel(), np.roll(self.triangles, 1, axis=1).ravel()])
        edges = edges[:, is_inside[edges].all(axis=0)]
        graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), (self.size, self.size))
        return np.asarray(csgraph.connected_components(graph, directed=False)[1])
