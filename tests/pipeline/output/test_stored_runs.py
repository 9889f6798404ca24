"""The runs that commit 275926e stored open, and resume or extend."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray

import fieldlens as fl
from fieldlens.cli import main
from fieldlens.inference.map_estimation.mean_field import MeanFieldSimulator
from fieldlens.pipeline import load_analysis
from fieldlens.runtime import CheckpointStore
from fieldlens.runtime.array_store import ArrayStore
from tests.inference.map_estimation.test_checkpointing import CallCounter
from tests.stored_runs import COMMAND_ARGUMENTS


def read_draws(name):
    return fl.read_chain(Path(name, "chain.zarr"))["posterior"]["A_phi"].values


def test_every_stored_file_opens(stored_runs):
    chain_paths = list(Path().rglob("*.zarr"))
    assert len(chain_paths) == 5
    for path in chain_paths:
        with xarray.open_datatree(path, engine="zarr") as expected:
            chain = fl.read_chain(path)
            assert chain.equals(expected)
        assert not chain["sample_stats"]["lp"].isnull().any()
    for path in Path().rglob("*.fits"):
        assert np.isfinite(fl.read_map(path, unit="raw").array).all()
    for path in Path().rglob("checkpoints"):
        assert CheckpointStore(path).load()
    for name in ("muse", "qe", "forecast", "neural-simulate"):
        store = ArrayStore(Path(name, "simulations"))
        assert len(dict(store)) == len(list(Path(name, "simulations").iterdir())) > 1


@pytest.mark.parametrize("name", COMMAND_ARGUMENTS)
def test_finished_run_is_recognized_and_not_modified(stored_runs, name):
    expected = stored_runs.read_files(name)
    status, output, _ = stored_runs.run_command(name)
    assert status == 0
    assert "nothing was changed" in output
    assert stored_runs.read_files(name) == expected


def test_run_with_a_corrected_posterior_opens_but_cannot_be_extended(stored_runs, monkeypatch):
    # The stored knee is mild, so a lower limit makes this release whiten its noise.
    monkeypatch.setattr("fieldlens.instrument.channel.MAX_NOISE_INFLATION", 0.9)
    expected = stored_runs.read_files("sample-knee")
    status, _, error = stored_runs.run_command("sample-knee", "--steps", "9")
    assert status == 2
    assert "has since been corrected (the noise fill)" in error
    assert stored_runs.read_files("sample-knee") == expected
    assert np.isfinite(read_draws("sample-knee")).all()


@pytest.mark.parametrize("name", ["sample-temperature", "sample-knee"])
def test_chain_with_temperature_or_a_mild_knee_extends(stored_runs, name):
    expected = read_draws(name)
    assert stored_runs.run_command(name, "--steps", "5")[0] == 0
    np.testing.assert_array_equal(read_draws(name)[:, :4], expected)


def test_report_compares_stored_runs(stored_runs):
    assert stored_runs.run_command("report")[0] == 0
    assert stored_runs.run_command("report", out="new-report")[0] == 0
    for name, row in stored_runs.read_summary("new-report")["runs"].items():
        assert row["mean"] == stored_runs.read_summary(name)["parameters"]["A_phi"]["mean"]


@pytest.mark.parametrize("name", ["neural-train", "validate", "map", "forecast"])
def test_report_rejects_a_run_without_an_estimate_of_a_phi(stored_runs, capsys, name):
    assert main(["report", name, "--out", "new-report"]) == 2
    assert "has no estimate of A_phi" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options", "expected_change"),
    [
        ("map", ["--joint"], "joint (stored False, requested True)"),
        ("map", ["--simulations", "6"], "simulations (stored 4, requested 6);"),
        ("validate", ["--chains", "2"], "chains (stored the default, requested 2);"),
    ],
)
def test_changed_option_of_a_version_1_run_is_named(stored_runs, name, options, expected_change):
    status, _, error = stored_runs.run_command(name, *options)
    assert status == 2
    assert f"differs in {expected_change}" in error


def test_finished_chain_extends(stored_runs):
    expected = fl.read_chain("sample/chain.zarr").load()
    assert stored_runs.run_command("sample", "--steps", "9")[0] == 0
    chain = fl.read_chain("sample/chain.zarr")
    np.testing.assert_array_equal(read_draws("sample")[:, :6], expected["posterior"]["A_phi"])
    phi = chain["posterior_fields"]["phi"].values
    np.testing.assert_array_equal(phi[:, :2], expected["posterior_fields"]["phi"])
    assert phi.shape[:2] == (2, 3)
    assert np.isfinite(phi).all()
    assert stored_runs.read_summary("sample")["sampler"]["draws"] == 9


@pytest.mark.long
def test_run_interrupted_in_warmup_resumes(stored_runs):
    assert stored_runs.run_command("sample", out="sample-interrupted")[0] == 0
    chain = fl.read_chain("sample-interrupted/chain.zarr")
    assert chain.attrs["warmup"] == 12  # the checkpoint's value; a new run has 40
    assert read_draws("sample-interrupted").shape == (2, 6)
    # Another processor gives other draws from the same distribution, whose sd is about sqrt(modes / 2).
    expected = fl.read_chain("sample/chain.zarr")["sample_stats"]["lp"].values
    assert chain["sample_stats"]["lp"].values.mean() == pytest.approx(expected.mean(), abs=100)


def test_library_run_extends(stored_runs):
    expected = read_draws("library-sample")
    posterior = load_analysis("survey/analysis.toml").posterior
    with pytest.warns(fl.ConvergenceWarning):
        chain = fl.sample(posterior, steps=6, out="library-sample", progress=False)
    assert chain["posterior"]["A_phi"].shape == (1, 6)
    np.testing.assert_array_equal(chain["posterior"]["A_phi"][:, :4], expected)


@pytest.mark.parametrize(
    ("name", "simulation_count"), [pytest.param("muse", 17, marks=pytest.mark.long), ("qe", 64)]
)
def test_estimate_extends(stored_runs, name, simulation_count):
    expected = stored_runs.read_summary(name)["parameters"]["A_phi"]
    stored_names = set(stored_runs.read_files(f"{name}/simulations"))
    assert stored_runs.run_command(name, "--simulations", str(simulation_count))[0] == 0
    actual = stored_runs.read_summary(name)["parameters"]["A_phi"]
    assert 0 < abs(actual["mean"] - expected["mean"]) < 0.5 * expected["sd"]
    assert set(stored_runs.read_files(f"{name}/simulations")) > stored_names


@pytest.mark.parametrize(
    ("name", "count_key"),
    [pytest.param("validate", "simulations", marks=pytest.mark.long), ("forecast", "skies")],
)
def test_set_of_simulations_extends(stored_runs, name, count_key):
    expected = stored_runs.read_files(f"{name}/simulations")
    assert stored_runs.run_command(name, "--simulations", "3")[0] == 0
    actual = stored_runs.read_files(f"{name}/simulations")
    assert (len(actual), stored_runs.read_summary(name)[count_key]) == (3, 3)
    assert actual.items() > expected.items()
    assert json.loads(Path(name, "run.json").read_text())["settings"]["command"] == name


def test_stored_model_predicts_the_same_map(stored_runs):
    model = fl.neural.load_model("neural-train/model.safetensors", device="cpu")
    expected = fl.read_map("neural-prediction.fits").array
    actual = model.predict(fl.read_map("neural-input.fits")).array
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.std())


@pytest.mark.long
def test_interrupted_map_command_repeats_no_simulation(stored_runs, monkeypatch):
    simulation_calls = CallCounter(monkeypatch, MeanFieldSimulator, "__call__", [3])
    assert stored_runs.run_command("map", out="new")[0] == 130
    assert {"joint-search.npz", "joint-inputs.npz"} < set(stored_runs.read_files("new/simulations"))
    assert stored_runs.run_command("map", out="new")[0] == 0
    assert simulation_calls.count % 4 == 1  # iterations of 4 simulations, and the interrupted one
    assert len(list(Path("new/simulations").glob("*-[0-9].npz"))) == simulation_calls.count - 1
