import numpy as np
import pytest

import fieldlens as fl
from tests.surveys import build_mask_with_hole, compute_dense_matrix


def make_pencil(shape, rng, backend="cpu"):
    """Make a pencil of inhomogeneous coloured noise and masked power of both signs.

    Returns the pencil, its space, and the dense matrices of ``base`` and ``change``.
    """
    grid = fl.Grid(shape, 3.0, "float64", backend)
    space = fl.Space(grid, 2)
    depth = fl.Diagonal(fl.Map(rng.uniform(1, 1.5, shape), grid))
    mask = fl.Diagonal(build_mask_with_hole(grid))
    base = depth @ fl.fourier_filter(grid, lambda k: 1 + 900 / (k + 500)) @ depth
    change = mask @ fl.fourier_filter(grid, lambda k: 0.5 + 2 * np.cos(k / 600)) @ mask
    base_matrix = compute_dense_matrix(base.__matmul__, space)
    change_matrix = compute_dense_matrix(change.__matmul__, space)
    return fl.Pencil(base, change, space), space, base_matrix, change_matrix


def test_pencil_bounds_action_inverse_root_and_logdet_match_dense_matrices(rng, backend):
    pencil, space, base, change = make_pencil((6, 7), rng, backend)
    eigenvalues = np.linalg.eigvals(np.linalg.solve(base, change)).real
    np.testing.assert_allclose(pencil.bounds, -1 / np.array([eigenvalues.max(), eigenvalues.min()]), 1e-4)
    for amount in (0.95 * pencil.bounds[0], 0.2, 0.95 * pencil.bounds[1]):
        covariance = pencil.at(amount)
        expected = base + amount * change
        np.testing.assert_allclose(compute_dense_matrix(covariance.__matmul__, space), expected, atol=1e-10)
        inverse = compute_dense_matrix(covariance.inv.__matmul__, space)
        np.testing.assert_allclose(inverse, np.linalg.inv(expected), atol=1e-7)
        root = compute_dense_matrix(covariance.sqrt.__matmul__, space)
        np.testing.assert_allclose(root @ root.T, expected, atol=1e-3)
        assert float(covariance.logdet(space)) == pytest.approx(np.linalg.slogdet(expected)[1], abs=1e-3)


def test_stochastic_pencil_logdet_is_accurate_beyond_series_convergence_radius(rng):
    pencil, space, base, change = make_pencil((20, 22), rng)
    convergence_radius = -pencil.bounds[0]
    assert pencil.bounds[1] > 1.5 * convergence_radius
    eigenvalues = np.linalg.eigvals(np.linalg.solve(base, change)).real
    for amount in np.array([-0.9, 0.3, 1.4]) * convergence_radius:
        scaled = amount * eigenvalues
        # The linear term is estimated with 768 probes, and the remainder with 32.
        standard_error = np.sqrt(2 * np.sum(scaled**2 / 768 + (np.log1p(scaled) - scaled) ** 2 / 32))
        expected = np.linalg.slogdet(base + amount * change)[1]
        assert pencil.at(amount).logdet(space) == pytest.approx(expected, abs=2 * standard_error)


def test_pencil_log_density_and_amount_gradient_match_dense_reference(rng):
    pencil, space, base, change = make_pencil((6, 7), rng)
    data = space.white_noise(rng)
    amounts = np.array([-0.2, 0.4])
    posterior = fl.Posterior(fl.Normal(fl.Observed("d", data), cov=pencil.at(fl.Parameter("a", 0.0))))

    @np.vectorize
    def compute_log_density(amount):
        matrix = base + amount * change
        pixels = data.array.ravel()
        return -(pixels @ np.linalg.solve(matrix, pixels) + np.linalg.slogdet(2 * np.pi * matrix)[1]) / 2

    log_density, gradient = posterior.logpdf_and_gradient(a=amounts)
    np.testing.assert_allclose(log_density, compute_log_density(amounts), 1e-7)
    finite_difference = (compute_log_density(amounts + 1e-5) - compute_log_density(amounts - 1e-5)) / 2e-5
    np.testing.assert_allclose(gradient["a"], finite_difference, 1e-5)


def test_pencil_rejects_amount_outside_bounds(rng):
    pencil, *_ = make_pencil((6, 7), rng)
    with pytest.raises(fl.InputError, match=r"amount must be in \(.*\) for the covariance to be positive"):
        pencil.at(1.01 * pencil.bounds[1])
