"""The ``Geometry`` interface of flat grids, against the full Fourier plane."""

import numpy as np
import pytest

import fieldlens as fl

GRIDS = [fl.Grid((8, 10), 3.0), fl.Grid((9, 7), (2.0, -3.0))]


def compute_full_plane_multipoles(grid):
    ly = 2 * np.pi * np.fft.fftfreq(grid.shape[0], grid.dy)
    lx = 2 * np.pi * np.fft.fftfreq(grid.shape[1], grid.dx)
    return np.maximum(np.hypot(ly[:, None], lx) - 0.5, 0)


@pytest.mark.parametrize("grid", GRIDS)
def test_multipole_bins_count_the_modes_of_the_full_plane(grid):
    multipoles = compute_full_plane_multipoles(grid)
    # The second edge lies between the multipole and the wavenumber of the fundamental mode.
    edges = [1, multipoles[0, 1] + 0.25, 2000, 3000]
    np.testing.assert_array_equal(grid.build_multipole_bins(edges).modes, np.histogram(multipoles, edges)[0])
    assert grid.build_multipole_bins().modes.sum() == grid.mode_weights.sum() == grid.size
    assert grid.ell_max == pytest.approx(multipoles.max())


@pytest.mark.parametrize("grid", GRIDS)
def test_independent_modes_have_full_rank(grid):
    unit_maps = np.eye(grid.size).reshape(-1, *grid.shape)
    modes = np.fft.rfft2(unit_maps).reshape(grid.size, -1)[:, grid.find_independent_modes()]
    assert np.linalg.matrix_rank(np.hstack([modes.real, modes.imag])) == 2 * modes.shape[1] > grid.size / 2
