import numpy as np
import pytest
from scipy import stats

import fieldlens as fl

PRIORS = [(fl.Uniform(-1, 3), stats.uniform(-1, 4)), (fl.Gaussian(2, 0.5), stats.norm(2, 0.5))]


@pytest.mark.parametrize(("prior", "reference"), PRIORS)
def test_logpdf_and_draws_match_scipy(prior, reference, rng):
    values = np.array([-2.0, -0.5, 2.9, 3.1])
    np.testing.assert_allclose(prior.logpdf(values), reference.logpdf(values))
    assert stats.kstest(prior.sample(rng, (4000,)), reference.cdf).pvalue > 0.01


@pytest.mark.parametrize(("prior", "reference"), PRIORS)
def test_unbounded_coordinate_has_equivalent_distribution(prior, reference):
    coordinates = np.array([-4.0, -0.3, 1.0, 6.0])

    def differentiate_numerically(function):
        return (function(coordinates + 1e-6)[0] - function(coordinates - 1e-6)[0]) / 2e-6

    values, jacobians = prior.from_unbounded(coordinates)
    log_densities, derivatives = prior.compute_unbounded_logpdf(coordinates)
    np.testing.assert_allclose(prior.to_unbounded(values), coordinates)
    np.testing.assert_allclose(jacobians, differentiate_numerically(prior.from_unbounded), rtol=1e-6)
    np.testing.assert_allclose(
        derivatives, differentiate_numerically(prior.compute_unbounded_logpdf), rtol=1e-6
    )
    assert np.ptp(log_densities - reference.logpdf(values) - np.log(jacobians)) < 1e-10


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda: fl.Uniform(1, 1), "low < high"),
        (lambda: fl.Uniform(0, np.inf), "finite bounds"),
        (lambda: fl.Gaussian(0, 0), "positive sd"),
        (lambda: fl.Parameter("a", 5.0, fl.Uniform(0, 1)), "outside its prior"),
        (lambda: fl.Parameter("a", 1.0, (0, 3)), "such as Uniform"),
        (lambda: fl.Parameter("a", [1.0, 2.0]), "Declare a vector with shape="),
        (lambda: fl.Parameter("a", 1.0, shape=3), "shape of a must be"),
        (lambda: fl.Parameter(1.0, "a"), "name, the first argument"),
    ],
)
def test_prior_and_parameter_reject_invalid_arguments(invalid_call, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        invalid_call()
