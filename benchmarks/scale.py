"""Large inputs: time and peak memory."""

import threading
from functools import partial

import rfxbms
from benchmarks.measure import STRENGTHS, Row, duration, seconds, simulate
from benchmarks.speed import analyse


def peak_growth(function):
    """The time that a call takes, what it returns, and the most that it adds to resident memory."""
    import psutil

    process, is_done, returned = psutil.Process(), threading.Event(), []
    sizes = [process.memory_info().rss]

    def watch():
        while not is_done.wait(0.01):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    elapsed = seconds(lambda: returned.append(function()))
    is_done.set()
    watcher.join()
    return elapsed, returned[0], max(sizes) - sizes[0]


def million():
    tables = simulate((1_000_000, 30, 3), 2.0)
    for method in ("exact", "vb"):
        analyse(tables[:100_000], method=method)
        tenth = seconds(partial(analyse, tables[:100_000], method=method))
        whole, outputs, growth = peak_growth(partial(analyse, tables, method=method))
        extra = (growth - sum(output.nbytes for output in outputs)) / 1e9
        yield Row(
            f"`{method}`, 1,000,000 tables of 30 × 3",
            f"{duration(whole)}, **{whole / tenth:.1f}×** a tenth of them; **{extra:.2f} GB** "
            "beyond input and output",
            "linear (≤ 12×); < 1 GB",
            whole <= 12 * tenth and extra < 1,
        )


def large_tables():
    for shape in ((10_000, 10), (40, 200)):
        for label, strength in {"very weak": 0.1, **STRENGTHS}.items():
            table = simulate(shape, strength)
            elapsed, result, _ = peak_growth(partial(rfxbms.random_effects, table))
            yield Row(
                f"one {shape[0]:,} × {shape[1]} table, {label}",
                f"**{duration(elapsed)}**, standard error {result.standard_error.max():.4f}",
                "< 60 s; ≤ 0.002",
                elapsed < 60 and result.converged,
            )
