"""Group-level Bayesian model selection: which model prevails, and how sure is that?"""

import importlib
from typing import TYPE_CHECKING, Any

from rfxbms.errors import ConvergenceWarning, InputError

if TYPE_CHECKING:
    from rfxbms import core, plots
    from rfxbms.checking import CrossCheck, cross_check
    from rfxbms.core.frequencies import DirichletMixture
    from rfxbms.draws import Draws
    from rfxbms.evidence.table import Evidence
    from rfxbms.frequencies import exceedance_probability, expected_frequency, likeliest_frequency
    from rfxbms.io.read import read_evidence
    from rfxbms.maps.analysis import random_effects_maps
    from rfxbms.maps.result import MapsResult
    from rfxbms.model import hierarchy
    from rfxbms.results.fixed import FixedEffectsResult
    from rfxbms.results.random import RandomEffectsResult
    from rfxbms.selection import fixed_effects, random_effects

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "CrossCheck",
    "DirichletMixture",
    "Draws",
    "Evidence",
    "FixedEffectsResult",
    "InputError",
    "MapsResult",
    "RandomEffectsResult",
    "core",
    "cross_check",
    "exceedance_probability",
    "expected_frequency",
    "fixed_effects",
    "hierarchy",
    "likeliest_frequency",
    "plots",
    "random_effects",
    "random_effects_maps",
    "read_evidence",
]

# Names are imported on first use, since JAX and pandas take a second to load.
_SUBPACKAGES = ("core", "plots")
_HOMES = {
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
