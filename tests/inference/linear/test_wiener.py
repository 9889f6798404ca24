from typing import NamedTuple

import numpy as np
import pytest

import fieldlens as fl
from tests.reference import compute_relative_error, load_reference_problem
from tests.surveys import build_small_posterior, compute_dense_matrix, flatten_pixels, with_simulated_data


class DenseProblem(NamedTuple):
    """A masked posterior, its potential, and the dense conditional mean and covariance of the CMB."""

    posterior: fl.Posterior
    phi: fl.Field
    mean: np.ndarray
    covariance: np.ndarray


@pytest.fixture(scope="module")
def problem(backend):
    posterior, truth = with_simulated_data(build_small_posterior((8, 9), backend=backend), 1)
    space = fl.Space.from_field(truth["f"])
    data_mean = posterior.terms["d"].mean
    response = compute_dense_matrix(lambda f: fl.evaluate(data_mean, f=f, phi=truth["phi"], A_phi=1.0), space)
    prior = compute_dense_matrix(posterior.terms["f"].cov.__matmul__, space)
    noise = compute_dense_matrix(posterior.terms["d"].cov.__matmul__, space)
    gain = prior @ response.T @ np.linalg.inv(response @ prior @ response.T + noise)
    mean = gain @ flatten_pixels(truth["d"])
    return DenseProblem(posterior, truth["phi"], mean, prior - gain @ response @ prior)


def test_wiener_filter_matches_dense_solution(problem):
    filtered = fl.wiener_filter(problem.posterior, phi=problem.phi)
    np.testing.assert_allclose(flatten_pixels(filtered), problem.mean, atol=1e-6)


def test_constrained_draws_have_conditional_mean_and_covariance(problem):
    draw_count = 600
    draws = flatten_pixels(fl.constrained_draw(problem.posterior, 3, batch=(draw_count,), phi=problem.phi))
    variances, eigenvectors = np.linalg.eigh(problem.covariance)
    is_nonzero = variances > 1e-9 * variances.max()
    whitened = (draws - problem.mean) @ eigenvectors[:, is_nonzero] / np.sqrt(variances[is_nonzero])
    sample_covariance = whitened.T @ whitened / draw_count
    assert abs(whitened.mean(axis=0)).max() < 4 / np.sqrt(draw_count)
    assert abs(sample_covariance - np.eye(is_nonzero.sum())).max() < 4.5 * np.sqrt(2 / draw_count)
    assert np.mean(whitened**2) == pytest.approx(1, abs=4 * np.sqrt(2 / whitened.size))


def test_wiener_filter_of_batch_matches_each_element(backend):
    posterior, truth = with_simulated_data(build_small_posterior((8, 9), backend=backend), 2, batch=(3,))
    data = truth["d"] * np.array([1.0, 0.0, 30.0])
    batch = fl.wiener_filter(posterior.with_data(d=data), phi=truth["phi"])
    for index in range(3):
        expected = flatten_pixels(
            fl.wiener_filter(posterior.with_data(d=data[index]), phi=truth["phi"][index])
        )
        np.testing.assert_allclose(flatten_pixels(batch[index]), expected, atol=1e-4 * expected.std())


def test_wiener_filter_of_two_observations_equals_filter_of_their_mean(rng, backend):
    grid = fl.Grid((6, 7), 3.0, "float64", backend)
    temperature = fl.Latent("T", grid)
    data = fl.Space(grid).white_noise(rng, (2,))
    terms = [
        fl.Normal(fl.Observed(f"band {index}", data[index]), mean=temperature, cov=2.0) for index in (0, 1)
    ]
    filtered = fl.wiener_filter(fl.Posterior(fl.Normal(temperature, cov=3.0), *terms))
    np.testing.assert_allclose(flatten_pixels(filtered), 0.75 * flatten_pixels(data).mean(axis=0), atol=1e-9)


def test_custom_preconditioner_changes_iteration_count_but_not_solution(problem):
    fl.wiener_filter(problem.posterior, phi=problem.phi, max_iterations=15)
    with pytest.raises(fl.ConvergenceError):
        fl.wiener_filter(problem.posterior, phi=problem.phi, preconditioner=fl.Identity(), max_iterations=30)
    filtered = fl.wiener_filter(problem.posterior, phi=problem.phi, preconditioner=fl.Identity())
    np.testing.assert_allclose(flatten_pixels(filtered), problem.mean, atol=1e-5)


def test_wiener_filter_raises_convergence_error_at_max_iterations(problem):
    with pytest.raises(fl.ConvergenceError, match="residual"):
        fl.wiener_filter(problem.posterior, phi=problem.phi, max_iterations=2)


def test_wiener_filter_rejects_two_latent_fields_without_values(problem):
    with pytest.raises(fl.InputError, match="no value for: f, phi"):
        fl.wiener_filter(problem.posterior)


def test_wiener_filter_rejects_nonlinear_field(problem):
    with pytest.raises(fl.InputError, match="phi does not enter the data linearly"):
        fl.wiener_filter(problem.posterior, f=problem.posterior.known_values["d"])


def test_wiener_filter_matches_cmblensing(shared):
    posterior, reference = load_reference_problem(shared, "float32")
    filtered = fl.wiener_filter(posterior, phi=reference["phi"])
    assert compute_relative_error(filtered, reference["wiener"]) < 1e-3
