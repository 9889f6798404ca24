import numpy as np
import pytest

import fieldlens as fl
from fieldlens.cli import main
from fieldlens.instrument.data_checks import find_mismatches
from fieldlens.instrument.example_survey import build_example_survey
from fieldlens.instrument.spectrum_comparison import SpectrumComparison
from fieldlens.io import patch_wcs
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.loading.survey_loader import read_inputs


def check_channel(survey, maps, name="d"):
    temperature = survey.get_leakage_template(name, dict.fromkeys(survey.channels, maps))
    return find_mismatches(SpectrumComparison(survey, survey.channels[name], {}), maps, temperature)


@pytest.fixture(scope="module")
def polar_survey():
    """A survey and its maps near the pole, where the polarization angle varies even over a small patch."""
    survey = build_example_survey((96, 96), noise=4.0)
    grid = survey.grid.replace(wcs=patch_wcs(survey.grid, (0.0, -85.0)))
    survey = survey.replace(mask=fl.Map(survey.primary_channel.mask.array, grid), oversample=1)
    return survey, fl.simulate_survey(survey, 0).maps["P"]


@pytest.fixture(scope="module")
def curved_sky_survey(shared):
    inputs = read_inputs(ConfigFile.read(shared / "survey" / "analysis.toml"))
    return inputs.survey, inputs.maps_by_channel["d"]["P"]


def add_point_source(maps, amplitude):
    pixels = maps.array.copy()
    ny, nx = maps.grid.shape
    pixels[1, ny // 2 - 8, nx // 2 + 2] += amplitude
    return fl.QUMap(pixels, maps.grid)


def scale_u(maps, factor):
    return fl.QUMap(maps.array * [[[1]], [[factor]]], maps.grid)


# Each function takes a survey and its maps, and returns both with an error.
INPUT_ERROR_CASES = [
    (lambda survey, maps: (survey, scale_u(maps, -1)), "wrong sign"),
    (lambda survey, maps: (survey, maps * 1e-3), "times the model's: check unit"),
    (lambda survey, maps: (survey, maps * 1e6), "check unit"),
    (lambda survey, maps: (survey, survey.primary_channel.observation_rotation.H @ maps), "flattened twice"),
    (
        lambda survey, maps: (survey, survey.primary_channel.observation_rotation @ maps),
        "undid a flattening",
    ),
    (lambda survey, maps: (survey.replace(noise=2.0), maps), "the noise is"),
    (lambda survey, maps: (survey.replace(beam=fl.gaussian_beam(5.0)), maps), "beam is narrower"),
    (lambda survey, maps: (survey.replace(beam=fl.gaussian_beam(72.0)), maps), "FWHM is in arcmin"),
    (lambda survey, maps: (survey.replace(noise=4e-6), maps), "noise, which is in uK arcmin"),
    (lambda survey, maps: (survey, fl.QUMap(maps.array[::-1], maps.grid)), "swapped"),
    (lambda survey, maps: (survey, scale_u(maps, 1e-3)), "one unit"),
    (lambda survey, maps: (survey, add_point_source(maps, 1e4)), "source is not masked"),
    (lambda survey, maps: (survey, add_point_source(maps, 120)), "source is not masked"),
    (lambda survey, maps: (survey, 0.0 * maps), "zero"),
    (lambda survey, maps: (survey, survey.primary_channel.mask * maps), "give the unmasked maps"),
    (lambda survey, maps: (survey.replace(noise=4e-6, ell_max=1500), maps), "far below that of any survey"),
]


@pytest.mark.parametrize(("corrupt_input", "expected_message"), INPUT_ERROR_CASES)
def test_input_error_is_reported_as_fatal(polar_survey, corrupt_input, expected_message):
    (mismatch,) = check_channel(*corrupt_input(*polar_survey))
    assert mismatch.is_fatal
    assert expected_message in mismatch.text


@pytest.mark.long
@pytest.mark.parametrize(("corrupt_input", "expected_message"), INPUT_ERROR_CASES)
def test_input_error_is_reported_as_fatal_on_a_curved_sky(curved_sky_survey, corrupt_input, expected_message):
    assert check_channel(*curved_sky_survey) == []
    (mismatch,) = check_channel(*corrupt_input(*curved_sky_survey))
    assert mismatch.is_fatal
    assert expected_message in mismatch.text


@pytest.mark.parametrize("simulation_count", [2, pytest.param(20, marks=pytest.mark.long)])
def test_correct_maps_have_no_mismatch_for_any_parameter_values(simulation_count):
    survey = build_example_survey((96, 96), noise=3.0, systematics=True, temperature=True)
    for seed in range(simulation_count):
        a_phi, angle, leakage = np.random.default_rng(seed).uniform([0.3, -3, -0.02], [2, 3, 0.02])
        maps = fl.simulate_survey(
            survey, seed, A_phi=a_phi, psi_pol_deg=angle, eps_Q=leakage, P_cal=1.05
        ).maps
        cube = fl.TQUMap(np.concatenate([maps["d_T"].planes, maps["d"].planes]), survey.grid)
        assert [check_channel(survey, cube, name) for name in survey.channels] == [[], []]


def test_wrong_unit_is_detected_with_a_wide_beam(polar_survey):
    survey = polar_survey[0].replace(beam=fl.gaussian_beam(15.0))
    assert "check unit" in check_channel(survey, 1e-3 * fl.simulate_survey(survey, 0).maps)[0].text


def test_temperature_in_place_of_u_is_reported_but_strong_leakage_is_not():
    survey = build_example_survey((96, 96), 6.0, 2.0).replace(ell_min=50, ell_max=500, oversample=1)
    maps = fl.simulate_survey(survey, 0, eps_Q=0.1).maps
    assert check_channel(survey, maps) == []
    assert "order T, Q, U" in check_channel(survey, fl.TQUMap(maps.array[[1, 2, 0]], maps.grid))[0].text


def test_fatal_mismatch_stops_check_and_every_estimator_unless_no_check_is_given(survey_files):
    assert main(["check", str(survey_files.config_path)]) == 0
    assert "agree with the model" in survey_files.capsys.readouterr().out
    survey_files.write_map("data.fits", survey_files.data * 0.001)
    assert main(["check", str(survey_files.config_path)]) == 2
    for command in ("sample", "map", "muse", "qe"):
        status, _, error = survey_files.run_command(command)
        assert status == 2
        assert "check unit" in error
        assert not (survey_files.directory / "out").exists()
    assert survey_files.run_command("map", "--joint", "--no-check")[0] == 0
