"""From the quantity that a fit reports to log evidence."""

import dataclasses

import numpy as np

from rfxbms.errors import InputError
from rfxbms.evidence.checks import describe_cells
from rfxbms.evidence.columns import plain_name
from rfxbms.evidence.table import Evidence
from rfxbms.options import METRIC_CHOICES

_FACTORS = {
    "log-evidence": 1.0,
    "free-energy": 1.0,
    "elpd": 1.0,
    "bic": -0.5,
    "aic": -0.5,
    "deviance": -0.5,
    "nll": -1.0,
}


def check_metric(metric: str | None) -> str:
    """The metric's usual name. It is never guessed: neither a name nor a sign can be trusted."""
    for name in (*_FACTORS, "weights"):
        if plain_name(name) == plain_name(str(metric)):
            return name
    fault = "state what the values are" if metric is None else f"{metric!r} is not a metric"
    raise InputError(f"{fault}: metric= (--metric) must be one of {METRIC_CHOICES}")


def settle_metric(stated: str | None, known: str | None) -> str:
    """The metric of a source, which like SPM's own files may be `known` to hold log evidence."""
    metric = check_metric(stated or known)
    if known and _FACTORS.get(metric) != 1:
        raise InputError(f"the values are {known}, not {metric}; leave out metric= (--metric)")
    return metric


def to_log_evidence(table: Evidence, metric: str) -> Evidence:
    """Convert a table of float values."""
    if metric in _FACTORS:
        return dataclasses.replace(table, values=table.values * _FACTORS[metric], metric=metric)
    if (is_negative := table.values < 0).any():
        raise InputError(
            f"weights cannot be negative, but are at {describe_cells(table, is_negative)}"
        )
    with np.errstate(divide="ignore"):
        return dataclasses.replace(table, values=np.log(table.values), metric=metric)
