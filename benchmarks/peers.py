"""What users would run without rfxbms. groupBMC is used as a black box, with its defaults."""

import numpy as np
from scipy import special, stats


def groupbmc_fit(table):
    from groupBMC.groupBMC import GroupBMC

    return GroupBMC(table.T).get_result()


def groupbmc_exceedance(alpha):
    from groupBMC.groupBMC import exceedance_probability

    return exceedance_probability(stats.dirichlet(alpha))


def scipy_exceedance(alpha):
    """Gauss-Legendre quadrature with 64 nodes, vectorised over the rows of alpha."""
    nodes, weights = np.polynomial.legendre.leggauss(64)
    largest = alpha.max(axis=1)[:, None, None]
    low, high = np.maximum(largest - 8 * largest**0.5, 0), largest + 8 * largest**0.5 + 20
    q, shape = low + (high - low) * (nodes + 1) / 2, alpha[..., None]
    below = np.maximum(special.gammainc(shape, q), 1e-300)
    density = np.exp((shape - 1) * np.log(q) - q - special.gammaln(shape))
    return (density / below * below.prod(axis=1, keepdims=True) * (high - low) / 2) @ weights


def numpy_exceedance(alpha, num_draws, seed=0):
    winners = np.random.default_rng(seed).dirichlet(alpha, num_draws).argmax(axis=1)
    return np.bincount(winners, minlength=len(alpha)) / num_draws
