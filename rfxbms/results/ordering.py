"""The probability that a frequency is higher in one posterior than in an independent one.

Each marginal is a mixture of betas. In t = logit r its density is smooth, with exponential tails,
so on an even grid in u, where t = S sinh(u / S), the trapezoid rule and sinc integration both
converge geometrically (Stenger 1993, Numerical Methods Based on Sinc and Analytic Functions).
"""

from collections.abc import Sequence

import numpy as np
from scipy import fft, special

from rfxbms.core.frequencies import DirichletMixture
from rfxbms.results.intervals import marginal

# The grid leaves out exp(-_TAIL) of the probability.
_TAIL = 36.0

_LEAST_WEIGHT = 1e-16
_VALUES_AT_ONCE = 2**20


def _masses(betas: np.ndarray, logit: np.ndarray, stretch: np.ndarray) -> np.ndarray:
    weights, a, b = betas
    logs = np.array([special.log_expit(logit), special.log_expit(-logit)])
    density, step = np.zeros_like(logit), max(_VALUES_AT_ONCE // len(logit), 1)
    for start in range(0, len(weights), step):
        shapes = np.column_stack([a, b])[start : start + step]
        log_beta = special.betaln(*shapes.T)[:, None]
        density += weights[start : start + step] @ np.exp(shapes @ logs - log_beta)
    return density * stretch / (density @ stretch)


def _ordering(mixtures: Sequence[np.ndarray]) -> np.ndarray:
    """P(row > column), for mixtures that are each an array of weights, a and b."""
    _, a, b = np.hstack(mixtures)
    total = (a + b).max()
    scale, step = max(np.log(total), 4), min(0.7 / np.sqrt(total), 0.2)
    reach = scale * np.arcsinh((np.log(total + 1) + _TAIL / min(a.min(), b.min(), 1)) / scale)
    u = np.arange(-reach, reach, step)
    logit, stretch = scale * np.sinh(u / scale), np.cosh(u / scale)
    masses = np.array([_masses(betas, logit, stretch) for betas in mixtures])
    kernel = 0.5 + special.sici(np.pi * np.arange(1 - len(u), len(u)))[0] / np.pi
    size = fft.next_fast_len(len(kernel))
    below = fft.irfft(fft.rfft(masses, size) * fft.rfft(kernel, size), size)
    return np.asarray(np.clip(masses @ below[:, len(u) - 1 : len(kernel)].T, 0, 1))


def probability_higher(posteriors: Sequence[DirichletMixture]) -> np.ndarray:
    """(G, G, K), row over column, from posteriors that each have a batch of one table."""
    orderings = []
    for model in range(posteriors[0].alpha.shape[-1]):
        mixtures = [np.vstack(marginal(posterior, model)) for posterior in posteriors]
        orderings.append(_ordering([betas[:, betas[0] > _LEAST_WEIGHT] for betas in mixtures]))
    return np.where(np.eye(len(posteriors), dtype=bool)[..., None], np.nan, np.dstack(orderings))
