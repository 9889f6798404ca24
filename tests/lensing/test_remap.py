import numpy as np
import pytest

import fieldlens as fl
from tests.lensing.gradient_checks import assert_gradients_match_finite_differences
from tests.lensing.potentials import compute_deflection, draw_fiducial_phi, draw_white_phi

GRID = fl.Grid((10, 9), (3.0, -2.0), "float64")


def build_interpolation_matrix(phi):
    """Build the matrix from the pixels to the deflected pixels, by a direct Fourier sum along each axis."""
    grid = phi.grid
    deflection = compute_deflection(phi)
    matrix = 1.0
    for axis, pixel_size in enumerate((grid.dy, grid.dx)):
        positions = np.indices(grid.shape)[axis]
        deflected_positions = positions + deflection[axis] / pixel_size
        offsets = deflected_positions.reshape(-1, 1) - positions.ravel()
        frequencies = np.fft.fftfreq(grid.shape[axis])
        matrix = matrix * np.cos(2 * np.pi * frequencies * offsets[..., None]).mean(axis=-1)
    return matrix


@pytest.mark.parametrize("shape", [(10, 9), (7, 8), (6, 6), (2, 3)], ids=str)
def test_remap_and_its_adjoint_match_direct_fourier_sum(shape):
    phi = draw_white_phi(GRID.replace(shape=shape), 3.0)
    remap = fl.Remap(phi, 1e-11)
    expected = np.kron(np.eye(3), build_interpolation_matrix(phi))
    space = fl.Space(phi.grid, (0, 2))
    np.testing.assert_allclose(fl.to_dense(remap, space), expected, atol=1e-9)
    np.testing.assert_allclose(fl.to_dense(remap.H, space), expected.T, atol=1e-9)


@pytest.mark.parametrize("tolerance", [1e-2, 1e-4, 1e-5])
@pytest.mark.parametrize("shape", [(64, 45), (8, 2048), (400, 400)], ids=str)
def test_remap_meets_tolerance_in_float32(shape, tolerance):
    grid32 = fl.Grid(shape, 3.0)
    grid64 = grid32.replace(dtype="float64")
    phi = draw_fiducial_phi(grid32)
    f = fl.Space(grid32, 2).white_noise(1)
    expected = (fl.Remap(fl.Fourier(phi.array, grid64), 1e-10) @ fl.QUMap(f.array, grid64)).array
    actual = (fl.Remap(phi, tolerance) @ f).array
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("spin", [0, 2, (0, 2)], ids=str)
@pytest.mark.parametrize("scales", [1.0, np.array([1.0, -4.0])], ids=["single phi", "batched phi"])
def test_remap_gradients_match_finite_differences(spin, scales):
    weights, f = fl.Space(GRID, spin).white_noise(1, (2, 2))
    lensed = fl.Remap(fl.Latent("phi", GRID), 1e-12) @ fl.Latent("f", GRID, spin)
    values = {"f": f, "phi": draw_white_phi(GRID, 0.5) * scales}
    assert_gradients_match_finite_differences(fl.dot(weights, lensed), values)


def test_joint_map_with_remap_agrees_with_lenseflow():
    grid = fl.Grid(32, 2.0)
    spectra = fl.fiducial_spectra()
    f = fl.Latent("f", grid, 2)
    phi = fl.Latent("phi", grid)

    def build_posterior(operator_class, data):
        return fl.Posterior(
            fl.Normal(f, cov=fl.covariance(grid, EE=spectra["EE"], BB=spectra["BB"])),
            fl.Normal(phi, cov=fl.covariance(grid, PP=spectra["PP"])),
            fl.Normal(fl.Observed("d", data), mean=operator_class(phi) @ f, cov=fl.pixel_variance(3.0, grid)),
        )

    data = build_posterior(fl.Remap, fl.Space(grid, 2).zeros()).simulate(0)["d"]
    actual = fl.kappa(fl.joint_map(build_posterior(fl.Remap, data))["phi"])
    expected = fl.kappa(fl.joint_map(build_posterior(fl.LenseFlow, data))["phi"])
    assert fl.dot(actual - expected, actual - expected) < 0.05**2 * fl.dot(expected, expected)


def test_remap_rejects_inversion_gpu_backend_and_nan_potential(cuda):
    remap = fl.Remap(draw_white_phi(GRID, 0.3))
    for action in (lambda: remap.inv, lambda: remap.pinv, remap.logdet):
        with pytest.raises(fl.InputError, match="use LenseFlow"):
            action()
    with pytest.raises(fl.InputError, match="CPU only"):
        fl.Remap(remap.phi.to_backend(cuda))
    with pytest.raises(fl.LensError, match="NaN"):
        fl.Remap(remap.phi * np.nan)


def test_symbolic_remap_returns_nan_only_for_invalid_batch_elements():
    lensed = fl.Remap(fl.Latent("phi", GRID)) @ fl.Space(GRID).white_noise(0)
    result = fl.evaluate(lensed, phi=draw_white_phi(GRID, 0.3) * np.array([1, np.nan, 1e30]))
    assert np.isfinite(result.array).all(axis=(1, 2)).tolist() == [True, False, False]


def test_remap_does_not_leak_temperature_into_polarization():
    grid = fl.Grid((12, 10), 3.0)
    noise = fl.Space(grid, (0, 2)).white_noise(1)
    temperature_only = fl.TQUMap(noise.array * np.array([1, 0, 0])[:, None, None], grid)
    remap = fl.Remap(draw_fiducial_phi(grid), 1e-2)
    for lensed in (remap @ temperature_only, remap.H @ temperature_only):
        assert lensed.array.any(axis=(1, 2)).tolist() == [True, False, False]
