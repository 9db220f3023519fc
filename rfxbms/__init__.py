"""Group-level Bayesian model selection: which model prevails, and how sure is that?"""

import importlib
from typing import TYPE_CHECKING, Any

from rfxbms.errors import ConvergenceWarning, InputError

if TYPE_CHECKING:
    from rfxbms import core, plots
    from rfxbms.analyses.averaging import average_parameters
    from rfxbms.analyses.conditions import between_conditions
    from rfxbms.analyses.families import by_factor, family_evidence
    from rfxbms.analyses.groups import between_groups
    from rfxbms.analyses.robustness import robustness
    from rfxbms.checking import CrossCheck, cross_check
    from rfxbms.core.frequencies import DirichletMixture
    from rfxbms.draws import Draws
    from rfxbms.evidence.table import Evidence
    from rfxbms.frequencies import exceedance_probability, expected_frequency, likeliest_frequency
    from rfxbms.io.read import read_evidence
    from rfxbms.maps.analysis import random_effects_maps
    from rfxbms.maps.result import MapsResult
    from rfxbms.model import hierarchy
    from rfxbms.planning.analyses import power, sample_size
    from rfxbms.results.average import ModelAverage
    from rfxbms.results.conditions import ConditionsResult
    from rfxbms.results.factors import FactorResults
    from rfxbms.results.fixed import FixedEffectsResult
    from rfxbms.results.groups import GroupsResult
    from rfxbms.results.power import PowerResult, SampleSizeResult
    from rfxbms.results.random import RandomEffectsResult
    from rfxbms.results.robustness import RobustnessResult
    from rfxbms.selection import fixed_effects, random_effects

__version__ = "0.1.0"

__all__ = [
    "ConditionsResult",
    "ConvergenceWarning",
    "CrossCheck",
    "DirichletMixture",
    "Draws",
    "Evidence",
    "FactorResults",
    "FixedEffectsResult",
    "GroupsResult",
    "InputError",
    "MapsResult",
    "ModelAverage",
    "PowerResult",
    "RandomEffectsResult",
    "RobustnessResult",
    "SampleSizeResult",
    "average_parameters",
    "between_conditions",
    "between_groups",
    "by_factor",
    "core",
    "cross_check",
    "exceedance_probability",
    "expected_frequency",
    "family_evidence",
    "fixed_effects",
    "hierarchy",
    "likeliest_frequency",
    "plots",
    "power",
    "random_effects",
    "random_effects_maps",
    "read_evidence",
    "robustness",
    "sample_size",
]

# Names are imported on first use, since JAX and pandas take a second to load.
_SUBPACKAGES = ("core", "plots")
_HOMES = {
    "by_factor": "analyses.families",
    "family_evidence": "analyses.families",
    "between_groups": "analyses.groups",
    "between_conditions": "analyses.conditions",
    "robustness": "analyses.robustness",
    "average_parameters": "analyses.averaging",
    "FactorResults": "results.factors",
    "GroupsResult": "results.groups",
    "ConditionsResult": "results.conditions",
    "RobustnessResult": "results.robustness",
    "ModelAverage": "results.average",
    "CrossCheck": "checking",
    "cross_check": "checking",
    "Draws": "draws",
    "hierarchy": "model",
    "DirichletMixture": "core.frequencies",
    "Evidence": "evidence.table",
    "FixedEffectsResult": "results.fixed",
    "MapsResult": "maps.result",
    "RandomEffectsResult": "results.random",
    "exceedance_probability": "frequencies",
    "expected_frequency": "frequencies",
    "fixed_effects": "selection",
    "likeliest_frequency": "frequencies",
    "random_effects": "selection",
    "random_effects_maps": "maps.analysis",
    "read_evidence": "io.read",
    "power": "planning.analyses",
    "sample_size": "planning.analyses",
    "PowerResult": "results.power",
    "SampleSizeResult": "results.power",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"rfxbms.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'rfxbms' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"rfxbms.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
