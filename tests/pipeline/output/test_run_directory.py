"""A run overwrites no user file, and detects and restores its own deleted results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.pipeline.commands import demo
from fieldlens.pipeline.commands.base import RunCommand, RunOutput
from fieldlens.pipeline.commands.simulate import SimulateOptions

USER_DATA = "user data"


class TextFileCommand(RunCommand):
    """A command whose results are text files with the given names."""

    name = "sample"

    def __init__(self, file_names, settings, is_extension, before_writing):
        super().__init__()
        self._file_names = file_names
        self._settings = settings
        self._is_extension = is_extension
        self._before_writing = before_writing

    def build_settings(self):
        return self._settings

    def is_complete(self, summary):
        return not self._is_extension

    def compute_results(self, directory):
        self._before_writing()
        for name in self._file_names:
            (directory.path / name).parent.mkdir(exist_ok=True)
            directory.write_text(name, f"result {name}")
        return RunOutput({})


def write_results(directory, *file_names, settings=None, is_extension=False, before_writing=lambda: None):
    command = TextFileCommand(file_names, settings or {"seed": 0}, is_extension, before_writing)
    return command.execute(directory)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, USER_DATA) for name in ("run.json", "summary.json", "noise-fill_T.fits", "undeclared.txt")),
        *(
            ("run.json", content)
            for content in ('{"format": 1}', '{"settings": {"command": "sample"}}', "[]")
        ),
    ],
)
def test_user_file_in_a_new_directory_is_not_overwritten(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(fl.InputError, match=name):
        write_results(tmp_path, "noise-fill_T.fits", "undeclared.txt")
    assert (tmp_path / name).read_text() == content


def test_other_user_files_do_not_prevent_a_run(tmp_path):
    (tmp_path / "notes.txt").write_text(USER_DATA)
    write_results(tmp_path, "kappa.fits")
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["format"], set(record["files"])) == (2, {"kappa.fits", "summary.json"})
    assert json.loads((tmp_path / "summary.json").read_text())["format"] == 2
    assert (tmp_path / "notes.txt").read_text() == USER_DATA


@pytest.mark.parametrize("name", ["kappa.fits", "delensed/BB.txt"])
def test_user_file_created_during_a_run_is_not_overwritten(tmp_path, name):
    def write_user_file():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(USER_DATA)

    for before_writing in (write_user_file, lambda: None):
        with pytest.raises(fl.InputError, match="is not from this run"):
            write_results(tmp_path, name, before_writing=before_writing)
    assert (tmp_path / name).read_text() == USER_DATA
    (tmp_path / name).unlink()
    assert not write_results(tmp_path, name).was_cached


def test_modified_result_is_not_overwritten_and_prevents_only_an_extension(tmp_path):
    write_results(tmp_path, "report.html")
    (tmp_path / "report.html").write_text(USER_DATA)
    assert write_results(tmp_path, "report.html").was_cached
    with pytest.raises(fl.InputError, match=r"report\.html: has been modified"):
        write_results(tmp_path, "report.html", is_extension=True, before_writing=raise_interrupt)
    assert (tmp_path / "report.html").read_text() == USER_DATA


def test_run_killed_between_manifest_update_and_rename_is_resumable(tmp_path, monkeypatch):
    write_results(tmp_path, "kappa.fits")
    replace_file = Path.replace

    def interrupt_before_summary(source, destination):
        if destination.name == "summary.json":
            raise KeyboardInterrupt
        return replace_file(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_before_summary)
        with pytest.raises(KeyboardInterrupt):
            write_results(tmp_path, "kappa.fits", "more.txt", is_extension=True)
    assert not write_results(tmp_path, "kappa.fits", "more.txt", is_extension=True).was_cached


def test_deleted_result_is_written_again(tmp_path):
    names = ("kappa.fits", "delensed/BB.txt")
    write_results(tmp_path, *names)
    shutil.rmtree(tmp_path / "delensed")
    with pytest.warns(fl.CheckpointWarning, match="lacks delensed/BB.txt"), pytest.raises(KeyboardInterrupt):
        write_results(tmp_path, *names, before_writing=raise_interrupt)
    with pytest.warns(fl.CheckpointWarning, match="lacks delensed/BB.txt"):
        assert not write_results(tmp_path, *names).was_cached
    assert (tmp_path / "delensed/BB.txt").read_text() == "result delensed/BB.txt"
    assert write_results(tmp_path, *names).was_cached


def test_version_1_run_with_a_corrected_posterior_is_rejected_with_the_corrections(stored_runs):
    expected = stored_runs.read_files("sample")
    settings = json.loads(expected["run.json"])["settings"] | {"corrections": ["the noise fill", "the beam"]}
    with pytest.raises(
        fl.InputError, match=r"earlier release.*\(the noise fill, the beam\)\. .*still open.*--out"
    ):
        write_results(Path("sample"), settings=settings)
    with pytest.raises(fl.InputError, match=r"earlier release.*differs in seed \(stored 0, requested 1\)"):
        write_results(Path("sample"), settings=settings | {"seed": 1})
    assert stored_runs.read_files("sample") == expected


def test_corrections_that_follow_from_other_settings_are_not_attributed_to_the_release(tmp_path):
    write_results(tmp_path, "kappa.fits")
    with pytest.raises(fl.InputError, match=r"the stored run differs in seed \(stored 0, requested 1\);"):
        write_results(tmp_path, settings={"seed": 1, "corrections": ["the noise fill"]})


def assert_restored(stored_runs, name, result):
    """Delete a result, and check that the command writes it again and then changes nothing."""
    Path(name, result).unlink()
    status, _, errors = stored_runs.run_command(name)
    assert status == 0, errors
    assert "lacks" in errors
    assert Path(name, result).exists()
    assert "nothing was changed" in stored_runs.run_command(name)[1]


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("survey", "data.fits"),
        ("qe", "bandpowers.txt"),
        ("forecast", "report.html"),
        ("neural-simulate", "simulations/test-0000000.npz"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("map", "delensed/maps.fits"),
                ("map-joint", "kappa.fits"),
                ("muse", "kappa.fits"),
                ("validate", "report.html"),
                ("report", "report.html"),
                ("neural-train", "model.safetensors"),
            ]
        ),
    ],
)
def test_each_command_restores_a_deleted_result(stored_runs, name, result):
    for _ in ("from version 1", "from version 2"):
        assert_restored(stored_runs, name, result)


def test_sample_restores_a_chunk_of_its_chain(stored_runs):
    expected = fl.read_chain("sample/chain.zarr").load()
    assert_restored(stored_runs, "sample", "chain.zarr/posterior/A_phi/0.0")
    assert fl.read_chain("sample/chain.zarr").equals(expected)
    assert Path("sample/chain.zarr/sample_stats/diverging/0.0").exists()


@pytest.mark.parametrize(
    "chunk",
    [
        "posterior/A_phi/0.0",
        "posterior/chain/0",
        "sample_stats/lp/0.0",
        "posterior_mean/phi/0.0.0",
        "posterior_mean/E/0.0.0",
        "posterior_variance/E/0.0.0",
        "posterior_fields/phi/0.0.0.0",
    ],
)
def test_missing_chunk_of_an_earlier_release_is_an_error(stored_runs, chunk):
    Path("sample/chain.zarr", chunk).unlink()
    with pytest.raises(fl.InputError, match=f"{chunk} is missing"):
        fl.read_chain("sample/chain.zarr")


@pytest.mark.parametrize(("name", "user_file"), [("survey", "analysis.toml"), ("qe", "bandpowers.txt")])
def test_user_file_in_a_version_1_run_is_not_overwritten(stored_runs, name, user_file):
    Path(name, user_file).write_text(USER_DATA)
    next(Path(name).glob("*kappa.fits")).unlink()
    status, _, errors = stored_runs.run_command(name)
    assert status == 2
    assert f"{user_file}: has been modified" in errors
    assert Path(name, user_file).read_text() == USER_DATA


def test_other_chain_in_an_interrupted_run_is_not_overwritten(stored_runs):
    shutil.copytree("library-chain.zarr", "sample-interrupted/chain.zarr")
    status, _, errors = stored_runs.run_command("sample", out="sample-interrupted")
    assert status == 2
    assert "is not the chain of this run" in errors
    assert stored_runs.read_files("sample-interrupted/chain.zarr") == stored_runs.read_files(
        "library-chain.zarr"
    )


def test_model_save_overwrites_only_a_model_file(stored_runs):
    model = fl.neural.load_model("neural-train/model.safetensors", device="cpu")
    model.save("neural-train/model.safetensors")
    with pytest.raises(fl.InputError, match="is not a model of fieldlens"):
        model.save("neural-input.fits")
    assert np.isfinite(fl.read_map("neural-input.fits").array).all()


def test_demo_restores_the_missing_files_of_its_survey(tmp_path):
    options = SimulateOptions((16, 16), 12.0)
    demo._write_missing_survey_files(tmp_path, options)
    expected = (tmp_path / "mask.fits").read_bytes()
    (tmp_path / "mask.fits").unlink()
    (tmp_path / "analysis.toml").write_text(USER_DATA)
    demo._write_missing_survey_files(tmp_path, options)
    assert (tmp_path / "mask.fits").read_bytes() == expected
    assert (tmp_path / "analysis.toml").read_text() == USER_DATA
