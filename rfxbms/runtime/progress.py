"""A progress bar, shown on a terminal once a job has run for a second."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_DELAY_SECONDS = 1.0

# A job that is part of another shows no bar of its own.
_showing = threading.Lock()


@contextlib.contextmanager
def progress_bar(description: str, total: float) -> Iterator[Callable[[float], object]]:
    """Yield a function that takes the amount of work just done."""
    if not (sys.stderr and sys.stderr.isatty() and _showing.acquire(blocking=False)):
        yield lambda _: None
        return
    try:
        from tqdm import tqdm

        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} done, {remaining} left"
        with tqdm(
            desc=description,
            total=total,
            delay=_DELAY_SECONDS,
            leave=False,
            miniters=0,
            bar_format=layout,
        ) as bar:
            yield lambda done: bar.update(min(done, total - bar.n))
    finally:
        _showing.release()
