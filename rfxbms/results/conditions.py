"""The result of a comparison between conditions."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from rfxbms.errors import quoted
from rfxbms.evidence.table import describe_size
from rfxbms.results import text
from rfxbms.results.base import Report
from rfxbms.results.random import RandomEffectsResult

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ConditionsResult(RandomEffectsResult):
    """A random-effects result over "same" and "different", whose `models` are tuples of models."""

    conditions: tuple[str, ...]
    compared: tuple[tuple[str, ...], ...]  # "same" holds within each of these sets of conditions
    unit: str  # what stays the same: the "model" or the "family"

    def _size(self) -> str:
        size = describe_size(self.evidence.values.shape).removesuffix("models")
        return f"{size}tuples of models over the conditions {quoted(self.conditions)}"

    def to_frame(self) -> "pd.DataFrame":
        """A row for "same" and one for "different", with the omnibus risk."""
        return super().to_frame().assign(omnibus_risk=np.repeat(self.omnibus_risk, 2))

    def to_dict(self) -> dict[str, Any]:
        names = ("conditions", "compared", "unit")
        return super().to_dict() | dict(text.plain({name: getattr(self, name) for name in names}))

    def report(self) -> Report:
        report = super().report()
        sets = ", and one in ".join(" and ".join(map(repr, block)) for block in self.compared)
        report.notes.insert(0, f"same: a subject uses one {self.unit} in {sets}.")
        return report
