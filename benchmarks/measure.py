"""Timing, simulated studies, and the rows of the report."""

import time
from typing import NamedTuple

import numpy as np

# How far the true model stands out, and the noise, both in nats.
STRENGTHS = {"weak": 0.5, "strong": 5.0}


class Row(NamedTuple):
    work: str
    measured: str
    target: str = ""
    is_met: bool | None = None

    def __str__(self):
        verdict = {True: "met", False: "MISSED", None: ""}[self.is_met]
        return f"| {self.work} | {self.measured} | {self.target} | {verdict} |"


def simulate(shape, strength, seed=0):
    """Tables (..., N, K), each from a population with frequencies drawn from Dir(1, ..., 1)."""
    rng = np.random.default_rng(seed)
    *batch, num_subjects, num_models = shape
    thresholds = rng.dirichlet(np.ones(num_models), (*batch, 1)).cumsum(axis=-1)[..., :-1]
    truth = (rng.random((*batch, num_subjects, 1)) > thresholds).sum(axis=-1, keepdims=True)
    tables = rng.normal(-300, strength, shape)
    tables += np.float32(strength) * (truth == np.arange(num_models))
    return tables


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def first_and_warm(function, repeats=5):
    """The time of the first call, and the median of the next few."""
    return seconds(function), float(np.median([seconds(function) for _ in range(repeats)]))


def per_item(function, items):
    """The mean time of a peer that takes one item at a time."""
    function(items[0])
    return seconds(lambda: [function(item) for item in items]) / len(items)


def duration(value):
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{value:,.0f} s" if value >= 1000 else f"{value * scale:.3g} {unit}"


def speedup(work, ours, theirs, peer, target, first=None):
    ratio = theirs / ours
    shown = f"{ratio:,.0f}" if ratio >= 20 else f"{ratio:.1f}"
    start = f" (first call {duration(first)})" if first else ""
    measured = f"{duration(ours)}{start}; {peer} {duration(theirs)}: **{shown}×**"
    return Row(work, measured, *([f"≥ {target:,g}×", bool(ratio >= target)] if target else []))
