from typing import NamedTuple

import numpy as np
import pytest

from fieldlens.errors import InputError
from fieldlens.io import read_spectra
from fieldlens.theory import fiducial_spectra

T0_SQUARED = 2.7255e6**2
ELL = np.concatenate([np.arange(2.0, 40), np.arange(40.0, 2501, 10)])
DL_FACTOR = ELL * (ELL + 1) / (2 * np.pi)
DEFLECTION_FACTOR = ELL * (ELL + 1) * DL_FACTOR


class Layout(NamedTuple):
    """The columns after l, the factors that multiply their raw C_l, and whether they are lensed."""

    labels: str
    cmb_factor: np.ndarray | float
    potential_factor: np.ndarray | float
    is_lensed: bool


LAYOUTS = {
    "short scalCls": Layout("TT EE TE", DL_FACTOR, 0, is_lensed=False),
    "scalCls": Layout("TT EE TE PP TP", DL_FACTOR, T0_SQUARED * ELL**4, is_lensed=False),
    "dimensionless scalCls": Layout("TT EE TE PP TP", DL_FACTOR / T0_SQUARED, ELL**4, is_lensed=False),
    "lensedCls": Layout("TT EE BB TE", DL_FACTOR, 0, is_lensed=True),
    "lenspotentialCls": Layout("TT EE BB TE PP TP EP", DL_FACTOR, DEFLECTION_FACTOR, is_lensed=False),
    "CAMB Python": Layout("TT EE BB TE PP PT PE", DL_FACTOR, DEFLECTION_FACTOR, is_lensed=True),
    "scalCovCls": Layout("TxT TxE TxP ExT ExE ExP PxT PxE PxP", DL_FACTOR, DL_FACTOR, is_lensed=False),
    "Planck": Layout("TT TE EE BB PP", DL_FACTOR, DEFLECTION_FACTOR, is_lensed=True),
    "CLASS": Layout("TT EE TE BB phiphi TPhi Ephi", DL_FACTOR / T0_SQUARED, DL_FACTOR, is_lensed=True),
    "CLASS as CAMB": Layout("TT EE BB TE dd dT dE", DL_FACTOR, DEFLECTION_FACTOR, is_lensed=False),
    "raw": Layout("TT EE BB TE PP TP EP", 1, 1, is_lensed=True),
}
SPECTRUM_NAMES = {"TxT": "TT", "TxE": "TE", "ExT": "TE", "ExE": "EE", "PxP": "PP", "phiphi": "PP", "dd": "PP"}


def make_spectra(is_lensed):
    """Return spectra whose amplitude and tilt differ from the fiducial ones, which the reader must accept."""
    fiducial = fiducial_spectra(is_lensed)
    return {name: spectrum(ELL) * 1.4 * (ELL / 500) ** 0.1 for name, spectrum in fiducial.items()}


def write_table(path, layout, header, row_count=None):
    """Write the spectra in ``layout``, and return the raw C_l of each spectrum in the file."""
    spectra = make_spectra(layout.is_lensed)
    names = [SPECTRUM_NAMES.get(label, label) for label in layout.labels.split()]
    columns = [ELL]
    for name in names:
        factor = layout.potential_factor if name == "PP" else layout.cmb_factor
        columns.append(spectra.get(name, np.zeros_like(ELL)) * factor)
    np.savetxt(path, np.column_stack(columns)[:row_count], header=header)
    return {name: spectra[name] for name in names if name in spectra}


@pytest.mark.parametrize("has_header", [True, False], ids=["header", "no header"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_spectra(tmp_path, layout, has_header):
    expected = write_table(tmp_path / "cl.dat", layout, header=f"L {layout.labels}" if has_header else "")
    spectra = read_spectra(tmp_path / "cl.dat")
    assert spectra.lensed == layout.is_lensed
    assert set(spectra) == {*expected, "BB"}
    for name, values in expected.items():
        np.testing.assert_allclose(spectra[name](ELL), values, rtol=1e-12)


@pytest.mark.parametrize("name", ["scalCls", "lensedCls", "Planck", "CLASS"])
def test_headerless_table_is_identified_without_negative_te(tmp_path, name):
    expected = write_table(tmp_path / "cl.dat", LAYOUTS[name], header="", row_count=30)
    np.testing.assert_allclose(read_spectra(tmp_path / "cl.dat")["EE"](ELL[:30]), expected["EE"][:30])


@pytest.mark.parametrize(("unit", "scale"), [("K^2", 1e-12), ("mK^2", 1e-6), (r"\mu K^2", 1)])
def test_names_unit_and_title_are_read_from_the_header(tmp_path, unit, scale):
    layout = Layout("EE TT", DL_FACTOR * scale, 0, is_lensed=True)
    expected = write_table(tmp_path / "cl.dat", layout, f"Lensed, in {unit}\nell Dl_EE Dl_TT")
    spectra = read_spectra(tmp_path / "cl.dat")
    np.testing.assert_allclose(spectra["EE"](ELL), expected["EE"])
    assert spectra.lensed
    assert list(spectra) == ["TT", "EE"]


def test_tensor_only_table_is_read_as_unlensed_dl(tmp_path):
    tt = fiducial_spectra()["TT"](ELL)
    np.savetxt(tmp_path / "cl.dat", np.column_stack([ELL, tt, tt / 500, tt / 700, -tt / 50]))
    spectra = read_spectra(tmp_path / "cl.dat")
    np.testing.assert_allclose(spectra["TT"](ELL), tt / DL_FACTOR)
    assert not spectra.lensed


@pytest.mark.parametrize(
    ("labels", "potential_factor", "header", "expected_message"),
    [
        ("TT EE TE BB", 0, "", "no header names the 5 columns"),
        ("EE TT BB TE", 0, "", "no header names the 5 columns"),
        ("TT TE EE", 0, "l TT EE TE", r"line \d+: EE is -.*only TE can be negative"),
        ("TT EE", 0, "l TT TT", "two columns TT"),
        ("TT EE", 0, "bin TT EE", "not in bins"),
        ("TT PP", 1e4 * DEFLECTION_FACTOR, "l TT PP", "no known scaling"),
    ],
)
def test_inconsistent_table_is_rejected(tmp_path, labels, potential_factor, header, expected_message):
    write_table(tmp_path / "cl.dat", Layout(labels, DL_FACTOR, potential_factor, is_lensed=True), header)
    with pytest.raises(InputError, match=rf"cl\.dat.*{expected_message}"):
        read_spectra(tmp_path / "cl.dat")


@pytest.mark.parametrize(
    ("pattern", "lensed", "ell_max", "values"),
    [
        ("FFP10*lenspotential*", False, 7000, {"EE": 2.75971e-4, "TE": -1.55052e-4, "PP": 6.35340e-15}),
        ("FFP10*lensedCls*", True, 6900, {"EE": 2.64019e-4, "BB": 6.26831e-7}),
        ("COM_PowerSpect*", True, 2508, {"EE": 2.64606e-4, "TE": -1.51182e-4, "PP": 6.25578e-15}),
        ("test_scalCls.dat", False, 2200, {"EE": 2.60640e-4, "BB": 0, "PP": 5.78023e-15}),
        ("planck_lensing*", False, 15100, {"EE": 2.69097e-4, "PP": 6.51181e-15}),
        ("totcls.dat", False, 2000, {"EE": 2.68225e-4, "TE": -1.41187e-4}),
        ("explanatory00*", False, 3000, {"EE": 2.76182e-4, "TE": -1.53789e-4, "PP": 6.32739e-15}),
        ("montepython00*", True, 2500, {"EE": 2.76180e-4, "BB": 6.78396e-7, "PP": 6.67041e-15}),
    ],
)
def test_published_table_has_the_expected_values(shared, pattern, lensed, ell_max, values):
    spectra = read_spectra(next((shared / "files").glob(pattern)))
    assert (spectra.lensed, spectra["EE"].ell_max, spectra["TT"](1)) == (lensed, ell_max, 0)
    for name, value in values.items():
        np.testing.assert_allclose(spectra[name](100 if name == "PP" else 1000), value, rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["files/sptpol_500d_TTTEEE.bp_file", "files/sptpol_500d_lens_bandpowers.dat", "survey/beam.txt"]
)
def test_bandpower_and_beam_files_are_rejected(shared, name):
    with pytest.raises(InputError, match=name):
        read_spectra(shared / name)
