import numpy as np
import pytest
from astropy.coordinates import SkyCoord

import fieldlens as fl
from fieldlens.io import patch_wcs

GRID = fl.Grid((90, 101), (2.0, -2.0))
GRID = GRID.replace(wcs=patch_wcs(GRID, (359.5, -60.0)))
Y, X = np.indices(GRID.shape)


def test_depth_mask_cuts_at_threshold_and_apodizes_inside():
    radius = 2 * np.hypot(Y - 45, X - 50)
    depth = np.where(radius < 85, np.sqrt(1 + (np.maximum(radius - 30, 0) / 20) ** 2), np.nan)
    binary = fl.depth_mask(fl.Map(depth, GRID), threshold=5, taper_arcmin=0).array
    apodized = fl.depth_mask(fl.Map(depth, GRID), threshold=5, taper_arcmin=30).array
    assert set(binary.flat) == {0, 1}
    assert binary[radius < 68].all()
    assert not binary[radius > 70].any()
    np.testing.assert_allclose(
        apodized, np.sin(np.pi / 2 * np.clip((70 - radius) / 30, 0, 1)) ** 2, atol=0.08
    )


def test_depth_mask_apodizes_an_unobserved_pixel_like_a_source():
    depth = np.ones(GRID.shape)
    depth[45, 50] = 0
    mask = fl.depth_mask(fl.Map(depth, GRID)).array
    assert mask[45, 50] == 0
    assert mask[45, 55] == 1
    assert mask[0, 50] < 0.01


def test_source_mask_holes_match_angular_separations():
    ra = [0.3, 358.0, 180.0, 2.88]
    dec = [-60.4, -59.3, 60.0, -60.0]
    radii = [9.0, 0.0, 5.0, 12.0]
    mask = fl.source_mask(GRID, ra, dec, radii, taper_arcmin=0).array
    coordinates = GRID.wcs.pixel_to_world(X, Y)
    separations = np.array(
        [coordinates.separation(source).arcmin for source in SkyCoord(ra, dec, unit="deg")]
    )
    margin = (separations - np.reshape(radii, (-1, 1, 1)))[[0, 2, 3]].min(axis=0)
    assert not mask[margin < -0.01].any()
    assert (
        np.argwhere((mask == 0) & (margin > 0.01)).tolist()
        == np.argwhere(separations[1] == separations[1].min()).tolist()
    )


@pytest.mark.parametrize("factor", [2, 3])
def test_downgrade_keeps_resolved_modes_and_removes_others(factor):
    ny, nx = (side // factor * factor for side in GRID.shape)

    def compute_wave(y, x, ky, kx):
        return np.cos(2 * np.pi * (ky * y / ny + kx * x / nx) + 1)

    coarse = fl.downgrade(fl.Map(compute_wave(Y, X, -11, 13) + compute_wave(Y, X, 3, 31), GRID), factor)
    rows, columns = np.indices(coarse.grid.shape)
    x, y = GRID.wcs.world_to_pixel_values(*coarse.grid.wcs.pixel_to_world_values(columns, rows))
    np.testing.assert_allclose(coarse.array, compute_wave(y, x, -11, 13), atol=1e-4)
    assert coarse.grid.pixel_arcmin == (2.0 * factor, -2.0 * factor)


def test_downgrade_preserves_white_noise_level_and_propagates_nan(rng):
    noise = rng.normal(0, np.sqrt(fl.pixel_variance(6.0, GRID)), (20, 2, *GRID.shape))
    noise[..., 7, 7] = np.nan
    coarse = fl.downgrade(fl.QUMap(noise, GRID), 3)
    assert np.nanvar(coarse.array) == pytest.approx(fl.pixel_variance(6.0, coarse.grid), rel=0.04)
    assert np.argwhere(np.isnan(coarse.array[0, 0])).tolist() == [[2, 2]]
    weights = fl.downgrade_weights(fl.Map(np.isfinite(noise[0, 0]), GRID), 3).array
    np.testing.assert_array_equal(weights, np.isfinite(coarse.array[0, 0]))


def test_downgrade_inpaints_masked_pixels_to_prevent_ringing(rng):
    mask = fl.Map((X > 20) & (np.hypot(Y - 40, X - 60) > 3), GRID)
    noise = fl.Space(GRID, 2).white_noise(rng)
    contaminated = fl.QUMap(np.where(mask.array > 0, noise.array, 3000), GRID)
    coarse_mask = fl.downgrade_weights(mask, 3)
    actual = (coarse_mask * fl.downgrade(contaminated, 3, mask)).array
    expected = (coarse_mask * fl.downgrade(noise, 3)).array
    assert (actual - expected).std() < 0.2 * expected.std()
