"""Running sums of a sampler's draws, and the estimates and errors that follow from them.

The chains are independent, so an estimate's standard error is the spread of the chains' own
estimates over √chains, however slowly each one moves.

The evidence comes from bridge sampling (Meng & Wong 1996, Statistica Sinica 6:831). With weights
w = p(y | r) p(r) / q(r) and any pivot c,

    p(y) = E_q[c w / (w + c)] / E_posterior[c / (w + c)].

Both terms are bounded, unlike those of importance sampling, so their errors can be trusted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# Added to the variance of each watched quantity, so that one that hardly varies passes the checks.
_NEGLIGIBLE_VARIANCE = 0.1

# A region of probability 4 / draws can go unseen, and then adds nothing to the chains' spread.
# Two standard errors must cover it.
UNSEEN_DRAWS = 2.0

# Many short chains are reported as so many long ones.
NUM_GROUPS = 4


class Tally(NamedTuple):
    """Sums over the recorded draws, with the chains on the last axis."""

    length: Array  # draws in each chain
    exceedance: Array
    watched: Array  # the K counts, then the log likelihood
    watched_squares: Array  # summed over the chains too
    first_watched: Array  # the chains' mean at the first draw
    log_bridge: Array  # the numerator and the denominator
    attribution: Array  # summed over the chains too


def empty(num_subjects: int, num_models: int, num_compared: int, num_chains: int) -> Tally:
    """A tally of no draws."""
    return Tally(
        length=jnp.zeros(()),
        exceedance=jnp.zeros((num_compared, num_chains)),
        watched=jnp.zeros((num_models + 1, num_chains)),
        watched_squares=jnp.zeros(num_models + 1),
        first_watched=jnp.zeros(num_models + 1),
        log_bridge=jnp.zeros((2, num_chains)),
        attribution=jnp.zeros((num_subjects, num_models)),
    )


def bridge_terms(
    log_weights: Array, proposed_log_weights: Array, log_pivot: Array | float
) -> Array:
    """Both terms, the first over c, from weights (..., chains) and (..., proposals, chains)."""
    numerator = jax.nn.sigmoid(proposed_log_weights - log_pivot).mean(axis=-2)
    return jnp.stack([numerator, jax.nn.sigmoid(log_pivot - log_weights)], axis=-2)


def log_bridge(sums: Array, log_pivot: Array | float) -> Array:
    """The logarithms of each chain's sums of those terms, which can be added across pivots."""
    return jnp.log(sums + jnp.finfo(sums.dtype).tiny).at[0].add(log_pivot)


def merge(earlier: Tally, later: Tally) -> Tally:
    """The tally of two runs of draws, one after the other."""
    return jax.tree.map(jnp.add, earlier, later)._replace(
        first_watched=earlier.first_watched,
        log_bridge=jnp.logaddexp(earlier.log_bridge, later.log_bridge),
    )


def join(shards: Tally) -> Tally:
    """The tally of several sets of chains that ran side by side, from their stacked tallies."""
    return Tally(
        length=shards.length[0],
        exceedance=side_by_side(shards.exceedance),
        watched=side_by_side(shards.watched),
        watched_squares=shards.watched_squares.sum(axis=0),
        first_watched=shards.first_watched.mean(axis=0),
        log_bridge=side_by_side(shards.log_bridge),
        attribution=shards.attribution.sum(axis=0),
    )


def side_by_side(stacked: Array) -> Array:
    """From (sets, ..., chains) to (..., sets × chains)."""
    return jnp.moveaxis(stacked, 0, -2).reshape(*stacked.shape[1:-1], -1)


def _standard_error(per_chain: Array) -> Array:
    return per_chain.std(axis=-1, ddof=1) / per_chain.shape[-1] ** 0.5


def num_draws(tally: Tally) -> Array:
    """The draws of all chains together."""
    return tally.length * tally.watched.shape[-1]


def exceedance(tally: Tally, memory: Array) -> tuple[Array, Array]:
    """Each exceedance probability, and its standard error. `memory` draws count as one try."""
    per_chain = tally.exceedance / tally.length
    error = jnp.hypot(
        _standard_error(per_chain), jnp.minimum(UNSEEN_DRAWS * memory / num_draws(tally), 0.5)
    )
    return per_chain.mean(axis=-1), error


def log_evidence(log_bridge: Array) -> tuple[Array, Array]:
    """The log evidence, and its standard error by the delta method."""
    log_sums = jax.nn.logsumexp(log_bridge, axis=-1)
    relative = jnp.exp(log_bridge - log_sums[:, None]) * log_bridge.shape[-1]
    return log_sums[0] - log_sums[1], _standard_error(relative[0] - relative[1])


class Mixing(NamedTuple):
    """How well the chains move, by the worst of the watched quantities."""

    autocorrelation_time: Array  # in draws
    drift: Array  # of the chains' mean at the first draw from their whole mean, in standard errors
    r_hat: Array  # nested: between NUM_GROUPS groups of chains (Margossian et al. 2024)


def mixing(tally: Tally) -> Mixing:
    """Compare the spread between chains with that within them."""
    per_chain = tally.watched / tally.length
    mean = per_chain.mean(axis=-1)
    variance = tally.watched_squares / num_draws(tally) - mean**2 + _NEGLIGIBLE_VARIANCE
    autocorrelation_time = tally.length * per_chain.var(axis=-1, ddof=1) / variance
    drift = jnp.abs(tally.first_watched - mean) / jnp.sqrt(variance / per_chain.shape[-1])
    per_group = per_chain.reshape(len(mean), NUM_GROUPS, -1).mean(axis=-1)
    between = per_group.var(axis=-1, ddof=1) / (variance - per_group.var(axis=-1))
    return Mixing(autocorrelation_time.max(), drift.max(), jnp.sqrt(1 + between.max()))
