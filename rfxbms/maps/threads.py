"""Read or write files on every core. zlib and NumPy let other threads run while they work."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

# A thread holds a few copies of one image, and all threads together may hold so much.
_BYTES_PER_VOXEL = 16
_MOST_BYTES = 300_000_000


@contextlib.contextmanager
def file_threads(num_voxels: int = 1) -> Iterator[ThreadPoolExecutor]:
    """A pool for images of this size. An error or an interrupt cancels the work that waits."""
    fit = max(_MOST_BYTES // (_BYTES_PER_VOXEL * num_voxels), 1)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, fit))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
