"""Timers, the reference workload U in which CPU times are reported, and table formatting."""

import math
import multiprocessing
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

Task = Callable[[], object]
Shape = tuple[int, int]

# CMBLensing.jl takes 7 Runge-Kutta steps, and evaluates the velocity field 4 times in each.
VELOCITY_EVALUATION_COUNT = 28


def build_reference_task(shape: Shape, dtype: str = "float32", thread_count: int = 1) -> Task:
    """Build the workload U: only the FFTs with which CMBLensing.jl lenses Q and U maps of ``shape`` once."""
    import pyfftw

    ny, nx = shape
    input_maps = pyfftw.empty_aligned((2, ny, nx), dtype)
    output_maps = pyfftw.empty_aligned((2, ny, nx), dtype)
    modes = pyfftw.empty_aligned((2, ny, nx // 2 + 1), np.result_type(dtype, 1j))
    plan_options = {"axes": (1, 2), "flags": ["FFTW_MEASURE"], "threads": thread_count}
    forward_plan = pyfftw.FFTW(input_maps, modes, **plan_options)
    backward_plan = pyfftw.FFTW(modes, output_maps, direction="FFTW_BACKWARD", **plan_options)
    input_maps[...] = np.random.default_rng(0).normal(size=input_maps.shape)

    def run_ffts() -> None:
        for _ in range(VELOCITY_EVALUATION_COUNT):
            forward_plan.execute()
            backward_plan.execute()
            backward_plan.execute()

    return run_ffts


def time_call[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Call ``function`` once, and return its result and its wall-clock time in seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


def measure_seconds(task: Task) -> float:
    """Return the wall-clock time of one call of ``task``."""
    return time_call(task)[1]


def measure_min_seconds(*tasks: Task, repeat_count: int = 7, synchronize: Task = lambda: None) -> np.ndarray:
    """Return the minimum wall-clock time of each task over ``repeat_count`` calls, after one warm-up call.

    The calls are interleaved, so that a change in machine load affects all tasks. ``synchronize`` is called
    after each task, inside the timed interval.
    """
    seconds = np.empty((repeat_count + 1, len(tasks)))
    for repeat_index, task_index in np.ndindex(seconds.shape):
        start_time = time.perf_counter()
        tasks[task_index]()
        synchronize()
        seconds[repeat_index, task_index] = time.perf_counter() - start_time
    return seconds[1:].min(axis=0)


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Return ``function(*arguments)``, evaluated in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def get_peak_memory_mib() -> float:
    """Return the peak resident set size (RSS) of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def format_number(value: float) -> str:
    """Format a positive ``value`` with at least two significant digits and no exponent."""
    decimal_count = 0 if value >= 10 else 1 - math.floor(math.log10(value))
    return f"{value:.{decimal_count}f}"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Format a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
