import numpy as np
import pytest
from scipy.linalg import eigh

import fieldlens as fl
from fieldlens.instrument.noise.fill import estimate_chi_squared_moments
from tests.instrument.noise.models import build_inhomogeneous_noise
from tests.surveys import build_mask_with_hole, compute_dense_matrix


def build_survey(mask):
    noise = build_inhomogeneous_noise(mask.grid)
    return fl.Survey(mask, fl.gaussian_beam(1.0), noise, 900, 3000, fl.fiducial_spectra())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_binary_mask", [False, True])
def test_noise_fill_and_inflation_match_dense_matrices(is_binary_mask, dtype):
    grid = fl.Grid((10, 13), 3.0, dtype)
    mask = build_mask_with_hole(grid)
    channel = build_survey(fl.Map(mask.array > 0, grid) if is_binary_mask else mask).primary_channel
    space = channel.space
    covariance = channel.noise_covariance
    masks = channel.fourier_mask @ channel.pixel_mask
    noise_matrix = compute_dense_matrix(covariance.__matmul__, space).astype(float)
    mask_matrix = compute_dense_matrix(masks.__matmul__, space).astype(float)
    masked_noise = mask_matrix @ noise_matrix @ mask_matrix.T

    min_alpha = np.sqrt(eigh(masked_noise, noise_matrix, eigvals_only=True)[-1])
    alpha = fl.noise_inflation(covariance, masks, space)
    assert 1.001 < min_alpha < alpha < min_alpha + 2e-4
    root = compute_dense_matrix(lambda white: fl.noise_fill(covariance, masks, alpha, white), space)
    np.testing.assert_allclose(
        root @ root.T + masked_noise, alpha**2 * noise_matrix, atol=2e-4 * noise_matrix.max()
    )
    with pytest.raises(fl.ConvergenceError, match="not positive"):
        fl.noise_fill(covariance, masks, 1.0, space.white_noise(0))


def test_prepared_noise_has_one_chi_squared_per_mode(rng):
    grid = fl.Grid((24, 20), 3.0)
    survey = build_survey(build_mask_with_hole(grid))
    space = fl.Space(grid, 2)
    data = survey.prepare(survey.primary_channel.noise_covariance.sample(rng, (400,), space), rng)
    chi_squared = survey.posterior(data).chi_squared(f=space.zeros(), phi=fl.Space(grid).zeros())["d"]
    assert chi_squared.mean() == pytest.approx(space.dimension, abs=3.5 * np.sqrt(2 * space.dimension / 400))


def test_chi_squared_moments_for_a_known_fill_match_simulations(rng):
    channel = build_survey(build_mask_with_hole(fl.Grid((24, 20), 3.0))).primary_channel
    fill = channel.draw_noise_fill(rng)
    data = channel.apply_masks(channel.noise_covariance.sample(rng, (2000,), channel.space)) + fill
    chi_squared = fl.dot(data, channel.data_covariance.inv @ data)
    mean, sd = estimate_chi_squared_moments(
        channel.noise_covariance, channel.masks, channel.data_covariance, fill
    )
    assert chi_squared.mean() == pytest.approx(mean, abs=0.4 * sd)
    assert chi_squared.std() == pytest.approx(sd, rel=0.06)
    assert sd < 0.8 * np.sqrt(2 * channel.space.dimension)


def test_to_backend_reuses_fill_parameters_and_replace_recomputes_them():
    survey = build_survey(build_mask_with_hole(fl.Grid((10, 13), 3.0))).replace(oversample=1)
    moved = survey.to_backend("cpu")
    with fl.count_operations() as counts:
        alpha = moved.primary_channel.alpha
    assert counts["fft"] == 0
    assert alpha == survey.primary_channel.alpha
    assert moved.primary_channel.whitening is survey.primary_channel.whitening is not None
    assert moved.replace(noise=5.0).primary_channel.whitening is None
