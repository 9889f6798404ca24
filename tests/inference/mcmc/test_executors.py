"""A seed gives the same chain on local, Dask and MPI workers."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fieldlens as fl
from fieldlens.backends.fft import get_cached_plan
from fieldlens.backends.wisdom import active_plans
from tests.inference.mcmc.sampling_subprocess import (
    assert_chains_identical,
    build_posterior,
    get_latest_checkpoint_number,
    run_sampler,
    run_to_first_checkpoint,
    set_checkpoint_every_iteration,
    start_process,
)

MPI_LAUNCHER = (Path(sys.executable).with_name("mpiexec"), "-n", "3")
CHECKPOINTS_BEFORE_FAILURE = 8


@pytest.fixture(scope="module")
def serial_chain(tmp_path_factory):
    return run_sampler(tmp_path_factory.mktemp("serial"), workers=fl.Workers())


@pytest.fixture
def cluster():
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as cluster:
        yield cluster


def start_failure_thread(directory, inject_failure):
    """Call ``inject_failure`` from a new thread, once the run in ``directory`` has several checkpoints."""

    def wait_and_inject():
        while get_latest_checkpoint_number(directory) < CHECKPOINTS_BEFORE_FAILURE:
            time.sleep(0.01)
        inject_failure()

    thread = threading.Thread(target=wait_and_inject, daemon=True)
    thread.start()
    return thread


def test_thread_pool_executor_reproduces_serial_chain(serial_chain, tmp_path):
    with ThreadPoolExecutor(2) as executor:
        assert_chains_identical(run_sampler(tmp_path, workers=fl.Workers(executor, 2)), serial_chain)


def test_local_workers_use_fft_plans_of_run_without_measuring(serial_chain, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with fl.using_threads(2):
        assert_chains_identical(run_sampler(tmp_path), serial_chain)
    # A worker that measured a plan would have cached it.
    assert not (tmp_path / "cache" / "fieldlens").exists()


def test_iterations_need_only_fft_plans_created_at_setup(monkeypatch):
    posterior = build_posterior()
    setup_requests = set()
    iteration_requests = set()

    def record_request(*arguments):
        if active_plans.get() is None:
            setup_requests.add(arguments)
        elif active_plans.get():
            iteration_requests.add(arguments)
        return get_cached_plan(*arguments)

    monkeypatch.setattr("fieldlens.backends.cpu.get_cached_plan", record_request)
    run_sampler(posterior=posterior, chains=1, steps=1, warmup=4)
    assert iteration_requests
    assert iteration_requests <= setup_requests


def test_killed_local_worker_raises_worker_error_and_run_resumes(serial_chain, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, fl.using_threads(2), fl.local_workers(2) as workers:
        set_checkpoint_every_iteration(patch.setattr)
        worker_pid = workers.executor.submit(os.getpid).result()
        start_failure_thread(tmp_path, lambda: os.kill(worker_pid, signal.SIGKILL))
        with pytest.raises(fl.WorkerError, match="killed"):
            run_sampler(tmp_path, workers=workers)
    assert_chains_identical(run_sampler(tmp_path, workers=fl.Workers()), serial_chain)


def test_dask_run_with_killed_worker_reproduces_serial_chain(serial_chain, cluster, tmp_path, monkeypatch):
    set_checkpoint_every_iteration(monkeypatch.setattr)
    worker_pid = cluster.workers[0].pid
    with fl.dask_workers(cluster.scheduler_address) as workers:
        thread = start_failure_thread(tmp_path, lambda: os.kill(worker_pid, signal.SIGKILL))
        assert_chains_identical(run_sampler(tmp_path, workers=workers), serial_chain)
    assert not thread.is_alive()


def test_lost_dask_scheduler_raises_worker_error(cluster, tmp_path, monkeypatch):
    import dask

    set_checkpoint_every_iteration(monkeypatch.setattr)
    monkeypatch.setattr("fieldlens.runtime.executors._CONNECT_TIMEOUT_SECONDS", 2)
    start_failure_thread(tmp_path, cluster.close)
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        pytest.raises(fl.WorkerError),
        fl.dask_workers(cluster.scheduler_address) as workers,
    ):
        run_sampler(tmp_path, steps=500, workers=workers)
    assert get_latest_checkpoint_number(tmp_path) >= CHECKPOINTS_BEFORE_FAILURE


def test_mpi_ranks_reproduce_serial_chain(serial_chain, tmp_path):
    run_to_first_checkpoint(tmp_path)
    process = start_process(tmp_path, "mpi", launcher=MPI_LAUNCHER)
    _, stderr = process.communicate(timeout=120)
    assert stderr == ""
    assert process.returncode == 0
    chain = fl.read_chain(tmp_path / "chain.zarr")
    assert_chains_identical(chain, serial_chain)
    assert chain.attrs["cores"] == 2


def test_input_error_under_mpi_is_reported_by_one_rank(tmp_path):
    command = [*MPI_LAUNCHER, sys.executable, "-m", "fieldlens", "sample", "absent.toml", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert result.stderr.count("absent.toml: there is no such file") == 1
