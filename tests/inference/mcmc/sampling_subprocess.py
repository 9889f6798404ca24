"""A short sampling job for tests to interrupt, kill or distribute.

As a script it takes the output directory and a mode: ``serial``, ``local``, ``mpi`` or ``kill WRITE_COUNT``.
"""

import os
import signal
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import fieldlens as fl
from fieldlens.inference.mcmc import chain_runner
from fieldlens.inference.mcmc.checkpointing import RunStorage
from fieldlens.runtime import checkpoint_timer
from tests.surveys import build_small_posterior

WARMUP = 14


def build_posterior(seed=1):
    # High noise gives short trajectories. The data are pure noise, since an FFT would depend on the plans.
    model = build_small_posterior((8, 8), dtype="float32", noise=80.0, pixel_arcmin=8.0)
    return model.with_data(d=10 * model.terms["d"].space.white_noise(seed))


def run_sampler(out=None, posterior=None, **options):
    defaults = {"chains": 3, "steps": 14, "warmup": WARMUP, "seed": 2, "thin": None if out is None else 2}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.ConvergenceWarning)
        return fl.sample(posterior or build_posterior(), out=out, progress=False, **defaults | options)


def run_to_first_checkpoint(directory, **options):
    """Interrupt a run after its first checkpoint, which fixes its FFT plans."""
    original_save = RunStorage.save

    def save_and_interrupt(*arguments):
        original_save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(RunStorage, "save", save_and_interrupt):
        try:
            run_sampler(directory, **options)
        except KeyboardInterrupt:
            return
    raise AssertionError(f"the run in {directory} saved no checkpoint")


def get_latest_checkpoint_number(directory):
    return max((int(path.stem) for path in directory.glob("checkpoints/*.npz")), default=0)


def set_checkpoint_every_iteration(set_attribute=setattr):
    set_attribute(chain_runner, "SECONDS_PER_TASK", 0.0)
    set_attribute(checkpoint_timer, "MIN_INTERVAL_SECONDS", 0.0)
    set_attribute(checkpoint_timer, "MAX_TIME_FRACTION", float("inf"))


def start_process(out, *arguments, launcher=(), **options):
    command = [*launcher, sys.executable, "-m", __name__, out, *arguments]
    repository_root = Path(__file__).parents[3]
    return subprocess.Popen(command, cwd=repository_root, text=True, stderr=subprocess.PIPE, **options)


def assert_chains_identical(actual, expected):
    assert actual.children.keys() == expected.children.keys()
    for group in expected.children:
        assert actual[group].to_dataset().identical(expected[group].to_dataset()), group


def _install_kill_hook(write_count):
    """Send SIGKILL to this process just before the rename that completes atomic write ``write_count``."""
    remaining_count = write_count

    def count_renames(event, _):
        nonlocal remaining_count
        if event == "os.rename":
            remaining_count -= 1
            if remaining_count == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_renames)


def _open_workers(mode):
    if mode == "mpi":
        return fl.mpi_workers()
    return fl.local_workers(2) if mode == "local" else nullcontext(fl.Workers())


def main(out, mode, write_count=None):
    set_checkpoint_every_iteration()
    if mode == "kill":
        _install_kill_hook(int(write_count))
    with _open_workers(mode) as workers:
        if workers:  # None on the MPI ranks that only run tasks
            run_sampler(out, workers=workers)


if __name__ == "__main__":
    main(*sys.argv[1:])
