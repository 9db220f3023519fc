"""What rfxbms raises and warns of."""

from collections.abc import Sequence

_MOST_LISTED = 8


class InputError(ValueError):
    """The input cannot be analysed as it is. The message says where, and what to do."""


class ConvergenceWarning(RuntimeWarning):
    """A method stopped before it reached its stated accuracy."""


def listing(items: Sequence[object], total: int | None = None, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    return _first(items[:_MOST_LISTED], len(items) if total is None else total, separator)


def quoted(names: Sequence[object], most: int = _MOST_LISTED) -> str:
    """The first few names, each in quotes."""
    return _first([repr(str(name)) for name in names[:most]], len(names), ", ")


def _first(shown: Sequence[object], total: int, separator: str) -> str:
    rest = [f"and {total - len(shown):,} more"] if total > len(shown) else []
    return separator.join([*map(str, shown), *rest])
