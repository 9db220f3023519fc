"""Bare samples of the frequencies, from any model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rfxbms.errors import InputError, quoted
from rfxbms.evidence.arguments import real_array

# A float32 sampler's frequencies sum to 1 about this well.
_SUM_TOLERANCE = 1e-3

# `az.extract` stacks the first two into the third.
DRAW_DIMS = ("chain", "draw", "sample")


@jax.tree_util.register_pytree_node_class
class Draws:
    """Samples of r, for `expected_frequency`, `likeliest_frequency` and `exceedance_probability`.

    Parameters
    ----------
    source : array, numpyro.infer.MCMC, ArviZ data or DataArray
        The models are on the last axis. The chains of an `MCMC` object or of ArviZ data are
        pooled, and the site's other axes, such as one for each age, become batch axes.
    name : str
        The site or variable that holds the frequencies.
    axis : int or tuple of int
        The axes of an array that hold the draws: (0, 1) pools chains and draws.

    Attributes
    ----------
    values : array of shape (..., S, K)

    Examples
    --------
    >>> from rfxbms import exceedance_probability
    >>> exceedance_probability(Draws([[0.7, 0.3], [0.6, 0.4], [0.2, 0.8], [0.9, 0.1]]))
    array([0.75, 0.25])
    """

    values: Any

    def __init__(self, source: Any, name: str = "r", *, axis: int | tuple[int, ...] = -2) -> None:
        if hasattr(source, "get_samples"):
            source, axis = _named(source.get_samples(), name), 0
        elif hasattr(source, "posterior") or hasattr(source, "data_vars"):
            source = _named(getattr(source, "posterior", source).data_vars, name)
        if pooled := [dim for dim in DRAW_DIMS if dim in getattr(source, "dims", ())]:
            last = [dim for dim in source.dims if dim == "model"]
            source, axis = source.transpose(*pooled, ..., *last).values, tuple(range(len(pooled)))
        is_traced = isinstance(source, jax.core.Tracer)
        values = source if is_traced else _checked(real_array("the draws", source))
        try:
            axes = normalize_axis_tuple(axis, values.ndim)
        except (TypeError, ValueError) as error:
            raise InputError(f"axis is {axis!r}, for draws of shape {values.shape}") from error
        if not axes or values.ndim - 1 in axes:
            raise InputError("axis must name the draws' axes, and the last must hold the models")
        moved = (jnp if is_traced else np).moveaxis(values, axes, range(-1 - len(axes), -1))
        self.values = moved.reshape(*moved.shape[: -1 - len(axes)], -1, moved.shape[-1])

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.values,), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Any]) -> "Draws":
        draws = object.__new__(cls)
        (draws.values,) = leaves
        return draws

    def __repr__(self) -> str:
        return f"Draws of shape {self.values.shape}"


def _named(variables: Any, name: str) -> Any:
    if name not in variables:
        raise InputError(f"there are no draws of {name!r}, only of {quoted(list(variables))}")
    return variables[name]


def _checked(values: np.ndarray) -> np.ndarray:
    if values.ndim < 2 or values.shape[-1] < 2 or not values.size:
        raise InputError(f"the draws have shape {values.shape}, but need (..., draws, models)")
    is_good = (values >= 0).all(axis=-1) & (np.abs(values.sum(axis=-1) - 1) < _SUM_TOLERANCE)
    if not is_good.all():
        raise InputError(
            f"draw {np.argwhere(~is_good)[0].tolist()} is not a vector of frequencies: along the "
            "last axis, the values must be at least 0 and sum to 1"
        )
    return values
