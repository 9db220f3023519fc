"""How a result changes with the prior, the method and the subjects."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rfxbms.errors import listing
from rfxbms.results import text, wording
from rfxbms.results.base import TIE, Printable, Report
from rfxbms.results.fixed import FixedEffectsResult
from rfxbms.results.random import RandomEffectsResult

if TYPE_CHECKING:
    import pandas as pd

_RANDOM_FIELDS = (
    "expected_frequency",
    "exceedance_probability",
    "protected_exceedance_probability",
    "standard_error",
    "omnibus_risk",
)


def prior_label(result: RandomEffectsResult) -> str:
    """The prior's counts, in few letters."""
    return wording.prior(result.prior).split(maxsplit=2)[-1]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RobustnessResult(Printable):
    """An analysis, and its variants.

    Attributes
    ----------
    variants : tuple of RandomEffectsResult
        One for each method and prior. The first is the analysis itself, which is also `result`.
    leave_one_out : RandomEffectsResult
        A batch, whose table i lacks subject i.
    fixed, fixed_leave_one_out : FixedEffectsResult or None
        Likewise for fixed effects, if they have an answer.
    """

    variants: tuple[RandomEffectsResult, ...]
    leave_one_out: RandomEffectsResult
    fixed: FixedEffectsResult | None
    fixed_leave_one_out: FixedEffectsResult | None

    @property
    def result(self) -> RandomEffectsResult:
        """The analysis itself."""
        return self.variants[0]

    @property
    def best(self) -> int:
        """The position of its highest EP."""
        return int(self.result.exceedance_probability.argmax())

    @property
    def winner(self) -> str:
        """The model or family at that position."""
        return self.result.names[self.best]

    @property
    def converged(self) -> bool:
        """Whether every analysis reached its method's stated accuracy."""
        return all(each.converged for each in (*self.variants, self.leave_one_out))

    @property
    def ordered_variants(self) -> list[RandomEffectsResult]:
        """The variants by method, and then by the size of the prior."""
        return sorted(self.variants, key=lambda each: (each.method, each.prior.sum()))

    def _named(self, winners: np.ndarray, changes: np.ndarray) -> dict[str, str]:
        subjects, names = self.result.subjects, self.result.names
        return {subjects[i]: names[winners[i]] for i in np.flatnonzero(changes)}

    @cached_property
    def decisive_subjects(self) -> dict[str, str]:
        """Each subject without whom another model leads in EP, beyond error, and that model."""
        winners = self.leave_one_out.exceedance_probability.argmax(axis=-1)
        return self._named(winners, self.leave_one_out.is_ahead(winners, self.best))

    @cached_property
    def fixed_decisive_subjects(self) -> dict[str, str] | None:
        """Likewise for the posterior probability under fixed effects."""
        if self.fixed is None or self.fixed_leave_one_out is None:
            return None
        scores = self.fixed_leave_one_out.log_posterior_probability
        lead = scores.max(axis=-1) - scores[:, self.fixed.log_posterior_probability.argmax()]
        return self._named(scores.argmax(axis=-1), lead > TIE)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each model, in each variant and with each subject left out."""
        import pandas as pd

        def frame(result: RandomEffectsResult, fixed: FixedEffectsResult | None) -> pd.DataFrame:
            fields = {name: getattr(result, name) for name in _RANDOM_FIELDS}
            fields["omnibus_risk"] = np.repeat(result.omnibus_risk, len(result.names))
            if fixed:
                fields["fixed_posterior_probability"] = fixed.posterior_probability
            rows = result.as_frame(fields).reset_index()
            return rows.assign(method=result.method, prior=prior_label(result))

        frames = [frame(each, self.fixed).assign(left_out="") for each in self.ordered_variants]
        frames.append(frame(self.leave_one_out, self.fixed_leave_one_out))
        return pd.concat(frames).set_index(["method", "prior", "left_out", self.result.kind])

    def to_dict(self) -> dict[str, Any]:
        """The main fields of every analysis, as strict JSON can hold them."""

        def main(result: RandomEffectsResult) -> dict[str, Any]:
            return {name: getattr(result, name) for name in ("method", "prior", *_RANDOM_FIELDS)}

        names = ("winner", "converged", "decisive_subjects", "fixed_decisive_subjects")
        fixed = self.fixed_leave_one_out
        fields = {name: getattr(self, name) for name in names} | {
            "names": self.result.names,
            "subjects": self.result.subjects,
            "variants": [main(each) for each in self.ordered_variants],
            "leave_one_out": main(self.leave_one_out),
            "fixed_leave_one_out": fixed and {"posterior_probability": fixed.posterior_probability},
        }
        return dict(text.plain(fields))

    def _notes(self) -> Iterator[str]:
        def changes(decisive: dict[str, str] | None) -> str:
            if not decisive:
                return "No subject alone changes the winner."
            each = [f"without subject {who!r} it is {model}" for who, model in decisive.items()]
            return f"The winner changes: {listing(each, separator='; ')}."

        def span(values: np.ndarray) -> str:
            return f"{text.probability(values.min())} to {text.probability(values.max())}"

        yield f"EP and protected EP are those of {self.winner}. * marks the analysis itself."
        protected = self.leave_one_out.protected_exceedance_probability[:, self.best]
        yield (
            f"Random effects, with each subject left out: {self.winner} has a protected EP from "
            f"{span(protected)}. {changes(self.decisive_subjects)}"
        )
        if self.fixed and self.fixed_leave_one_out:
            best = self.fixed.log_posterior_probability.argmax()
            yield (
                f"Fixed effects, with each subject left out: {self.fixed.names[best]} has a "
                f"posterior probability from "
                f"{span(self.fixed_leave_one_out.posterior_probability[:, best])}. "
                f"{changes(self.fixed_decisive_subjects)}"
            )

    def report(self) -> Report:
        rows = self.ordered_variants
        columns = {
            "method": [each.method + " *" * (each is self.result) for each in rows],
            "prior": [prior_label(each) for each in rows],
            "winner": [each.names[each.exceedance_probability.argmax()] for each in rows],
            "EP": [text.probability(each.exceedance_probability[self.best]) for each in rows],
            "protected EP": [
                text.probability(each.protected_exceedance_probability[self.best]) for each in rows
            ],
            "omnibus risk": [text.small_probability(each.omnibus_risk) for each in rows],
        }
        size, *rest = self.result.heading()
        heading = [f"Robustness: {size}", *rest, "" if self.converged else wording.NOT_CONVERGED]
        return Report(heading, columns, list(self._notes()))
