"""Single-threaded time of every public operation of the library, as a function of the grid shape."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import fieldlens as fl
from benchmarks.problems import build_mixed_gradient_task, simulate_posterior
from benchmarks.timing import (
    Shape,
    Task,
    build_reference_task,
    format_number,
    format_table,
    get_peak_memory_mib,
    measure_min_seconds,
    measure_seconds,
    run_in_subprocess,
)

SHAPES = [(64, 64), (128, 128), (256, 256), (260, 260), (231, 405), (512, 512), (1024, 1024), (2048, 2048)]
MAX_SOLVE_PIXEL_COUNT = 512**2
REFERENCE_LABEL = "U, ms"
PLOTTED_OPERATIONS = ["Joint MAP", "Wiener filter", "Mixed gradient", "Remap", "Lensing"]

# The values of one table column by row label. Times are in units of U, unless the label states a unit.
Measurements = dict[str, float]


def build_operation_tasks(
    posterior: fl.Posterior, simulation: Mapping[str, Any], seed: int
) -> dict[str, Task]:
    """Build the repeatedly timed tasks. Like U, they exclude operator construction unless labelled so."""
    f = simulation["f"].to(fl.QUMap)
    phi = simulation["phi"].to(fl.Map)
    covariance = posterior.terms["f"].cov
    lensing = fl.LenseFlow(phi)
    remap = fl.Remap(phi)
    return {
        "Lensing": lambda: lensing @ f,
        "Adjoint lensing": lambda: lensing.H @ f,
        "Inverse lensing": lambda: lensing.inv @ f,
        "Lensing with construction": lambda: fl.LenseFlow(phi) @ f,
        "Remap": lambda: remap @ f,
        "Adjoint Remap": lambda: remap.H @ f,
        "Mixed gradient": build_mixed_gradient_task(posterior, seed),
        "`logpdf`": lambda: posterior.logpdf(f=f, phi=phi),
        "`gradient`": lambda: posterior.gradient(f=f, phi=phi),
        "`simulate`": lambda: posterior.simulate(seed),
        "Q, U to E, B modes": lambda: f.to(fl.EBFourier),
        "Covariance `pinv`, `dot`": lambda: fl.dot(f, covariance.pinv @ f),
        "Covariance `sample`": lambda: covariance.sample(seed),
        "`power_spectrum`": lambda: fl.power_spectrum(f),
    }


def build_solve_tasks(posterior: fl.Posterior, phi: fl.Field) -> dict[str, Task]:
    """Build the iterative solves, each of which is timed once."""
    return {
        "Wiener filter": lambda: fl.wiener_filter(posterior, phi=phi),
        "Constrained draw": lambda: fl.constrained_draw(posterior, 0, phi=phi),
        "Joint MAP": lambda: fl.joint_map(posterior),
    }


def measure_simulation(shape: Shape, seed: int, reference_task: Task, include_solves: bool) -> Measurements:
    pixel_count = math.prod(shape)
    posterior, simulation = simulate_posterior(fl.Grid(shape, 3.0), seed)
    tasks = build_operation_tasks(posterior, simulation, seed)
    repeat_count = int(np.clip(6e5 / pixel_count, 1, 7))
    reference_seconds, *task_seconds = measure_min_seconds(
        reference_task, *tasks.values(), repeat_count=repeat_count
    )
    measurements = {REFERENCE_LABEL: 1e3 * reference_seconds}
    for label, seconds in zip(tasks, task_seconds, strict=True):
        measurements[label] = seconds / reference_seconds

    with fl.count_operations() as counts:
        tasks["Mixed gradient"]()
    nanoseconds_per_term = 1e9 * measurements["Mixed gradient"] * reference_seconds / counts["term"]
    fft_complexity = pixel_count * math.log2(pixel_count)
    measurements["Gradient, ns / term / N log₂ N"] = nanoseconds_per_term / fft_complexity

    if include_solves:
        for label, task in build_solve_tasks(posterior, simulation["phi"]).items():
            measurements[label] = measure_seconds(task) / reference_seconds
    return measurements


def measure_shape(shape: Shape, include_solves: bool) -> Measurements:
    """Return the median over three simulations below 512² pixels, and one simulation's values otherwise."""
    fl.set_threads(1)
    reference_task = build_reference_task(shape)
    seeds = [10, 11, 12] if math.prod(shape) < 512**2 else [10]
    results = [
        measure_simulation(shape, seed, reference_task, include_solves and seed == seeds[-1])
        for seed in seeds
    ]
    return {
        label: float(np.median([result[label] for result in results if label in result]))
        for label in results[-1]
    }


def measure_gradient_memory_mib(shape: Shape) -> float:
    """Evaluate one mixed gradient, and return the peak RSS. Requires a new process."""
    posterior, _ = simulate_posterior(fl.Grid(shape, 3.0), 10)
    evaluate_gradient = build_mixed_gradient_task(posterior, 10)
    evaluate_gradient()
    return get_peak_memory_mib()


def plot_scaling(results: Mapping[Shape, Measurements], output_path: Path) -> None:
    from matplotlib.figure import Figure

    sides = np.sqrt([math.prod(shape) for shape in results])
    reference_seconds = np.array([measurements[REFERENCE_LABEL] / 1e3 for measurements in results.values()])
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for label in PLOTTED_OPERATIONS:
        seconds = reference_seconds * [measurements.get(label, np.nan) for measurements in results.values()]
        axes.loglog(sides, seconds, label=label, marker="o", markersize=4)
    axes.loglog(sides, reference_seconds, label="U (CMBLensing.jl\nlower bound)", color="0.3", linestyle="--")
    ticks = [2**exponent for exponent in range(6, 12)]
    axes.set(xlabel="grid side length, pixels", ylabel="time on one thread, s")
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(output_path, dpi=100)


def benchmark_operations(output_directory: Path, include_all_solves: bool = False) -> str:
    """Return the table of operations, and write its plot to speed.png in ``output_directory``."""
    results = {}
    for shape in SHAPES:
        include_solves = include_all_solves or math.prod(shape) <= MAX_SOLVE_PIXEL_COUNT
        results[shape] = run_in_subprocess(measure_shape, shape, include_solves)
        results[shape]["Gradient, peak RSS, MiB"] = run_in_subprocess(measure_gradient_memory_mib, shape)
    plot_scaling(results, output_directory / "speed.png")
    rows = [
        [label, *(format_number(column[label]) if label in column else "" for column in results.values())]
        for label in results[SHAPES[0]]
    ]
    shape_labels = [f"{ny}²" if ny == nx else f"{ny} × {nx}" for ny, nx in SHAPES]
    return format_table(["Time / U", *shape_labels], rows)
