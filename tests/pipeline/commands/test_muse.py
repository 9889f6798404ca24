import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fieldlens as fl
from fieldlens import pipeline
from tests.pipeline.conftest import update_config

DOCS = Path(__file__).resolve().parents[3] / "docs"


def test_window_functions_predict_the_bandpowers(survey_files):
    survey_files = replace(survey_files, directory=survey_files.directory / "survey")
    pipeline.run_simulate(
        None, survey_files.directory, pipeline.SimulateOptions((40, 40), pixel=5.0, noise=15.0)
    )
    bandpowers = {"EE": [300, 900, 1800], "PP": [100, 2000]}
    update_config(survey_files.config_path, model={"sample": None}, bandpowers=bandpowers)
    status, output, _ = survey_files.run_command("muse", "--simulations", "16")
    directory = survey_files.directory / "out"
    summary = survey_files.read_summary()
    assert (status, summary["converged"], summary["chi_squared"]["in_band"]) == (0, True, True)
    assert "A_EE[1] = " in output
    table = np.genfromtxt(directory / "bandpowers.txt", names=True, dtype=None)
    assert np.all(abs(table["amplitude"] - 1) < 3 * table["sd"])
    np.testing.assert_allclose(np.diag(np.loadtxt(directory / "covariance.txt")), table["sd"] ** 2, rtol=1e-6)

    def predict_amplitudes(second_ee_band_factor):
        amplitudes = table["offset"].copy()
        for name in ("EE", "PP"):
            ell, *windows = np.loadtxt(directory / f"windows_{name}.txt").T
            spectrum = fl.fiducial_spectra()[name](ell)
            if name == "EE":
                spectrum = spectrum * np.where((ell >= 900) & (ell < 1800), second_ee_band_factor, 1)
            amplitudes += np.dot(windows, spectrum)
        return amplitudes

    np.testing.assert_allclose(predict_amplitudes(1), [1, 1, 1], atol=1e-5)
    np.testing.assert_allclose(predict_amplitudes(1.5), [1, 1.5, 1], atol=1e-5)
    assert "already finished" in survey_files.run_command("muse", "--simulations", "16")[1]


@pytest.mark.long
def test_cobaya_example_prefers_the_true_amplitude(tmp_path, monkeypatch):
    from cobaya.model import get_model
    from cobaya.yaml import yaml_load_file

    pipeline.run_simulate(None, tmp_path, pipeline.SimulateOptions((48, 48), pixel=5.0, noise=15.0))
    config = tmp_path / "analysis.toml"
    update_config(config, bandpowers={"EE": [300, 900, 1800]})
    execution = pipeline.ExecutionOptions(workers=fl.Workers())
    pipeline.run_muse(config, tmp_path / "muse", pipeline.MuseOptions(simulations=24), execution)
    shutil.copy(DOCS / "bandpower_likelihood.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    model = get_model(yaml_load_file(str(DOCS / "bandpower_fit.yaml")))

    def compute_log_likelihood(log_amplitude):
        return model.loglike(
            {"logA": log_amplitude, "omch2": 0.1201075, "H0": 67.32117}, return_derived=False
        )

    true_log_likelihood = compute_log_likelihood(3.0448)
    residuals = np.genfromtxt("muse/bandpowers.txt", names=True, dtype=None)["amplitude"] - 1
    chi_squared = residuals @ np.linalg.solve(np.loadtxt("muse/covariance.txt"), residuals)
    assert -2 * true_log_likelihood == pytest.approx(chi_squared, abs=0.2)
    assert true_log_likelihood > compute_log_likelihood(3.45) + 4
