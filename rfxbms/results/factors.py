"""One result for each factor of a model space."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rfxbms.results import text
from rfxbms.results.base import Report

if TYPE_CHECKING:
    import pandas as pd


class FactorResults(Mapping[str, Any]):
    """A mapping from each factor's name to its random-effects or fixed-effects result."""

    def __init__(self, results: Mapping[str, Any]) -> None:
        self._results = dict(results)

    def __getitem__(self, factor: str) -> Any:
        return self._results[factor]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each family of each factor."""
        import pandas as pd

        return pd.concat({name: each.to_frame() for name, each in self.items()}, names=["factor"])

    def to_dict(self) -> dict[str, Any]:
        """Each factor's result, as strict JSON can hold it."""
        return {name: each.to_dict() for name, each in self.items()}

    def _reports(self) -> Iterator[Report]:
        for name, each in self.items():
            report = each.report()
            yield report._replace(heading=[f"Factor: {name}", *report.heading])

    def __repr__(self) -> str:
        return text.blocks(*(report.as_text() for report in self._reports()))

    def _repr_html_(self) -> str:
        return "".join(report.as_html() for report in self._reports())
