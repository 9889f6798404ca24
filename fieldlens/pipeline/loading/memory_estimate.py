"""Estimates the memory of a run, and rejects a run that cannot fit."""

from fieldlens.backends import thread_count
from fieldlens.backends.limits import read_process_memory_limit
from fieldlens.backends.memory import read_machine_memory_limit
from fieldlens.errors import InputError
from fieldlens.fields import Grid

_GIB = 2**30
# Fitted to runs of sample and muse. A copy is one number for each pixel of each plane.
_LIBRARY_BYTES = _GIB / 4
_OPTIMIZER_COPIES = 110
# The Taylor terms that a gradient stores. Beyond _MAX_TAPE_BYTES it recomputes them.
_TAPE_COPIES = 165
_MAX_TAPE_BYTES = _GIB
# Fitted to runs of simulate: copies of each plane of the CMB and the potential, and of each noise map.
_SIMULATION_COPIES = 35
_NOISE_MAP_COPIES = 4


def estimate_process_bytes(grid: Grid, plane_count: int) -> float:
    """Estimate the memory of one process that infers ``plane_count`` CMB planes and the potential."""
    copy_bytes = grid.size * (plane_count + 1) * grid.dtype.itemsize
    return _LIBRARY_BYTES + _OPTIMIZER_COPIES * copy_bytes + min(_TAPE_COPIES * copy_bytes, _MAX_TAPE_BYTES)


def require_memory(grid: Grid, plane_count: int, task_count: int = 1) -> None:
    """Reject an inference that cannot fit with one local worker per task, up to the number of cores."""
    worker_count = min(task_count, thread_count())
    process_bytes = estimate_process_bytes(grid, plane_count)
    _require_bytes(grid, process_bytes, worker_count, "use downgrade or a smaller patch")


def require_simulation_memory(grid: Grid, plane_count: int, noise_map_count: int) -> None:
    """Reject a simulation of ``plane_count`` CMB planes and ``noise_map_count`` QU maps that cannot fit."""
    copies = _SIMULATION_COPIES * (plane_count + 1) + _NOISE_MAP_COPIES * 2 * noise_map_count
    _require_bytes(grid, _LIBRARY_BYTES + copies * grid.size * grid.dtype.itemsize, 1, "use fewer pixels")


def _require_bytes(grid: Grid, process_bytes: float, process_count: int, advice: str) -> None:
    message = f"a grid of {grid.shape[0]} x {grid.shape[1]} pixels needs about {process_bytes / _GIB:.1f} GB"
    process_limit = read_process_memory_limit()
    if process_bytes > process_limit:
        raise InputError(
            f"{message} per process, and ulimit -v or -d allows {process_limit / _GIB:.1f} GB: "
            f"raise that limit, or {advice}"
        )
    available_bytes = read_machine_memory_limit()
    max_processes = int(available_bytes // process_bytes)
    if max_processes >= process_count:
        return
    if process_count > 1:
        message += f" for each of {process_count} processes"
    if max_processes:
        advice = f"set OMP_NUM_THREADS={max_processes}"
    raise InputError(
        f"{message}, and this machine has {available_bytes / _GIB:.1f} GB for this job: "
        f"request more memory, or {advice}"
    )
