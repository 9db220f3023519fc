"""Hold the masked voxels of every volume in their stored type, and widen a few at a time.

Each file is unpacked once. The exception is a large study with no mask, where what is worth
keeping is not known until the last file is read: what does not fit an allowance is read again.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rfxbms.errors import InputError
from rfxbms.maps.images import Image, Scaling
from rfxbms.maps.study import Study, raise_faults
from rfxbms.maps.survey import Coverage, Survey, as_log_evidence, mark
from rfxbms.maps.threads import file_threads
from rfxbms.runtime.progress import progress_bar

# Memory for voxels that may yet turn out to be outside.
_ALLOWANCE_BYTES = 400_000_000


class _Volume(NamedTuple):
    subject: int
    model: int
    scaling: Scaling
    stored: np.ndarray


class Stack(NamedTuple):
    """The tables of the voxels that are analysed."""

    volumes: list[_Volume]
    table_shape: tuple[int, int]
    metric: str
    positions: np.ndarray  # of the voxels, in the image
    surveyed: np.ndarray  # of the voxels, in the coverage
    coverage: Coverage

    def is_absent(self, voxels: np.ndarray) -> np.ndarray:
        """Whether each subject is missing at some of the voxels, (N, voxels)."""
        byte, bit = np.divmod(self.surveyed[voxels], 8)
        return np.asarray(self.coverage.is_absent[:, byte] & (128 >> bit).astype(np.uint8) > 0)

    def log_evidence(self, voxels: np.ndarray) -> np.ndarray:
        """(N, K, voxels) in float64, with runs added up, and NaN for a missing subject."""
        block = np.zeros((*self.table_shape, len(voxels)))
        # Infinities of both signs meet only in the runs of a subject who is left out.
        with np.errstate(invalid="ignore"):
            for subject, model, scaling, stored in self.volumes:
                taken = stored.take(voxels)
                values = scaling.widen(taken)
                if scaling.intercept:
                    values[taken == scaling.zero(taken.dtype)] = 0
                block[subject, model] += as_log_evidence(values, self.metric)
        if (is_absent := self.is_absent(voxels)).any():
            np.copyto(block, np.nan, where=is_absent[:, None])
        return block


def _for_each(study: Study, numbers: Sequence[int], work: Callable[[int], None]) -> None:
    """Work on some of the study's images on every core, and report all their faults together."""

    def attempt(number: int) -> str:
        try:
            work(number)
        except InputError as error:
            return f"{study.images[number][1][0].entry}: {error}"
        finally:
            advance(1)
        return ""

    with progress_bar("reading", len(numbers)) as advance, file_threads(study.space.size) as pool:
        raise_faults(list(filter(None, pool.map(attempt, numbers))))


def _masked(image: Image, positions: np.ndarray | None) -> Iterator[np.ndarray]:
    for stored in image.volumes():
        yield stored if positions is None else stored.take(positions)


def _at_used(
    has_value: np.ndarray, values: np.ndarray, is_used: np.ndarray, scaling: Scaling
) -> np.ndarray:
    """A volume at the used voxels, from its values that are neither NaN nor zero."""
    has_value = np.unpackbits(has_value, count=len(is_used)).view(bool)
    if np.array_equal(has_value, is_used):
        return values
    stored = np.empty(np.count_nonzero(is_used), values.dtype)
    # A NaN becomes a zero too, which does no harm: the survey has marked its subject as missing.
    if (is_gap := ~has_value[is_used]).any():
        stored[is_gap] = scaling.zero(values.dtype)
    stored[~is_gap] = values[is_used[has_value]]
    return stored


def read_stack(study: Study, metric: str, missing: str) -> Stack:
    """Read every image, and keep the voxels that can be analysed."""
    num_surveyed = study.space.size if study.mask is None else len(study.mask)
    survey = Survey(study.subjects, len(study.models), num_surveyed)
    # With a mask, or where one subject is enough for a voxel, all that is kept is wanted.
    room = _ALLOWANCE_BYTES if study.mask is None and missing != "drop" else math.inf
    kept: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    lock = threading.Lock()

    def read_first(number: int) -> None:
        nonlocal room
        (image, uses), parts = study.images[number], []
        for offset, stored in enumerate(_masked(image, study.mask)):
            marks, values = mark(stored, image.scaling, metric)
            for use in uses:
                survey.add(use.first_subject + offset, use.model, marks)
            with lock:
                room -= marks.value.nbytes + values.nbytes
                if room >= 0:
                    parts.append((marks.value, values))
        if len(parts) == image.num_volumes:
            kept[number] = parts

    numbers = range(len(study.images))
    _for_each(study, numbers, read_first)
    coverage = survey.coverage(missing)
    surveyed = np.flatnonzero(coverage.is_used)
    positions = surveyed if study.mask is None else study.mask[surveyed]
    masked: dict[int, list[np.ndarray]] = {}

    def read_used(number: int) -> None:
        image, _ = study.images[number]
        if number in kept:
            parts = kept.pop(number)
            masked[number] = [_at_used(*part, coverage.is_used, image.scaling) for part in parts]
        else:
            masked[number] = list(_masked(image, positions))

    _for_each(study, numbers, read_used)
    volumes = [
        _Volume(use.first_subject + offset, use.model, image.scaling, stored)
        for number, (image, uses) in enumerate(study.images)
        for offset, stored in enumerate(masked[number])
        for use in uses
    ]
    table_shape = len(study.subjects), len(study.models)
    return Stack(volumes, table_shape, metric, positions, surveyed, coverage)
