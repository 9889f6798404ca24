"""The joint MAP estimate: stationarity, convergence, batches, and agreement with CMBLensing.jl."""

import numpy as np
import pytest

import fieldlens as fl
from tests.reference import load_reference_problem
from tests.surveys import build_small_posterior, flatten_pixels, with_simulated_data


def test_joint_map_is_stationary_in_unmixed_variables(backend):
    posterior, truth = with_simulated_data(build_small_posterior((16, 15), backend=backend), 1)
    estimate = fl.joint_map(posterior, tolerance=1e-4)

    def compute_gradient_norm(name, values):
        covariance_root = posterior.terms[name].cov.given({"A_phi": 1.0}).sqrt
        whitened = covariance_root @ posterior.gradient(**values)[name]
        return np.sqrt(fl.dot(whitened, whitened))

    true_fields = {"f": truth["f"], "phi": truth["phi"]}
    for name in estimate:
        assert compute_gradient_norm(name, estimate) < 1e-3 * compute_gradient_norm(name, true_fields)
    assert posterior.logpdf(**estimate) > posterior.logpdf(**true_fields)


@pytest.mark.long
def test_joint_map_with_hard_mask_converges_at_default_tolerance():
    grid = fl.Grid(40, 4.0)
    mask = fl.Map(np.pad(np.ones((24, 24)), 8), grid)
    survey = fl.Survey(mask, fl.gaussian_beam(1.0), 2.0, 300, 2500, fl.fiducial_spectra())
    posterior, _ = with_simulated_data(survey.posterior(fl.Space(grid, 2).zeros()), 1)
    expected = fl.kappa(fl.joint_map(posterior, tolerance=1e-4)["phi"])
    error = fl.kappa(fl.joint_map(posterior)["phi"]) - expected
    assert fl.dot(error, error) < 0.02**2 * fl.dot(expected, expected)


def test_joint_map_of_batch_matches_individual_estimates(backend):
    posterior, truth = with_simulated_data(build_small_posterior((12, 12), backend=backend), 2, batch=(2,))
    batched_phi = fl.joint_map(posterior, tolerance=1e-4)["phi"]
    for index in range(2):
        single_posterior = posterior.with_data(d=truth["d"][index])
        expected = flatten_pixels(fl.joint_map(single_posterior, tolerance=1e-4)["phi"])
        np.testing.assert_allclose(flatten_pixels(batched_phi[index]), expected, atol=0.01 * expected.std())


def test_line_search_backtracks_from_singular_lensing_jacobian():
    # With this prior and noise, the first full step would create a caustic.
    posterior, _ = with_simulated_data(build_small_posterior((16, 16), noise=0.5), 3, A_phi=3.0)
    estimate = fl.joint_map(posterior, A_phi=3.0, mixing=fl.Mixing(lensed=False), tolerance=1e-2)
    assert np.isfinite(estimate["phi"].array).all()
    assert estimate.log_densities[-1] > estimate.log_densities[0] + 10


def test_joint_map_raises_convergence_error_after_max_steps():
    posterior, _ = with_simulated_data(build_small_posterior((12, 12)), 1)
    with pytest.raises(fl.ConvergenceError, match="did not converge in max_steps=2"):
        fl.joint_map(posterior, max_steps=2)


def test_joint_map_correlation_with_truth_matches_cmblensing(shared):
    posterior, reference = load_reference_problem(shared, "float32")
    kappa = fl.kappa(fl.joint_map(posterior)["phi"])
    correlations = fl.correlation(kappa, fl.kappa(reference["phi"]), [50, 200, 400, 700, 1200])
    np.testing.assert_allclose(correlations, [0.933, 0.793, 0.655, 0.422], atol=0.01)


def test_joint_map_of_noisy_data_converges_relative_to_its_own_amplitude():
    posterior, _ = with_simulated_data(build_small_posterior((24, 24), noise=150.0, dtype="float32"), 1)
    actual = flatten_pixels(fl.joint_map(posterior, tolerance=3e-3)["phi"])
    expected = flatten_pixels(fl.joint_map(posterior, tolerance=1e-5)["phi"])
    np.testing.assert_allclose(actual, expected, atol=0.05 * expected.std())
    assert expected.std() > 0
