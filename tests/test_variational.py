import numpy as np
import pytest
from hypothesis import given

from rfxbms import random_effects
from tests import oracles
from tests.support import STUDIES, close, needs_shared, noise, published, reference, tables


def variational(table, prior=1.0):
    return random_effects(table, prior=prior, method="vb")


@needs_shared
@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.parametrize(("key", "prior"), [("vb", 1), ("vb_prior_1/K", "1/K")])
def test_matches_the_reference(study, key, prior):
    result = variational(published(study), prior)
    for field, expected in reference("tables.json")[study][key].items():
        close(getattr(result, field), expected, 1e-6)


@pytest.mark.parametrize("prior", [1.0, 0.5, 1 / 3, 0.02, 1e-4, [1e-4, 1, 30]])
@given(table=tables(12, 3))
def test_reaches_the_fixed_point_of_the_plain_iteration(prior, table):
    # Exact ties sit on a saddle, which rounding may or may not leave.
    table = table + np.array([0, 0.01, 0.02])
    result, truth = variational(table, prior), oracles.plain_variational(table, prior)
    for field in ("alpha", "attribution", "log_evidence"):
        close(getattr(result, field), getattr(truth, field), 1e-6)


def test_huge_differences_do_not_underflow():
    close(variational(np.tile([0, -10, -2200], (10, 1))).alpha, [11, 1, 1], 1e-4)
    close(variational(np.tile([0, -20, -20], (700, 1))).exceedance_probability, [1, 0, 0], 1e-12)


def test_weak_evidence_is_iterated_to_the_end():
    table = np.tile([0.02, 0], (200, 1))
    close(variational(table).alpha, oracles.plain_variational(table, 1).alpha, 1e-6)
    assert round(variational(table).alpha[0]) == 179


def test_the_free_energy_is_below_the_true_evidence():
    batch = noise(50, 12, 3)
    assert (variational(batch).log_evidence < random_effects(batch).log_evidence).all()


def test_the_frequencies_are_those_of_alpha():
    result = variational(noise(12, 3))
    close(result.expected_frequency, result.alpha / 15, 1e-12)
    close(result.likeliest_frequency, (result.alpha - 1) / 12, 1e-12)
    close(result.exceedance_probability, oracles.scipy_exceedance(result.alpha), 1e-10)
    assert not result.standard_error.any()


def test_short_strides_end_where_the_plain_iteration_does():
    tables = noise(150, 14, 6, scale=1)
    expected = [oracles.plain_variational(table, 1 / 6).alpha for table in tables]
    close(random_effects(tables, prior="1/K", method="vb").alpha, expected, 1e-6)
