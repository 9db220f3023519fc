"""Does the result hold with other priors and methods, and without any one subject?"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rfxbms.engines.choice import method_for
from rfxbms.engines.problem import Settings
from rfxbms.errors import InputError
from rfxbms.evidence.arguments import prior_counts
from rfxbms.evidence.checks import Checked, check_evidence, check_values
from rfxbms.io.factors import read_families
from rfxbms.results.robustness import RobustnessResult
from rfxbms.selection import analyse, fixed_effects, warn_unless_converged

# Leaving each subject out takes N² K values.
MAX_CELLS = 200_000_000

_USUAL_PRIORS = ("1/K", 0.5, 1, 2)


def _each_left_out(checked: Checked) -> Checked:
    """A batch with a table for each subject, in which that subject is absent."""
    evidence = checked.single("robustness")
    size = len(evidence.subjects)
    if size < 2 or size * evidence.values.size > MAX_CELLS:
        raise evidence.error(
            "to leave each subject out, there must be at least 2, and subjects² × models must be "
            f"at most {MAX_CELLS:,}"
        )
    values = np.tile(evidence.values, (size, 1, 1))
    values[np.arange(size), np.arange(size)] = np.nan
    batch = {"left_out": np.array(evidence.subjects)}
    return check_values(
        dataclasses.replace(evidence, values=values, batch=batch, coords={}), "drop"
    )


def _as_list(items: Any) -> list[Any]:
    return [items] if isinstance(items, str) or not np.iterable(items) else list(items)


def robustness(
    log_evidence: Any,
    *,
    priors: Sequence[Any] = _USUAL_PRIORS,
    methods: Sequence[str] = ("auto", "vb"),
    prior: Any = 1.0,
    method: str = "auto",
    families: Any = None,
    missing: str = "raise",
    seed: int = 0,
    **sampling: Any,
) -> RobustnessResult:
    """Repeat an analysis with other priors and methods, and with each subject left out in turn.

    Parameters
    ----------
    log_evidence : array of shape (N, K), DataFrame, DataArray or Evidence
    priors, methods : sequence
        Every prior is tried with every method. The analysis's own are always among them.
    prior, method, families, missing, seed, **sampling
        The analysis, as for `random_effects`.

    Returns
    -------
    RobustnessResult

    Examples
    --------
    >>> result = robustness([[0, -2]] * 13 + [[-40, 0]])
    >>> result.decisive_subjects, result.fixed_decisive_subjects
    ({}, {'14': 'model1'})
    """
    checked = check_evidence(log_evidence, missing)
    batch = _each_left_out(checked)
    grouping = read_families(families, checked.evidence.models)
    names = grouping.names if grouping else checked.evidence.models
    counts = dict.fromkeys(tuple(prior_counts(p, names)) for p in [prior, *_as_list(priors)])
    settings = [Settings(m, seed, **sampling).checked() for m in [method, *_as_list(methods)]]

    variants = {}
    for each in settings:
        each = each._replace(method=method_for(each.method, *checked.tables.shape))
        for alpha in counts:
            if (each.method, alpha) not in variants:
                variants[each.method, alpha] = analyse(checked, alpha, grouping, each)
    left_out = analyse(batch, prior, grouping, settings[0])
    for result in (*variants.values(), left_out):
        warn_unless_converged(result)

    fixed = fixed_left_out = None
    # Fixed effects have no answer if each model is impossible for some subject.
    with contextlib.suppress(InputError):
        fixed = fixed_effects(checked.evidence, families=grouping)
        fixed_left_out = fixed_effects(batch.evidence, families=grouping, missing="drop")
    return RobustnessResult(tuple(variants.values()), left_out, fixed, fixed_left_out)
