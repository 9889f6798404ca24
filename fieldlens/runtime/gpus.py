"""Assigns one GPU to each worker process. Every function must run before CUDA starts in the process."""

import os
import subprocess

from fieldlens.errors import InputError

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# Open MPI, MVAPICH, MPICH and Intel MPI, Cray PALS; Slurm last, since mpirun's ranks inherit its variable.
_LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)


def get_local_rank() -> int | None:
    """Return the index of this rank on its node, if the launcher has set it in the environment."""
    return next((int(os.environ[name]) for name in _LOCAL_RANK_VARIABLES if name in os.environ), None)


def list_visible_gpus() -> list[str]:
    """Return the GPUs' identifiers without starting CUDA, which reads ``CUDA_VISIBLE_DEVICES`` only once."""
    if _VISIBLE_DEVICES in os.environ:
        return os.environ[_VISIBLE_DEVICES].split(",")
    try:
        output = subprocess.check_output(
            ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], text=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"cannot list the GPUs of this node ({error}): set {_VISIBLE_DEVICES}") from error
    return output.strip().split("\n")


def select_gpu(worker_index: int, gpu_count: int | None = None) -> None:
    """Hide all GPUs but one. If workers outnumber GPUs, they are assigned round-robin.

    ``gpu_count`` is the number of GPUs if the parent process knows it, which avoids calling nvidia-smi.
    """
    if gpu_count is None or _VISIBLE_DEVICES in os.environ:
        identifiers = list_visible_gpus()
    else:
        identifiers = [str(index) for index in range(gpu_count)]
    os.environ[_VISIBLE_DEVICES] = identifiers[worker_index % len(identifiers)]
