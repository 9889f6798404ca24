"""Temperature, additional frequencies and tracers, through the commands."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens import pipeline
from fieldlens.pipeline.config.loader import read_config
from tests.pipeline.conftest import CONFIG, update_config

ALL_TABLES = """
b_ell_min = 500
[Temperature]
maps = "t.fits"
noise = 20.0
ell_max = 1500
[frequencies.90]
maps = "data.fits"
beam = 2.0
noise_spectrum = "noise.txt"
foreground_weight = 0.3
[frequencies.90.temperature]
maps = "t.fits"
noise = 30.0
[tracer]
maps = "kappa.fits"
noise = 0.2
ell_min = 100
ell_max = 900
[foreground]
spectra = "dust.txt"
[bandpowers]
pp = [100, 600, 2000]
"""


def append_config(survey_files, text):
    survey_files.edit_config("ell_max = 2000\n", "ell_max = 2000\n" + text)


def write_multichannel_survey(survey_files):
    temperature_covariance = fl.covariance(survey_files.mask.grid, TT=fl.fiducial_spectra()["TT"])
    survey_files.write_map("t.fits", temperature_covariance.sample(0).to(fl.Map))
    survey_files.write_map("kappa.fits", survey_files.kappa, None)
    ell = np.arange(2, 5000)
    np.savetxt(survey_files.directory / "noise.txt", np.column_stack([ell, 1e-6 * (1 + 300 / ell)]))
    dust_table = np.column_stack([ell, np.full(ell.size, 5.0), np.full(ell.size, 0.01)])
    np.savetxt(survey_files.directory / "dust.txt", dust_table, header="L Dl_TT Dl_EE")
    append_config(survey_files, ALL_TABLES)


def test_channel_tables_inherit_omitted_keys_and_are_preserved_by_simulate(survey_files):
    write_multichannel_survey(survey_files)
    assert survey_files.run_command("simulate", "--set", "A_PP=1.5,1")[0] == 0
    for config in (survey_files.config_path, survey_files.directory / "out" / "analysis.toml"):
        analysis = pipeline.load_analysis(config)
        channels = analysis.survey.channels
        primary_beam = analysis.survey.primary_channel.beam
        actual = {
            name: (
                channel.observable.name,
                channel.ell_max,
                channel.foreground_weight,
                channel.beam is primary_beam,
            )
            for name, channel in channels.items()
        }
        assert actual == {
            "d": ("P", 2000, 1, True),
            "d_T": ("T", 1500, 1, True),
            "d_90": ("P", 2000, 0.3, False),
            "d_90_T": ("T", 2000, 0.3, False),
            "d_kappa": ("kappa", 900, 1, False),
        }
        assert channels["d_T"].noise.uniform_level == 20
        assert channels["d_90"].b_ell_min == 500
        assert list(analysis.posterior.latents) == ["f", "phi", "foreground"]
        assert list(analysis.posterior.free_parameters) == ["A_PP"]
        noise = channels["d_90"].noise_covariance.sample(0, (20,), channels["d_90"].space)
        assert fl.power_spectrum(noise, bins=[900, 1100])["EE"].mean() == pytest.approx(1.3e-6, rel=0.15)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[temperature]\nell_max = 900", "[temperature] noise is missing"),
        ("[temperature]\nnoise = 3", "needs a map of T"),
        ("[temperature]\nnoise = 3\ndowngrade = 2", "belongs in [data]"),
        ("[temperature]\nnoise = -3", "[temperature] noise must be a positive"),
        ('[model]\nfields = "t"', "must give the noise of T"),
        ("[frequencies.90]\nnoise = 3\nbeam = 1", "[frequencies.90] maps is missing"),
        ('[frequencies."../x"]\nnoise = 3\nbeam = 1\nmaps = "data.fits"', "letters and digits"),
        ("[bandpowers]\nXY = [1, 2]", "some of PP"),
        ("[bandpowers]\nPP = [900, 100]", "increasing"),
        ('[bandpowers]\nPP = [100, 900]\n[model]\nsample = ["A_phi"]', "not both"),
        ("[model]\noversample = 0.5", "from 1 to 4"),
    ],
)
def test_invalid_table_is_reported_and_creates_no_directory(survey_files, text, expected_message):
    append_config(survey_files, text)
    status, _, error = survey_files.run_command("muse")
    assert status == 2
    assert expected_message in error
    assert not (survey_files.directory / "out").exists()


def test_temperature_of_an_additional_frequency_needs_no_primary_temperature(tmp_path):
    tables = '[frequencies.90]\nmaps = "a.fits"\nbeam = 1\nnoise = 3\n[frequencies.90.temperature]\nnoise = 2'
    (tmp_path / "analysis.toml").write_text(CONFIG + tables)
    assert list(read_config(tmp_path / "analysis.toml").channel_specs) == ["d", "d_90", "d_90_T"]


def test_settings_of_a_single_channel_configuration_have_only_its_own_keys(tmp_path):
    (tmp_path / "analysis.toml").write_text(CONFIG + "[model]\nvalues = {P_cal = 1.1}")
    expected_keys = ["maps", "mask", "beam", "noise", "ell_min", "ell_max", "values"]
    assert list(read_config(tmp_path / "analysis.toml").get_settings()) == expected_keys


@pytest.mark.usefixtures("fast_runs")
@pytest.mark.parametrize(
    ("fields", "temperature_file"),
    [("T", "maps.fits"), pytest.param("TP", "maps_T.fits", marks=pytest.mark.long)],
)
def test_map_sample_and_qe_accept_temperature(tmp_path, fields, temperature_file):
    survey_options = pipeline.SimulateOptions((36, 36), pixel=10.0, noise=300.0, temperature=True)
    config = pipeline.run_simulate(None, tmp_path / "survey", survey_options).directory / "analysis.toml"
    update_config(config, model={"fields": fields})
    execution = pipeline.ExecutionOptions(progress=False)
    results = [
        pipeline.run_map(config, tmp_path / "map", pipeline.MapOptions(simulations=4), execution),
        pipeline.run_sample(
            config, tmp_path / "sample", pipeline.SampleOptions(chains=1, steps=3), execution
        ),
    ]
    assert all(result.summary["chi_squared"]["in_band"] for result in results)
    assert fl.read_map(tmp_path / "sample" / "delensed" / temperature_file).spin == 0
    qe_options = pipeline.QuadraticOptions(bins=[100, 400, 900], simulations=60)
    qe_summary = pipeline.run_qe(config, tmp_path / "qe", qe_options, execution).summary
    assert "TT" in qe_summary["estimator"]["pairs"]
    assert qe_summary["powers"]["T"]["in_band"]
