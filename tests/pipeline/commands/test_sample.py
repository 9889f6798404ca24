import re
import shutil

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.backends.cpu import CpuBackend
from fieldlens.backends.wisdom import active_plans
from tests.pipeline.conftest import snapshot_directory

pytestmark = pytest.mark.usefixtures("short_warmup")

SHORT_CHAIN = ("--chains", "1", "--steps", "8")


def read_chain(survey_files):
    return fl.read_chain(survey_files.directory / "out" / "chain.zarr")


def test_short_chain_writes_its_results_and_is_reported_as_unconverged(survey_files):
    status, output, _ = survey_files.run_command("sample", *SHORT_CHAIN)
    summary = survey_files.read_summary()
    assert (status, summary["converged"], summary["cores"]) == (0, False, 1)
    assert "NOT converged" in output
    assert set(summary["seconds"]) == {"setup", "warmup", "sampling"}
    estimate = summary["parameters"]["A_phi"]
    assert set(estimate) == {"mean", "sd", "ess", "r_hat", "mean_error", "sd_error"}
    assert estimate["mean"] == pytest.approx(float(read_chain(survey_files)["posterior"]["A_phi"].mean()))
    html = (survey_files.directory / "out" / "report.html").read_text()
    assert "NOT converged" in html
    assert re.findall(r'(?:src|href)="(.{10})', html) == ["data:image"] * 10
    assert summary["map_convergence"].keys() == {"ess", "r_hat"}
    assert "large-scale modes of phi" in output


def test_finished_run_is_neither_repeated_nor_overwritten(survey_files):
    survey_files.run_command("sample", *SHORT_CHAIN)
    expected = snapshot_directory(survey_files.directory / "out")
    status, output, _ = survey_files.run_command("sample", *SHORT_CHAIN)
    assert status == 0
    assert "nothing was changed" in output
    results = {
        "seed": survey_files.run_command("sample", *SHORT_CHAIN, "--seed", "1"),
        "command": survey_files.run_command("map"),
    }
    survey_files.write_map("data.fits", 1.01 * survey_files.data)
    results["maps"] = survey_files.run_command("sample", *SHORT_CHAIN)
    for changed_setting, (status, _, error) in results.items():
        assert status == 2
        assert f"differs in {changed_setting} (" in error
    assert snapshot_directory(survey_files.directory / "out") == expected


def test_run_interrupted_after_sampling_finishes_from_its_chain(survey_files):
    survey_files.run_command("sample", *SHORT_CHAIN)
    expected_parameters = survey_files.read_summary()["parameters"]
    expected_statistics = read_chain(survey_files)["sample_stats"]
    for name in ("summary.json", "report.html"):
        (survey_files.directory / "out" / name).unlink()
    assert survey_files.run_command("sample", *SHORT_CHAIN)[0] == 0
    assert survey_files.read_summary()["parameters"] == expected_parameters
    assert read_chain(survey_files)["sample_stats"].equals(expected_statistics)


def test_more_steps_extend_a_finished_run_and_fewer_change_nothing(survey_files):
    survey_files.run_command("sample", *SHORT_CHAIN)
    first_draws = read_chain(survey_files)["posterior"]["A_phi"].values
    assert "nothing was changed" in survey_files.run_command("sample", "--chains", "1", "--steps", "5")[1]
    assert survey_files.run_command("sample", "--chains", "1", "--steps", "11")[0] == 0
    chain = read_chain(survey_files)
    np.testing.assert_array_equal(chain["posterior"]["A_phi"][:, :8], first_draws)
    assert survey_files.read_summary()["sampler"]["draws"] == 11
    assert list(chain["posterior_fields"]["draw"]) == [9]


def test_extension_without_checkpoints_is_rejected_and_keeps_the_results(survey_files):
    survey_files.run_command("sample", *SHORT_CHAIN)
    expected = survey_files.read_summary()
    shutil.rmtree(survey_files.directory / "out" / "checkpoints")
    assert survey_files.run_command("sample", "--steps", "9")[0] == 2
    assert survey_files.read_summary() == expected
    assert "nothing was changed" in survey_files.run_command("sample", "--steps", "8")[1]


def test_resumed_run_never_uses_the_fft_plans_of_its_process(survey_files, monkeypatch):
    survey_files.run_command("sample", *SHORT_CHAIN)
    transform = CpuBackend._transform_planes
    used_plans = []

    def record_plans(*args, **kwargs):
        used_plans.append(active_plans.get())
        transform(*args, **kwargs)

    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(CpuBackend, "_transform_planes", record_plans)
    monkeypatch.setattr("fieldlens.pipeline.commands.sample._summarize_chain", raise_interrupt)
    assert survey_files.run_command("sample", "--steps", "9")[0] == 130
    assert len(used_plans) > 100
    assert None not in used_plans
