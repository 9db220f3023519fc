"""The maps that a result can hold, and the names of their files."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Field(NamedTuple):
    """One kind of map."""

    # With no "_" in any of these, no model's name can make the name of another file.
    short_name: str
    is_per_model: bool = True
    # float32 holds a probability to 6e-8, but loses the sixth decimal of a number above 16.
    file_type: type = np.float32


FIELDS = {
    "expected_frequency": Field("ef"),
    "likeliest_frequency": Field("lf"),
    "exceedance_probability": Field("ep"),
    "protected_exceedance_probability": Field("pxp"),
    "alpha": Field("alpha", file_type=np.float64),
    "standard_error": Field("se"),
    "posterior_probability": Field("ffx-pp"),
    "log_group_bayes_factor": Field("ffx-lgbf", file_type=np.float64),
    "omnibus_risk": Field("bor", is_per_model=False),
    "omnibus_risk_standard_error": Field("bor-se", is_per_model=False),
    "is_converged": Field("converged", is_per_model=False),
    "num_subjects": Field("num-subjects", is_per_model=False),
    "selected_model": Field("selected-model", is_per_model=False),
    "mask": Field("mask", is_per_model=False, file_type=np.uint8),
}

RECORD, OVERVIEW = "maps.json", "overview.png"

# Four bytes a letter still leave room for an ending, within the usual limit of 255 bytes.
_LONGEST_STEM = 50
_WINDOWS_DEVICE = re.compile(r"^(con|prn|aux|nul|com\w|lpt\w)\.", re.IGNORECASE)


def fields_for(method: str, missing: str, fixed_effects: bool) -> tuple[str, ...]:
    """The maps that these settings give."""
    is_sampled = method in ("gibbs", "nuts")
    is_wanted = {
        "alpha": method == "vb",
        "standard_error": is_sampled,
        "omnibus_risk_standard_error": is_sampled,
        "is_converged": method != "exact",
        "num_subjects": missing == "drop",
        "posterior_probability": fixed_effects,
        "log_group_bayes_factor": fixed_effects,
    }
    return tuple(field for field in FIELDS if is_wanted.get(field, True))


def _safe(name: str) -> str:
    stem = re.sub(r"[^\w.+-]+", "_", unicodedata.normalize("NFKC", name)).lstrip("._-")
    return _WINDOWS_DEVICE.sub(r"\1_", stem)[:_LONGEST_STEM] or "model"


def file_stems(names: Sequence[str]) -> list[str]:
    """The start of each model's file names: safe on any system, and distinct in any letter case.

    Examples
    --------
    >>> file_stems(["rl", "RL", "../x", "a/b", "a_b", ""])
    ['rl', 'RL-2', 'x', 'a_b-2', 'a_b', 'model']
    """
    stems, taken = {}, set()
    # A name that is safe as it stands has the first claim to its files.
    for name in sorted(names, key=lambda name: _safe(name) != name):
        numbered = (f"{_safe(name)}-{number}" for number in itertools.count(2))
        choices = itertools.chain([_safe(name)], numbered)
        stems[name] = next(stem for stem in choices if stem.upper().casefold() not in taken)
        taken.add(stems[name].upper().casefold())
    return [stems[name] for name in names]


def file_names(
    fields: Sequence[str], names: Sequence[str], suffix: str
) -> dict[tuple[str, str | None], str]:
    """The file of each field and model. The model is None for a map that all share."""
    stems, files = file_stems(names), dict[tuple[str, str | None], str]()
    for field in fields:
        ending = FIELDS[field].short_name + suffix
        if FIELDS[field].is_per_model:
            files |= {(field, n): f"{stem}_{ending}" for n, stem in zip(names, stems, strict=True)}
        else:
            files[field, None] = ending
    return files
