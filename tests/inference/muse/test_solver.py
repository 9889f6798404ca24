"""MUSE's estimates and their errors against closed forms, and its rejection of invalid problems."""

import numpy as np
import pytest

import fieldlens as fl
from tests.inference.muse.bandpower_model import GRID, SERIAL, build_bandpower_problem


def test_muse_matches_maximum_likelihood_for_gaussian_data():
    problem = build_bandpower_problem([3.0, 1.0, 0.4])
    result = fl.muse(problem.posterior, simulations=200, **SERIAL)
    assert result.converged
    assert result.iterations > 1
    assert np.all(abs(result.mean["A"] - problem.maximum_likelihood) < 3 * result.mean_error["A"])
    assert np.all(result.mean_error["A"] < 0.11 * result.sd["A"])
    assert np.all(abs(result.sd["A"] - problem.compute_sd(result.point["A"])) < 3 * result.sd_error["A"])
    np.testing.assert_allclose(result.responses["A"], np.eye(3), atol=1e-9)
    np.testing.assert_allclose(result.responses["noise"], 1, atol=0.15)  # excess noise is fitted as signal


@pytest.mark.long
def test_monte_carlo_errors_match_scatter_between_seeds():
    problem = build_bandpower_problem([1.1, 1.0, 0.9])
    mean_pulls = []
    sd_pulls = []
    for seed in range(40):
        result = fl.muse(problem.posterior, simulations=40, seed=seed, **SERIAL)
        mean_pulls.append((result.mean["A"] - problem.maximum_likelihood) / result.mean_error["A"])
        sd_pulls.append((result.sd["A"] - problem.compute_sd(result.point["A"])) / result.sd_error["A"])
    assert np.sqrt(np.mean(np.square(mean_pulls))) == pytest.approx(1, abs=0.25)
    assert np.sqrt(np.mean(np.square(sd_pulls))) == pytest.approx(1, abs=0.25)


def test_gaussian_prior_combines_with_likelihood_by_inverse_variance():
    problem = build_bandpower_problem([1.0, 1.0, 1.0], fl.Gaussian(1.0, 0.1))
    result = fl.muse(problem.posterior, **SERIAL)
    data_precision = problem.compute_sd(1.0) ** -2
    prior_precision = 100
    precision = data_precision + prior_precision
    expected_mean = (data_precision * problem.maximum_likelihood + prior_precision) / precision
    np.testing.assert_allclose(result.mean["A"], expected_mean, atol=0.03)
    np.testing.assert_allclose(result.sd["A"], precision**-0.5, rtol=0.15)


def test_flat_prior_bounds_point_and_quantile_but_not_mean():
    problem = build_bandpower_problem([1.0, 1e-6, 1.0], seed=4)
    result = fl.muse(problem.posterior, simulations=60, **SERIAL)
    assert result.mean["A"][1] == pytest.approx(problem.maximum_likelihood[1], abs=0.02)
    assert result.mean["A"][1] < 0 < result.point["A"][1] < result.quantile("A[1]", 0.95) < 0.1


def test_muse_warns_when_iteration_limit_is_reached(monkeypatch):
    monkeypatch.setattr("fieldlens.inference.muse.solver._MAX_ITERATIONS", 1)
    posterior = build_bandpower_problem([5.0, 5.0, 5.0]).posterior
    with pytest.warns(fl.ConvergenceWarning):
        result = fl.muse(posterior, simulations=16, **SERIAL)
    assert not result.converged


@pytest.mark.parametrize(
    ("build_variance", "simulations", "expected_message"),
    [
        (lambda a, b: a * b, 16, "parameters a, b are degenerate"),
        (lambda a, b: a + 0 * b, None, "do not depend on b"),
        (lambda a, b: 1.0, None, "nothing to estimate"),
        (lambda a, b: a, 5, "from 16"),
    ],
)
def test_muse_rejects_problem_that_it_cannot_estimate(build_variance, simulations, expected_message):
    field = fl.Latent("f", GRID)
    data = fl.Observed("d", fl.Space(GRID).white_noise(0))
    variance = build_variance(*(fl.Parameter(name, 1.0, fl.Uniform(0, 3)) for name in "ab"))
    posterior = fl.Posterior(fl.Normal(field, cov=variance), fl.Normal(data, mean=field, cov=1.0))
    with pytest.raises(fl.InputError, match=expected_message):
        fl.muse(posterior, simulations=simulations, **SERIAL)
