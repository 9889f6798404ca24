"""The run sequence that all commands share."""

import numpy as np
import pytest

from fieldlens.pipeline.commands import registry
from fieldlens.pipeline.output.run_directory import RunDirectory
from tests.pipeline.commands import noise_level_command
from tests.pipeline.conftest import snapshot_directory


def test_new_estimator_runs_resumes_and_extends_with_one_registry_line(survey_files, monkeypatch):
    new_line = "tests.pipeline.commands.noise_level_command:NoiseLevelCommand"
    monkeypatch.setattr(registry, "COMMAND_PATHS", [*registry.COMMAND_PATHS, new_line])
    simulate_noise_rms = noise_level_command.simulate_noise_rms
    simulated_indices = []

    def interrupt_second_call(channel, seed, index):
        simulated_indices.append(index)
        if len(simulated_indices) == 2:
            raise KeyboardInterrupt
        return simulate_noise_rms(channel, seed, index)

    monkeypatch.setattr(noise_level_command, "simulate_noise_rms", interrupt_second_call)
    assert survey_files.run_command("noise-level")[0] == 130
    status, output, _ = survey_files.run_command("noise-level")
    assert status == 0
    assert output.splitlines()[:2] == ["The noise RMS is 0.4 uK", "There are 3 simulations."]
    assert "There are 3 simulations." in (survey_files.directory / "out" / "report.html").read_text()
    summary = survey_files.read_summary()
    assert (summary["command"], summary["backend"], summary["cores"]) == ("noise-level", "cpu", 1)

    assert "nothing was changed" in survey_files.run_command("noise-level", "--simulations", "2")[1]
    assert survey_files.run_command("noise-level", "--simulations", "4")[0] == 0
    assert simulated_indices == [0, 1, 1, 2, 3]
    assert (
        "differs in seed (stored 0, requested 1)" in survey_files.run_command("noise-level", "--seed", "1")[2]
    )
    survey_files.write_map("data.fits", survey_files.data * 0.001)
    assert "add --no-check" in survey_files.run_command("noise-level", out="new")[2]


def test_run_that_exceeds_the_memory_is_rejected(survey_files, monkeypatch):
    monkeypatch.setattr("fieldlens.pipeline.loading.memory_estimate.read_machine_memory_limit", lambda: 2**27)
    status, _, error = survey_files.run_command("sample")
    assert status == 2
    assert "this machine has 0.1 GB" in error


def test_user_file_with_a_reserved_name_is_not_overwritten(survey_files):
    survey_files.write_map("kappa.fits", survey_files.kappa, None)
    expected = snapshot_directory(survey_files.directory)
    status, _, error = survey_files.run_command("map", out=".")
    assert status == 2
    assert "already contains kappa.fits" in error
    assert snapshot_directory(survey_files.directory) == expected


def test_locked_output_directory_is_rejected(survey_files):
    with RunDirectory(survey_files.directory / "out", {"command": "sample"}).acquire_lock():
        status, _, error = survey_files.run_command("map")
    assert status == 2
    assert "another run is writing" in error


def test_file_as_output_directory_is_rejected(survey_files):
    status, _, error = survey_files.run_command("map", out="mask.fits")
    assert status == 2
    assert "cannot be used as an output directory" in error


def test_report_escapes_html_in_file_names(survey_files):
    (survey_files.directory / "data.fits").rename(survey_files.directory / "<b>&.fits")
    survey_files.edit_config("data.fits", "<b>&.fits")
    survey_files.run_command("map")
    html = (survey_files.directory / "out" / "report.html").read_text()
    assert "&lt;b&gt;&amp;.fits" in html
    assert "<b>" not in html


@pytest.mark.usefixtures("short_warmup")
def test_sample_and_map_run_on_cuda(survey_files, cuda):
    assert survey_files.run_command("sample", "--chains", "2", "--steps", "2", "--backend", cuda)[0] == 0
    summary = survey_files.read_summary()
    assert (summary["backend"], summary["sampler"]["chains"]) == (cuda, 2)
    assert "differs in backend" in survey_files.run_command("sample", "--chains", "2", "--steps", "2")[2]
    for backend in ("cpu", cuda):
        survey_files.run_command("map", "--joint", "--backend", backend, out=backend)
    expected = survey_files.read_kappa("cpu").array
    np.testing.assert_allclose(survey_files.read_kappa(cuda).array, expected, atol=0.05 * expected.std())
