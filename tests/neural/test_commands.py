import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fieldlens as fl
from fieldlens.cli import main
from fieldlens.io import patch_wcs
from fieldlens.neural import Recipe, load_model
from fieldlens.pipeline.commands.neural.evaluate import check_published_claims
from tests.doc_examples import run_examples
from tests.stored_runs import skip_figure_rendering

SHORT_TRAINING = "--steps 3 --width 2 --validation 2 --quiet"
SHORT_EVALUATION = "--test-maps 3 --robustness-maps 2 --quiet"


@pytest.fixture(autouse=True, scope="module")
def fast_training():
    with pytest.MonkeyPatch.context() as patch:
        skip_figure_rendering(patch)
        patch.setattr("fieldlens.neural.training.loop._NORMALIZATION_EXAMPLE_COUNT", 50)
        yield


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """Contains the trainings ``resunet`` and ``gan``, and ``maps.fits`` for them to reconstruct."""
    directory = tmp_path_factory.mktemp("neural")
    for network in ("resunet", "gan"):
        arguments = ["--side", "32", "--out", str(directory / network), *SHORT_TRAINING.split()]
        assert main(["neural", "train", network, *arguments]) == 0
    fl.write_map(directory / "maps.fits", Recipe.paper(2, 32).simulate("test", 0).observed)
    return directory


@pytest.fixture
def run_neural(model_directory, tmp_path, monkeypatch, capsys):
    """Runs a subcommand in a copy of ``model_directory``, and returns its status, output and errors."""
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(["neural", *line.split()]), *capsys.readouterr())


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def skip_comparison_figures(monkeypatch):
    monkeypatch.setattr("fieldlens.pipeline.commands.neural.evaluate._build_sections", lambda *_: [])


def test_without_torch_help_and_simulate_work_and_train_names_the_extra(tmp_path):
    script = """
import contextlib, sys
sys.modules["torch"] = None
from fieldlens.cli import main
for command in "simulate", "train", "predict", "evaluate", "reproduce":
    with contextlib.suppress(SystemExit):
        main(["neural", command, "--help"])
assert main("neural simulate --out dataset --side 32 --counts 1 1 1".split()) == 0
sys.exit(main("neural train gan --out gan".split()))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    assert result.stdout.count("Usage: fieldlens neural") == 5
    assert "install fieldlens[neural]" in result.stderr
    assert not (tmp_path / "gan").exists()


def test_stored_and_generated_simulations_train_the_same_network(run_neural, monkeypatch):
    assert run_neural("simulate --out dataset --side 32 --noise 1 --counts 60 2 1 --quiet")[0] == 0
    assert run_neural(f"train resunet --out generated --side 32 --noise 1 --maps 60 {SHORT_TRAINING}")[0] == 0
    monkeypatch.setattr(Recipe, "simulate", None)
    assert run_neural(f"train resunet --out stored --data dataset {SHORT_TRAINING}")[0] == 0
    np.testing.assert_equal(load_file("stored/model.safetensors"), load_file("generated/model.safetensors"))


def test_finished_training_is_neither_repeated_nor_overwritten(run_neural):
    assert "already finished" in run_neural(f"train gan --side 32 --out gan {SHORT_TRAINING}")[1]
    status, _, error = run_neural(f"train gan --side 32 --noise 5 --out gan {SHORT_TRAINING}")
    assert status == 2
    assert "differs in noise (stored 2.0, requested 5.0)" in error


def test_prediction_does_not_depend_on_orientation_position_or_unit(run_neural):
    maps = Recipe.paper(2, 32).simulate("test", 0).observed
    grid = maps.grid.replace(pixel_arcmin=(2.34375, -2.34375))
    grid = grid.replace(wcs=patch_wcs(grid, (40.0, -80.0)))
    fl.write_map("south.fits", fl.observation_rotation(grid) @ fl.QUMap(maps.array[..., ::-1], grid), "K")
    assert run_neural("predict gan south.fits --out kappa.fits")[0] == 0
    actual = fl.read_map("kappa.fits", unit="raw")
    expected = load_model("gan/model.safetensors").predict(maps).array
    assert actual.array[:, ::-1] == pytest.approx(expected, abs=1e-3 * float(expected.std()))
    assert tuple(actual.grid.wcs.wcs.crval) == (40, -80)


@pytest.mark.parametrize(
    ("corrupt_maps", "expected_message"),
    [
        (lambda maps: fl.QUMap(maps.array, fl.Grid(32, 3.0)), "was trained on Grid"),
        (lambda maps: fl.QUMap(maps.array[:, :30], fl.Grid((30, 32), 2.34375)), "was trained on Grid"),
        (lambda maps: maps["Q"], "needs maps of Q and U"),
        (lambda maps: fl.QUMap(np.where(maps.array > 5, np.nan, maps.array), maps.grid), "NaN or infinite"),
        (lambda maps: maps / 1000, "check the noise level, the unit"),
        (lambda maps: Recipe.paper(5, 32).simulate("test", 0).observed, "check the noise level"),
        (lambda maps: fl.QUMap(maps.array * [[[1]], [[-1]]], maps.grid), "times the B power"),
    ],
)
def test_predict_rejects_maps_unlike_the_training_maps(run_neural, tmp_path, corrupt_maps, expected_message):
    fl.write_map("other.fits", corrupt_maps(fl.read_map("maps.fits")))
    status, _, error = run_neural("predict resunet other.fits --out kappa.fits")
    assert status == 2
    assert expected_message in error
    assert "other.fits" in error
    assert not (tmp_path / "kappa.fits").exists()


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("train gan --out new --noise -1", "noise must be"),
        ("train gan --out new --side 50", "multiples of 4"),
        ("train gan --out new --minutes nan", "minutes must be"),
        ("train gan --out new --width 5000 --fourier-weight 0", "width must be"),
        ("train gan --out new --dropout 0.3", "no dropout"),
        ("train resunet --out new --maps 1", "maps must be"),
        (
            "train gan --out new --data gan",
            "not the directory of a finished run of fieldlens neural simulate",
        ),
        ("simulate --out new --counts 0 1 1", "the number of training maps"),
        ("predict gan maps.fits --out maps.fits", "already exists"),
        ("predict maps.fits maps.fits --out new", "is not a model"),
        ("predict absent maps.fits --out new", "no such file"),
        ("evaluate gan --out new --draws 1", "at least 2 draws"),
        ("evaluate gan --out resunet", "differs in command"),
    ],
)
def test_invalid_input_gives_one_message_and_creates_no_output(run_neural, tmp_path, line, expected_message):
    status, _, error = run_neural(line)
    (message,) = error.splitlines()
    assert status == 2
    assert expected_message in message
    assert not (tmp_path / "new").exists()


def test_load_model_rejects_a_corrupt_file_a_later_format_and_another_recipe(model_directory, tmp_path):
    source = model_directory / "gan" / "model.safetensors"
    path = tmp_path / "model.safetensors"
    path.write_bytes(source.read_bytes()[:-100])
    with pytest.raises(fl.InputError, match="is corrupt"):
        load_model(path)
    with safe_open(source, "numpy") as file:
        metadata = json.loads(file.metadata()["fieldlens"])
    save_file(load_file(source), path, {"fieldlens": json.dumps(metadata | {"format": 2})})
    with pytest.raises(fl.InputError, match="has format 2"):
        load_model(path)
    with pytest.raises(fl.InputError, match=r"another noise: 2\.0, not 5\.0"):
        load_model(source, Recipe.paper(5, 32))


def test_evaluate_adds_map_estimates_in_a_later_call_and_reuses_them(run_neural, tmp_path, monkeypatch):
    line = f"evaluate resunet gan --out comparison {SHORT_EVALUATION} --draws 0 --optimal-maps"
    with monkeypatch.context() as patch:
        skip_comparison_figures(patch)
        status, output, _ = run_neural(f"{line} 0")
    first_summary = read_summary(tmp_path / "comparison")
    assert (status, first_summary["few"]["maps"]) == (0, 0)
    assert "GAN does NOT exceed the EB quadratic estimator" in output
    assert run_neural(f"{line} 2")[0] == 0
    extended_summary = read_summary(tmp_path / "comparison")
    assert extended_summary["all"] == first_summary["all"]
    subset_scores = extended_summary["few"]["methods"]
    assert list(subset_scores) == ["ResUNet", "GAN", "Quadratic", "Quadratic EB", "MAP"]
    assert subset_scores["MAP"]["correlation"] > 0.3
    assert "Robustness" in (tmp_path / "comparison" / "report.html").read_text()
    monkeypatch.setattr("fieldlens.neural.evaluation.bayesian_baseline.joint_map", None)
    skip_comparison_figures(monkeypatch)
    assert run_neural(f"{line} 1")[0] == 0


@pytest.mark.parametrize(
    ("resunet_scores", "gan_scores", "expected_to_pass"),
    [((0.6, 13, 0.9), (0.5, 11.1, 0.1), True), ((0.4, 9.9, 0.0), (0.5, 8.3, 0.2), False)],
)
def test_published_claims_pass_or_fail_with_the_scores(resunet_scores, gan_scores, expected_to_pass):
    rows = {"resunet": resunet_scores, "gan": gan_scores, "Quadratic": (0, 11, 0), "Quadratic EB": (0, 10, 0)}
    keys = ("correlation", "signal_to_noise", "spectrum_error")
    methods = {name: dict(zip(keys, row, strict=True)) for name, row in rows.items()}
    models = {name: {"settings": {"network": name, "quadratic": False}} for name in ("resunet", "gan")}
    results = check_published_claims({"all": {"methods": methods}, "models": models})
    assert [result.passed for result in results] == [expected_to_pass] * 5


def test_survey_model_requires_its_own_configuration(run_neural, tmp_path):
    assert main(["simulate", "--shape", "40", "40", "--pixel", "3", "--out", "survey", "--quiet"]) == 0
    config = "--config survey/analysis.toml"
    assert (
        "lack the symmetries"
        in run_neural(f"train resunet {config} --out model --symmetries {SHORT_TRAINING}")[2]
    )
    assert run_neural(f"train resunet {config} --out model --quadratic {SHORT_TRAINING}")[0] == 0
    assert (
        "needs that survey's analysis.toml"
        in run_neural("predict model survey/data.fits --out kappa.fits")[2]
    )
    assert "not for a survey" in run_neural(f"predict gan {config} --out kappa.fits")[2]
    assert run_neural(f"predict model {config} --out kappa.fits")[0] == 0
    kappa = fl.read_map("kappa.fits", unit="raw").array
    assert np.array_equal(kappa != 0, fl.read_mask("survey/mask.fits").array > 0)
    config_path = tmp_path / "survey" / "analysis.toml"
    config_path.write_text(config_path.read_text().replace("noise = 5.8", "noise = 5.0"))
    assert "another depth" in run_neural(f"predict model {config} --out other.fits")[2]


@pytest.mark.long
def test_reproduce_trains_and_compares_at_each_noise_level(run_neural, tmp_path):
    line = f"reproduce --out all --side 32 --size small --noise 0 2 --steps 3 {SHORT_EVALUATION}"
    line += " --optimal-maps 1 --draws 4"
    assert run_neural(line)[0] == 0
    noiseless = read_summary(tmp_path / "all" / "noise-0" / "comparison")
    noisy = read_summary(tmp_path / "all" / "noise-2" / "comparison")
    assert (noiseless["few"]["maps"], len(noiseless["notes"])) == (0, 1)
    assert {"ResUNet", "GAN", "MAP", "Posterior mean", "Posterior sample"} <= noisy["few"]["methods"].keys()
    assert run_neural(line)[1].count("already finished") == 6


@pytest.mark.long
def test_manual_examples_train_a_model_that_correlates_with_the_truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/neural.md")["result"].scores["mine"].correlations.mean() > 0.2
