"""The samplers, beside NumPy and beside the model that a NumPyro user would write."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import rfxbms
from benchmarks import peers
from benchmarks.measure import STRENGTHS, Row, duration, first_and_warm, simulate, speedup

PRIOR = 1 / 8


def cross_check():
    for num_models in (3, 16):
        alpha = 1 + 20 * np.random.default_rng(0).dirichlet(np.ones(num_models))
        first, ours = first_and_warm(partial(rfxbms.cross_check, alpha))
        _, theirs = first_and_warm(partial(peers.numpy_exceedance, alpha, 10**6))
        yield Row(
            f"`cross_check`, 10^6 draws, K = {num_models}",
            f"{duration(ours)} (first call {duration(first)}); NumPy {duration(theirs)}: "
            f"**{ours / theirs:.2f}×** its time",
            "≤ 1.5×",
            ours <= 1.5 * theirs,
        )


def plain_model(table):
    import numpyro
    from numpyro import distributions

    r = numpyro.sample("r", distributions.Dirichlet(jnp.full(table.shape[1], PRIOR)))
    with numpyro.plate("subject", len(table)) as subject:
        m = numpyro.sample("m", distributions.Categorical(r), infer={"enumerate": "parallel"})
        numpyro.factor("evidence", table[subject, m])


def plain_nuts(table):
    """The warm time of four chains of 1,000 + 2,000 draws, with no compile in it, and the draws."""
    from numpyro.infer import MCMC, NUTS

    @jax.jit
    def chain(key):
        mcmc = MCMC(NUTS(plain_model), num_warmup=1000, num_samples=2000, progress_bar=False)
        mcmc.run(key, jnp.asarray(table - table.max(axis=1, keepdims=True)))
        return mcmc.get_samples()["r"]

    def run():
        with jax.enable_x64(True):
            return np.array([chain(jax.random.key(seed)) for seed in range(4)])

    return first_and_warm(run, repeats=1)[1], run()


def against_plain_nuts():
    from rfxbms.engines import diagnostics

    for label, strength in STRENGTHS.items():
        table = simulate((20, 16), strength)
        theirs, r = plain_nuts(table)
        work = f"20 × 16, α₀ = 1/8, {label}"

        nuts = partial(rfxbms.random_effects, table, prior=PRIOR, method="nuts")
        first, ours = first_and_warm(nuts, repeats=3)
        ours /= nuts().diagnostics["effective_sample_size"]
        per_draw = theirs / diagnostics.bulk_effective_size(r)
        yield speedup(f"`nuts`, an effective draw, {work}", ours, per_draw, "plain NUTS", 3, first)

        gibbs = partial(rfxbms.random_effects, table, prior=PRIOR, method="gibbs")
        first, ours = first_and_warm(gibbs)
        error = diagnostics.standard_error(np.eye(16)[r.argmax(axis=-1)]).max()
        theirs *= (error / gibbs().standard_error.max()) ** 2
        yield speedup(
            f"`gibbs`, to its standard error, {work}", ours, theirs, "plain NUTS", 50, first
        )
