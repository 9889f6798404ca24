"""Sign-flip noise maps, and the estimation of a covariance from them."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.instrument.masks import apodize_mask
from tests.instrument.noise.models import build_inhomogeneous_noise
from tests.surveys import build_mask_with_hole, flatten_pixels


@pytest.mark.parametrize("map_count", [12, 60])
def test_estimate_noise_gives_new_noise_one_chi_squared_per_mode(map_count, rng):
    grid = fl.Grid((96, 80), 3.0)
    space = fl.Space(grid, 2)
    truth = build_inhomogeneous_noise(grid)
    signal = 30 * space.white_noise(rng)
    estimate = fl.estimate_noise(truth.covariance.sample(rng, (map_count,), space) + signal)
    new_noise = truth.covariance.sample(rng, (200,), space)
    reduced_chi_squared = fl.dot(new_noise, estimate.covariance.inv @ new_noise).mean() / space.dimension
    expected_sd = np.sqrt(2 / space.dimension * (1 / (map_count - 1) + 1 / 200))
    assert reduced_chi_squared == pytest.approx(1, abs=3.5 * expected_sd)
    assert np.log(estimate.depth.array / truth.depth.array).std() < 0.02
    assert np.log(estimate.relative_power.values / truth.relative_power.values).std() < 0.06


def test_estimate_noise_accepts_nan_only_in_masked_pixels(rng):
    grid = fl.Grid((40, 48), 3.0)
    maps = fl.Space(grid, 2).white_noise(rng, (30,))
    mask = build_mask_with_hole(grid)
    maps_with_nan = fl.QUMap(np.where(mask.array > 0, maps.array, np.nan), grid)
    depth = fl.estimate_noise(maps_with_nan, mask).depth.array
    np.testing.assert_array_equal(depth, fl.estimate_noise(maps, mask).depth.array)
    np.testing.assert_allclose(depth[:, mask.array > 0], 3.0, rtol=0.06)
    with pytest.raises(fl.InputError, match="NaN or constant at 88 pixels"):
        fl.estimate_noise(maps_with_nan, fl.Map(np.ones(grid.shape), grid))


def test_estimate_noise_rejects_too_few_maps(rng):
    grid = fl.Grid(48, 3.0)
    maps = fl.Space(grid, 2).white_noise(rng, (20,))
    with pytest.raises(fl.InputError, match="9 noise maps are too few"):
        fl.estimate_noise(maps[:9])
    random_depth = fl.Map(np.exp(rng.normal(0, 0.5, grid.shape)), grid)
    with pytest.raises(fl.InputError, match=r"must be known to 10%; 20 noise maps give \d+%"):
        fl.estimate_noise(random_depth * maps)


@pytest.mark.parametrize("taper_arcmin", [0, 20])
def test_estimate_noise_is_unbiased_for_steep_non_periodic_noise(taper_arcmin, rng):
    def compute_power(ell):
        return 1 + (1000 / np.maximum(ell, 100)) ** 3.5

    parent_grid = fl.Grid(96, 3.0)
    parent = fl.covariance(parent_grid, EE=compute_power, BB=compute_power).sample(rng, (20,))
    grid = fl.Grid(64, 3.0)
    maps = fl.QUMap(parent.to(fl.QUMap).array[..., :64, :64], grid)
    mask = fl.Map(apodize_mask(np.pad(np.ones((56, 56), bool), 4), grid, taper_arcmin), grid)
    noise = fl.estimate_noise(maps, mask)
    variances = noise.pixel_sd[:, mask.array > 0] ** 2
    power = noise.relative_power.interpolate_to_grid(grid) * variances.mean() * grid.pixel_area
    ratios = power / compute_power(grid.ell)
    assert np.log(variances).std() < 0.06
    for low, high in ((600, 1000), (1000, 2000), (2000, 3000)):
        assert ratios[:, (grid.ell > low) & (grid.ell < high)].mean() == pytest.approx(1, abs=0.07)


def test_sign_flips_are_independent_with_coadd_noise_and_no_signal(rng):
    grid = fl.Grid(64, 3.0, "float64")
    space = fl.Space(grid, 2)
    noise_sds = rng.uniform(1, 2, 21)
    observations = 1e3 * space.white_noise(rng) + noise_sds * space.white_noise(rng, (21,))
    weights = fl.Map(np.ones(grid.shape), grid) * noise_sds**-2
    weighted_flips = flatten_pixels(fl.sign_flips(observations, rng, weights))
    assert weighted_flips.shape[0] == 15
    assert weighted_flips.var() == pytest.approx(1 / (noise_sds**-2).sum(), rel=0.02)
    flips = flatten_pixels(fl.sign_flips(space.white_noise(rng, (16,)), rng))
    np.testing.assert_allclose(flips @ flips.T / space.dimension * 16, np.eye(15), atol=0.06)
