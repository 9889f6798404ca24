"""On fields that are smooth enough not to alias, LenseFlow equals the remapping f(x + grad phi)."""

import numpy as np
import pytest

import fieldlens as fl
from tests.lensing.potentials import draw_band_limited_phi


@pytest.mark.parametrize("pixel_arcmin", [(3.0, 3.0), (3.0, -3.0), (-2.0, 3.5)], ids=str)
def test_lensed_plane_wave_equals_wave_at_deflected_position(pixel_arcmin):
    grid = fl.Grid((48, 45), pixel_arcmin, "float64")
    ny, nx = grid.shape
    row, column = np.indices(grid.shape)
    y, x = row * grid.dy, column * grid.dx
    ky, kx = 2 * np.pi / (ny * grid.dy), 2 * np.pi / (nx * grid.dx)
    amplitude = 0.3 / (kx**2 + ky**2)
    phase = kx * x - ky * y
    deflected_y = y - amplitude * ky * np.cos(phase)
    deflected_x = x + amplitude * kx * np.cos(phase)

    def evaluate_wave(y, x):
        return fl.Map(np.cos(2 * kx * x + ky * y + 0.4), grid)

    lensed = fl.LenseFlow(fl.Map(amplitude * np.sin(phase), grid), 1e-10) @ evaluate_wave(y, x)
    np.testing.assert_allclose(lensed.array, evaluate_wave(deflected_y, deflected_x).array, atol=1e-8)


@pytest.mark.parametrize("dx_arcmin", [1.0, -1.0])
def test_lenseflow_matches_pixell_lens_map(dx_arcmin):
    enmap = pytest.importorskip("pixell.enmap")
    pixell_lensing = pytest.importorskip("pixell.lensing")
    grid = fl.Grid(64, (1.0, dx_arcmin), "float64")
    shape, wcs = enmap.geometry(pos=(0, 0), shape=grid.shape, res=(grid.dy, grid.dx), proj="car")
    assert shape == grid.shape
    assert np.sign(wcs.wcs.cdelt).tolist() == [dx_arcmin, 1]
    phi = draw_band_limited_phi(grid, 0.3, (0, 0.12))
    low_pass = fl.fourier_filter(grid, lambda ell: ell < 0.2 * grid.nyquist)
    f = (low_pass @ fl.Space(grid, 2).white_noise(1)).to(fl.QUMap)

    deflection = enmap.grad(enmap.enmap(phi.array, wcs))
    expected = pixell_lensing.lens_map(enmap.enmap(f.array, wcs), deflection, order=5, border="cyclic")
    error = np.linalg.norm((fl.LenseFlow(phi) @ f).array - expected)
    assert error < 1e-3 * np.linalg.norm(expected - f.array)
