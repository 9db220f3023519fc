"""The devices, threads and precision that kernels run with."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax

Task = TypeVar("Task")


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Compute in float64 in this thread, at once, even inside a function that a caller traces."""
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), jax.core.eval_context():
        yield


def devices() -> tuple[Any, ...]:
    """The local devices, or the one that the caller has made JAX's default."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return tuple(jax.local_devices(backend=chosen))
    return (chosen,)


def on_cpu() -> bool:
    """Whether kernels run on a CPU, which wants small chunks where an accelerator wants large."""
    return bool(devices()[0].platform == "cpu")


def _num_threads() -> int:
    if len(devices()) > 1 or not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(num_threads: int) -> ThreadPoolExecutor:
    """New threads for each job would each keep their freed memory from the others."""
    return ThreadPoolExecutor(num_threads, "rfxbms")


def run_tasks(work: Callable[[Task], None], tasks: Sequence[Task]) -> None:
    """Do the tasks on every core: XLA keeps a loop over small chunks on one."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]

    def in_context(task: Task) -> None:
        with float64(), jax.default_device(chosen):
            work(task)

    if len(tasks) <= 1:
        for task in tasks:
            in_context(task)
        return
    futures = [_pool(_num_threads()).submit(in_context, task) for task in tasks]
    try:
        for future in futures:
            future.result()
    finally:
        # After an error or an interrupt, no task may go on in the background.
        wait([future for future in futures if not future.cancel()])
