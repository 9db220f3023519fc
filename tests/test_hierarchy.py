"""The NumPyro model in a user's own hands, and `Draws` of it."""

import jax
import numpy as np
import numpyro
import pytest
import xarray as xr
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import stats

import rfxbms
from rfxbms import Draws, InputError, hierarchy, random_effects
from tests.support import close, noise

TABLE = noise(14, 3) - 1e6
TABLE[2, 1] = -np.inf


@pytest.mark.parametrize("prior", [1.0, 1 / 16])
def test_runs_under_a_users_own_sampler_in_float32(prior):
    kernel = NUTS(hierarchy, target_accept_prob=0.95)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=6000, progress_bar=False)
    mcmc.run(jax.random.key(0), TABLE, prior, extra_fields=["diverging"])
    draws, truth = Draws(mcmc), random_effects(TABLE, prior=prior)
    assert not mcmc.get_extra_fields()["diverging"].any()
    close(rfxbms.expected_frequency(draws), truth.expected_frequency, 0.03)
    close(rfxbms.exceedance_probability(draws), truth.exceedance_probability, 0.05)

    recover = Predictive(hierarchy, mcmc.get_samples(), infer_discrete=True)
    m = recover(jax.random.key(1), TABLE, prior)["m"].reshape(-1, len(TABLE))
    close(np.eye(3)[m].mean(axis=0), truth.attribution, 0.05)
    with pytest.raises(InputError, match="wrap them in rfxbms.Draws"):
        rfxbms.exceedance_probability(mcmc)


@pytest.mark.parametrize("prior", [[1, 2, 3], [0.2, 0.5, 3]])
def test_prior_draws_are_dirichlet(prior):
    draws = Predictive(hierarchy, num_samples=4000)(jax.random.key(0), TABLE, prior)
    for count, r in zip(prior, draws["r"].T, strict=True):
        assert stats.kstest(r, stats.beta(count, sum(prior) - count).cdf).pvalue > 1e-3
    close(np.eye(3)[draws["m"]].mean(axis=(0, 1)), np.divide(prior, sum(prior)), 0.02)


def test_the_graph_goes_from_r_to_m_to_the_evidence():
    source = numpyro.render_model(hierarchy, model_args=(TABLE,)).source
    assert "r -> m" in source
    assert "m -> evidence" in source


def test_draws_give_the_frequencies_of_their_dirichlet():
    alpha = np.array([[7.0, 3, 2], [4, 9, 1]])
    rng = np.random.default_rng(0)
    r = np.stack([rng.dirichlet(row, (4, 10_000)) for row in alpha], axis=2)
    draws = Draws(r, axis=(0, 1))
    for function in ("expected_frequency", "likeliest_frequency", "exceedance_probability"):
        close(getattr(rfxbms, function)(draws), getattr(rfxbms, function)(alpha), 0.01)
    close(jax.jit(rfxbms.expected_frequency)(draws), r.mean(axis=(0, 1)), 1e-4)


@pytest.mark.parametrize("alpha", [[1, 1, 1], [0.5, 0.5, 5]])
def test_draws_of_a_density_without_a_mode_have_no_likeliest_frequency(alpha):
    draws = Draws(np.random.default_rng(0).dirichlet(alpha, 40_000))
    assert np.isnan(rfxbms.likeliest_frequency(draws)).all()


@pytest.mark.parametrize("values", [[0.5, 0.5], [[0.5, 0.6]], [[1.5, -0.5]], [[np.nan, 1]]])
def test_draws_must_be_frequencies(values):
    with pytest.raises(InputError, match="draw"):
        Draws(values)


def test_stacked_draws_are_found_by_the_name_of_their_dimension():
    r = np.random.default_rng(0).dirichlet([3, 2, 1], 50)
    for name in ("sample", "draw"):
        stacked = xr.DataArray(r.T, dims=["model", name])
        close(Draws(stacked).values, r, 0)
        with pytest.raises(InputError, match="wrap them in rfxbms.Draws"):
            rfxbms.exceedance_probability(stacked)


@pytest.mark.parametrize("axis", [2, 5, (0, 0), (), 0.5])
def test_an_axis_that_cannot_hold_draws_is_refused(axis):
    with pytest.raises(InputError, match="axis"):
        Draws(np.full((4, 5, 2), 0.5), axis=axis)
