import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fieldlens as fl
from fieldlens.io import patch_wcs


@given(st.integers(2, 70), st.integers(2, 70), st.integers(0, 60), st.integers(0, 60))
def test_frame_preserves_values_and_sky_coordinates_of_unmasked_pixels(ny, nx, row_padding, column_padding):
    weights = np.pad(np.ones((ny, nx)), ((row_padding, 0), (0, column_padding)))
    grid = fl.Grid(weights.shape, (3.0, -2.0), "float64")
    grid = grid.replace(wcs=patch_wcs(grid, (10.0, 40.0)))
    mask = fl.Map(weights, grid)
    frame = fl.Frame.around(mask)
    maps = mask * fl.Space(grid, 2).white_noise(0)
    np.testing.assert_array_equal(frame.leave(frame.enter(maps)).array, maps.array)
    assert frame.grid.shape[0] >= ny + 30
    assert frame.grid.shape[1] >= nx + 45
    y, x = np.argwhere(frame.enter(mask).array)[0]
    np.testing.assert_allclose(
        frame.grid.wcs.pixel_to_world_values(x, y), grid.wcs.pixel_to_world_values(0, row_padding)
    )


def test_frame_crops_wide_border_to_a_fast_fft_length():
    mask = fl.Map(np.pad(np.ones((220, 220)), 20), fl.Grid(260, 3.0))
    assert fl.Frame.around(mask).grid.shape == (256, 256)


def test_frame_rejects_all_zero_mask():
    with pytest.raises(fl.InputError, match="zero everywhere"):
        fl.Frame.around(fl.Space(fl.Grid(8, 3.0)).zeros())
