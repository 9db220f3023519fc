"""A move for small prior counts: whole clusters of subjects change their model at once.

With a small α₀ the subjects gather in a few of the models, and one by one they hardly ever reach
another. But Dir(α₀) is a Dirichlet process with the base measure α₀ (Ferguson 1973): subjects sit
in clusters, each of which draws its model by itself. Given the models, the clusters within model k
follow the Ewens distribution with parameter α₀_k. Given the clusters, each one's model has
probabilities in proportion to α₀_k ∏_i p(y_i | k). The move makes these two draws in turn.

Chains are on the last axis.
"""

import jax.numpy as jnp
from jax import Array, lax

from rfxbms.core.likelihood import Study
from rfxbms.core.noise import open_uniform, random_bits, split

# The clusters that one move draws a model for.
_NUM_CLUSTERS = 8

_LEAST_LOG_LIKELIHOOD = -1e4


def _clusters(key: Array, models: Array, prior: Array) -> tuple[Array, Array]:
    """Each chain's subjects in some order, and where in it a cluster starts: Feller's coupling."""
    order_key, start_key = split(key, 2)
    position = lax.broadcasted_iota(jnp.uint64, models.shape, 0)
    # One sort of the model, some noise and the subject shuffles the subjects within each model.
    noise = random_bits(order_key, jnp.arange(models.size).reshape(models.shape)) >> 40
    codes = jnp.sort(models.astype(jnp.uint64) << 48 | noise << 24 | position, axis=0)
    order, in_order = (codes & (2**24 - 1)).astype(jnp.int32), (codes >> 48).astype(jnp.int32)
    is_first = jnp.diff(in_order, axis=0, prepend=-1) > 0
    rank = position - lax.cummax(jnp.where(is_first, position, 0), axis=0)
    count = prior.at[in_order].get(mode="clip")
    return order, open_uniform(start_key, models.shape, prior.dtype) * (count + rank) < count


def relabel(key: Array, study: Study, models: Array) -> Array:
    """New models for the subjects, (N, chains). An absent subject's is K, before and after."""
    cluster_key, choice_key, model_key = split(key, 3)
    num_models, chains = len(study.prior), jnp.arange(models.shape[1])
    order, starts = _clusters(cluster_key, models, study.prior)
    numbers = jnp.cumsum(starts, axis=0, dtype=jnp.int32) - 1
    cluster = jnp.zeros_like(numbers).at[order, chains].set(numbers)

    # The choice of clusters must not depend on their models, but their numbers do. So each one
    # takes the largest noise among its subjects, and the highest of those are chosen.
    noise = open_uniform(choice_key, models.shape, jnp.float32) * study.present[:, None]
    priority = jnp.zeros_like(noise).at[cluster, chains].max(noise)
    _, chosen = lax.top_k(priority.T, min(_NUM_CLUSTERS, len(models)))
    is_member = (cluster.T[:, None] == chosen[..., None]) & study.present

    log_likelihood = jnp.maximum(jnp.log(study.likelihood), _LEAST_LOG_LIKELIHOOD)
    scores = jnp.matmul(is_member.astype(study.prior.dtype), log_likelihood, precision="highest")
    gumbel = -jnp.log(-jnp.log(open_uniform(model_key, scores.shape, jnp.float32)))
    scores += jnp.log(study.prior) + gumbel
    best = jnp.where(scores == scores.max(axis=-1, keepdims=True), jnp.arange(num_models), 0).max(
        -1
    )
    moved = jnp.where(is_member, best[..., None], -1).max(axis=1).T
    return jnp.where(moved < 0, models, moved).astype(models.dtype)
