"""The options of `read_evidence`, checked once and passed on together."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from rfxbms.errors import InputError
from rfxbms.evidence.checks import check_choice
from rfxbms.evidence.columns import names_models, names_rows, names_subjects, plain_name
from rfxbms.evidence.table import labels
from rfxbms.io.metrics import check_metric


def _as_labels(items: Any) -> tuple[str, ...]:
    is_list = isinstance(items, Iterable) and not isinstance(items, str)
    return labels(items if is_list else [items])


@dataclasses.dataclass
class Request:
    """What the user said about a source. `read_evidence` describes each field."""

    metric: str | None = None
    subject: str | None = None
    model: str | None = None
    value: str | None = None
    models: Any = None
    where: Any = None
    sum_runs: bool = False
    transpose: bool = False
    variable: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for name in ("subject", "model", "value", "variable", "sheet", "encoding"):
            if getattr(self, name) is not None:
                setattr(self, name, str(getattr(self, name)))
        if self.metric is not None:
            self.metric = check_metric(self.metric)
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.models is not None:
            if len(names := _as_labels(self.models)) < 2:
                raise InputError(f"models is {self.models!r}, but must list at least 2 models")
            self.models = names
        if not isinstance(self.where, Mapping | None):
            raise InputError(
                f'where is {self.where!r}, but must be a mapping such as {{"context": "Spatial"}}'
            )
        self.where = {str(name): _as_labels(kept) for name, kept in (self.where or {}).items()}

    def is_label(self, name: str) -> bool:
        """Whether a column of this name holds labels, of which "007" and "NA" stay as they are."""
        stated = [plain_name(each) for each in (self.subject, self.model) if each]
        is_named = names_subjects(name) or names_models(name) or names_rows(name)
        return is_named or plain_name(name) in stated
