import json
import resource
from pathlib import Path

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.cli import main
from fieldlens.pipeline import load_analysis
from tests.pipeline.conftest import read_summary, snapshot_directory, update_config

SMALL_GRID = ["--shape", "34", "38", "--pixel", "6"]


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read_truth(directory):
    return json.loads(Path(directory, "truth.json").read_text())


@pytest.mark.long
@pytest.mark.usefixtures("fast_runs", "short_warmup")
def test_sample_recovers_the_systematics_of_a_simulation(tmp_path, capsys):
    assert main(["simulate", "--out", "survey", *SMALL_GRID, "--systematics", "--set", "psi_pol_deg=-3"]) == 0
    config = tmp_path / "survey" / "analysis.toml"
    sampled_names = ["A_phi", "P_cal", "psi_pol_deg", "eps_Q", "eps_U", "beta", "delta_A_L"]
    update_config(config, model={"sample": sampled_names})
    assert main(["sample", str(config), "--out", "run", "--steps", "12", "--chains", "2", "--quiet"]) == 0
    summary = read_summary("run")
    estimates = summary["parameters"]
    assert read_truth("survey")["psi_pol_deg"] == -3
    assert summary["chi_squared"]["in_band"]
    assert estimates["psi_pol_deg"]["mean"] == pytest.approx(-3, abs=1.5)
    assert estimates["A_L"]["mean"] == pytest.approx(
        estimates["A_phi"]["mean"] + estimates["delta_A_L"]["mean"]
    )
    assert {"beta[2]", "eps_U"} < set(estimates)
    assert "reaches its bound" in capsys.readouterr().out
    assert len(list(Path("run/posterior-maps").iterdir())) == 12
    mean_kappa = fl.read_map("run/posterior-maps/kappa_mean.fits")
    np.testing.assert_allclose(mean_kappa.array, fl.read_map("run/kappa.fits").array, atol=1e-5)
    html = Path("run/report.html").read_text()
    assert all(f"(Figure {number})" in html for number in (1, 3, 4, 6, 7, 8, 9, 11))


def test_simulation_of_a_configuration_reproduces_its_instrument(survey_files):
    survey_files.edit_config(
        "ell_max = 2000", "ell_max = 2000\npixel_window = true\n[model]\nvalues = {P_cal = 1.3}"
    )
    assert (
        main(["simulate", "analysis.toml", "--out", "survey", "--set", "a_phi=0.5", "--set", "eps_U=0"]) == 0
    )
    original = load_analysis("analysis.toml").survey
    simulated = load_analysis("survey/analysis.toml").survey
    np.testing.assert_array_equal(simulated.primary_channel.mask.array, original.primary_channel.mask.array)
    np.testing.assert_allclose(
        simulated.smoothing().diagonal.array, original.smoothing().diagonal.array, 1e-5
    )
    truth = read_truth("survey")
    assert (truth["P_cal"], truth["A_phi"]) == (1.3, 0.5)
    assert main(["map", "survey/analysis.toml", "--out", "map", "--quiet", "--joint"]) == 0
    summary = read_summary("map")
    assert summary["chi_squared"]["in_band"]
    assert summary["values"].keys() == {"A_phi", "eps_U"}


def test_simulate_overwrites_no_file(survey_files):
    def run_simulate(out, *options):
        return main(["simulate", *SMALL_GRID, "--out", out, *options])

    assert run_simulate("survey") == 0
    expected = snapshot_directory(survey_files.directory)
    assert run_simulate("survey") == 0
    assert run_simulate("survey", "--seed", "1") == 2
    assert run_simulate(".") == 2
    assert run_simulate("new", "--set", "A_phi=-1") == 2
    assert snapshot_directory(survey_files.directory) == expected


@pytest.mark.parametrize("options", [["--shape", "4000", "4000"], ["--shape", "900", "900", "--systematics"]])
def test_simulation_beyond_the_address_space_limit_is_rejected(tmp_path, monkeypatch, capsys, options):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**31, resource.RLIM_INFINITY))
    assert main(["simulate", "--out", "out", *options]) == 2
    assert "ulimit -v or -d allows 2.0 GB" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("downgrade", [1, 2])
def test_simulated_configuration_keeps_a_rectangular_pixel_window(survey_files, downgrade):
    dy, dx = 4.8 / downgrade, -3.6 / downgrade
    input_grid = fl.Grid((40 * downgrade, 48 * downgrade), (dy, dx))
    input_grid = input_grid.replace(wcs=fl.patch_wcs(input_grid, (20.0, -55.0)))
    survey_files.write_map("data.fits", fl.Space(input_grid, 2).white_noise(0))
    mask = np.pad(np.ones((28 * downgrade, 36 * downgrade)), 6 * downgrade)
    survey_files.write_map("mask.fits", fl.Map(mask, input_grid), None)
    update_config(
        survey_files.config_path, data={"pixel_window": True, "downgrade": downgrade, "least_transfer": 0.99}
    )
    assert survey_files.run_command("simulate")[0] == 0

    simulated = load_analysis("out/analysis.toml").survey
    grid = simulated.grid
    y_window = np.sinc(grid.ly * np.radians(dy / 60) / (2 * np.pi))
    x_window = np.sinc(grid.lx * np.radians(dx / 60) / (2 * np.pi))
    expected = y_window * x_window * fl.gaussian_beam(1.0)(grid.ell - 0.5)
    np.testing.assert_allclose(simulated.smoothing().entries.array[0], expected, rtol=1e-5)
    original = load_analysis("analysis.toml").survey
    np.testing.assert_array_equal(
        simulated.primary_channel.fourier_mask.entries.array,
        original.primary_channel.fourier_mask.entries.array,
    )
