import numpy as np
import pytest

import fieldlens as fl
from fieldlens.instrument.polarization_angle import compute_observation_angle, require_flat_projection
from fieldlens.io import patch_wcs


def build_grid_with_wcs(shape, pixel_arcmin, centre):
    grid = fl.Grid(shape, pixel_arcmin, "float64")
    return grid.replace(wcs=patch_wcs(grid, centre))


@pytest.mark.parametrize("pixel_arcmin", [(6.0, 6.0), (6.0, -6.0), (-6.0, 5.0)])
def test_observation_angle_matches_astropy_position_angles(pixel_arcmin):
    grid = build_grid_with_wcs((41, 60), pixel_arcmin, (350.0, -60.0))
    angles = compute_observation_angle(grid).array
    for y, x in [(0, 0), (20, 59), (40, 17)]:
        position = grid.wcs.pixel_to_world(x, y)
        neighbours = (x + 1e-3 * np.sign(grid.dx), y), (x, y + 1e-3 * np.sign(grid.dy))
        chi = (
            sum(position.position_angle(grid.wcs.pixel_to_world(*neighbour)).deg for neighbour in neighbours)
            - 90
        )
        assert angles[y, x] == pytest.approx(-((chi + 180) % 360 - 180) / 2, abs=2e-3)


def test_inverse_observation_rotation_reduces_spurious_b_modes_of_a_curved_sky():
    from pixell import curvedsky, enmap

    shape, wcs = enmap.geometry(pos=np.deg2rad([-60, 0]), shape=(64, 64), res=np.deg2rad(0.25), proj="zea")
    ell = np.arange(601)
    alm = curvedsky.rand_alm(np.exp(-(((ell - 480) / 30) ** 2)), seed=1)
    qu_maps = curvedsky.alm2map(np.stack([alm, 0 * alm]), enmap.zeros((2, *shape), wcs), spin=2)
    grid = fl.Grid(shape, tuple(60 * wcs.wcs.cdelt[::-1]), "float64", wcs=wcs)
    window = fl.Map(np.outer(np.hanning(64), np.hanning(64)), grid)
    observed = fl.QUMap(qu_maps, grid)

    def compute_b_fraction(field):
        windowed = window * field
        return fl.dot(windowed["B"], windowed["B"]) / fl.dot(windowed, windowed)

    rotation = fl.observation_rotation(grid)
    corrected = compute_b_fraction(rotation.H @ observed)
    rotated_twice = compute_b_fraction(rotation @ observed)
    assert corrected < compute_b_fraction(observed) / 3 < rotated_twice / 6


def test_observation_angle_matches_reference_value_of_mock_survey(shared):
    grid = fl.read_map(shared / "survey" / "data.fits").grid
    assert compute_observation_angle(grid).array[130, 0] == pytest.approx(9.147, abs=1e-3)


def test_require_flat_projection_rejects_distortion_only_in_unmasked_pixels():
    grid = build_grid_with_wcs(100, 60.0, (0.0, 0.0))
    with pytest.raises(fl.InputError, match="distorts"):
        require_flat_projection(fl.Map(np.ones(grid.shape), grid))
    require_flat_projection(fl.Map(np.pad(np.ones((20, 20)), 40), grid))
