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
_UNSEEN_DRAWS = 2.0


class Tally(NamedTuple):
    """Sums over the recorded draws, with the chains on the last axis."""

    length: Array  # draws in each chain
    exceedance: Array
    watched: Array  # the K counts, then the log likelihood
    watched_squares: Array  # summed over the chains too
    first_watched: Array  # the chains' mean at the first draw
    log_bridge: Array  # the numerator and the denominator
    attribution: Array  # summed over the chains too


def bridge_terms(log_weights: Array, proposed_log_weights: Array, log_pivot: Array) -> Array:
    """The log sums for each chain, from weights (draws, chains) and (draws, proposals, chains)."""
    numerator = jax.nn.sigmoid(proposed_log_weights - log_pivot).mean(axis=1).sum(axis=0)
    denominator = jax.nn.sigmoid(log_pivot - log_weights).sum(axis=0)
    tiny = jnp.finfo(numerator.dtype).tiny
    return jnp.stack([log_pivot + jnp.log(numerator + tiny), jnp.log(denominator + tiny)])


def merge(earlier: Tally, later: Tally) -> Tally:
    """The tally of two runs of draws, one after the other."""
    return jax.tree.map(jnp.add, earlier, later)._replace(
        first_watched=earlier.first_watched,
        log_bridge=jnp.logaddexp(earlier.log_bridge, later.log_bridge),
    )


def _standard_error(per_chain: Array) -> Array:
    return per_chain.std(axis=-1, ddof=1) / per_chain.shape[-1] ** 0.5


def num_draws(tally: Tally) -> Array:
    """The draws of all chains together."""
    return tally.length * tally.watched.shape[-1]


def exceedance(tally: Tally) -> tuple[Array, Array]:
    """Each exceedance probability, and its standard error."""
    per_chain = tally.exceedance / tally.length
    error = jnp.hypot(_standard_error(per_chain), _UNSEEN_DRAWS / num_draws(tally))
    return per_chain.mean(axis=-1), error


def log_evidence(tally: Tally) -> tuple[Array, Array]:
    """The log evidence, and its standard error by the delta method."""
    log_sums = jax.nn.logsumexp(tally.log_bridge, axis=-1)
    relative = jnp.exp(tally.log_bridge - log_sums[:, None]) * tally.log_bridge.shape[-1]
    return log_sums[0] - log_sums[1], _standard_error(relative[0] - relative[1])


def mixing(tally: Tally) -> tuple[Array, Array]:
    """The longest autocorrelation time, in draws, and the largest drift, in standard errors.

    The drift is how far the chains' mean at the first draw lies from their mean over all draws.
    """
    per_chain = tally.watched / tally.length
    mean = per_chain.mean(axis=-1)
    variance = tally.watched_squares / num_draws(tally) - mean**2 + _NEGLIGIBLE_VARIANCE
    autocorrelation_time = tally.length * per_chain.var(axis=-1, ddof=1) / variance
    drift = jnp.abs(tally.first_watched - mean) / jnp.sqrt(variance / per_chain.shape[-1])
    return autocorrelation_time.max(), drift.max()
