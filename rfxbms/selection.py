"""The two analyses of a table of log evidences."""

import warnings
from typing import Any

import numpy as np

from rfxbms.core.prior import Prior
from rfxbms.engines.choice import solve
from rfxbms.engines.problem import Problem, Settings
from rfxbms.errors import ConvergenceWarning, listing
from rfxbms.evidence import arguments
from rfxbms.evidence.checks import Checked, check_evidence, describe_cell
from rfxbms.io.factors import read_families
from rfxbms.options import NUM_WARMUP
from rfxbms.results import wording
from rfxbms.results.base import read_only
from rfxbms.results.fixed import FixedEffectsResult, centred_sums
from rfxbms.results.random import RandomEffectsResult


def random_effects(
    log_evidence: Any,
    *,
    prior: Any = 1.0,
    method: str = "auto",
    families: Any = None,
    missing: str = "raise",
    seed: int = 0,
    standard_error: float | None = None,
    max_sweeps: int | None = None,
    num_chains: int | None = None,
    num_draws: int | None = None,
    num_warmup: int = NUM_WARMUP,
) -> RandomEffectsResult:
    """Find how frequent each model is in the population, if subjects may differ in their model.

    Parameters
    ----------
    log_evidence : array of shape (..., N, K), DataFrame, DataArray or Evidence
        A row for each subject and a column for each model. Leading axes are independent analyses.
        -inf means that a model is impossible for a subject.
    prior : float, vector, mapping or "1/K"
        The Dirichlet prior's count for each model, or family. SPM uses 1, and the VBA toolbox 1/K.
    method : {"auto", "exact", "gibbs", "nuts", "vb"}
        "exact", "gibbs" and "nuts" give the true posterior, and "auto" takes "exact" where it is
        affordable and "gibbs" elsewhere.
        "vb" is the approximation that SPM, VBA and MACS report.
    families : mapping, sequence, DataFrame or path, optional
        Each family's models, by name or 0-based position; one label for each model; or a table
        with the column `model` and one of labels. The result is then about the families.
    missing : {"raise", "drop"}
        What to do about a subject with a NaN. In a batch, each table drops its own.
    seed : int
        The same seed gives the same result.
    standard_error : float, optional
        "gibbs" samples until each exceedance probability has at most this error. The default is
        0.002 for one table and 0.01 for a batch.
    max_sweeps : int, optional
        Where "gibbs" gives up, in sweeps of each chain. The default depends on the table's size.
    num_chains, num_draws, num_warmup : int, optional
        For "nuts"; the last two count for each chain. By default there are 4 chains on a CPU, and
        they run for 2,000 draws, or for up to 16 times as many if they need that to converge.

    Returns
    -------
    RandomEffectsResult

    Raises
    ------
    InputError
        If the input cannot be analysed. The message names the subject and the model.

    Warns
    -----
    ConvergenceWarning
        If the method stopped short of its accuracy. The result's `converged` is then false.

    Examples
    --------
    >>> result = random_effects([[0, -9], [0, -9], [0, -9], [-9, 0], [0, -9]])
    >>> result.method, result.exceedance_probability.round(3)
    ('exact', array([0.891, 0.109]))
    """
    settings = Settings(method, seed, standard_error, max_sweeps, num_chains, num_draws, num_warmup)
    result = analyse(check_evidence(log_evidence, missing), prior, families, settings)
    warn_unless_converged(result)
    return result


def analyse(
    checked: Checked,
    prior: Any,
    families: Any,
    settings: Settings,
    streams: np.ndarray | None = None,
) -> RandomEffectsResult:
    """`random_effects` of checked tables, with no warning.

    A sampler's result for a table of a batch depends on the seed and on the table's stream, which
    by default is its position.
    """
    grouping = read_families(families, checked.evidence.models)
    counts = arguments.prior_counts(prior, grouping.names if grouping else checked.evidence.models)
    if streams is None and checked.evidence.values.ndim > 2:
        streams = np.arange(len(checked.tables))
    problem = Problem(checked.tables, Prior(counts, grouping and grouping.membership), streams)
    return RandomEffectsResult(*checked, grouping, solve(problem, settings.checked()))


def warn_unless_converged(result: RandomEffectsResult) -> None:
    """Warn the caller of the public function that calls this one."""
    if not result.converged:
        message = f'"{result.method}" did not converge: {wording.shortfall(result.solution)}'
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def fixed_effects(
    log_evidence: Any, *, prior: Any = None, families: Any = None, missing: str = "raise"
) -> FixedEffectsResult:
    """Find which model is right, if the same one is right for every subject.

    Parameters
    ----------
    log_evidence : array of shape (..., N, K), DataFrame, DataArray or Evidence
        As for `random_effects`.
    prior : vector or mapping, optional
        The prior probabilities of the models or families, up to a factor. The default is uniform.
    families : mapping, sequence, DataFrame or path, optional
        As for `random_effects`. A family's prior probability is split evenly among its models.
    missing : {"raise", "drop"}
        What to do about a subject with a NaN.

    Returns
    -------
    FixedEffectsResult

    Raises
    ------
    InputError
        As `random_effects` does, and if every model is impossible for some subject.

    Examples
    --------
    >>> result = fixed_effects([[-10, -12], [-11, -12], [-14, -13]])
    >>> result.log_group_bayes_factor
    array([[ 0.,  2.],
           [-2.,  0.]])
    """
    checked = check_evidence(log_evidence, missing)
    grouping = read_families(families, checked.evidence.models)
    names = grouping.names if grouping else checked.evidence.models
    weights = arguments.positive_weights(1 if prior is None else prior, names)
    weights = weights / weights.max()  # so that their sum is finite
    sums, offset = centred_sums(checked.evidence.values)
    _check_some_model_is_possible(checked, sums)
    return FixedEffectsResult(*checked, grouping, read_only(weights / weights.sum()), sums, offset)


def _check_some_model_is_possible(checked: Checked, sums: np.ndarray) -> None:
    hopeless = np.argwhere(np.isneginf(sums).all(axis=-1))
    if len(hopeless):
        table = tuple(hopeless[0])
        worst = np.nanargmin(checked.evidence.values[table], axis=0)
        cells = [describe_cell(checked.evidence, (*table, i, k)) for k, i in enumerate(worst)]
        raise checked.evidence.error(
            "fixed effects need one model that is possible for every subject, but each sums to "
            f"-inf: {listing(cells, separator='; ')}"
        )
