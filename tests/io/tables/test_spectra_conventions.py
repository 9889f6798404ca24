import numpy as np
import pytest

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.io import read_spectra
from fieldlens.theory import fiducial_spectra

ELL = np.concatenate([np.arange(2.0, 100), np.arange(100.0, 2501, 20)])
LAPLACIAN_FACTOR = ELL * (ELL + 1)
DL_FACTOR = LAPLACIAN_FACTOR / (2 * np.pi)
T0_SQUARED = 2.7255e6**2
HEADER = "l TT EE BB TE PP"
POTENTIAL_FACTORS = {
    "Cl_phi": 1,
    "Dl_phi": DL_FACTOR,
    "Cl_deflection": LAPLACIAN_FACTOR,
    "Dl_deflection": LAPLACIAN_FACTOR * DL_FACTOR,
    "1e7_Dl_deflection": 1e7 * LAPLACIAN_FACTOR * DL_FACTOR,
    "LL_Cl_deflection": LAPLACIAN_FACTOR**2,
    "L4_Cl_phi": ELL**4,
    "scalCls": T0_SQUARED * ELL**4,
    "Cl_kappa": LAPLACIAN_FACTOR**2 / 4,
    "L_Cl_kappa": ELL * LAPLACIAN_FACTOR**2 / 4,
    "Dl_kappa": DL_FACTOR * LAPLACIAN_FACTOR**2 / 4,
}


@pytest.fixture
def write_table(tmp_path):
    def write(
        header=HEADER,
        cmb_factor=DL_FACTOR,
        potential_factor=LAPLACIAN_FACTOR * DL_FACTOR,
        lensed=False,
        names="TT EE BB TE",
    ):
        spectra = fiducial_spectra(lensed)
        columns = [spectra[name](ELL) * cmb_factor for name in names.split()]
        rows = np.column_stack([ELL, *columns, spectra["PP"](ELL) * potential_factor])
        np.savetxt(tmp_path / "cl.dat", rows, header=header)
        return tmp_path / "cl.dat"

    return write


def assert_option_is_required(path, option, pattern=""):
    with pytest.raises(MissingOptionError, match=f"set {option}={pattern}") as error:
        read_spectra(path)
    assert error.value.option_names == (option,)


def assert_amplitude(spectra, name, expected):
    np.testing.assert_allclose(spectra[name](ELL), expected * fiducial_spectra()[name](ELL), rtol=1e-10)


@pytest.mark.parametrize("amplitude", [0.8, 1.25])
@pytest.mark.parametrize("convention", POTENTIAL_FACTORS)
def test_potential_convention_is_inferred_from_header_and_magnitude(write_table, convention, amplitude):
    header = HEADER.replace("PP", "kk") if convention.endswith("kappa") else HEADER
    path = write_table(header, potential_factor=amplitude * POTENTIAL_FACTORS[convention])
    assert_amplitude(read_spectra(path), "PP", amplitude)


@pytest.mark.parametrize("convention", POTENTIAL_FACTORS)
def test_potential_option_overrides_the_magnitude(write_table, convention):
    path = write_table(potential_factor=6 * POTENTIAL_FACTORS[convention])
    assert_amplitude(read_spectra(path, potential=convention), "PP", 6)


def test_kappa_column_is_inferred_in_a_headerless_raw_table(write_table):
    assert_amplitude(read_spectra(write_table("", 1, LAPLACIAN_FACTOR**2 / 4)), "PP", 1)


@pytest.mark.parametrize(
    ("header", "cmb_factor", "potential_factor"),
    [
        (HEADER, DL_FACTOR, LAPLACIAN_FACTOR**2 / 4),
        ("", DL_FACTOR, LAPLACIAN_FACTOR**2 / 4),
        ("l TT EE BB TE kk", DL_FACTOR, LAPLACIAN_FACTOR * DL_FACTOR),
        ("", 1, 1.25 * LAPLACIAN_FACTOR * DL_FACTOR),
        ("", 1.57, 1.57 * LAPLACIAN_FACTOR * DL_FACTOR),
    ],
)
def test_ambiguous_potential_names_the_option(write_table, header, cmb_factor, potential_factor):
    path = write_table(header, cmb_factor, potential_factor)
    assert_option_is_required(path, "potential", " to 'Dl_deflection'.*'Cl_kappa'")


@pytest.mark.parametrize("scaling_factor", [DL_FACTOR, 1], ids=["Dl", "Cl"])
@pytest.mark.parametrize("unit_in_uk2", [1, 1e6, 1e12, T0_SQUARED])
def test_unstated_unit_is_inferred_from_the_magnitude(write_table, unit_in_uk2, scaling_factor):
    assert_amplitude(read_spectra(write_table(cmb_factor=1.2 * scaling_factor / unit_in_uk2)), "EE", 1.2)


@pytest.mark.parametrize(
    ("title", "amplitude", "unit"),
    [("", 0.4, "K^2"), ("dimensionless", 1, "K^2"), ("uK^2", 1, "K^2"), ("", 2 * np.pi, "uK^2")],
)
def test_ambiguous_unit_names_the_option(write_table, title, amplitude, unit):
    path = write_table(f"{title}\n{HEADER}", amplitude * DL_FACTOR / (1e12 if unit == "K^2" else 1))
    assert_option_is_required(path, "unit")
    assert_amplitude(read_spectra(path, unit=unit, scaling="Dl"), "EE", amplitude)


@pytest.mark.parametrize(
    ("factor", "options"), [(DL_FACTOR, {}), (1, {"scaling": "Cl"}), (1e-12 * DL_FACTOR, {"unit": "K^2"})]
)
def test_foreground_needs_an_option_unless_it_is_dl_in_uk2(tmp_path, factor, options):
    dust = 0.5 * (ELL / 80) ** -0.4 / DL_FACTOR
    path = tmp_path / "dust.dat"
    np.savetxt(path, np.column_stack([ELL, factor * dust, factor * dust / 2]), header="l EE BB")
    for option in options:
        assert_option_is_required(path, option)
    np.testing.assert_allclose(read_spectra(path, **options)["EE"](ELL), dust)


@pytest.mark.parametrize("names", ["TT EE BB TE", "TT EE TE", "EE"])
@pytest.mark.parametrize("lensed", [False, True])
def test_lensing_is_detected_from_the_values_and_checked_against_the_title(write_table, names, lensed):
    header = f"l {names} PP"
    assert read_spectra(write_table(header, lensed=lensed, names=names)).lensed == lensed
    path = write_table(f"{'unlensed' if lensed else 'lensed'} spectra\n{header}", lensed=lensed, names=names)
    assert_option_is_required(path, "lensed")
    assert read_spectra(path, lensed=lensed).lensed == lensed


@pytest.mark.parametrize(("header", "expected_column"), [(HEADER, "PP"), ("", "6")])
def test_nan_error_names_the_column(write_table, header, expected_column):
    with pytest.raises(InputError, match=f"'nan' is not a finite number in column {expected_column}$"):
        read_spectra(write_table(header, potential_factor=np.nan))


@pytest.mark.parametrize("option", ["unit", "scaling", "potential", "lensed"])
def test_invalid_option_error_names_the_option(write_table, option):
    with pytest.raises(InputError, match=f"{option} must be .*'other'"):
        read_spectra(write_table(), **{option: "other"})
