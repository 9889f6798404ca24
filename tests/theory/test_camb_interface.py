import numpy as np
import pytest

from fieldlens.errors import InputError
from fieldlens.io import read_spectra
from fieldlens.theory import camb_spectra, fiducial_spectra
from fieldlens.theory.fiducial import load_tensor_spectra


def test_fiducial_spectra_have_the_known_amplitudes():
    unlensed = fiducial_spectra()
    lensed = fiducial_spectra(lensed=True)
    assert (unlensed.lensed, lensed.lensed) == (False, True)
    np.testing.assert_allclose([unlensed["EE"](1000), lensed["EE"](1000)], [2.76e-4, 2.65e-4], rtol=5e-3)
    np.testing.assert_allclose(unlensed["PP"](100), 6.3e-15, rtol=0.01)
    assert not unlensed["BB"].values.any()
    assert {spectrum.ell_max for spectra in (unlensed, lensed) for spectrum in spectra.values()} == {8000}


@pytest.mark.parametrize("lensed", [False, True])
def test_fiducial_covariance_is_positive_at_every_multipole(lensed):
    tt, te, ee, bb, pp = (spectrum.values for spectrum in fiducial_spectra(lensed).values())
    assert min(tt.min(), pp.min()) > 0
    assert bb.min() >= 0
    assert np.all(tt * ee > te**2)


def test_fiducial_spectra_match_published_planck_table(shared):
    planck = read_spectra(next((shared / "files").glob("COM_PowerSpect*")))
    for name, ell_max, tolerance in [
        ("TT", 2000, 0.005),
        ("EE", 2000, 0.01),
        ("BB", 1000, 0.02),
        ("PP", 500, 0.01),
    ]:
        ell = np.arange(30, ell_max)
        np.testing.assert_allclose(fiducial_spectra(True)[name](ell), planck[name](ell), rtol=tolerance)


def test_camb_spectra_combines_overrides_with_planck_defaults():
    spectra = camb_spectra(As=4.201098e-9, r=0.005, lmax=600, lens_potential_accuracy=0)
    ell = np.arange(200, 500)  # between the rows of the shipped table too
    np.testing.assert_allclose(spectra["EE"](ell), 2 * fiducial_spectra()["EE"](ell), rtol=0.01)
    # The recombination bump of tensor B modes is about 0.065 r uK^2, here at twice the fiducial amplitude.
    np.testing.assert_allclose(spectra["BB"](80) * 80 * 81 / (2 * np.pi), 2 * 0.065 * 0.005, rtol=0.15)
    assert (spectra.lensed, spectra["TT"].ell_max) == (False, 600)


def test_camb_computes_tensor_modes_up_to_lmax():
    spectra = camb_spectra(r=0.1, nt=0.0, lmax=900, lens_potential_accuracy=0)
    ell = np.array([80, 700, 900])
    np.testing.assert_allclose(spectra["BB"](ell), 0.1 * load_tensor_spectra()["BB"](ell), rtol=0.05)


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"H0": -70}, "H0 must be positive"),
        ({"H0": 0.67}, "H0"),
        ({"ns": np.nan}, "ns must be a finite number"),
        ({"r": "big"}, "r must be a finite number"),
        ({"r": -0.1}, "r must be non-negative"),
        ({"hubble": 70}, "hubble"),
        ({"lmax": 10**6}, "lmax"),
    ],
)
def test_camb_spectra_rejects_invalid_parameter(parameters, expected_message):
    with pytest.raises(InputError, match=expected_message):
        camb_spectra(**parameters)
