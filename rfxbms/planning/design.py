"""All that describes a planned study but its number of subjects, checked."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rfxbms.errors import InputError, listing, quoted
from rfxbms.evidence import arguments
from rfxbms.evidence.checks import MAX_MODELS, check_choice
from rfxbms.evidence.table import as_pandas, index_labels, labels, numbered_models
from rfxbms.options import METHODS
from rfxbms.planning.recovery import Recovery, check_recovery

SAMPLER_SETTINGS = ("standard_error", "max_sweeps", "num_chains", "num_draws", "num_warmup")

_MOST_STUDIES = 10**7
_LOWEST_RATE = 1e-6

# With fewer null studies above the threshold, its noise cannot be estimated.
_FEWEST_FALSE_POSITIVES = 5

# Frequencies that were rounded to two decimals may miss 1 by about this much.
_ROUNDING = 0.0201


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Design:
    """The models, the population, the analysis, and how the studies are simulated."""

    names: tuple[str, ...]
    prior: np.ndarray
    frequencies: np.ndarray | None
    effect_size: float | None
    false_positive_rate: float
    recovery: Recovery | None
    method: str
    sampler_settings: Mapping[str, Any]
    num_studies: int | None
    seed: int

    @property
    def null(self) -> np.ndarray:
        """The one population, (1, K), in which all models are equally frequent."""
        return np.full((1, len(self.names)), 1 / len(self.names))

    @property
    def alternative(self) -> np.ndarray | None:
        """Equally likely populations, (P, K), or None for all of Dir(1, ..., 1)."""
        if self.effect_size is not None:
            return (1 - self.effect_size) * self.null + self.effect_size * np.eye(len(self.names))
        return None if self.frequencies is None else self.frequencies[None]

    @property
    def fewest_studies(self) -> int:
        """The fewest that can place a threshold at the false-positive rate."""
        return math.ceil(_FEWEST_FALSE_POSITIVES / self.false_positive_rate)


def _labels_of(frequencies: Any, names: tuple[str, ...] = ()) -> tuple[str, ...]:
    if hasattr(frequencies, "iloc") and frequencies.ndim == 1:
        return index_labels(frequencies.index, names) or ()
    return labels(frequencies) if isinstance(frequencies, Mapping) else ()


def _names(num_models: Any, frequencies: Any, recovery: Recovery | None) -> tuple[str, ...]:
    names, source = _labels_of(frequencies, recovery.names if recovery else ()), "frequencies"
    if recovery:
        names, source = recovery.names, "recovery"
    elif frequencies is not None and not names:
        names = numbered_models(arguments.real_array("frequencies", frequencies).size)
    if num_models is None and not names:
        raise InputError("give num_models, or frequencies or recovery, which imply it")
    size = len(names) if num_models is None else num_models
    size = arguments.whole_number("num_models", size, 2, MAX_MODELS)
    if names and len(names) != size:
        raise InputError(f"num_models is {size}, but there are {len(names)} in {source}")
    return names or numbered_models(size)


def _check_frequencies(frequencies: Any, names: tuple[str, ...]) -> np.ndarray:
    if given := _labels_of(frequencies, names):
        by_name = dict(zip(given, dict(frequencies).values(), strict=True))
        if sorted(given) != sorted(set(names)):
            raise InputError(
                f"frequencies names {quoted(given)}, but needs each of {quoted(names)}"
            )
        frequencies = [by_name[name] for name in names]
    values = arguments.real_array("frequencies", frequencies)
    if values.shape != (len(names),):
        raise InputError(f"frequencies has shape {values.shape}, but needs {len(names)} values")
    if not ((values >= 0).all() and abs(values.sum() - 1) <= _ROUNDING):
        shown = listing([f"{value:g}" for value in values])
        raise InputError(f"frequencies must be at least 0 and sum to 1, but are {shown}")
    leaders = [names[k] for k in np.flatnonzero(np.isclose(values, values.max(), 1e-12, 0))]
    if len(leaders) > 1:
        raise InputError(
            f"power needs one model that is the most frequent, but {quoted(leaders)} tie"
        )
    return values / values.sum()


def check_design(
    num_models: Any,
    *,
    frequencies: Any,
    effect_size: Any,
    recovery: Any,
    prior: Any,
    false_positive_rate: Any,
    method: str,
    missing: str,
    num_studies: Any,
    seed: Any,
    sampler_settings: Mapping[str, Any],
) -> Design:
    """Check the arguments that `power` and `sample_size` share."""
    if unknown := sorted(set(sampler_settings) - set(SAMPLER_SETTINGS)):
        raise TypeError(f"unexpected keyword argument {quoted(unknown)}")
    check_choice("method", method, METHODS)
    if frequencies is not None and effect_size is not None:
        raise InputError("give frequencies or effect_size, not both")
    if effect_size is not None:
        effect_size = arguments.number_between("effect_size", effect_size, 0, 1)
    recovery = None if recovery is None else check_recovery(recovery, missing)
    frequencies = as_pandas(frequencies)
    names = _names(num_models, frequencies, recovery)
    rate = arguments.number_between("false_positive_rate", false_positive_rate, _LOWEST_RATE, 1)
    design = Design(
        names=names,
        prior=arguments.prior_counts(prior, names),
        frequencies=None if frequencies is None else _check_frequencies(frequencies, names),
        effect_size=effect_size,
        false_positive_rate=rate,
        recovery=recovery,
        method=method,
        sampler_settings=sampler_settings,
        num_studies=arguments.optional_number("num_studies", num_studies, 1, _MOST_STUDIES),
        seed=arguments.check_seed(seed),
    )
    if design.num_studies is not None and design.num_studies < design.fewest_studies:
        raise InputError(
            f"num_studies is {design.num_studies:,}, but a false-positive rate of {rate:g} needs "
            f"at least {design.fewest_studies:,}"
        )
    return design
