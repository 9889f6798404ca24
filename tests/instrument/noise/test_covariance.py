import numpy as np
import pytest

import fieldlens as fl
from fieldlens.instrument.noise.covariance import WhiteNoise
from tests.surveys import build_mask_with_hole, compute_dense_matrix


def test_noise_covariance_matches_dense_product_of_depth_and_spectrum():
    grid = fl.Grid((6, 7), 2.0, "float64")
    depth = np.random.default_rng(0).uniform(4, 8, grid.shape)
    pixel_sd = depth / 2
    relative_power = 1 + (500 / np.maximum(grid.ell, grid.ell[0, 1])) ** 3
    unit_maps = np.eye(grid.size).reshape(-1, *grid.shape)
    expected = pixel_sd * np.fft.irfft2(relative_power * np.fft.rfft2(pixel_sd * unit_maps), grid.shape)
    noise = fl.Noise.with_knee(fl.Map(depth, grid), 500, 3)
    actual = compute_dense_matrix(noise.covariance.__matmul__, fl.Space(grid))
    np.testing.assert_allclose(actual, expected.reshape(grid.size, -1), atol=1e-10)


def test_white_noise_equals_noise_of_uniform_depth():
    grid = fl.Grid((4, 5), 2.0, "float64")
    white = WhiteNoise(5.0, grid)
    uniform = fl.Noise(white.depth)
    np.testing.assert_allclose(white.pixel_sd, uniform.pixel_sd)
    np.testing.assert_allclose(
        compute_dense_matrix(white.covariance.__matmul__, fl.Space(grid)),
        compute_dense_matrix(uniform.covariance.__matmul__, fl.Space(grid)),
    )


def test_survey_rejects_mask_that_includes_unobserved_pixels():
    grid = fl.Grid(8, 3.0)
    noise = fl.Noise(build_mask_with_hole(grid))
    with pytest.raises(fl.InputError, match="no depth at 16 pixels"):
        fl.Survey(fl.Map(np.ones(grid.shape), grid), 1.0, noise, 900, 3000, fl.fiducial_spectra())
