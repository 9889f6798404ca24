import numpy as np
import pytest

from fieldlens.theory import Spectra, Spectrum, extend_spectra, fiducial_spectra, lensed_spectra
from fieldlens.theory.fiducial import load_tensor_spectra

ELL = np.arange(2.0, 3001)
TAIL_ELL = np.arange(3001.0, 8001)
SCALES = {"TT": 1.1, "TE": np.sqrt(1.1 * 0.7), "EE": 0.7, "BB": 0, "PP": 1.3}


def make_table(ell=ELL, scales=SCALES, weight=1.0):
    fiducial = fiducial_spectra()
    columns = {name: Spectrum(ell, weight * scale * fiducial[name](ell)) for name, scale in scales.items()}
    return Spectra(columns, source="table.dat")


@pytest.mark.parametrize(
    "table",
    [
        make_table(),
        make_table(np.arange(2.0, 9000), weight=np.arange(2, 9000) <= 3000),
        make_table(weight=np.where(ELL > 2970, 0.2, 1)),
        make_table(np.array([2.0, 500, 2000, 3000])),
        make_table(scales={"TE": 0.9, "EE": 0.7}),
    ],
    ids=["plain", "zero padding", "inaccurate last rows", "sparse", "no TT"],
)
def test_extend_spectra_recovers_a_scaled_fiducial_tail(table):
    extended = extend_spectra(table)
    assert (extended.source, extended.lensed, list(extended)) == ("table.dat", False, list(table))
    for name, spectrum in table.items():
        scale = spectrum(500) / (fiducial_spectra()[name](500) or 1)
        expected_tail = scale * fiducial_spectra()[name](TAIL_ELL)
        np.testing.assert_allclose(extended[name](TAIL_ELL), expected_tail, rtol=1e-10)
        np.testing.assert_array_equal(extended[name](ELL), spectrum(ELL))
    assert extend_spectra(extended) is extended


@pytest.mark.parametrize(
    "spectra", [fiducial_spectra(), fiducial_spectra(lensed=True), make_table(np.arange(2.0, 8001))]
)
def test_extend_spectra_returns_complete_spectra_themselves(spectra):
    assert extend_spectra(spectra) is spectra


def test_extended_covariance_is_positive_when_columns_end_at_different_multipoles():
    columns = dict(make_table(np.arange(2.0, 5001), {"TT": 1, "TE": 1})) | dict(
        make_table(scales={"EE": 1e-4})
    )
    extended = extend_spectra(Spectra(columns))
    assert np.all(extended["TE"](TAIL_ELL) ** 2 < extended["TT"](TAIL_ELL) * extended["EE"](TAIL_ELL))


def test_tensor_bb_is_extended_as_tensor_modes():
    tensor_bb = load_tensor_spectra()["BB"]
    extended = extend_spectra(Spectra({"BB": Spectrum(ELL, 0.03 * tensor_bb(ELL) * (ELL <= 600))}))
    np.testing.assert_allclose(extended["BB"](ELL), 0.03 * tensor_bb(ELL), rtol=1e-10)
    assert extend_spectra(extended) is extended


def test_lensed_spectra_of_a_truncated_table_match_camb_up_to_its_end():
    lensed = lensed_spectra(make_table(scales=dict.fromkeys(SCALES, 1)))
    ell = np.arange(100, 3001)
    for name in ("TT", "EE", "BB"):
        np.testing.assert_allclose(lensed[name](ell), fiducial_spectra(lensed=True)[name](ell), rtol=3e-3)
        assert lensed[name].ell_max == 3000
    assert lensed_spectra(lensed) is lensed
