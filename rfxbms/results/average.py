"""Parameter estimates, averaged over the models."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from rfxbms.results import text, wording
from rfxbms.results.base import Printable, Report
from rfxbms.results.fixed import FixedEffectsResult
from rfxbms.results.random import RandomEffectsResult

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ModelAverage(Printable):
    """Each subject's averaged estimates. The arrays have shape (N, P).

    Attributes
    ----------
    result : RandomEffectsResult or FixedEffectsResult
        Where the weights came from.
    parameters : tuple of str
    values : array
        NaN where no model with any weight has the parameter.
    spread : array
        The weighted standard deviation between the models' estimates. It leaves out each
        estimate's own uncertainty.
    inclusion : array
        The probability of the models that have the parameter.
    """

    result: RandomEffectsResult | FixedEffectsResult
    parameters: tuple[str, ...]
    values: np.ndarray
    spread: np.ndarray
    inclusion: np.ndarray

    @property
    def subjects(self) -> tuple[str, ...]:
        """The rows."""
        return self.result.subjects

    @property
    def converged(self) -> bool:
        """Whether the weights reached their method's stated accuracy."""
        return getattr(self.result, "converged", True)

    def to_frame(self) -> "pd.DataFrame":
        """The values, with a row for each subject and a column for each parameter."""
        import pandas as pd

        subjects = pd.Index(self.subjects, name="subject")
        return pd.DataFrame(self.values.copy(), subjects, list(self.parameters))

    def to_dict(self) -> dict[str, Any]:
        """Every field but `result`, as strict JSON can hold it."""
        names = ("subjects", "parameters", "values", "spread", "inclusion", "converged")
        return dict(text.plain({name: getattr(self, name) for name in names}))

    def report(self) -> Report:
        frame = self.to_frame()
        summaries = {
            "mean": frame.mean(),
            "SD": frame.std(),
            "min": frame.min(),
            "max": frame.max(),
        }
        columns = {"parameter": list(self.parameters)}
        columns |= {head: [f"{x:.4g}" for x in values] for head, values in summaries.items()}
        columns["inclusion"] = [text.probability(p) for p in self.inclusion.mean(axis=0)]
        weights = "the fixed-effects posterior probabilities"
        if isinstance(self.result, RandomEffectsResult):
            weights = f"each subject's attributions ({self.result.method})"
        heading = [*self.result.heading(), f"Estimates averaged over the models, by {weights}"]
        used = {f"column {name!r}" for name in self.parameters}
        heading[1] = wording.left_out(tuple(p for p in self.result.left_out if p not in used))
        notes = [
            "The columns summarise the subjects' averages. Inclusion: the mean probability of the "
            "models that have the parameter."
        ]
        return Report([*heading, "" if self.converged else wording.NOT_CONVERGED], columns, notes)
