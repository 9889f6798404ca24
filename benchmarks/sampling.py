"""The cost of ``fieldlens sample`` per effective sample of A_phi."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.commands import run_command, write_survey
from benchmarks.timing import (
    build_reference_task,
    format_number,
    format_table,
    measure_min_seconds,
    run_in_subprocess,
)

TABLE_HEADER = [
    "Run",
    "A_phi",
    "ESS",
    "R-hat",
    "Seconds",
    "Warm-up fraction",
    "U, ms",
    "Core time / ESS, U",
    "Peak RSS, MiB",
]
SIDES_BY_AREA_DEG2 = {100: 240, 400: 440}


def measure_reference_seconds(config_path: Path) -> float:
    """Time U on the working grid of the analysis, which has faster FFTs than the grid of the input maps."""
    from fieldlens.pipeline import load_analysis

    working_shape = load_analysis(config_path).frame.grid.shape
    return measure_min_seconds(build_reference_task(working_shape), repeat_count=25)[0]


def measure_sampling_run(label: str, config_path: Path, *options: object) -> list[str]:
    """Run ``fieldlens sample`` and return its table row. The core time excludes setup and warm-up."""
    reference_seconds_before = run_in_subprocess(measure_reference_seconds, config_path)
    result = run_command("sample", config_path, *options)
    reference_seconds_after = run_in_subprocess(measure_reference_seconds, config_path)
    reference_seconds = (reference_seconds_before + reference_seconds_after) / 2
    estimate = result.summary["parameters"]["A_phi"]
    phase_seconds = result.summary["seconds"]
    core_seconds = phase_seconds["sampling"] * result.summary["cores"]
    return [
        label,
        f"{estimate['mean']:.3f} ± {estimate['sd']:.3f}",
        format_number(estimate["ess"]),
        f"{estimate['r_hat']:.2f}",
        format_number(result.wall_seconds),
        f"{phase_seconds['warmup'] / result.wall_seconds:.0%}",
        format_number(1e3 * reference_seconds),
        format_number(core_seconds / estimate["ess"] / reference_seconds),
        format_number(result.peak_memory_mib),
    ]


def benchmark_survey(config_path: Path | None) -> str:
    """Sample the posterior of ``config_path`` (default: a simulation) to an ESS of 230."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = config_path or write_survey(Path(directory, "survey"), (256, 256))
        row = measure_sampling_run("100 deg²", config_path, "--ess", 230)
    return format_table(TABLE_HEADER, [row])


def benchmark_areas() -> str:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for area, side in SIDES_BY_AREA_DEG2.items():
            config_path = write_survey(Path(directory, str(side)), (side, side))
            rows.append(measure_sampling_run(f"{area} deg²", config_path, "--steps", 50))
    return format_table(TABLE_HEADER, rows)


def benchmark_methods(noise_level: float, gibbs_step_count: int) -> str:
    """Compare the default sampler with the Gibbs sampler of ``--method paper``.

    The Gibbs sampler runs for ``gibbs_step_count`` steps, because it can take hours to reach an ESS of 50.
    """
    stopping_options = {"auto": ("--ess", 50), "paper": ("--steps", gibbs_step_count)}
    with tempfile.TemporaryDirectory() as directory:
        config_path = write_survey(Path(directory, "survey"), (128, 128), noise_level)
        rows = [
            measure_sampling_run(f"`{method}`, {noise_level} µK′", config_path, "--method", method, *options)
            for method, options in stopping_options.items()
        ]
    return format_table(TABLE_HEADER, rows)


def benchmark_worker_scaling() -> str:
    """Time two chains on one core and on two. Two concurrent one-core jobs give the attainable speedup."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = write_survey(Path(directory, "survey"), (128, 128))

        def time_sampling(core_count: int) -> float:
            environment = {"OMP_NUM_THREADS": str(core_count)}
            result = run_command(
                "sample", config_path, "--chains", 2, "--steps", 150, environment=environment
            )
            return result.summary["seconds"]["sampling"]

        one_core_seconds = time_sampling(1)
        two_core_seconds = time_sampling(2)
        with ThreadPoolExecutor(2) as executor:
            seconds_per_concurrent_job = max(executor.map(time_sampling, [1, 1])) / 2
    return (
        f"Speedup over one worker: {one_core_seconds / two_core_seconds:.2f} with two workers, "
        f"{one_core_seconds / seconds_per_concurrent_job:.2f} with two independent jobs.\n"
    )
