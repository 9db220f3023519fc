import pytest

from tests.ranks import calibration


@pytest.mark.parametrize(
    ("method", "num_studies", "settings"),
    [("exact", 1000, {}), ("gibbs", 200, {}), ("nuts", 80, {"num_chains": 1, "num_draws": 250})],
)
def test_the_true_frequencies_rank_uniformly_among_the_draws(method, num_studies, settings):
    assert min(calibration(method, num_studies, (14, 4), **settings)) > 0.005


def test_the_check_catches_the_variational_approximation():
    assert min(calibration("vb", 1000, (14, 4), separation=0.5)) < 1e-6
