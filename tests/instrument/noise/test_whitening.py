"""The masks and the fill under noise that a plain pixel mask would scatter into the band."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import eigh

import fieldlens as fl
from fieldlens.instrument.masks import apodize_mask
from tests.surveys import compute_dense_matrix, flatten_pixels


def build_mask(grid, border=3, taper_arcmin=0):
    inside = np.pad(np.ones(np.subtract(grid.shape, 2 * border), bool), border)
    inside[grid.shape[0] // 2, grid.shape[1] // 2 :][:2] = False
    return fl.Map(apodize_mask(inside, grid, taper_arcmin), grid)


def build_survey(grid, knee=3000, slope=4, sees="T", **mask_options):
    y, x = np.indices(grid.shape) / np.reshape(grid.shape, (2, 1, 1))
    depth_step = 0 if knee else x > 0.5  # makes white noise need the reweighting
    depth = fl.Map(6 * (1 + 0.5 * np.sin(np.pi * x) ** 2 + 0.2 * y + depth_step), grid)
    noise = fl.Noise.with_knee(depth, knee, slope) if knee else fl.Noise(depth)
    mask = build_mask(grid, **mask_options)
    return fl.Survey(
        mask, 1.4, noise, 600, 3000, fl.fiducial_spectra(), sees=sees, noise_floor=0, oversample=1
    )


@pytest.mark.parametrize(("knee", "taper_arcmin"), [(3000, 0), (3000, 9), (0, 0)])
def test_masked_noise_plus_fill_matches_dense_data_covariance(knee, taper_arcmin, monkeypatch):
    survey = build_survey(fl.Grid((16, 19), 3.0, "float64"), knee, taper_arcmin=taper_arcmin)
    channel = survey.primary_channel
    space = channel.space
    raw, masks, data_covariance = (
        compute_dense_matrix(operator.__matmul__, space)
        for operator in (channel.noise_covariance, survey.masks, survey.data_covariance)
    )
    masked = masks @ raw @ masks.T
    assert channel.whitening is not None
    assert channel.alpha**2 <= 1.02
    assert 0.9 < eigh(masked, data_covariance, eigvals_only=True)[-1] <= 1

    def compute_fill(white):
        monkeypatch.setattr(fl.Space, "white_noise", lambda *_: white)
        return channel.draw_noise_fill(0)

    root = compute_dense_matrix(compute_fill, space)
    np.testing.assert_allclose(eigh(root @ root.T + masked, data_covariance, eigvals_only=True), 1, atol=3e-4)


@pytest.mark.parametrize(("knee", "slope", "min_ratio"), [(1000, 3.5, 0.85), (3000, 4, 0.8)])
def test_masks_retain_over_80_percent_of_exact_fisher_information(knee, slope, min_ratio):
    """A third of these pixels are within two pixels of an edge, so a real survey loses several times less."""
    grid = fl.Grid(28, 3.0, "float64")
    survey = build_survey(grid, knee, slope)
    channel = survey.primary_channel
    space = channel.space
    spectrum = 20 * channel.analysed_modes * channel.noise.relative_power.interpolate_to_grid(grid)[0]
    signal = compute_dense_matrix(fl.fourier_filter(grid, spectrum).__matmul__, space)
    raw = compute_dense_matrix(channel.noise_covariance.__matmul__, space)

    def compute_information(masks, noise):
        observed = masks @ signal @ masks.T
        weighted = np.linalg.solve(observed + noise, observed)
        return (weighted * weighted.T).sum()

    selection = np.eye(grid.size)[channel.mask.array.ravel() > 0]
    exact = compute_information(selection, selection @ raw @ selection.T)
    actual = compute_information(
        compute_dense_matrix(survey.masks.__matmul__, space),
        compute_dense_matrix(survey.data_covariance.__matmul__, space),
    )
    plain_masks = channel.fourier_mask @ channel.pixel_mask
    plain_alpha = fl.noise_inflation(channel.noise_covariance, plain_masks, space)
    inflated = compute_information(compute_dense_matrix(plain_masks.__matmul__, space), plain_alpha**2 * raw)
    assert min_ratio < actual / exact <= 1
    assert inflated / exact < 0.5


@pytest.fixture(scope="module")
def large_survey():
    """Large enough for several windows, with different noise spectra in Q and U."""
    grid = fl.Grid((90, 100), 3.0)
    survey = build_survey(grid, sees="P", border=15)
    relative_powers = [
        fl.Noise.with_knee(survey.primary_channel.noise.depth, knee, 3.5).relative_power.values[0]
        for knee in (1000, 1500)
    ]
    return survey.replace(
        noise=replace(survey.primary_channel.noise, relative_power=fl.Response(relative_powers, grid))
    )


def test_prepared_noise_behind_binary_mask_matches_model_with_small_inflation(large_survey, rng):
    survey = large_survey
    channel = survey.primary_channel
    data = survey.prepare(channel.noise_covariance.sample(rng, (12,), channel.space), rng)
    whitened = survey.data_covariance.sqrt.inv @ data
    in_band = channel.fourier_mask @ whitened
    mode_count = 2 * (channel.analysed_modes * survey.grid.multiplicity).sum()
    assert channel.alpha**2 <= 1.02
    assert 0 < channel.whitening.count_lost_modes() < 0.03 * 2 * channel.mask.array.sum()
    assert fl.dot(in_band, in_band).mean() == pytest.approx(
        mode_count, abs=3.5 * np.sqrt(2 * mode_count / 12)
    )


def test_masks_ignore_masked_pixels_and_pass_the_interior_at_uniform_depth(large_survey, rng):
    survey = large_survey
    channel = survey.primary_channel
    grid = survey.grid
    maps = channel.space.white_noise(rng)
    corrupted = fl.QUMap(np.where(channel.mask.array > 0, maps.array, 1e6), grid)
    np.testing.assert_array_equal(
        flatten_pixels(survey.masks @ corrupted), flatten_pixels(survey.masks @ maps)
    )
    impulse = np.zeros((2, *grid.shape))
    impulse[:, 32, 36] = 1
    expected = channel.fourier_mask @ fl.QUMap(
        impulse * channel.whitening.pixel_sd / channel.noise.pixel_sd, grid
    )
    np.testing.assert_allclose(
        flatten_pixels(survey.masks @ fl.QUMap(impulse, grid)), flatten_pixels(expected), atol=5e-3
    )


def test_masks_have_an_exact_adjoint_and_agree_between_backends(large_survey, backend, rng):
    device_survey = large_survey.to_backend(backend)
    left, right = large_survey.primary_channel.space.white_noise(rng, (2, 3))
    on_device = right.to_backend(backend)
    masks = device_survey.masks
    with fl.forbid_transfers():
        image = masks @ on_device
    image = image.to_backend("cpu")
    adjoint_image = (masks.H @ left.to_backend(backend)).to_backend("cpu")
    scale = np.sqrt(fl.dot(image, image))
    np.testing.assert_allclose(fl.dot(left, image) / scale, fl.dot(adjoint_image, right) / scale, atol=1e-3)
    expected = flatten_pixels(large_survey.masks @ right[1])
    np.testing.assert_allclose(flatten_pixels(image[1]), expected, atol=1e-4 * abs(expected).max())


def test_joint_map_under_steep_noise_agrees_between_backends(cuda):
    survey = build_survey(fl.Grid(24, 3.0), 1000, 3.5, sees="P")
    data = survey.prepare(fl.simulate_survey(survey, 0).maps, 1)
    on_cpu, on_cuda = (
        fl.joint_map(survey.to_backend(name).posterior(data.to_backend(name)), tolerance=1e-3)["phi"]
        for name in ("cpu", cuda)
    )
    expected = flatten_pixels(fl.kappa(on_cpu))
    np.testing.assert_allclose(flatten_pixels(fl.kappa(on_cuda)), expected, atol=0.03 * abs(expected).max())


def test_survey_with_low_knee_has_no_whitening():
    survey = build_survey(fl.Grid(40, 3.0), 100, 2, taper_arcmin=30)
    survey = survey.replace(
        noise=replace(survey.primary_channel.noise, depth=0 * survey.primary_channel.noise.depth + 6)
    )
    assert survey.primary_channel.whitening is None
    assert survey.masks.is_same(survey.primary_channel.fourier_mask @ survey.primary_channel.pixel_mask)
