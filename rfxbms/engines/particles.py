"""The evidence by a particle filter over clusters of subjects, for small prior counts.

Dir(α₀) is a Dirichlet process, as `core.relabel` explains. A particle is a partition of the
subjects so far, with each cluster's model summed out. That takes away most of the peaks which
defeat bridge sampling. Each subject extends every particle in every way, and the resampling of
Fearnhead & Clifford (2003, J R Stat Soc B 65:887) thins them out. The estimate is unbiased.

This is NumPy, since its speed comes from particles that share clusters in a pool of changing size.
"""

import numpy as np


def _resample(
    rng: np.random.Generator, weights: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """About so many distinct positions, and new weights that have the old ones as their means."""
    floor = 1 / size
    for _ in range(3):
        is_heavy = weights > floor
        floor = max(weights[~is_heavy].sum() / max(size - is_heavy.sum(), 1), 1e-300)
    passed = np.floor(np.cumsum(np.minimum(weights / floor, 1)) + rng.random())
    kept = np.flatnonzero(np.diff(passed, prepend=0))
    return kept, np.maximum(weights[kept], floor)


def log_evidence(
    rng: np.random.Generator, likelihood: np.ndarray, prior: np.ndarray, num_particles: int
) -> float:
    """One estimate, from likelihoods (N, K) taken in a random order."""
    # The pool holds each cluster's size and its probability of each model. Cluster 0 is empty.
    sizes, pool = np.zeros(1), prior[None] / prior.sum()
    # A particle lists its clusters, and ends in at least one 0.
    particles, weights, total = np.zeros((1, 1), np.int32), np.ones(1), 0.0
    for seen, row in enumerate(rng.permutation(likelihood)):
        fits = pool @ row
        ways = (sizes * fits)[particles]
        ways[:, -1] = prior @ row
        ways = (ways * weights[:, None]).ravel()
        total += np.log(ways.sum() / (prior.sum() + seen))
        kept, weights = _resample(rng, ways / ways.sum(), num_particles)

        parents, slots = np.divmod(kept, particles.shape[1])
        particles = particles[parents]
        slots = np.where(slots == particles.shape[1] - 1, particles.argmin(axis=1), slots)
        joined = np.arange(len(kept)), slots
        grown, place = np.unique(particles[joined], return_inverse=True)
        particles[joined] = len(pool) + place
        if particles[:, -1].any():
            particles = np.pad(particles, ((0, 0), (0, 1)))

        is_used = np.zeros(len(pool) + len(grown), bool)
        is_used[particles] = True
        old = is_used[: len(pool)]
        sizes = np.concatenate([sizes[old], sizes[grown] + 1])
        pool = np.vstack([pool[old], pool[grown] * row / fits[grown, None]])
        particles = (np.cumsum(is_used, dtype=np.int32) - 1)[particles]
    return total
