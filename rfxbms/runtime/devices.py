"""The devices, threads and precision that kernels run with."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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
    with ThreadPoolExecutor(_num_threads()) as pool:
        # Reading the results raises a task's error, and cancels the rest on an interrupt.
        for _ in pool.map(in_context, tasks):
            pass
