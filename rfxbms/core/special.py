"""Gamma-function pieces in the forms that the kernels need.

`log_peak_density`, `exp_digamma` and `log_gamma` shift their argument up by Γ(x + 1) = x Γ(x) and
then use an asymptotic series. They are several times faster than JAX's general `gammaln` and
`digamma`, and keep their precision for large arguments.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

# From here up, the series are exact to about 1e-14.
_SHIFT = 10

# x (log Γ(x) - Stirling's formula), as a polynomial in 1 / x², highest power first.
_STIRLING = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)

# y² (ψ(y + 1/2) - log y), as a polynomial in 1 / y², highest power first.
_DIGAMMA = (511 / 67584, -127 / 30720, 31 / 8064, -7 / 960, 1 / 24)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Horner's rule, unrolled so that it fuses with its neighbours, which `polyval` does not."""
    value = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


def _mirrored_products(x: Array) -> list[Array]:
    """The factors of x (x + 1) ... (x + _SHIFT - 1), multiplied in pairs from both ends."""
    return [(x + step) * (x + (_SHIFT - 1 - step)) for step in range(_SHIFT // 2)]


def log_peak_density(alpha: Array) -> Array:
    """α log α - α - log Γ(α): the log density of log Gamma(α, 1) at its mode.

    Taken literally, the three terms cancel and lose a digit for each digit of α.
    """
    is_small = alpha < _SHIFT
    small = jnp.where(is_small, alpha, 1)
    shifted = jnp.where(is_small, alpha + _SHIFT, alpha)
    stirling = _polynomial(_STIRLING, shifted**-2) / shifted + 0.5 * math.log(2 * math.pi)
    rising = math.prod(_mirrored_products(small)) / (small + _SHIFT) ** _SHIFT
    return (
        jnp.log(jnp.sqrt(shifted) * jnp.where(is_small, rising, 1))
        + jnp.where(is_small, small * jnp.log(small / shifted) + _SHIFT, 0)
        - stirling
    )


def exp_digamma(alpha: Array) -> tuple[Array, Array]:
    """exp ψ(α), as a factor and an exponent: `factor * exp(exponent)`. It needs no logarithm."""
    factor = alpha + (_SHIFT - 0.5)
    inverse_square = factor**-2
    reciprocals = sum(1 / pair for pair in _mirrored_products(alpha))
    series = inverse_square * _polynomial(_DIGAMMA, inverse_square)
    return factor, series - (2 * alpha + (_SHIFT - 1)) * reciprocals


def log_gamma(alpha: Array) -> Array:
    """log Γ(α), from the integral of the series of `exp_digamma`, whose terms it shares."""
    factor = alpha + (_SHIFT - 0.5)
    inverse_square = factor**-2
    integrals = tuple(c / (2 * (len(_DIGAMMA) - j) - 1) for j, c in enumerate(_DIGAMMA))
    series = _polynomial(integrals, inverse_square) / factor - 0.5 * math.log(2 * math.pi)
    rising = math.prod(pair * inverse_square for pair in _mirrored_products(alpha))
    return (alpha - 0.5) * jnp.log(factor) - factor - series - jnp.log(rising)


def log_beta(alpha: Array, axis: int = -1) -> Array:
    """The logarithm of the multivariate beta function, which normalises Dir(α)."""
    return lax.lgamma(alpha).sum(axis=axis) - lax.lgamma(alpha.sum(axis=axis))
