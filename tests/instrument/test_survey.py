import numpy as np
import pytest

import fieldlens as fl
from fieldlens.theory import Spectra, Spectrum
from tests.surveys import build_mask_with_hole, flatten_pixels

GRID = fl.Grid((8, 9), (3.0, -3.0), "float64")


def build_survey(**changes):
    settings = {"beam": fl.gaussian_beam(2.0), "noise": 5.0, "ell_min": 900, "ell_max": 3000}
    return fl.Survey(
        **{"mask": build_mask_with_hole(GRID), "spectra": fl.fiducial_spectra()} | settings | changes
    )


def test_prepare_keeps_white_noise_white(rng):
    count = 20_000
    sigma = np.sqrt(fl.pixel_variance(5.0, GRID))
    assert sigma == pytest.approx(5 / 3)
    filled = (
        flatten_pixels(build_survey().prepare(sigma * fl.Space(GRID, 2).white_noise(rng, (count,)), rng))
        / sigma
    )
    assert abs(filled.T @ filled / count - np.eye(filled.shape[1])).max() < 4.5 * np.sqrt(2 / count)


def test_prepare_accepts_nan_only_in_masked_pixels(rng):
    maps = fl.Space(GRID, 2).white_noise(rng)
    maps_with_nan = fl.QUMap(np.where(build_mask_with_hole(GRID).array == 0, np.nan, maps.array), GRID)
    np.testing.assert_array_equal(
        build_survey().prepare(maps_with_nan, 0).array, build_survey().prepare(maps, 0).array
    )
    with pytest.raises(fl.InputError, match="NaN or infinite at 17 pixels"):
        build_survey(mask=fl.Map(np.ones(GRID.shape), GRID)).prepare(maps_with_nan, 0)


def test_posterior_mean_matches_numpy_version_of_equation_1(rng):
    """The potential is zero, and the beam and the band are evaluated at l = k - 1/2."""
    posterior = build_survey().posterior(fl.Space(GRID, 2).zeros(), ("P_cal", "psi_pol_deg"))
    f = fl.Space(GRID, 2).white_noise(rng)
    ell = GRID.ell - 0.5

    def apply_filter(maps, response):
        return np.fft.irfft2(np.fft.rfft2(maps) * response, GRID.shape)

    q, u = apply_filter(f.array, fl.gaussian_beam(2.0)(ell))
    rotated = 1.1 * np.exp(2j * np.deg2rad(3.0)) * (q + 1j * u) * build_mask_with_hole(GRID).array
    expected = apply_filter(np.stack([rotated.real, rotated.imag]), (ell > 900) & (ell < 3000))
    actual = fl.evaluate(
        posterior.terms["d"].mean, f=f, phi=fl.Space(GRID).zeros(), P_cal=1.1, psi_pol_deg=3.0
    )
    np.testing.assert_allclose(flatten_pixels(actual), expected.ravel(), atol=1e-12)


def test_a_phi_scales_only_modes_in_its_window():
    grid = fl.Grid(128, 3.0, "float64")
    posterior = build_survey(mask=build_mask_with_hole(grid)).posterior(fl.Space(grid, 2).zeros())
    actual = posterior.terms["phi"].cov.given({"A_phi": 2.0}).diagonal.array.real
    ell = grid.ell - 0.5
    expected = fl.fiducial_spectra()["PP"](ell) * np.where((ell > 100) & (ell < 2000), 2, 1) / grid.pixel_area
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def build_truncated_spectra(name, is_included):
    ell = np.arange(2, 8000)
    fiducial = fl.fiducial_spectra()
    tables = {
        key: Spectrum(ell, fiducial[key](ell) * (is_included(ell) if key == name else 1))
        for key in ("EE", "BB", "PP")
    }
    return Spectra(tables, source="cut.dat")


def test_logpdf_is_finite_for_spectra_truncated_above_ell_max():
    posterior = build_survey(spectra=build_truncated_spectra("EE", lambda ell: ell < 3100)).posterior(
        fl.Space(GRID, 2).zeros()
    )
    assert np.isfinite(posterior.logpdf(**posterior.simulate(0)))


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        (
            {"spectra": build_truncated_spectra("EE", lambda ell: ell <= 2500)},
            "EE of cut.dat ends at l = 2500",
        ),
        (
            {"spectra": build_truncated_spectra("PP", lambda ell: ell <= 2500)},
            "PP of cut.dat ends at l = 2500",
        ),
        ({"spectra": fl.fiducial_spectra(lensed=True)}, "lensed spectra"),
        ({"ell_max": 4000}, "Nyquist multipole 3600"),
        ({"ell_min": 3000}, "below ell_max"),
        ({"ell_min": 10, "ell_max": 20}, "no mode"),
        ({"noise": 0.0}, "positive number of uK arcmin"),
        ({"mask": fl.Space(GRID).zeros()}, "zero everywhere"),
    ],
)
def test_survey_rejects_invalid_argument(changes, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        build_survey(**changes)


def test_prepare_rejects_maps_from_another_part_of_the_sky():
    grid = fl.Grid(12, (5.0, -5.0))
    mask_grid, map_grid = (grid.replace(wcs=fl.patch_wcs(grid, (ra, -40))) for ra in (10, 11))
    survey = fl.Survey(fl.Map(np.ones(grid.shape), mask_grid), 1.2, 5.0, 300, 1800, fl.fiducial_spectra())
    with pytest.raises(fl.InputError, match="must cover the same sky"):
        survey.prepare(fl.Space(map_grid, 2).zeros(), 0)


def test_survey_extends_truncated_spectra_above_the_band_but_not_inside_it():
    grid = fl.Grid(16, 3.0)
    fiducial = fl.fiducial_spectra()
    ell = np.arange(2, 2001)
    table = Spectra({name: Spectrum(ell, spectrum(ell)) for name, spectrum in fiducial.items()})
    truncated, complete = (
        fl.Survey(fl.Map(np.ones(grid.shape), grid), 1.2, 5.0, 300, 2000, spectra, oversample=1)
        for spectra in (table, fiducial)
    )
    for actual, expected in zip(truncated.priors({}), complete.priors({}), strict=True):
        np.testing.assert_allclose(actual.entries.array, expected.entries.array, rtol=1e-3)
    with pytest.raises(fl.InputError, match="ends at l = 2000, inside the band"):
        truncated.adding("d_90", ell_max=2500)
