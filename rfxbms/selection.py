"""The two analyses of a table of log evidences."""

import warnings
from typing import Any

import numpy as np

from rfxbms.engines import exact, gibbs, variational
from rfxbms.engines.solution import Solution
from rfxbms.errors import ConvergenceWarning, listing
from rfxbms.evidence import arguments
from rfxbms.evidence.checks import Checked, check_choice, check_evidence, describe_cell
from rfxbms.options import METHODS
from rfxbms.results import wording
from rfxbms.results.base import read_only
from rfxbms.results.fixed import FixedEffectsResult, centred_sums
from rfxbms.results.random import RandomEffectsResult

SINGLE_TABLE_ERROR = 0.002
BATCH_ERROR = 0.01

# Smaller errors would take over 10^9 draws.
_SMALLEST_ERROR = 1e-5


def random_effects(
    log_evidence: Any,
    *,
    prior: Any = 1.0,
    method: str = "auto",
    missing: str = "raise",
    seed: int = 0,
    standard_error: float | None = None,
    max_sweeps: int | None = None,
    num_chains: int | None = None,
    num_draws: int | None = None,
    num_warmup: int = 1000,
) -> RandomEffectsResult:
    """Find how frequent each model is in the population, if subjects may differ in their model.

    Parameters
    ----------
    log_evidence : array of shape (..., N, K), DataFrame, DataArray or Evidence
        A row for each subject and a column for each model. Leading axes are independent analyses.
        -inf means that a model is impossible for a subject.
    prior : float, vector, mapping or "1/K"
        The Dirichlet prior's count for each model. SPM uses 1, and the VBA toolbox 1/K.
    method : {"auto", "exact", "gibbs", "nuts", "vb"}
        "exact", "gibbs" and "nuts" give the true posterior, and "auto" takes "exact" where it is
        affordable and "gibbs" elsewhere.
        "vb" is the approximation that SPM, VBA and MACS report.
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
    check_choice("method", method, METHODS)
    checked = check_evidence(log_evidence, missing)
    counts = arguments.prior_counts(prior, checked.evidence.models)
    seed = arguments.check_seed(seed)
    if standard_error is None:
        standard_error = SINGLE_TABLE_ERROR if checked.evidence.values.ndim == 2 else BATCH_ERROR
    standard_error = arguments.number_between("standard_error", standard_error, _SMALLEST_ERROR, 1)
    max_sweeps = arguments.optional_number("max_sweeps", max_sweeps, 1, 10**9)
    num_chains = arguments.optional_number("num_chains", num_chains, 1, 10**4)
    num_draws = arguments.optional_number("num_draws", num_draws, 8, 10**7)
    num_warmup = arguments.whole_number("num_warmup", num_warmup, 0, 10**6)

    tables = checked.tables
    if method == "auto":
        is_affordable = exact.Size.of(*tables.shape[1:]).is_within(exact.AFFORDABLE)
        method = "exact" if is_affordable else "gibbs"
    solution: Solution
    if method == "gibbs":
        solution = gibbs.solve(tables, counts, seed, standard_error, max_sweeps)
    elif method == "nuts":
        from rfxbms.engines import nuts  # NumPyro takes half a second to import

        solution = nuts.solve(
            tables, counts, nuts.Settings(seed, num_chains, num_draws, num_warmup)
        )
    else:
        solution = (exact if method == "exact" else variational).solve(tables, counts)
    if not solution.converged.all():
        message = f'"{method}" did not converge: {wording.shortfall(solution)}'
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return RandomEffectsResult(*checked, solution)


def fixed_effects(
    log_evidence: Any, *, prior: Any = None, missing: str = "raise"
) -> FixedEffectsResult:
    """Find which model is right, if the same one is right for every subject.

    Parameters
    ----------
    log_evidence : array of shape (..., N, K), DataFrame, DataArray or Evidence
        As for `random_effects`.
    prior : vector or mapping, optional
        The models' prior probabilities, up to a factor. The default is uniform.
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
    weights = arguments.positive_weights(1 if prior is None else prior, checked.evidence.models)
    weights = weights / weights.max()  # so that their sum is finite
    sums, offset = centred_sums(checked.evidence.values)
    _check_some_model_is_possible(checked, sums)
    return FixedEffectsResult(*checked, read_only(weights / weights.sum()), sums, offset)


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
