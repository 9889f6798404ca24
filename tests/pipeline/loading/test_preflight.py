"""The fit of calibration, angle and leakage before a run, and what each command does with it."""

import json
import shutil

import numpy as np
import pytest

import fieldlens as fl
from fieldlens import pipeline
from fieldlens.cli import main
from fieldlens.inference.instrument_fit import fit_calibrations, fit_channel
from fieldlens.instrument.example_survey import build_example_survey
from fieldlens.instrument.spectrum_comparison import SpectrumComparison
from fieldlens.theory.spectrum_derivatives import interpolate_derivative
from tests.pipeline.config.helpers import append_config

TRUE_VALUES = {"psi_pol_deg": 2.0, "eps_Q": 0.02, "eps_U": -0.015, "P_cal": 1.1}
SAMPLE_WITH_SYSTEMATICS = '["A_phi", "psi_pol_deg", "P_cal"]'


@pytest.fixture(scope="module")
def survey():
    return build_example_survey((56, 56), 5.0, 2.0, systematics=True).replace(oversample=1)


@pytest.mark.parametrize("simulation_count", [5, pytest.param(60, marks=pytest.mark.long)])
def test_fits_are_unbiased_and_their_errors_match_the_scatter(survey, simulation_count):
    comparison = SpectrumComparison(survey, survey.primary_channel, {})
    pulls = []
    for seed in range(simulation_count):
        maps = fl.simulate_survey(survey, seed, **TRUE_VALUES).maps
        channel_fit = fit_channel(survey, comparison, maps, maps["T"], survey.resolve_values())
        fits = channel_fit.fits | fit_calibrations({"P": channel_fit}, survey.resolve_values(), ["P_cal"])
        pulls.append([(fits[name].value - value) / fits[name].sd for name, value in TRUE_VALUES.items()])
    assert fits["psi_pol_deg"].sd < 0.25
    assert fits["eps_Q"].sd < 0.002
    np.testing.assert_allclose(np.mean(pulls, axis=0), 0, atol=3.5 / simulation_count**0.5)
    assert np.std(pulls) == pytest.approx(1, abs=0.1 + 3 / (8 * simulation_count) ** 0.5)


def rotate_data(survey_files, degrees):
    survey_files.write_map("data.fits", fl.Rotation(degrees=degrees) @ survey_files.data)


def read_summary(survey_files, out="out"):
    return json.loads((survey_files.directory / out / "summary.json").read_text())


def test_maps_without_systematics_add_no_parameter(survey_files):
    analysis = pipeline.load_analysis(survey_files.directory / "analysis.toml")
    assert list(analysis.posterior.parameters) == ["A_phi"]
    assert "corrections" not in analysis.compute_fingerprint(fixes_parameters=True)


def test_rotated_data_add_angle_and_calibration_to_posterior(survey_files):
    rotate_data(survey_files, 3.0)
    posterior = pipeline.load_analysis(survey_files.directory / "analysis.toml").posterior
    assert set(posterior.parameters) == {"A_phi", "psi_pol_deg", "P_cal"}
    assert posterior.defaults["psi_pol_deg"] == pytest.approx(3.0, abs=0.7)
    assert main(["check", str(survey_files.directory / "analysis.toml")]) == 0
    assert "reject the default psi_pol_deg = 0" in survey_files.capsys.readouterr().out


@pytest.mark.parametrize(
    "sample", ['["A_phi"]', pytest.param(SAMPLE_WITH_SYSTEMATICS, marks=pytest.mark.long)]
)
def test_map_command_gives_same_kappa_for_rotated_data(survey_files, sample):
    append_config(survey_files, f"[model]\nsample = {SAMPLE_WITH_SYSTEMATICS}")
    assert survey_files.run_command("map", out="original")[0] == 0
    survey_files.edit_config(SAMPLE_WITH_SYSTEMATICS, sample)
    rotate_data(survey_files, 3.0)
    status, output, _ = survey_files.run_command("map")
    assert status == 0
    assert "so it was fitted: psi_pol_deg" in output
    angles = [read_summary(survey_files, out)["values"]["psi_pol_deg"] for out in ("original", "out")]
    assert angles[1] - angles[0] == pytest.approx(3.0, abs=0.02)
    expected, actual = (
        fl.read_map(survey_files.directory / out / "kappa.fits").array for out in ("original", "out")
    )
    assert np.std(actual - expected) < 0.1 * np.std(expected)


def test_qe_of_rotated_data_uses_the_fitted_angle(survey_files):
    append_config(survey_files, f"[model]\nsample = {SAMPLE_WITH_SYSTEMATICS}")
    options = "--simulations", "60", "--bins", "100", "400", "900"
    assert survey_files.run_command("qe", *options, out="original")[0] == 0
    survey_files.edit_config(SAMPLE_WITH_SYSTEMATICS, '["A_phi"]')
    rotate_data(survey_files, 4.0)
    assert survey_files.run_command("qe", *options)[0] == 0
    expected, actual = (read_summary(survey_files, out)["parameters"]["A_phi"] for out in ("original", "out"))
    assert actual["mean"] == pytest.approx(expected["mean"], abs=0.3 * expected["sd"])
    assert read_summary(survey_files)["instrument"]["psi_pol_deg"]["added"]


def test_sample_marginalizes_a_rejected_default(survey_files):
    rotate_data(survey_files, 3.0)
    status, output, _ = survey_files.run_command("sample", "--chains", "1", "--steps", "4")
    assert status == 0
    assert "reject the default of psi_pol_deg, so it was marginalized" in output
    assert read_summary(survey_files)["parameters"]["psi_pol_deg"]["mean"] == pytest.approx(3.0, abs=0.9)


@pytest.mark.parametrize(
    ("degrees", "model", "expected_message"),
    [
        (
            3.0,
            "values = {psi_pol_deg = 0}",
            "reject the fixed value psi_pol_deg = 0, and give psi_pol_deg = ",
        ),
        (0.0, "values = {P_cal = 1.35}", "reject the fixed value P_cal = 1.35"),
        (9.0, "", "outside its prior"),
    ],
)
def test_rejected_fixed_value_fails_every_command(survey_files, degrees, model, expected_message):
    rotate_data(survey_files, degrees)
    append_config(survey_files, f"[model]\n{model}")
    for command in ("sample", "map", "muse", "qe"):
        status, _, error = survey_files.run_command(command)
        assert status == 2
        assert expected_message in error
    assert not (survey_files.directory / "out").exists()


def test_calibration_is_added_unless_degenerate_with_sampled_parameter(survey_files):
    survey_files.write_map("data.fits", 1.25 * survey_files.data)
    config = survey_files.directory / "analysis.toml"
    assert pipeline.load_analysis(config).assessment.added_parameters == ("P_cal",)
    append_config(survey_files, '[model]\nsample = ["A_f"]')
    assessment = pipeline.load_analysis(config).assessment
    assert assessment.added_parameters == ()
    assert assessment.fits["A_f"].value == pytest.approx(1.25**2, abs=3 * assessment.fits["A_f"].sd)


@pytest.fixture(scope="module")
def simulated_directory(tmp_path_factory):
    """A survey with T in a file of its own."""
    directory = tmp_path_factory.mktemp("survey")
    pipeline.run_simulate(None, directory, pipeline.SimulateOptions((64, 64), 5.0, 2.0, temperature=True))
    return directory


def assess_survey(source, directory, edit_maps, sample='"A_phi"', tables=""):
    shutil.copytree(source, directory, dirs_exist_ok=True)
    paths = [directory / "data_T.fits", directory / "data.fits"]
    for path, maps in zip(paths, edit_maps(*map(fl.read_map, paths)), strict=True):
        fl.write_map(path, maps, overwrite=True)
    config = directory / "analysis.toml"
    config.write_text(config.read_text().replace('"A_phi"', sample) + tables)
    return pipeline.load_analysis(config).assessment


def add_leakage(temperature, polarization):
    return temperature, polarization + fl.QUMap(
        [0.01 * temperature.array, 0 * temperature.array], temperature.grid
    )


def add_leakage_and_source(temperature, polarization):
    with_source = temperature.array.copy()
    with_source[30, 30] += 2e3
    return fl.Map(with_source, temperature.grid), add_leakage(temperature, polarization)[1]


def apply_spectral_tilt(temperature, polarization):
    def compute_gain(ell):
        return np.exp(0.12 / 2 * interpolate_derivative("TT", "ns", ell))

    tilt = fl.fourier_filter(temperature.grid, compute_gain)
    return tilt @ temperature, tilt @ polarization


@pytest.mark.parametrize(
    ("edit_maps", "options", "expected"),
    [
        (lambda t, p: (1.2 * t, p), {}, {"A_f": 1.2**2, "P_cal": 1 / 1.2}),
        (lambda t, p: (t, 1.2 * p), {"sample": '"logA"'}, {"P_cal": 1.2}),
        (lambda t, p: (1.2 * t, 1.2 * p), {"tables": "[bandpowers]\nTT = [2, 3000]\n"}, {"P_cal": 1.2}),
        (add_leakage, {}, {"eps_Q": 0.01, "P_cal": 1}),
        (apply_spectral_tilt, {"sample": '"ns"'}, {}),
    ],
)
def test_temperature_separates_instrument_parameters_from_cmb_parameters(
    simulated_directory, tmp_path, edit_maps, options, expected
):
    assessment = assess_survey(simulated_directory, tmp_path, edit_maps, **options)
    assert set(assessment.added_parameters) == set(expected)
    for name, (value, sd) in assessment.fits.items():
        assert value == pytest.approx(expected[name], abs=3 * sd)


def test_leakage_is_fitted_despite_fatal_mismatch(simulated_directory, tmp_path):
    assessment = assess_survey(simulated_directory, tmp_path, add_leakage_and_source)
    assert any(mismatch.is_fatal for mismatch in assessment.mismatches)
    assert "eps_Q" in assessment.added_parameters


def test_sampled_foreground_causes_no_calibration_mismatch(simulated_directory, tmp_path):
    ell = np.arange(2, 4000)
    power = 1e-4 * (1000 / np.maximum(ell, 100))
    np.savetxt(tmp_path / "dust.txt", np.c_[ell, 30 * power, power, power], header="l TT EE BB")

    def add_foreground(temperature, polarization):
        def compute_power(ell):
            return 3e-4 * 1000 / np.maximum(ell, 100)

        grid = temperature.grid
        dust = fl.covariance(grid, TT=lambda ell: 30 * compute_power(ell), EE=compute_power, BB=compute_power)
        maps = dust.sample(5)
        return temperature + maps["T"], polarization + maps["P"]

    tables = '[foreground]\nspectra = "dust.txt"\nunit = "uK^2"\nscaling = "Cl"\n'
    assessment = assess_survey(simulated_directory, tmp_path, add_foreground, '"A_fg"', tables)
    assert assessment.mismatches == []


@pytest.mark.parametrize("command", ["muse", "qe"])
def test_additional_maps_with_source_or_rotation_are_rejected(survey_files, command):
    with_source = survey_files.data.array.copy()
    with_source[0, 22, 25] += 1e3
    cases = {
        "source is not masked": fl.QUMap(with_source, survey_files.data.grid),
        "the maps give psi_pol_deg": fl.Rotation(degrees=3.0) @ survey_files.data,
    }
    for expected_message, maps in cases.items():
        survey_files.write_map("more.fits", maps)
        status, _, error = survey_files.run_command(
            command, "--more-maps", str(survey_files.directory / "more.fits")
        )
        assert status == 2
        assert "more.fits" in error
        assert expected_message in error


def test_frequency_with_different_polarization_angle_is_rejected(survey_files):
    survey_files.write_map("other.fits", fl.Rotation(degrees=4.0) @ survey_files.data)
    append_config(survey_files, '[frequencies.90]\nmaps = "other.fits"\nbeam = 1.0\nnoise = 2.0')
    status, _, error = survey_files.run_command("map")
    assert status == 2
    assert "all channels share that parameter" in error


def test_check_rejects_bandpower_edges_that_a_run_rejects(survey_files):
    append_config(survey_files, "[bandpowers]\nPP = [100, 101, 1000]")
    with pytest.raises(fl.InputError, match="no mode has PP power"):
        pipeline.run_check(survey_files.directory / "analysis.toml")


@pytest.mark.long
def test_map_command_estimates_sampled_bandpower(survey_files):
    noise = 4 * fl.Space.from_field(survey_files.data).white_noise(0)
    survey_files.write_map("data.fits", 1.25 * survey_files.data + noise)
    survey_files.edit_config("noise = 2.0", "noise = 20.0")
    append_config(survey_files, "[bandpowers]\nEE = [200, 2000]")
    assert survey_files.run_command("map")[0] == 0
    assert 0 < read_summary(survey_files)["parameters"]["A_EE[0]"]["sd"] < 0.2
    assert read_summary(survey_files)["values"]["A_EE"] == pytest.approx([1.25**2], abs=0.3)
