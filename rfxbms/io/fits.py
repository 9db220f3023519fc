"""Each subject's elpd from an ArviZ fit, by PSIS-LOO (Vehtari, Gelman & Gabry 2017)."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rfxbms.errors import ConvergenceWarning, InputError, listing, quoted
from rfxbms.evidence.coded import Coded
from rfxbms.evidence.columns import find_name, names_subjects
from rfxbms.evidence.table import labels
from rfxbms.io.arviz import relative_efficiency, smoothed_weights
from rfxbms.io.request import Request

_SAMPLE_DIMS = ("chain", "draw")

# The Pareto tail is at most a fifth of the draws, and is fitted to at least five.
_FEWEST_DRAWS = 25


class Score(NamedTuple):
    """One model's result for one subject."""

    subject: str
    model: str
    elpd: float
    num_observations: int  # zero for a chance model, which may give one total for all of them
    num_unreliable: int
    largest_k: float


def is_fit(source: object) -> bool:
    """Whether the source is an InferenceData or a DataTree."""
    return any(kind.__name__ in ("InferenceData", "DataTree") for kind in type(source).__mro__)


def _log_likelihood(fit: Any, variable: str | None) -> Any:
    """The pointwise log likelihood, whose last axes are the chains and the draws."""
    names = list(map(str, getattr(getattr(fit, "log_likelihood", None), "data_vars", ())))
    if not names:
        raise InputError("the fit has no log_likelihood group; save one when you sample")
    if len(names) > 1 and variable is None:
        raise InputError(f"choose one of the log likelihoods {quoted(names)} with variable=")
    array = fit.log_likelihood[names[find_name(variable or names[0], names, "log likelihood")]]
    array = array.expand_dims([dim for dim in _SAMPLE_DIMS if dim not in array.dims])
    return array.transpose(..., *_SAMPLE_DIMS)


def _owners(fit: Any, points: Any, subject: str | None) -> np.ndarray:
    """The subject of each observation, from a dimension, a coordinate or the stored data."""
    found = {name: points[name] for name in (*points.dims, *points.coords)}
    for group in ("constant_data", "observed_data"):
        for name, stored in getattr(getattr(fit, group, None), "data_vars", {}).items():
            if stored.dims and set(stored.dims) <= set(points.dims):
                found.setdefault(name, stored)
            elif stored.shape == points.shape:
                found.setdefault(name, points.copy(data=stored.values))
    names = list(found)
    name = names[find_name(subject, names, "dimension or variable")] if subject else None
    name = name or next(filter(names_subjects, names), None)
    if name is None:
        raise InputError(
            "name the dimension, coordinate or constant_data variable that says whose each "
            f"observation is with subject=; the fit has {quoted(names) or 'none'}"
        )
    owners = found[name].variable.set_dims(dict(points.sizes)).transpose(*points.dims).values
    # An index such as subject_idx points into the subjects' own coordinate.
    for dim, coordinate in getattr(getattr(fit, "posterior", None), "coords", {}).items():
        is_subjects = names_subjects(dim) and name not in points.dims
        if is_subjects and np.array_equal(np.unique(owners), np.arange(coordinate.size)):
            if not np.isin(owners, coordinate.values).all():
                owners = coordinate.values[owners.astype(int)]
            break
    return np.asarray(owners).ravel()


def _leave_one_out(fit: Any, log_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The elpd and the Pareto k of each row of (observations, draws)."""
    from scipy.special import logsumexp

    lowest = log_likelihood.min(axis=1)
    elpd, pareto_k = lowest.copy(), np.full(len(lowest), -np.inf)
    varies = np.isfinite(lowest) & (log_likelihood.max(axis=1) > lowest)
    if not varies.any():
        return elpd, pareto_k
    num_draws = log_likelihood.shape[1]
    if num_draws < _FEWEST_DRAWS:
        raise InputError(f"the fit has {num_draws} draws, and PSIS-LOO needs {_FEWEST_DRAWS}")
    efficiency = relative_efficiency(fit)
    # Where a lapse rate puts a floor under the likelihood, the largest weights are all equal.
    # They then have no tail to smooth, and plain importance sampling is sound.
    tail = int(min(num_draws / 5, 3 * np.sqrt(num_draws / efficiency)))
    is_bounded = varies & ((log_likelihood == lowest[:, None]).sum(axis=1) >= tail)
    elpd[is_bounded] = np.log(num_draws) - logsumexp(-log_likelihood[is_bounded], axis=1)
    if (has_tail := varies & ~is_bounded).any():
        log_weights, pareto_k[has_tail] = smoothed_weights(log_likelihood[has_tail], efficiency)
        elpd[has_tail] = logsumexp(log_weights + log_likelihood[has_tail], axis=1)
    return elpd, pareto_k


def score(fit: Any, model: str, subject: str | None, request: Request) -> list[Score]:
    """The score of one subject's fit, or without a subject, of each one in a hierarchical fit."""
    array = _log_likelihood(fit, request.variable)
    if not array.size:
        raise InputError("the fit's log likelihood is empty")
    points = array.isel(chain=0, draw=0, drop=True)
    owners = Coded.of(
        labels(_owners(fit, points, request.subject).tolist())
        if subject is None
        else [subject] * points.size
    )
    log_likelihood = np.asarray(array.values, np.float64).reshape(points.size, -1)
    elpd, pareto_k = _leave_one_out(fit, log_likelihood)
    # Subjects with fewer trials are padded with NaN or with zero.
    is_observed = ~np.isnan(log_likelihood).all(axis=1) & log_likelihood.any(axis=1)
    is_chance = not (log_likelihood.max(axis=1) > log_likelihood.min(axis=1)).any()
    threshold = min(1 - 1 / np.log10(max(log_likelihood.shape[1], _FEWEST_DRAWS)), 0.7)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners.codes, np.where(is_observed, values, 0))

    counts = total(np.ones(len(elpd))).astype(int)
    largest = np.full(len(counts), -np.inf)
    np.fmax.at(largest, owners.codes, pareto_k)
    columns = (
        np.where(counts > 0, total(elpd), np.nan),
        counts * (not is_chance),
        total(~(pareto_k <= threshold)).astype(int),
        largest,
    )
    return [Score(name, model, *row) for name, *row in zip(owners.names, *columns, strict=True)]


def check_scores(scores: Sequence[Score]) -> None:
    """Refuse elpds of different data, and warn of those that cannot be trusted."""
    firsts: dict[str, Score] = {}
    for each in filter(lambda each: each.num_observations, scores):
        first = firsts.setdefault(each.subject, each)
        if each.num_observations != first.num_observations:
            raise InputError(
                f"subject {each.subject!r} has {first.num_observations} observations in model "
                f"{first.model!r} but {each.num_observations} in {each.model!r}, so their elpds "
                "cannot be compared"
            )
    doubtful = sorted((s for s in scores if s.num_unreliable), key=lambda s: -s.largest_k)
    if doubtful:
        places = [
            f"subject {each.subject!r}, model {each.model!r} ({each.num_unreliable} of "
            f"{each.num_observations} observations, largest k {each.largest_k:.2f})"
            for each in doubtful
        ]
        message = f"Pareto k is too high to trust the elpd of {listing(places, separator='; ')}"
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
