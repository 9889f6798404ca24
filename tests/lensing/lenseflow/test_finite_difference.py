import numpy as np
import pytest
from scipy.linalg import expm

import fieldlens as fl
from fieldlens.lensing import FiniteDifferenceFlow
from fieldlens.lensing.lenseflow.finite_difference_kernels import STENCIL_TAPS
from tests.lensing.directions import parametrize_direction
from tests.lensing.gradient_checks import assert_gradients_match_finite_differences
from tests.lensing.potentials import compute_deflection, draw_fiducial_phi, draw_white_phi, make_sinusoid_phi
from tests.surveys import compute_dense_matrix

GRID = fl.Grid((10, 9), (3.0, -2.0), "float64")


def build_stencil_matrix(pixel_count, pixel_size):
    """Build the circulant matrix of the finite-difference derivative along one axis."""
    identity = np.eye(pixel_count)
    forward = sum(
        float(tap) * np.roll(identity, offset, axis=1) for offset, tap in enumerate(STENCIL_TAPS, 1)
    )
    return (forward - forward.T) / pixel_size


def build_generator_matrix(phi):
    """Build the matrix of grad phi . grad."""
    grid = phi.grid
    ny, nx = grid.shape
    deflection_y, deflection_x = compute_deflection(phi)
    d_dy = np.kron(build_stencil_matrix(ny, grid.dy), np.eye(nx))
    d_dx = np.kron(np.eye(ny), build_stencil_matrix(nx, grid.dx))
    return deflection_y.reshape(-1, 1) * d_dy + deflection_x.reshape(-1, 1) * d_dx


@pytest.mark.parametrize(
    "phi",
    [
        draw_white_phi(GRID, 0.4),
        draw_white_phi(GRID.replace(shape=(2, 3)), 2.0),
        make_sinusoid_phi(GRID.replace(shape=(3, 64)), 0.8),
    ],
    ids=["white", "grid smaller than stencil", "several steps"],
)
def test_finite_difference_flow_equals_exponential_of_its_generator(phi, backend):
    flow = FiniteDifferenceFlow(phi.to_backend(backend), 1e-9)
    exponential = expm(build_generator_matrix(phi))
    space = fl.Space(flow.grid)
    cases = [(flow, exponential), (flow.H, exponential.T), (flow.inv, np.linalg.inv(exponential))]
    for operator, expected in cases:
        np.testing.assert_allclose(compute_dense_matrix(operator.__matmul__, space), expected, atol=1e-7)
    assert np.linalg.det(exponential) == pytest.approx(1)


@parametrize_direction
@pytest.mark.parametrize("spin", [0, 2, (0, 2)], ids=str)
def test_finite_difference_flow_gradients_match_numerical_derivatives(spin, with_direction):
    weights, f = fl.Space(GRID, spin).white_noise(1, (2, 3))
    flow = with_direction(FiniteDifferenceFlow(fl.Latent("phi", GRID), 1e-12))
    values = {"f": f, "phi": draw_white_phi(GRID, 8.0) * np.array([1, 0.1, -0.5])}
    assert_gradients_match_finite_differences(fl.dot(weights, flow @ fl.Latent("f", GRID, spin)), values)


def test_finite_difference_flow_approximates_lenseflow_on_smooth_map():
    grid = fl.Grid(64, 3.0)
    f = fl.fourier_filter(grid, lambda ell: ell < 2000) @ fl.Space(grid, 2).white_noise(1)
    phi = fl.fourier_filter(grid, lambda ell: ell < 400) @ draw_fiducial_phi(grid)
    lensed = fl.LenseFlow(phi) @ f
    error = FiniteDifferenceFlow(phi) @ f - lensed
    lensing_effect = lensed - f
    assert fl.dot(error, error) < 0.05**2 * fl.dot(lensing_effect, lensing_effect)
