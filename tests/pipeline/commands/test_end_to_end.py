"""Complete analyses through the command line, compared with the true values."""

import subprocess
import sys

import pytest

import fieldlens as fl
from fieldlens.cli import main
from tests.pipeline.conftest import read_summary


def run_in_subprocess(*arguments, out):
    subprocess.run([sys.executable, "-m", "fieldlens", *arguments, "--out", out], check=True)
    return read_summary(out)


def compute_kappa_correlation(run_directory, true_kappa_path):
    mask = fl.read_mask(true_kappa_path.with_name("mask.fits"))
    estimate = fl.read_map(run_directory / "kappa.fits")
    return fl.correlation(mask * estimate, mask * fl.read_map(true_kappa_path), [100, 400])[0]


def assert_recovers_unit_amplitude(summary, min_ess):
    a_phi = summary["parameters"]["A_phi"]
    assert abs(a_phi["mean"] - 1) < 3 * a_phi["sd"]
    assert a_phi["ess"] >= min_ess
    assert a_phi["r_hat"] < 1.05
    assert summary["chi_squared"]["in_band"]


@pytest.mark.long
def test_demo_recovers_the_true_amplitude_and_kappa(tmp_path):
    assert_recovers_unit_amplitude(run_in_subprocess("demo", "--ess", "20", out=tmp_path), min_ess=20)
    assert compute_kappa_correlation(tmp_path, tmp_path / "demo-survey" / "true_kappa.fits") > 0.7


def test_short_demo_correlates_with_the_true_kappa(tmp_path, monkeypatch):
    monkeypatch.setattr("fieldlens.inference.mcmc.adaptive_hmc.AdaptiveHmcSampler.default_warmup", 2)
    with fl.using_threads(1):
        assert main(["demo", "--out", str(tmp_path), "--chains", "1", "--steps", "2", "--quiet"]) == 0
    assert compute_kappa_correlation(tmp_path, tmp_path / "demo-survey" / "true_kappa.fits") > 0.3


@pytest.mark.long
def test_map_recovers_kappa_of_a_curved_sky_survey(shared, tmp_path):
    summary = run_in_subprocess("map", shared / "survey" / "analysis.toml", out=tmp_path)
    assert summary["chi_squared"]["in_band"]
    assert compute_kappa_correlation(tmp_path, shared / "survey" / "kappa.fits") > 0.6


@pytest.mark.long
def test_sample_recovers_amplitude_and_kappa_of_a_curved_sky_survey(shared, tmp_path):
    summary = run_in_subprocess("sample", shared / "survey" / "analysis.toml", "--ess", "100", out=tmp_path)
    assert_recovers_unit_amplitude(summary, min_ess=100)
    assert 0.07 < summary["parameters"]["A_phi"]["sd"] < 0.13
    assert compute_kappa_correlation(tmp_path, shared / "survey" / "kappa.fits") > 0.7
