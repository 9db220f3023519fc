"""Gamma draws in log space, by the method of Marsaglia & Tsang (2000, ACM TOMS 26:363).

`jax.random.gamma` loops over its elements one by one on a CPU, and is about thirty times slower.

The noise is made in float32, whose logarithm XLA vectorises. That changes probabilities by about
1e-7, far below any Monte Carlo error. The draw is put together in the caller's precision.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float


def random_key(seed: int | Array) -> Array:
    """A key of the generator that is fastest on a CPU, by a factor of five."""
    return jax.random.key(seed, impl="philox4x32")


def open_uniform(key: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Uniform draws that are never 0 or 1."""
    # The loop makes XLA store the draws. Fused into their users, they would be made again for
    # each one, and without vector instructions.
    size = math.prod(shape)
    halves = lax.map(
        lambda half: jax.random.uniform(half, (-(-size // 2),), dtype), jax.random.split(key)
    )
    return halves.ravel()[:size].reshape(shape) + jnp.finfo(dtype).eps / 2


def standard_normal(uniform: Array) -> Array:
    """Normal draws from uniform ones."""
    return math.sqrt(2) * lax.erf_inv(2 * uniform - 1)


def _log1p(y: Array) -> tuple[Array, Array]:
    """log(1 + y), and what is left of it after three terms of its series. Neither cancels."""
    head = y * (1 - y * (1 / 2 - y / 3))
    series = -(y**4) * (1 / 4 - y * (1 / 5 - y * (1 / 6 - y * (1 / 7 - y / 8))))
    rest = jnp.where(jnp.abs(y) < 0.1, series, jnp.log(1 + y) - head)
    return head + rest, rest


def log_gamma_draws(key: Array, shape: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """The logarithm of one Gamma(shape, 1) draw for each element.

    A shape below 1 is raised by 1 and the draw multiplied by U^(1 / shape). That product
    underflows for small shapes, but its logarithm does not.
    """
    is_raised = shape < 1
    centre = jnp.where(is_raised, shape + 1, shape) - 1 / 3
    spread = lax.rsqrt(9 * centre).astype(jnp.float32)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        log_root, margin, count = state
        first, second = open_uniform(
            jax.random.fold_in(key, count), (2, *shape.shape), spread.dtype
        )
        y = spread * standard_normal(first)
        log1p, rest = _log1p(y)
        # The draw is accepted where this is positive, and then it is a fresh -log U.
        new_margin = rest / (3 * spread**2) - jnp.log(second)
        is_kept = margin > 0
        return (
            jnp.where(is_kept, log_root, log1p),
            jnp.where(is_kept, margin, new_margin),
            count + 1,
        )

    # A NaN shape would never be accepted, so it starts as done.
    margin = jnp.where(spread > 0, 0, jnp.ones_like(spread))
    log_root, margin, _ = lax.while_loop(
        lambda state: ~(state[1] > 0).all(), attempt, (margin * 0, margin, jnp.array(0))
    )
    return jnp.log(centre) + 3 * log_root.astype(shape.dtype) - margin * is_raised / shape
