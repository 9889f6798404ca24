import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

from fieldlens.errors import InputError
from fieldlens.fields import AnnularBins, EBMap, Grid, Map, QUMap, Space, correlation, power_spectrum
from tests.strategies import fields, grids, seeds

GRID = Grid((45, 63), (2, -3), "float64")
EDGES = np.array([0, 1500.5, 2500.5, 20_000])


@given(grids(), seeds())
def test_power_spectrum_averages_over_full_fourier_plane(grid, seed):
    f, g = Space(grid).white_noise(seed, (2,))
    ly, lx = (21600 * np.fft.fftfreq(*axis) for axis in zip(grid.shape, grid.pixel_arcmin, strict=True))
    ell = np.hypot(ly[:, None], lx)
    power = (np.fft.fft2(f.array) * np.fft.fft2(g.array).conj()).real * grid.pixel_area / grid.size
    spectrum = power_spectrum(f, g, EDGES)
    for bin_index in range(3):
        is_in_bin = (EDGES[bin_index] <= ell) & (ell < EDGES[bin_index + 1])
        assert spectrum.modes[bin_index] == is_in_bin.sum()
        assert spectrum.ell[bin_index] == pytest.approx(ell[is_in_bin].mean())
        assert spectrum.cl[bin_index] == pytest.approx(power[is_in_bin].mean(), rel=1e-9, abs=0)


def test_white_noise_spectrum_is_flat_at_noise_level(rng):
    depth_arcmin = 5.8
    draw_count = 40
    noise = Space(GRID, (0, 2)).white_noise(rng, (draw_count,)) * (depth_arcmin / np.sqrt(2 * 3))
    spectrum = power_spectrum(noise, bins=6)
    assert spectrum.edges[-1] == pytest.approx(3600)
    for name in ("TT", "EE", "BB", "TE", "TB", "EB"):
        is_auto_spectrum = name[0] == name[1]
        ratio = spectrum[name].mean(axis=0) / np.radians(depth_arcmin / 60) ** 2
        assert np.all(
            np.abs(ratio - is_auto_spectrum)
            < 4 * np.sqrt((1 + is_auto_spectrum) / spectrum.modes / draw_count)
        )


def test_e_mode_plane_wave_has_power_in_one_ee_bin():
    wave = np.broadcast_to(3 * np.cos(2 * np.pi * 7 * np.arange(63) / 63), GRID.shape)  # l = 800
    spectrum = power_spectrum(EBMap([wave, 0 * wave], GRID).to(QUMap), bins=[0, 700, 900, 4000])
    area = GRID.size * GRID.pixel_area
    assert_allclose(spectrum["EE"] * spectrum.modes / area, [0, 4.5, 0], atol=1e-12)
    assert_allclose(spectrum["BB"] / area, 0, atol=1e-20)


@given(fields(2, batch=(2,)))
def test_cross_spectrum_broadcasts_batch_and_is_symmetric_in_its_fields(random_fields):
    f, g = random_fields
    batch = power_spectrum(f, g[0], EDGES)
    swapped = power_spectrum(g[0], f[1], EDGES)
    for name in batch.values:
        assert_allclose(batch[name][1], swapped[name[::-1]], rtol=1e-8)


def test_empty_bin_contains_nan():
    spectrum = power_spectrum(Space(GRID).white_noise(0), bins=[1, 2, 1000])
    assert spectrum.modes[0] == 0
    assert np.isnan([spectrum.cl, spectrum.ell]).tolist() == [[True, False], [True, False]]
    assert repr(spectrum) == "<BinnedSpectrum: TT in 2 bins, 1 <= l < 1000>"


def test_correlation_matches_known_linear_mixtures(rng):
    f, g = Space(GRID).white_noise(rng, (2,))
    assert_allclose(correlation(f, -3 * f, bins=4), -1)
    assert correlation(f, 3 * f + 4 * g, bins=1) == pytest.approx(0.6, abs=0.06)
    assert np.isnan(correlation(f, 0 * f, bins=4)).all()


def test_expand_assigns_end_bins_to_modes_outside_edges():
    plane = AnnularBins(GRID.ell, GRID.mode_weights, np.array([500, 1001, 2001, 3000])).expand(
        np.array([1, 2, 3])
    )
    assert_array_equal(plane, 1 + (GRID.ell > 1001).astype(int) + (GRID.ell > 2001))


@pytest.mark.parametrize(
    "bins", [0, -3, 2.5, [100], [200, 100], [0, np.nan], [[0, 1]], "many", ["a", "b"], None]
)
def test_power_spectrum_rejects_invalid_bins(bins):
    with pytest.raises(InputError, match="increasing, non-negative edges"):
        power_spectrum(Space(GRID).zeros(), bins=bins)


def test_spectra_reject_unknown_name_nonzero_spin_and_different_grids():
    polarization = Space(GRID, 2).zeros()
    with pytest.raises(InputError, match="must be one of EE, EB, BE, BB; got 'TT'"):
        _ = power_spectrum(polarization).cl
    with pytest.raises(InputError, match="two scalar fields"):
        correlation(polarization, polarization)
    with pytest.raises(InputError, match="different grids"):
        power_spectrum(polarization, Map(np.zeros((8, 8)), Grid(8, 3)))
