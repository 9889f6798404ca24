"""Lensing and gradient times by FFT library, thread count, precision and device, and in other libraries."""

import contextlib
from importlib.util import find_spec

import numpy as np

import fieldlens as fl
from benchmarks.problems import build_mixed_gradient_task, simulate_posterior
from benchmarks.timing import (
    Task,
    build_reference_task,
    format_number,
    format_table,
    measure_min_seconds,
    run_in_subprocess,
)
from fieldlens.backends import NO_PLANS, count_available_cores, use_plans

SIDES = (256, 1024)
PIXEL_ARCMIN = 3.0
SEED = 10
LENSING = "Lensing"
MIXED_GRADIENT = "Mixed gradient"
OPERATIONS = (LENSING, MIXED_GRADIENT)


def build_fieldlens_tasks(grid: fl.Grid, thread_count: int = 1, use_fftw: bool = True) -> dict[str, Task]:
    """Build the tasks of one fieldlens configuration, by operation."""
    posterior, simulation = simulate_posterior(grid, SEED)
    lensing = fl.LenseFlow(simulation["phi"])
    f = simulation["f"].to(fl.QUMap)
    synchronization_array = grid.device.xp.zeros(1)

    def apply_settings(task: Task) -> Task:
        def run_task() -> None:
            with fl.using_threads(thread_count), use_plans(None if use_fftw else NO_PLANS):
                task()
                grid.device.to_host(synchronization_array)  # blocks until the GPU stream is idle

        return run_task

    return {
        LENSING: apply_settings(lambda: lensing @ f),
        MIXED_GRADIENT: apply_settings(build_mixed_gradient_task(posterior, SEED)),
    }


def build_third_party_tasks(side: int) -> dict[str, dict[str, Task]]:
    """Build the lensing tasks of pixell and ducc0, which start from maps and a precomputed deflection."""
    import ducc0
    from pixell import enmap, lensing

    _, simulation = simulate_posterior(fl.Grid(side, PIXEL_ARCMIN), SEED)
    pixel_radians = np.deg2rad(PIXEL_ARCMIN / 60)
    shape, wcs = enmap.geometry(pos=(0, 0), shape=(side, side), res=pixel_radians, proj="car")
    maps = enmap.ndmap(simulation["f"].to(fl.QUMap).array, wcs)
    deflection = enmap.grad(enmap.ndmap(simulation["phi"].to(fl.Map).array, wcs))
    deflected_coordinates = np.indices(shape) + deflection / pixel_radians
    sample_points = deflected_coordinates.reshape(2, -1).T.astype("float32", order="C")

    def lens_with_ducc0() -> None:
        modes = ducc0.fft.c2c(np.asarray(maps[0] + 1j * maps[1]), inorm=2)
        ducc0.nufft.u2nu(
            grid=modes,
            coord=sample_points,
            forward=False,
            epsilon=1e-4,
            periodicity=float(side),
            fft_order=True,
            nthreads=1,
        )

    return {
        "pixell `lens_map`": {LENSING: lambda: lensing.lens_map(maps, deflection)},
        "ducc0 NUFFT": {LENSING: lens_with_ducc0},
    }


def measure_engines(side: int) -> dict[str, dict[str, float]]:
    """Return the time in units of U, by configuration and then by operation."""
    core_count = count_available_cores()
    grid = fl.Grid(side, PIXEL_ARCMIN)
    tasks_by_engine = {
        "fieldlens": build_fieldlens_tasks(grid),
        f"{core_count} threads": build_fieldlens_tasks(grid, thread_count=core_count),
        "float64": build_fieldlens_tasks(fl.Grid(side, PIXEL_ARCMIN, dtype="float64")),
        "SciPy FFT instead of FFTW": build_fieldlens_tasks(grid, use_fftw=False),
    }
    with contextlib.suppress(fl.InputError):  # raised if CUDA is unavailable
        cuda_grid = fl.Grid(side, PIXEL_ARCMIN, backend="cuda")
        tasks_by_engine["CUDA, one chain"] = build_fieldlens_tasks(cuda_grid)
    if find_spec("pixell"):
        tasks_by_engine |= build_third_party_tasks(side)

    reference_task = build_reference_task((side, side))
    repeat_count = 15 if side < 512 else 3
    relative_times = {}
    for engine, tasks in tasks_by_engine.items():
        seconds = measure_min_seconds(reference_task, *tasks.values(), repeat_count=repeat_count)
        relative_times[engine] = dict(zip(tasks, seconds[1:] / seconds[0], strict=True))
    return relative_times


def benchmark_engines() -> str:
    results_by_side = {side: run_in_subprocess(measure_engines, side) for side in SIDES}
    columns = [(side, operation) for side in SIDES for operation in OPERATIONS]
    rows = []
    for engine in results_by_side[SIDES[0]]:
        relative_times = [results_by_side[side][engine].get(operation) for side, operation in columns]
        rows.append([engine, *("" if value is None else format_number(value) for value in relative_times)])
    column_labels = [f"{operation}, {side}²" for side, operation in columns]
    return format_table(["Time / U (one thread, float32)", *column_labels], rows)
