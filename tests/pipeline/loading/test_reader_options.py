"""Configuration keys that are passed to the file readers."""

import os

import healpy
import numpy as np
import pytest

import fieldlens as fl
from fieldlens.errors import InputError
from fieldlens.pipeline import load_analysis
from fieldlens.pipeline.commands.init import run_init
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.config.loader import read_config
from fieldlens.pipeline.loading.survey_loader import read_inputs
from fieldlens.theory.healpix_window import compute_healpix_window
from tests.pipeline.config.helpers import append_config


def test_spectra_options_reach_the_theory_and_foreground_tables(survey_files):
    ell = np.arange(2.0, 3000, 20)
    fiducial = fl.fiducial_spectra()
    kappa = fiducial["PP"](ell) * (ell * (ell + 1)) ** 2 / 4
    np.savetxt(
        survey_files.directory / "cl.dat",
        np.column_stack([ell, fiducial["EE"](ell), kappa]),
        header="l EE PP",
    )
    np.savetxt(survey_files.directory / "dust.dat", np.column_stack([ell, 1e-18 + 0 * ell]), header="l EE")
    path = append_config(
        survey_files,
        '[theory]\nspectra = "cl.dat"\n[foreground]\nspectra = "dust.dat"\nunit = "K^2"\nscaling = "Cl"\n',
    )
    with pytest.raises(InputError, match="set potential="):
        load_analysis(path)
    survey_files.edit_config("[theory]", '[theory]\npotential = "Cl_kappa"')
    survey = load_analysis(path).survey
    assert survey.spectra["PP"](102) / fiducial["PP"](102) == pytest.approx(1)
    assert survey.foreground["EE"](1000) == pytest.approx(1e-6)


def test_theory_unit_and_data_unit_are_separate_settings(survey_files):
    path = append_config(survey_files, 'unit = "mK"\n[theory]\nspectra = "cl.dat"\nunit = "K^2"\n')
    settings = read_config(path).get_settings()
    assert (settings["unit"], settings["theory.unit"], settings["spectra"]) == ("mK", "K^2", "cl.dat")


def test_knee_slope_is_inherited_by_tables_with_a_knee(survey_files):
    path = append_config(
        survey_files,
        "ell_knee = 100\nknee_slope = 3\n[temperature]\nnoise = 2.0\nell_knee = 900\n"
        '[frequencies.90]\nmaps = "data.fits"\nbeam = 2.0\nnoise = 3.0\n'
        "[frequencies.90.temperature]\nnoise = 2.0\nell_knee = 800\n",
    )
    config = read_config(path)
    assert [config.channel_specs[name].table.knee_slope for name in ("d_T", "d_90_T")] == [3, 3]
    assert "frequencies.90.knee_slope" not in config.get_settings()


@pytest.mark.parametrize(("setting", "is_healpix_window"), [("true", True), ("27.5", True), ("40", False)])
def test_healpix_maps_get_the_healpix_pixel_window(tmp_path, rng, setting, is_healpix_window):
    nside = 128
    healpy.write_map(tmp_path / "maps.fits", rng.normal(size=(3, 12 * nside**2)), coord="C")
    healpy.write_map(tmp_path / "mask.fits", np.ones(12 * nside**2, bool), coord="C")
    (tmp_path / "analysis.toml").write_text(
        '[data]\nmaps = "maps.fits"\nmask = "mask.fits"\nbeam = 20.0\nnoise = 30.0\n'
        "ell_min = 30\nell_max = 250\n"
        f"patch = {{centre_deg = [30, -50], size_deg = 12, pixel_arcmin = 40}}\npixel_window = {setting}\n"
        "[temperature]\nnoise = 30.0\n"
    )
    survey = read_inputs(ConfigFile.read(tmp_path / "analysis.toml")).survey
    window = compute_healpix_window(nside)(200) if is_healpix_window else 1
    assert survey.primary_channel.beam(200) == pytest.approx(fl.gaussian_beam(20)(200) * window)
    assert survey.primary_channel.pixel_window == (0 if is_healpix_window else 40)
    assert survey.channels["d_T"].beam is survey.primary_channel.beam


def test_pixel_window_true_is_rejected_for_a_resampled_image(survey_files):
    path = append_config(
        survey_files,
        "pixel_window = true\npatch = {centre_deg = [20, -55], size_deg = 2, pixel_arcmin = 5}\n",
    )
    with pytest.raises(InputError, match="give their side as pixel_window"):
        load_analysis(path)


def test_overlong_integer_is_an_input_error(survey_files):
    with pytest.raises(InputError, match="too many digits"):
        read_config(append_config(survey_files, f"fill_seed = {'1' * 6000}\n"))


def test_init_rejects_a_path_that_is_not_utf8(survey_files):
    path = (survey_files.directory / "data.fits").rename(
        survey_files.directory / os.fsdecode(b"m\xfcller.fits")
    )
    with pytest.raises(InputError, match="not UTF-8"):
        run_init([path], survey_files.directory / "new.toml")
    assert not (survey_files.directory / "new.toml").exists()
