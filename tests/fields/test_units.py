import numpy as np
import pytest

import fieldlens as fl
from fieldlens.fields import convert_quantity
from fieldlens.theory import Spectrum

u = pytest.importorskip("astropy.units")
table = pytest.importorskip("astropy.table")

GRID = fl.Grid(4, 5.0, "float64")
ONES = np.ones(GRID.shape)
Q_ONLY = fl.QUMap([ONES, 0 * ONES], GRID)
MASKED = np.ma.masked_array(ONES, np.eye(4))


def count_masked_pixels(ra, radius):
    grid = GRID.replace(wcs=fl.patch_wcs(GRID, (30, -50) * u.deg))
    return (fl.source_mask(grid, ra, -50 * u.deg, radius, 0).array == 0).sum()


def build_survey(noise=5.0, beam=1.0):
    return fl.Survey(fl.Map(ONES, GRID), beam, noise, 300, 2000, fl.fiducial_spectra())


CONVERSIONS = {
    "pixel": (lambda: fl.Grid(4, 0.05 * u.deg).pixel_arcmin, (3, 3)),
    "pixel pair": (lambda: fl.Grid(4, (0.05 * u.deg, -30 * u.arcsec)).pixel_arcmin, (3, -0.5)),
    "temperature": (lambda: fl.Map(2e-6 * ONES * u.K, GRID).array, 2),
    "list of planes": (lambda: fl.QUMap([ONES * u.mK, 1e-3 * ONES * u.K], GRID).array, 1000),
    "masked array of a quantity": (lambda: fl.Map(np.ma.masked_array(ONES * u.mK), GRID).array, 1000),
    "depth": (lambda: fl.Map(ONES * u.uK * u.deg, GRID).array, 60),
    "potential": (lambda: fl.Map(ONES * u.deg**2, GRID).array, (np.pi / 180) ** 2),
    "angle": (lambda: (fl.Rotation(degrees=np.pi / 4 * u.rad) @ Q_ONLY)["U"].array, 1),
    "factor": (lambda: (Q_ONLY * (5 * u.percent))["Q"].array, 0.05),
    "operator factor": (lambda: (fl.Identity() * (5 * u.percent) @ Q_ONLY)["Q"].array, 0.05),
    "parameter": (lambda: fl.Parameter("A", 5 * u.percent, shape=(2,)).default, 0.05),
    "spectrum": (lambda: fl.covariance(GRID, TT=3e-12 * u.K**2).entries.array, 3 / GRID.pixel_area),
    "table": (lambda: Spectrum([2, 9], [3e-12, 3e-12] * u.K**2)(5), 3),
    "beam": (lambda: fl.gaussian_beam(0.05 * u.deg)(3000), fl.gaussian_beam(3)(3000)),
    "noise level": (lambda: fl.pixel_variance(1e-5 * u.K * u.arcmin, GRID), 4),
    "pixel window": (lambda: fl.pixel_window(GRID, 1 / 12 * u.deg).entries.array[0, 0, 2], 2 / np.pi),
    "patch": (lambda: fl.Patch((2 * u.hourangle, -50 * u.deg), 120 * u.arcmin).size_deg, (2, 2)),
    "source radius": (lambda: count_masked_pixels(ra=2 * u.hourangle, radius=0.1 * u.deg), 4),
    "survey noise": (
        lambda: build_survey(noise=5e-6 * u.K * u.arcmin).primary_channel.noise.uniform_level,
        5,
    ),
    "survey beam": (
        lambda: build_survey(beam=0.05 * u.deg).primary_channel.beam(3000),
        fl.gaussian_beam(3)(3000),
    ),
    "survey angle": (
        lambda: build_survey().resolve_values({"psi_pol_deg": 30 * u.arcmin})["psi_pol_deg"],
        0.5,
    ),
    "column": (lambda: convert_quantity(table.MaskedColumn([1.0], unit="deg"), "radius", "arcmin"), 60),
}

REJECTIONS = {
    "pixel": (lambda: fl.Grid(4, 3 * u.m), "pixel_arcmin must be convertible to arcmin; got the unit 'm'"),
    "flux": (lambda: fl.Map(ONES * u.MJy / u.sr, GRID), "got the unit 'MJy / sr'"),
    "angle map": (lambda: fl.Map(ONES * u.rad, GRID), "got the unit 'rad'"),
    "offset": (lambda: Q_ONLY + 1 * u.K, "must be dimensionless"),
    "factor": (lambda: (1 * u.K) * Q_ONLY, "must be dimensionless"),
    "operator factor": (lambda: (1 * u.K) * fl.Identity(), "must be dimensionless"),
    "constant": (lambda: fl.Parameter("psi", 0.0) + 1 * u.rad, "must be dimensionless"),
    "default": (lambda: fl.Parameter("psi", 1 * u.rad), "psi must be dimensionless"),
    "value": (lambda: fl.Parameter("psi", 0.0).validate_value([1 * u.rad]), "psi must be dimensionless"),
    "response": (lambda: fl.fourier_filter(GRID, lambda ell: ell * u.K), "must be dimensionless"),
    "edges": (lambda: fl.bands(GRID, [1, 2] / u.deg, [1.0]), "must be dimensionless"),
    "bins": (lambda: fl.power_spectrum(Q_ONLY, bins=[1, 2] / u.deg), "bins must be dimensionless"),
    "list of masked arrays": (lambda: fl.QUMap([MASKED, MASKED], GRID), "masked values"),
    "nested list": (lambda: fl.QUMap([(ONES, ONES), (ONES, MASKED)], GRID), "masked values"),
    "masked factor": (lambda: Q_ONLY * np.ma.masked_array([1.0, 2.0], [0, 1]), "masked values"),
}


@pytest.mark.parametrize("case", CONVERSIONS)
def test_quantity_is_converted(case):
    compute_value, expected = CONVERSIONS[case]
    np.testing.assert_allclose(compute_value(), expected, rtol=1e-12)


@pytest.mark.parametrize("case", REJECTIONS)
def test_inconvertible_unit_or_masked_value_is_rejected(case):
    call_with_invalid_input, expected_message = REJECTIONS[case]
    with pytest.raises(fl.InputError, match=expected_message):
        call_with_invalid_input()
