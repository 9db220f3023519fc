"""Checks of what a plot is given."""

from rfxbms.errors import InputError
from rfxbms.results.base import Result
from rfxbms.results.fixed import FixedEffectsResult
from rfxbms.results.random import RandomEffectsResult

_MAKERS = {RandomEffectsResult: "random_effects", FixedEffectsResult: "fixed_effects"}


def check_result(plot: str, result: object, wanted: type[Result] = RandomEffectsResult) -> None:
    """Refuse anything but the wanted kind of result, for a single table."""
    if not isinstance(result, wanted):
        raise InputError(
            f"plots.{plot} needs the result of rfxbms.{_MAKERS[wanted]}, "
            f"but was given {type(result).__name__}"
        )
    if result.batch_shape:
        raise InputError(
            f"plots.{plot} draws one table, but this result is a batch of shape "
            f"{result.batch_shape}; analyse the table that you want to draw on its own"
        )
