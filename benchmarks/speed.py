"""Warm times through the public functions, validation included, beside the peers."""

from functools import partial

import numpy as np

import rfxbms
from benchmarks import peers
from benchmarks.measure import STRENGTHS, first_and_warm, per_item, simulate, speedup

BATCH = 100_000
PEER_SAMPLE = 100


def analyse(tables, **settings):
    """What groupBMC's result holds, but for the attributions."""
    result = rfxbms.random_effects(tables, **settings)
    return result.expected_frequency, result.protected_exceedance_probability, result.omnibus_risk


def exceedance():
    for num_models in (3, 10):
        alpha = 1 + 30 * np.random.default_rng(0).dirichlet(np.ones(num_models), BATCH)
        first, warm = first_and_warm(partial(rfxbms.exceedance_probability, alpha))
        work = f"EP, a row of {BATCH:,}, K = {num_models}"
        theirs = per_item(peers.groupbmc_exceedance, alpha[:PEER_SAMPLE])
        yield speedup(work, warm / BATCH, theirs, "groupBMC", 1500, first)
        theirs = per_item(peers.scipy_exceedance, np.split(alpha[:10_000], 10)) / 1000
        yield speedup(work, warm / BATCH, theirs, "SciPy", 20)


def batches():
    for method, num_models, target in (("vb", 3, 500), ("vb", 10, 500), ("exact", 3, 100)):
        for label, strength in STRENGTHS.items():
            tables = simulate((BATCH, 30, num_models), strength)
            first, warm = first_and_warm(partial(analyse, tables, method=method))
            theirs = per_item(peers.groupbmc_fit, tables[:PEER_SAMPLE])
            work = f"`{method}`, a table of {BATCH:,}, 30 × {num_models}, {label}"
            yield speedup(work, warm / BATCH, theirs, "groupBMC", target, first)


def single():
    for label, strength in STRENGTHS.items():
        tables = simulate((PEER_SAMPLE, 30, 3), strength)
        first, _ = first_and_warm(partial(analyse, tables[0]))
        ours, theirs = per_item(analyse, tables), per_item(peers.groupbmc_fit, tables)
        yield speedup(f"one 30 × 3 table, {label}", ours, theirs, "groupBMC", 5, first)
    for label, strength in STRENGTHS.items():
        tables = simulate((10, 19, 16), strength)
        first, _ = first_and_warm(partial(analyse, tables[0]), repeats=1)
        alpha = rfxbms.random_effects(tables, method="vb").alpha
        theirs = per_item(partial(peers.numpy_exceedance, num_draws=10**6), alpha)
        ours = per_item(analyse, tables)
        yield speedup(f"one 19 × 16 table, {label}", ours, theirs, "10^6 NumPy draws", 1, first)
