"""The labelled table that every analysis starts from."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rfxbms.errors import InputError, quoted

if TYPE_CHECKING:
    import pandas as pd


def numbered_subjects(count: int) -> tuple[str, ...]:
    """The labels of subjects that have none."""
    return tuple(map(str, range(1, count + 1)))


def numbered_models(count: int) -> tuple[str, ...]:
    """The names of models that have none."""
    return tuple(f"model{number}" for number in range(1, count + 1))


def labels(items: Iterable[Any]) -> tuple[str, ...]:
    """Labels as text. A whole number reads the same whether it was stored as 7 or as 7.0."""
    items = tuple(items)
    with contextlib.suppress(TypeError):
        return tuple(map(str.strip, items))
    return tuple(
        str(int(item)) if isinstance(item, float) and item.is_integer() else str(item).strip()
        for item in items
    )


def as_pandas(values: Any) -> Any:
    """A DataArray with one axis as a Series, which keeps its labels. All else is left as it is."""
    return values.to_series() if len(getattr(values, "dims", ())) == 1 else values


def index_labels(index: "pd.Index", names: Iterable[str]) -> tuple[str, ...] | None:
    """The labels that an index has for these names, or None if it only numbers its rows."""
    found = labels(index)
    if index.dtype.kind not in "iu" or set(found) == set(names):
        return found
    if not index.is_monotonic_increasing:
        raise InputError(
            f"the index {quoted(found)} holds no names and is out of order, so either the index or "
            "the order could be meant; index the rows by name, or pass a list"
        )
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    """Log evidences, with their labels and a record of where they came from.

    Attributes
    ----------
    values : array of shape (..., N, K)
        Natural logarithms, where higher is better. Leading axes are independent analyses.
    subjects, models : tuple of str
        One label for each row and each column. Without labels they are numbered from 1.
    source : str
        The file that was read, for messages.
    metric : str
        What the source held, before it was converted.
    left_out : tuple of str
        The columns and rows of the source that are not in the table.
    batch : mapping
        The name and the coordinates of each leading axis, where the source had them.
    coords : mapping
        A DataArray's own coordinates, but for those of the subjects and models.
    has_subject_labels, has_model_names : bool
        False where the source had none, so that they are only numbered. By default, whether
        `subjects` and `models` were given.
    """

    values: np.ndarray
    subjects: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    source: str = ""
    metric: str = "log-evidence"
    left_out: tuple[str, ...] = ()
    batch: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    coords: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
    has_subject_labels: bool = None  # type: ignore[assignment]
    has_model_names: bool = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.asanyarray(self.values))
        if self.values.ndim < 2:
            raise self.error(
                f"the log evidences have shape {self.values.shape}, but must be a table with a row "
                "for each subject and a column for each model"
            )
        axes = (
            ("subjects", "has_subject_labels", numbered_subjects),
            ("models", "has_model_names", numbered_models),
        )
        for (field, flag, numbered), size in zip(axes, self.values.shape[-2:], strict=True):
            given = labels(getattr(self, field))
            object.__setattr__(self, flag, bool(given) and getattr(self, flag) is not False)
            given = given or numbered(size)
            if len(given) != size:
                raise self.error(f"there are {size} {field}, but {len(given)} labels for them")
            object.__setattr__(self, field, given)

    def error(self, message: str) -> InputError:
        """An error about this table, which names its file."""
        return InputError(f"{self.source}: {message}" if self.source else message)

    def to_frame(self) -> "pd.DataFrame":
        """One table as a DataFrame, with a row for each subject."""
        import pandas as pd

        subjects = pd.Index(self.subjects, name="subject")
        return pd.DataFrame(self.values, subjects, pd.Index(self.models, name="model"))

    def __repr__(self) -> str:
        size = describe_size(self.values.shape)
        text = f"{size}, read as {self.metric}" + (f" from {self.source}" if self.source else "")
        return text + (f"\nLeft out: {', '.join(self.left_out)}" if self.left_out else "")


def counted(count: int, noun: str) -> str:
    """A number with its noun, such as "1 subject" or "2 subjects"."""
    return f"{count} {noun}" + ("" if count == 1 else "s")


def describe_size(shape: tuple[int, ...]) -> str:
    """Such as "19 subjects, 16 models", for log evidences of this shape."""
    size = f"{counted(shape[-2], 'subject')}, {counted(shape[-1], 'model')}"
    return f"{' × '.join(map(str, shape[:-2]))} tables of {size}" if shape[:-2] else size
