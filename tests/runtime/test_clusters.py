import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import fieldlens as fl
from fieldlens.runtime import executors, gpus
from fieldlens.runtime.signals import defer_stop_signals


@pytest.fixture
def install_mock(tmp_path, monkeypatch):
    """Return a function that puts a shell script on the PATH."""

    def install_script(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return install_script


@pytest.mark.parametrize("status", [0, 1, 2, 137, 143])
def test_slurm_script_exits_with_the_run_status_and_requeues_on_sigterm(install_mock, monkeypatch, status):
    manual = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
    (script,) = re.findall(r"^#!/bin/bash$[^`]+", manual, re.MULTILINE)
    install_mock("srun", f"exit {status}")
    install_mock("scontrol", 'echo "$@"')
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    job = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert (job.returncode, job.stdout) == (status, "requeue 7\n" if status == 143 else "")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_LOCALID": "0"}, "GPU-a"),
        ({"MPI_LOCALRANKID": "3"}, "GPU-b"),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1", "SLURM_LOCALID": "0", "CUDA_VISIBLE_DEVICES": "4,6"}, "6"),
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "5"}, "5"),
        ({"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": ""}, ""),
    ],
)
def test_mpi_rank_selects_its_gpu_before_mpi_starts(install_mock, monkeypatch, environment, expected):
    install_mock("nvidia-smi", "echo GPU-a; echo GPU-b")
    for name in ("CUDA_VISIBLE_DEVICES", *gpus._LOCAL_RANK_VARIABLES):
        monkeypatch.setenv(name, "")  # registers the variable for restoration
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    visible_at_import = []

    def import_singleton_mpi(name):
        visible_at_import.append(os.environ["CUDA_VISIBLE_DEVICES"])
        return SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1))

    monkeypatch.setattr(executors, "import_module", import_singleton_mpi)
    with pytest.raises(fl.InputError, match="srun --mpi=pmix"), fl.mpi_workers("cuda"):
        pass
    assert visible_at_import[0] == expected


def wait_at_barrier():
    """Return only once three tasks run concurrently, in threads of this process."""
    import threading

    return threading.fieldlens_test_barrier.wait(timeout=30)


def test_dask_workers_that_connect_late_get_tasks(monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr(threading, "fieldlens_test_barrier", threading.Barrier(3), raising=False)
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        fl.dask_workers(cluster.scheduler_address) as workers,
    ):
        cluster.scale(3)
        cluster.wait_for_workers(3)
        results = dict(workers.map_unordered(wait_at_barrier, range(3), lambda _: (), lambda: None))
    assert (sorted(results.values()), workers.count) == ([0, 1, 2], 3)


def test_signal_delivered_to_another_thread_is_deferred():
    def interrupt_this_thread():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

    events = []
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: events.append("signal"))
    try:
        with defer_stop_signals():
            thread = threading.Thread(target=interrupt_this_thread)
            thread.start()
            thread.join()
            signal.pthread_sigmask(signal.SIG_BLOCK, [])  # runs any pending handler
            events.append("end of block")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert events == ["end of block", "signal"]


INTERRUPTED_IMPORT = """
import runpy, signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == "numpy" and signal.raise_signal(2))
runpy.run_module("fieldlens", run_name="__main__")
"""


def test_ctrl_c_during_imports_exits_without_a_traceback():
    process = subprocess.run([sys.executable, "-c", INTERRUPTED_IMPORT], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (130, "")
