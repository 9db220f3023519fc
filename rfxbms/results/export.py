"""A random-effects result as ArviZ data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rfxbms.core.likelihood import attribute
from rfxbms.core.sampling import categorical_draws, random_key
from rfxbms.engines.solution import Solution, draw_log_frequencies
from rfxbms.runtime.batching import map_rows


def _subjects_given_r(log_r: Array, seeds: Array, table: Array) -> tuple[Array, Array]:
    """For each draw, every subject's model and log likelihood."""
    models = categorical_draws(random_key(seeds[0]), attribute(table, log_r))
    return models.astype(jnp.int16), jax.nn.logsumexp(table + log_r[:, None], axis=-1)


def _draw_subjects(rng: np.random.Generator, log_r: np.ndarray, table: np.ndarray) -> list[Any]:
    rows = log_r.reshape(-1, table.shape[1])
    seeds = rng.integers(2**63, size=len(rows))
    parts = map_rows(_subjects_given_r, (rows, seeds), table, values_per_row=table.size)
    return [part.reshape(*log_r.shape[:-1], -1) for part in parts]


def arviz_groups(solution: Solution, num_draws: int, seed: int) -> dict[str, dict[str, np.ndarray]]:
    """The arrays of each group, for a single table."""
    rng, table = np.random.default_rng(seed), solution.tables[0]
    log_r, statistics = solution.chains(rng, num_draws)
    m, log_likelihood = _draw_subjects(rng, log_r, table)
    prior_log_r = draw_log_frequencies(rng, np.broadcast_to(solution.prior, (1, *log_r.shape[1:])))
    prior_m, _ = _draw_subjects(rng, prior_log_r, np.zeros_like(table))
    log_joint = log_likelihood.sum(axis=-1) + log_r @ (solution.prior - 1)
    return {
        "posterior": {"r": np.exp(log_r), "m": m},
        "prior": {"r": np.exp(prior_log_r), "m": prior_m},
        "sample_stats": {
            "lp": log_joint,
            "diverging": np.zeros(log_joint.shape, bool),
            **statistics,
        },
        "log_likelihood": {"evidence": log_likelihood},
        "constant_data": {"log_evidence": table.copy(), "prior_count": solution.prior.copy()},
    }
