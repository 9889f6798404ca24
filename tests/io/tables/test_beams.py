import healpy
import numpy as np
import pytest

import fieldlens as fl
from fieldlens.errors import InputError, MissingOptionError
from fieldlens.io import read_beam

ELL = np.arange(0.0, 3001, 10)
WIDE_BEAM = np.exp(-((ELL / 2000) ** 2))
NARROW_BEAM = np.exp(-((ELL / 4000) ** 2))
ERROR_MODE = 0.01 * np.sin(ELL / 500) * WIDE_BEAM


@pytest.fixture
def write_table(tmp_path):
    def write(*columns, header=""):
        np.savetxt(tmp_path / "beam.txt", np.column_stack(columns), header=header)
        return tmp_path / "beam.txt"

    return write


@pytest.mark.parametrize(
    ("stored", "normalize", "expected"),
    [(1, None, 1), (1.09, None, 1.09), (8e-8, None, 1), (1.09, True, 1), (0.2, False, 0.2)],
)
def test_only_a_solid_angle_beam_is_normalized_by_default(write_table, stored, normalize, expected):
    beam = read_beam(write_table(ELL, stored * WIDE_BEAM, stored * ERROR_MODE), normalize=normalize)
    (mode,) = beam.error_modes
    np.testing.assert_allclose([beam(ELL), mode(ELL)], [expected * WIDE_BEAM, expected * ERROR_MODE])
    assert (beam.ell_max, beam(3001)) == (3000, 0)


def test_columns_are_identified_in_any_order_after_a_row_index(tmp_path):
    columns = np.column_stack([np.arange(len(ELL)), ERROR_MODE, ELL, WIDE_BEAM])
    np.savetxt(tmp_path / "beam.csv", columns, delimiter=",", header=",error,ell,B", comments="")
    beam = read_beam(tmp_path / "beam.csv")
    np.testing.assert_allclose(
        [beam(ELL), *(mode(ELL) for mode in beam.error_modes)], [WIDE_BEAM, ERROR_MODE]
    )


def test_multi_band_table_requires_column_and_assigns_error_modes_per_band(write_table):
    path = write_table(ELL, WIDE_BEAM, ERROR_MODE, NARROW_BEAM, header="ell 90 error 150")
    with pytest.raises(InputError, match=r"2 columns that could be the beam.*1 \('90'\), 3 \('150'\)"):
        read_beam(path)
    with pytest.raises(InputError, match="column must be one of"):
        read_beam(path, 0)
    assert [len(read_beam(path, column).error_modes) for column in (1, 3)] == [1, 0]
    np.testing.assert_allclose(read_beam(path, "150")(ELL), NARROW_BEAM)


@pytest.mark.parametrize(
    ("columns", "header", "expected_message"),
    [
        ((ELL / 3000, WIDE_BEAM), "", "radial profile .* fall below 1%"),
        ((ELL / 1000, WIDE_BEAM**9), "", "unspecified unit; set angle_unit"),
        ((ELL, WIDE_BEAM**9), "theta_deg response", "check angle_unit"),
        ((ELL, 100 * WIDE_BEAM), "", "neither near 1 nor a solid angle"),
        ((ELL + 300, 8e-8 * WIDE_BEAM), "", "normalization by B_0 requires"),
        ((ELL, 0 * WIDE_BEAM), "", "not a beam"),
    ],
)
def test_invalid_beam_table_is_rejected(write_table, columns, header, expected_message):
    with pytest.raises(InputError, match=rf"beam\.txt.*{expected_message}"):
        read_beam(write_table(*columns, header=header))


@pytest.mark.parametrize(
    ("units_per_arcmin", "header", "unit"),
    [
        (1 / 60, "FWHM is 1.4 arcmin", None),
        (1, "radius [arcmin] response", None),
        (60, "theta_arcsec response", None),
        (np.pi / 10800, "", "rad"),
    ],
)
def test_radial_profile_of_two_gaussians_matches_the_closed_form(write_table, units_per_arcmin, header, unit):
    arcmin = np.arange(0, 30, 0.1)
    widths = np.array([[1.4], [10]])
    heights = np.array([[1], [0.002]])
    profile = 7 * (heights * np.exp(-4 * np.log(2) * (arcmin / widths) ** 2)).sum(axis=0)
    beam = read_beam(write_table(units_per_arcmin * arcmin, profile, header=header), angle_unit=unit)
    solid_angle_fractions = heights * widths**2 / (heights * widths**2).sum()
    gaussian_beams = [healpy.gauss_beam(np.radians(width / 60), 10000) for width in widths.flat]
    expected = (solid_angle_fractions * gaussian_beams).sum(axis=0)
    np.testing.assert_allclose(beam(np.arange(10001)), expected, atol=2e-5)


def test_angle_column_of_a_profile_is_identified_by_name(write_table):
    arcmin = np.arange(0, 4, 0.1)
    beam = read_beam(write_table(0.5 ** (arcmin**2), arcmin, header="response radius_arcmin"))
    assert beam(3000) == pytest.approx(healpy.gauss_beam(np.radians(2 / 60), 3000)[-1], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "column", "ell", "value"),
    [
        ("coadd_pa5_f090_night_beam_tform_jitter_mono.txt", None, 1000, 0.850452),
        ("beam_likelihood_143hm1x143hm2.dat", None, 1000, 0.674865),
        ("B_ell_300_4100.txt", 1, 0, 1.09648),
        ("B_ell_300_4100.txt", 2, 800, 1.00027382),
        ("B_ell_300_4100.txt", 3, 1000, 0.885974 * 1.11338),
    ],
)
def test_published_beam_has_the_expected_value(shared, name, column, ell, value):
    assert read_beam(shared / "files" / name, column)(ell) == pytest.approx(value, rel=5e-6)


def test_mock_survey_beam_has_three_error_modes(shared):
    beam = read_beam(shared / "survey" / "beam.txt")
    relative = [mode(3000) / beam(3000) for mode in beam.error_modes]
    np.testing.assert_allclose(relative, [0.006, 0.004, 0.002 * np.sin(4)], rtol=1e-4)


@pytest.mark.parametrize(
    ("columns", "option"),
    [
        ((ELL, WIDE_BEAM, NARROW_BEAM), "column"),
        ((ELL, 100 * WIDE_BEAM), "normalize"),
        ((ELL / 1000, WIDE_BEAM**9), "angle_unit"),
    ],
)
def test_ambiguous_beam_raises_missing_option_error(write_table, columns, option):
    with pytest.raises(MissingOptionError) as error:
        read_beam(write_table(*columns))
    assert error.value.option_names == (option,)


def test_beam_covariance_is_reconstructed_from_its_error_modes(tmp_path):
    ell = np.geomspace(10, 4000, 30)
    modes = np.array([ell / 3e5, 0.004 * np.cos(ell / 700)])
    np.savetxt(tmp_path / "cov.txt", np.column_stack([ell, modes.T @ modes]))
    beam = fl.read_beam_covariance(tmp_path / "cov.txt", fl.gaussian_beam(1.2))
    actual_modes = np.array([mode(ell) for mode in beam.error_modes])
    np.testing.assert_allclose(actual_modes.T @ actual_modes, modes.T @ modes, atol=1e-12)
    assert len(actual_modes) == 2
    assert beam(1000) == fl.gaussian_beam(1.2)(1000)
    with pytest.raises(fl.InputError, match="peaks near 1"):
        beam.with_covariance(ell, 1e-15 * modes.T @ modes)
    np.savetxt(tmp_path / "cov.txt", np.column_stack([ell, *modes]))
    with pytest.raises(fl.InputError, match=r"cov\.txt.*symmetric matrix"):
        fl.read_beam_covariance(tmp_path / "cov.txt", beam)
