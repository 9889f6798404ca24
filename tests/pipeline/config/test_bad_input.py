"""Invalid configurations and files are rejected with one message that names the cause."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.io import patch_wcs
from tests.pipeline.config.helpers import assert_sample_rejects, load_data_pixels, load_survey_analysis


@pytest.mark.parametrize("name", ["analysis.toml", "data.fits", "mask.fits"])
def test_missing_file_is_rejected(survey_files, name):
    (survey_files.directory / name).unlink()
    assert_sample_rejects(survey_files, name, "no such file")


@pytest.mark.parametrize(
    ("old", "new", "expected_phrases"),
    [
        ("noise =", "nosie =", ["unknown key 'nosie'", "did you mean 'noise'"]),
        ("ell_max = 2000", 'ell_max = 2000\n[model]\nunit = "K"', ["[model]", "belongs under [data]"]),
        ("noise = 2.0", 'noise = "2"', ["noise", "no such file", "without quotes"]),
        ("[data]", "[dat]", ["unknown key 'dat'"]),
        ("[data]\n", "", ["outside any table", "unknown key 'maps'"]),
        ("noise = 2.0\n", "", ["[data] noise is missing"]),
        ("noise = 2.0", "noise = -2", ["[data] noise must be a positive number", "-2"]),
        ("noise = 2.0", "noise = true", ["[data] noise must be"]),
        ("noise = 2.0", "noise = nan", ["[data] noise must be"]),
        ("noise = 2.0", "noise = 2,0", ["not valid TOML", "line 5"]),
        ("noise = 2.0", "noise =\xa02.0", ["not valid TOML", r"'noise =\xa02.0'"]),
        ("noise = 2.0", "noise = 2.0\nNoise = 3.0", ["given twice"]),
        ("beam = 1.0", "beam = -1.0", ["[data] beam must be a table, or a Gaussian FWHM"]),
        ("ell_max = 2000", "ell_max = 9000", ["ell_max is 9000", "2160"]),
        ("ell_max = 2000", 'ell_max = 2000\n[model]\nsample = ["w0"]', ["cannot sample 'w0'", "A_phi"]),
    ],
)
def test_invalid_setting_is_rejected_with_key_and_requirement(survey_files, old, new, expected_phrases):
    survey_files.edit_config(old, new)
    assert_sample_rejects(survey_files, "analysis.toml", *expected_phrases)


def test_fits_file_as_config_is_rejected(survey_files):
    (survey_files.directory / "data.fits").replace(survey_files.directory / "analysis.toml")
    assert_sample_rejects(survey_files, "analysis.toml", "TOML")


def test_mask_with_different_shape_is_rejected(survey_files):
    survey_files.write_map("mask.fits", fl.Map(np.ones((40, 53)), fl.Grid((40, 53), (5.0, -5.0))), None)
    assert_sample_rejects(survey_files, "data.fits", "mask.fits", "same shape")


def test_mask_with_different_wcs_is_rejected(survey_files):
    grid = survey_files.mask.grid
    survey_files.write_map(
        "mask.fits", fl.Map(survey_files.mask.array, grid.replace(wcs=patch_wcs(grid, (21.0, -55.0)))), None
    )
    assert_sample_rejects(survey_files, "data.fits", "mask.fits", "same sky")


def test_nan_inside_mask_is_rejected(survey_files):
    maps = survey_files.data.array.copy()
    maps[1, 20, 20] = np.nan
    survey_files.write_map("data.fits", fl.QUMap(maps, survey_files.data.grid))
    assert_sample_rejects(survey_files, "data.fits", "NaN")


def test_all_zero_mask_is_rejected(survey_files):
    survey_files.write_map("mask.fits", 0 * survey_files.mask, None)
    assert_sample_rejects(survey_files, "mask.fits", "zero everywhere")


def test_scalar_map_for_polarization_model_is_rejected(survey_files):
    survey_files.write_map("data.fits", survey_files.data["Q"])
    assert_sample_rejects(survey_files, "data.fits", "needs Q and U")


def test_spectra_ending_below_ell_max_are_rejected(survey_files):
    ell = np.arange(2, 1501)
    spectra = fl.fiducial_spectra()
    table = np.column_stack([ell, *(spectra[name](ell) for name in ("EE", "BB", "PP"))])
    np.savetxt(survey_files.directory / "short.dat", table, header="l EE BB PP")
    survey_files.edit_config("ell_max = 2000", 'ell_max = 2000\n[theory]\nspectra = "short.dat"')
    assert_sample_rejects(survey_files, "short.dat", "ends at l = 1500")


def test_invalid_command_option_is_rejected(survey_files):
    assert_sample_rejects(survey_files, "chains must be", options=["--chains", "0"])


def test_nan_outside_mask_does_not_change_data(survey_files):
    expected = load_data_pixels(survey_files)
    pixels = np.where(survey_files.mask.array > 0, survey_files.data.array, np.nan)
    survey_files.write_map("data.fits", fl.QUMap(pixels, survey_files.data.grid))
    np.testing.assert_array_equal(load_data_pixels(survey_files), expected)


def test_config_with_mixed_case_crlf_and_byte_order_mark_gives_same_data(survey_files):
    expected = load_data_pixels(survey_files)
    path = survey_files.directory / "analysis.toml"
    text = path.read_text().replace("[data]", "[Data]").replace("noise = 2.0", "NOISE = 2")
    path.write_bytes((text + '[model]\nsample = "a_phi"\n').replace("\n", "\r\n").encode("utf-8-sig"))
    np.testing.assert_array_equal(load_data_pixels(survey_files), expected)
    assert list(load_survey_analysis(survey_files).posterior.parameters) == ["A_phi"]
