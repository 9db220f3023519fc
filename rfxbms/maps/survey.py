"""Find the voxels at which each subject can be used, from one volume at a time.

Marks are packed eight to a byte, since there is one for each subject and voxel of the whole image.
"""

import collections
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rfxbms.errors import InputError, listing
from rfxbms.evidence.table import Evidence
from rfxbms.io.metrics import to_log_evidence
from rfxbms.maps.images import Scaling

# Why a voxel is left out. It counts under the first reason that holds for some subject.
REASONS = {
    "outside_mask": "outside the mask",
    "nan": "NaN",
    "zero": "zero for every model",
    "infinite": "a log evidence of +inf",
    "impossible": "a log evidence of -inf for every model",
}


def as_log_evidence(values: np.ndarray, metric: str) -> np.ndarray:
    """Convert float64 values of any shape. They are not copied if they need no converting."""
    if metric == "log-evidence":
        return values
    return to_log_evidence(Evidence(values[..., None, None]), metric).values[..., 0, 0]


def _count(packed: np.ndarray) -> int:
    return int(np.bitwise_count(packed).sum())


class Marks(NamedTuple):
    """What one volume holds at each voxel. The infinities are None if it has none."""

    value: np.ndarray  # neither NaN nor zero
    nan: np.ndarray
    highest: np.ndarray | None
    lowest: np.ndarray | None


def mark(stored: np.ndarray, scaling: Scaling, metric: str) -> tuple[Marks, np.ndarray]:
    """The marks of a volume, and those of its stored numbers that are neither NaN nor zero."""
    is_nan = np.isnan(stored)
    has_value = (stored != scaling.zero(stored.dtype)) & ~is_nan
    values = stored[has_value]
    extremes = scaling.widen(np.array([values.min(), values.max()]) if len(values) else values)
    if metric == "weights" and (extremes < 0).any():
        raise InputError(f"weights cannot be negative, but go down to {extremes.min():g}")
    highest = lowest = None
    if metric == "weights" or np.isinf(extremes).any():
        log_evidence = as_log_evidence(np.where(has_value, scaling.widen(stored), 0), metric)
        highest, lowest = (np.packbits(log_evidence == limit) for limit in (np.inf, -np.inf))
    return Marks(np.packbits(has_value), np.packbits(is_nan), highest, lowest), values


class Coverage(NamedTuple):
    """The voxels that can be analysed, and why the others cannot."""

    is_used: np.ndarray  # for each voxel that was surveyed
    is_absent: np.ndarray  # (N, voxels that were surveyed), packed
    left_out: dict[str, int]
    num_partly_zero: int  # used voxels at which a subject has zero for only some models


class Survey:
    """The marks of all volumes, gathered by subject from any thread."""

    def __init__(self, subjects: tuple[str, ...], num_models: int, num_voxels: int) -> None:
        self._subjects, self._num_models, self._num_voxels = subjects, num_models, num_voxels
        self._all = np.packbits(np.ones(num_voxels, bool))
        self._value, self._zero, self._nan, self._highest = np.zeros(
            (4, len(subjects), len(self._all)), np.uint8
        )
        self._lowest: dict[int, dict[int, np.ndarray]] = collections.defaultdict(dict)
        self._lock = threading.Lock()

    def add(self, subject: int, model: int, marks: Marks) -> None:
        """Take in one run of one subject and model."""
        with self._lock:
            self._value[subject] |= marks.value
            self._zero[subject] |= ~marks.value
            self._nan[subject] |= marks.nan
            if marks.highest is not None and marks.lowest is not None:
                self._highest[subject] |= marks.highest
                self._lowest[subject][model] = self._lowest[subject].get(model, 0) | marks.lowest

    def coverage(self, missing: str) -> Coverage:
        """Use the voxels that have every subject, or with "drop", those that have any."""
        impossible = np.zeros(self._nan.shape, np.uint8)
        for subject, lowest in self._lowest.items():
            if len(lowest) == self._num_models:
                impossible[subject] = np.bitwise_and.reduce(list(lowest.values()))
        faults = {
            "nan": self._nan,
            "zero": ~self._value,
            "infinite": self._highest,
            "impossible": impossible,
        }
        is_absent = self._nan | faults["zero"] | self._highest | impossible
        combine = np.bitwise_and if missing == "drop" else np.bitwise_or
        used = ~combine.reduce(is_absent) & self._all
        left_out, unexplained = {}, ~used & self._all
        for reason, marks in faults.items():
            explained = unexplained & np.bitwise_or.reduce(marks)
            left_out[reason], unexplained = _count(explained), unexplained & ~explained
        if not used.any():
            raise InputError(self._why_none_is_left(is_absent, left_out))
        return Coverage(
            np.unpackbits(used, count=self._num_voxels).view(bool),
            is_absent,
            left_out,
            _count(np.bitwise_or.reduce(self._zero & ~is_absent) & used),
        )

    def _why_none_is_left(self, is_absent: np.ndarray, left_out: dict[str, int]) -> str:
        sizes = [_count(~marks & self._all) for marks in is_absent]
        fewest = [
            f"{self._subjects[i]!r} has {sizes[i]:,}" for i in np.argsort(sizes, kind="stable")
        ]
        advice = '; missing="drop" (--missing drop) uses the subjects that each voxel has'
        return (
            f"no voxel is left ({describe_left_out(left_out)}). Of usable voxels, subject "
            f"{listing(fewest)}{advice if any(sizes) else ''}"
        )


def describe_left_out(left_out: Mapping[str, int]) -> str:
    """Such as "outside the mask: 1,200; NaN: 3"."""
    return "; ".join(f"{REASONS[reason]}: {count:,}" for reason, count in left_out.items() if count)
