from pathlib import Path

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.cli import main
from fieldlens.pipeline import load_analysis
from fieldlens.pipeline.commands.validation_cases import CaseSampler
from tests.pipeline.conftest import read_summary

pytestmark = pytest.mark.usefixtures("fast_runs", "short_warmup")


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def simulate_survey(*options, out="survey"):
    assert main(["simulate", "--out", out, "--shape", "34", "38", "--pixel", "6", *options]) == 0


def run_validate(*options, out="validation"):
    return main(["validate", "survey/analysis.toml", "--out", out, "--steps", "10", "--quiet", *options])


def test_interrupted_validation_with_a_corrupt_result_matches_an_uninterrupted_one(monkeypatch):
    simulate_survey()
    run_validate("--simulations", "3", out="reference")
    sample_survey = CaseSampler.sample_survey
    sampled_indices = []

    def interrupt_second_call(sampler, config_file, inputs, truth, index):
        sampled_indices.append(index)
        if len(sampled_indices) == 2:
            raise KeyboardInterrupt
        return sample_survey(sampler, config_file, inputs, truth, index)

    monkeypatch.setattr(CaseSampler, "sample_survey", interrupt_second_call)
    assert run_validate("--simulations", "2") == 130
    assert run_validate("--simulations", "2") == 0
    Path("validation/simulations/00000.json").write_text('{"truth": ')
    assert run_validate("--simulations", "3") == 0
    assert run_validate("--simulations", "3") == 0
    assert sampled_indices == [0, 1, 1, 0, 2]
    assert read_summary("validation")["parameters"] == read_summary("reference")["parameters"]
    assert Path("validation/report.html").read_text().count("data:image/png") == 3
    assert run_validate("--seed", "1") == 2


@pytest.mark.long
def test_external_surveys_with_a_wrong_truth_show_a_bias(capsys, monkeypatch):
    for seed, directory in enumerate(["survey", "external/a", "external/b/patch", "external/c"]):
        simulate_survey("--seed", str(seed), "--set", "psi_pol_deg=2", out=directory)
        Path(directory, "truth.json").write_text('{"A_phi": 1, "PSI_POL_DEG": -2, "sign": "wrong"}')
    monkeypatch.setattr("fieldlens.inference.postprocessing.validation_statistics.MIN_ESS", 0)
    truth_path = Path("external/c/truth.json")
    truth_text = truth_path.read_text()
    truth_path.write_text(truth_text.replace("A_phi", "Aphi"))
    assert run_validate("--surveys", "external") == 2
    assert "no value for A_phi" in capsys.readouterr().err
    truth_path.write_text(truth_text)
    with fl.using_threads(2):
        assert run_validate("--surveys", "external") == 0
    summary = read_summary("validation")
    assert (summary["simulations"], summary["passed"]) == (3, False)
    assert summary["parameters"]["psi_pol_deg"]["bias"] == pytest.approx(4, abs=1)
    assert "BIASED in psi_pol_deg" in capsys.readouterr().out


def test_real_noise_adds_the_noise_maps_of_the_configuration(monkeypatch, capsys):
    simulate_survey("--systematics")
    assert run_validate("--real-noise", "--simulations", "101") == 2
    assert "there are 100" in capsys.readouterr().err
    simulated_maps = []

    def record_maps(sampler, config_file, inputs, truth, index):
        simulated_maps.append(inputs.maps_by_channel["d"]["P"].array)
        raise KeyboardInterrupt

    monkeypatch.setattr(CaseSampler, "sample_survey", record_maps)
    run_validate("--real-noise")
    noise_maps = fl.read_stack("survey/noise.fits")
    fl.write_stack("survey/noise.fits", -noise_maps, overwrite=True)
    run_validate("--real-noise", out="negated")
    expected = 2 * load_analysis("survey/analysis.toml").frame.enter(noise_maps[0]).array
    np.testing.assert_allclose(simulated_maps[0] - simulated_maps[1], expected, atol=1e-4)
