import errno
import os
import re
import shutil
import signal
import time

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.mcmc.sampler import Sampler
from fieldlens.runtime import CheckpointStore
from tests.inference.mcmc.sampling_subprocess import (
    WARMUP,
    assert_chains_identical,
    build_posterior,
    get_latest_checkpoint_number,
    run_sampler,
    run_to_first_checkpoint,
    set_checkpoint_every_iteration,
    start_process,
)
from tests.surveys import build_small_posterior


@pytest.fixture(autouse=True)
def single_thread():
    with fl.using_threads(1):
        yield


@pytest.fixture(scope="module")
def uninterrupted_chain(tmp_path_factory):
    return run_sampler(tmp_path_factory.mktemp("uninterrupted"), workers=fl.Workers(threads=1))


def wait_for_checkpoints(process, directory, checkpoint_count):
    target_number = get_latest_checkpoint_number(directory) + checkpoint_count
    while get_latest_checkpoint_number(directory) < target_number and process.poll() is None:
        time.sleep(0.005)


def read_checkpoint_files(directory):
    return [path.read_bytes() for path in directory.rglob("*.npz")]


@pytest.mark.long
def test_run_killed_twenty_times_matches_uninterrupted_chain(tmp_path, rng, uninterrupted_chain):
    directory = tmp_path / "killed"
    run_to_first_checkpoint(directory)
    expected_draws = uninterrupted_chain["posterior"]["A_phi"]
    for kill_index in range(20):
        if kill_index % 2:
            process = start_process(directory, "serial")
            wait_for_checkpoints(process, directory, rng.integers(3, 8))
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
        else:
            write_count = rng.integers(1, 5 if kill_index < 8 else 60)
            process = start_process(directory, "kill", str(write_count))
        _, stderr = process.communicate()
        assert stderr == ""
        assert process.returncode == -signal.SIGKILL
        try:
            draws = fl.read_chain(directory / "chain.zarr")["posterior"]["A_phi"].values
        except fl.InputError as error:
            assert re.search("not a directory|no draws yet", str(error))  # noqa: PT017
        else:
            np.testing.assert_array_equal(draws, expected_draws[:, : draws.shape[1]])
    assert (directory / "chain.zarr" / "posterior").exists()  # some kills were after warm-up
    assert_chains_identical(run_sampler(directory), uninterrupted_chain)
    assert not list(directory.rglob("*partial*"))


@pytest.mark.parametrize(
    ("signal_number", "exception_name"),
    [(signal.SIGTERM, "Terminated"), (signal.SIGINT, "KeyboardInterrupt")],
)
def test_signal_to_process_group_stops_run_with_resumable_checkpoint(
    tmp_path, signal_number, exception_name, uninterrupted_chain
):
    directory = tmp_path / "stopped"
    run_to_first_checkpoint(directory)
    process = start_process(directory, "local", start_new_session=True)
    wait_for_checkpoints(process, directory, 6)
    with pytest.raises(fl.InputError, match="another run is writing"):
        run_sampler(directory)
    os.killpg(process.pid, signal_number)
    _, stderr = process.communicate(timeout=30)
    assert stderr.splitlines()[-1].endswith(exception_name)
    assert_chains_identical(run_sampler(directory), uninterrupted_chain)


def test_interrupt_saves_iterations_since_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "pool_tuning", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        run_sampler(tmp_path)
    records = CheckpointStore(tmp_path / "checkpoints").load()["records"]
    assert [record["passes"] for record in records] == [WARMUP] * 3


@pytest.mark.parametrize("write_limit", [5, pytest.param(80, marks=pytest.mark.long), 200])
def test_full_disk_raises_input_error_and_run_resumes(
    tmp_path, monkeypatch, write_limit, uninterrupted_chain
):
    original_replace = os.replace
    write_count = 0

    def replace_until_full(*paths):
        nonlocal write_count
        write_count += 1
        if write_count > write_limit:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_replace(*paths)

    with monkeypatch.context() as patch:
        set_checkpoint_every_iteration(patch.setattr)
        patch.setattr(os, "replace", replace_until_full)
        with pytest.raises(fl.InputError, match="cannot be written: No space left"):
            run_sampler(tmp_path / "full")
    assert_chains_identical(run_sampler(tmp_path / "full"), uninterrupted_chain)


def test_corrupt_latest_checkpoint_warns_and_reproduces_chain(tmp_path):
    expected = run_sampler(tmp_path, warmup=4, steps=4).load()
    max((tmp_path / "checkpoints").glob("*.npz")).write_bytes(b"PK")
    with pytest.warns(fl.CheckpointWarning, match="corrupt"):
        assert_chains_identical(run_sampler(tmp_path, warmup=4, steps=4), expected)


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_extended_run_matches_single_run_and_is_never_truncated(tmp_path, method, backend):
    model = build_small_posterior((8, 8), ("A_phi", "P_cal"), backend=backend)
    posterior = model.with_data(d=model.simulate(0)["d"])
    options = {"posterior": posterior, "method": method, "warmup": 2, "chains": 2}
    run_sampler(tmp_path / "extended", steps=3, **options)
    expected = run_sampler(tmp_path / "single", steps=6, **options)
    assert_chains_identical(run_sampler(tmp_path / "extended", steps=6, **options), expected)
    assert_chains_identical(run_sampler(tmp_path / "extended", steps=2, **options), expected)


@pytest.mark.long
def test_run_extended_to_target_ess_matches_single_run(tmp_path):
    options = {"chains": 1, "thin": 0}
    expected = run_sampler(tmp_path / "single", steps=None, ess=70, **options)
    assert expected["posterior"].sizes["draw"] > 75
    run_sampler(tmp_path / "extended", steps=75, **options)
    assert_chains_identical(run_sampler(tmp_path / "extended", steps=None, ess=70, **options), expected)


def test_stored_field_samples_match_statistics_of_their_draws(tmp_path):
    chain = run_sampler(tmp_path, steps=5, thin=1, warmup=2)
    samples = chain["posterior_fields"]
    np.testing.assert_allclose(
        samples["phi"].mean("draw"), chain["posterior_mean"]["phi"], rtol=1e-4, atol=1e-12
    )
    powers = (samples["f"].values ** 2).sum(axis=(2, 3, 4))
    np.testing.assert_allclose(powers, chain["sample_stats"]["power_f"], rtol=1e-5)
    thinned = run_sampler(tmp_path / "thinned", steps=5, thin=2, warmup=2)["posterior_fields"]
    assert thinned.to_dataset().identical(samples.to_dataset().sel(draw=[1, 3]))


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"seed": 3}, r"seed \(stored 2, requested 3\)"),
        ({"chains": 2, "thin": 5}, r"chains \(stored 3, requested 2\), thin \(stored 2, requested 5\)"),
        ({"posterior": build_posterior(seed=2)}, "differs in the model, the data or the mixing"),
    ],
)
def test_resume_with_other_settings_or_data_is_rejected_without_writing(tmp_path, changes, expected_message):
    run_to_first_checkpoint(tmp_path)
    expected_files = read_checkpoint_files(tmp_path)
    with pytest.raises(fl.InputError, match=expected_message):
        run_sampler(tmp_path, **changes)
    assert read_checkpoint_files(tmp_path) == expected_files


def test_resume_with_other_prior_is_rejected(tmp_path):
    data = fl.Observed("d", fl.Space(fl.Grid(4, 3.0)).white_noise(0))

    def build_model(prior):
        return fl.Posterior(fl.Normal(data, cov=fl.Parameter("P", 1.0, prior)))

    run_to_first_checkpoint(tmp_path, posterior=build_model(fl.Uniform(0.5, 1.5)))
    with pytest.raises(fl.InputError, match="differs in the model"):
        run_sampler(tmp_path, posterior=build_model(fl.Uniform(0.99, 1.01)))


def test_checkpoint_without_mixing_version_is_rejected(tmp_path):
    run_to_first_checkpoint(tmp_path)
    store = CheckpointStore(tmp_path / "checkpoints")
    checkpoint = store.load()
    assert checkpoint["settings"].pop("mixing") == 2
    store.save(checkpoint)
    with pytest.raises(fl.InputError, match="differs in the version of the mixed variables"):
        run_sampler(tmp_path)


def test_corrupt_chain_store_is_reported_and_rebuilt_after_removal(tmp_path):
    expected = run_sampler(tmp_path, steps=4)["posterior"].to_dataset()
    (tmp_path / "chain.zarr" / "posterior" / "A_phi" / ".zarray").write_text("")
    with pytest.raises(fl.InputError, match=r"chain\.zarr: is corrupt"):
        run_sampler(tmp_path, steps=4)
    shutil.rmtree(tmp_path / "chain.zarr")
    with pytest.warns(fl.CheckpointWarning, match="earlier field samples"):
        assert run_sampler(tmp_path, steps=4)["posterior"].to_dataset().identical(expected)


def test_existing_chain_store_without_checkpoint_is_rejected(tmp_path):
    (tmp_path / "chain.zarr").mkdir()
    with pytest.raises(fl.InputError, match="without a checkpoint"):
        run_sampler(tmp_path)
