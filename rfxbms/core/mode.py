"""The mode of a density on the simplex, which is often on its boundary.

Let f be the log density as a function of log r, e its gradient and λ = Σ e. At a mode e = λ r, and
no frequency at zero would gain by growing. The EM step r ← e / λ never lowers the densities met
here, but crawls where the evidence is weak. So each iteration also tries Newton steps, scaled and
damped in the manner of Coleman & Li (1996) to handle the boundary, and keeps the best.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from rfxbms.core.likelihood import centre

# (log r, parameters) -> log density, up to a constant
LogDensity = Callable[[Array, Any], Array]

# Far more than the 10 to 40 that are usual.
_MAX_ITERATIONS = 500

_STEP_LENGTHS = (1.0, 0.25, 0.05)

# One step shrinks a frequency at most so much, so that it can come back.
_LARGEST_SHRINKAGE = 0.01


def _newton_step(log_density: LogDensity, parameters: Any, r: Array) -> tuple[Array, Array]:
    """The relative change of r that Newton's method asks for, and the EM step."""
    gradient = jax.grad(log_density)(jnp.log(r), parameters)
    hessian = jax.hessian(log_density)(jnp.log(r), lax.stop_gradient(parameters))
    total = gradient.sum()
    residual = gradient - total * r
    # The ridge keeps the matrix regular where two models are copies of each other.
    ridge = jnp.finfo(r.dtype).eps ** 0.6 * total * r
    curvature = lax.stop_gradient(jnp.diag(gradient + jnp.abs(residual) + ridge) - hessian)
    scale = lax.rsqrt(r)[:, None]
    right_sides = scale * jnp.stack([residual, r], axis=1)
    free, normal = (scale * jnp.linalg.solve(scale * curvature * scale.T, right_sides)).T
    return free - normal * (r * free).sum() / (r * normal).sum(), gradient / total


def _onto_simplex(r: Array) -> Array:
    r = jnp.maximum(r, jnp.finfo(r.dtype).eps ** 1.25)
    return r / r.sum(axis=-1, keepdims=True)


def climb(
    log_density: LogDensity, parameters: Any, start: Float[Array, " models"]
) -> tuple[Float[Array, " models"], Float[Array, ""]]:
    """The mode that lies uphill of `start`, and its log density. The mode is NaN if all is flat."""
    fixed = lax.stop_gradient(parameters)
    eps = jnp.finfo(start.dtype).eps
    tolerance = eps**0.78
    heights = jax.vmap(lambda r: log_density(jnp.log(r), fixed))

    def iterate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        r, _, count = state
        change, em_step = _newton_step(log_density, fixed, r)
        factors = 1 + jnp.array(_STEP_LENGTHS, r.dtype)[:, None] * change
        trials = _onto_simplex(jnp.vstack([r * jnp.maximum(factors, _LARGEST_SHRINKAGE), em_step]))
        trials = jnp.where(jnp.isfinite(trials), trials, r)
        height = heights(trials)
        # Near the mode the heights differ by rounding alone, and the full step is the best.
        best = jnp.argmax(height >= height.max() - 16 * eps * (1 + jnp.abs(height.max())))
        is_moving = (jnp.abs(em_step - r) > tolerance) | (em_step > r * (1 + jnp.sqrt(tolerance)))
        return trials[best], is_moving.any(), count + 1

    r, _, _ = lax.while_loop(
        lambda state: state[1] & (state[2] < _MAX_ITERATIONS),
        iterate,
        (_onto_simplex(lax.stop_gradient(start)), jnp.array(True), jnp.array(0)),
    )
    mode = _with_implicit_gradient(log_density, parameters, r)
    mode = jnp.where(r > 10 * tolerance, mode, 0)

    # A density that is as high at two arbitrary points as at its mode is flat.
    probe = _onto_simplex(jnp.sqrt(jnp.arange(2, len(r) + 2, dtype=r.dtype)) ** 3)
    height = heights(jnp.stack([r, probe, probe[::-1]]))
    is_flat = height[0] - height[1:].min() <= 1000 * eps * (1 + jnp.abs(height[0]))
    return jnp.where(is_flat, jnp.nan, mode / mode.sum()), height[0]


def _with_implicit_gradient(log_density: LogDensity, parameters: Any, mode: Array) -> Array:
    """Return `mode`, which moves with the parameters as a Newton step from it would."""

    @jax.custom_jvp
    def attach(_: Any, r: Array) -> Array:
        return r

    @attach.defjvp
    def _(primals: tuple[Any, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
        values, r = primals
        _, change = jax.jvp(lambda p: _newton_step(log_density, p, r)[0], (values,), tangents[:1])
        return r, r * change

    return attach(parameters, mode)


def _log_posterior(log_r: Array, parameters: tuple[Array, Array, Array]) -> Array:
    likelihood, present, exponents = parameters
    totals = jnp.matmul(likelihood, jnp.exp(log_r), precision="highest")
    return jnp.where(present, jnp.log(totals), 0).sum() + (exponents * log_r).sum()


def posterior_mode(
    log_evidence: Float[Array, "*batch subjects models"], prior: Float[Array, " models"]
) -> Float[Array, "*batch models"]:
    """The mode of the true posterior: the maximum of Σ_i log Σ_k r_k exp L_ik + (α₀ - 1) · log r.

    It is NaN where the density is flat or unbounded. It is unbounded where some α₀_k < 1, unless
    model k is the only possible one for some subject.
    """

    def one_table(table: Array) -> Array:
        log_likelihood, present, _ = centre(table)
        possible = log_likelihood > -jnp.inf
        is_certain = possible.sum(axis=1) == 1
        exponents = prior - 1 + (possible & is_certain[:, None]).sum(axis=0)
        parameters = (jnp.exp(log_likelihood), present & ~is_certain, jnp.maximum(exponents, 0))
        mode, _ = climb(_log_posterior, parameters, jnp.ones_like(prior))
        return jnp.where((exponents < 0).any(), jnp.nan, mode)

    return jnp.vectorize(one_table, signature="(n,k)->(k)")(log_evidence)
