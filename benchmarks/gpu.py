"""Test and benchmark the CUDA backend, and write one results file: ``python -m benchmarks.gpu``.

Requires only NumPy, SciPy, numba, CuPy, multipledispatch, xarray, tqdm, pytest and hypothesis.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fieldlens as fl
from benchmarks.problems import build_mixed_gradient_task, simulate_posterior
from benchmarks.timing import Task, format_table, measure_min_seconds
from fieldlens.inference.mcmc.adaptive_hmc import AdaptiveHmcSampler

TEST_TIMEOUT_SECONDS = 240
MAX_SAMPLING_SECONDS = 180
TOTAL_TIME_BUDGET_SECONDS = 450


def run_tests(use_gpu: bool) -> tuple[bool, str]:
    """Run the CUDA tests. Return whether they passed, and a log that lists the failed and skipped tests."""
    command = [sys.executable, "-m", "pytest", "-m", "cuda and not long"]
    command += ["-q", "-rfEs", "--tb=short", "--skip-missing-packages"]
    if use_gpu:
        command.append("--gpu")
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=TEST_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        partial_log = (error.stdout or b"").decode()
        return False, f"{partial_log}\nTimed out after {TEST_TIMEOUT_SECONDS} s."
    return process.returncode == 0, process.stdout + process.stderr


def measure_seconds_per_chain(grid: fl.Grid, chain_batch_shape: tuple[int, ...]) -> dict[str, float]:
    """Return the time of each operation on a batch of chains, divided by the batch size."""
    posterior, simulation = simulate_posterior(grid, 0)
    batch_of_ones = np.ones(chain_batch_shape)
    lensing = fl.LenseFlow(simulation["phi"] * batch_of_ones)
    f = simulation["f"].to(fl.QUMap) * batch_of_ones
    tasks: dict[str, Task] = {
        "Lensing": lambda: lensing @ f,
        "Adjoint lensing": lambda: lensing.H @ f,
        "Mixed gradient": build_mixed_gradient_task(posterior, 0, chain_batch_shape),
    }
    synchronization_array = grid.device.xp.zeros(1)  # copying it to the host blocks until the stream is idle
    seconds = measure_min_seconds(
        *tasks.values(), repeat_count=5, synchronize=lambda: grid.device.to_host(synchronization_array)
    )
    return dict(zip(tasks, seconds / batch_of_ones.size, strict=True))


def benchmark_operations(side: int, chain_count: int) -> str:
    with fl.using_threads(1):
        cpu_results = measure_seconds_per_chain(fl.Grid(side, 3.0, backend="cpu"), ())
        gpu_results = measure_seconds_per_chain(fl.Grid(side, 3.0, backend="cuda"), (chain_count,))
    rows = []
    for label, cpu_seconds in cpu_results.items():
        gpu_seconds = gpu_results[label]
        speedup = cpu_seconds / gpu_seconds
        rows.append([label, f"{1e3 * cpu_seconds:.3g}", f"{1e3 * gpu_seconds:.3g}", f"{speedup:.3g}"])
    return format_table(["Time per chain", "One CPU core, ms", "GPU, ms", "Speedup"], rows)


def benchmark_sampling(side: int, chain_count: int, max_seconds: float) -> str:
    """Run MCMC on a batch of chains for ``max_seconds``, and report the mean, scatter and ESS of A_phi."""
    start_time = time.monotonic()
    posterior, _ = simulate_posterior(fl.Grid(side, 3.0, backend="cuda"), 0)
    sampler = AdaptiveHmcSampler(posterior, chain_batch_shape=(chain_count,))
    state = sampler.initialize_state(np.random.default_rng(0))
    draws = []
    while time.monotonic() < start_time + max_seconds:
        state, (point, _) = sampler.run_iteration(state)
        if state.iteration_count == sampler.warmup:
            (state,) = sampler.pool_tuning([state])
        elif state.iteration_count > sampler.warmup:
            draws.append(sampler.target.device.to_host(point.values["A_phi"]))
    elapsed_seconds = time.monotonic() - start_time
    run_summary = f"{state.iteration_count} iterations in {elapsed_seconds:.0f} s ({sampler.warmup} warm-up)"
    if len(draws) < 2:
        return f"{run_summary}: the ESS requires at least 2 draws per chain; got {len(draws)}.\n"
    # The ESS is estimated from the variance of the chain means, because ArviZ may not be installed.
    ess = chain_count * np.var(draws, ddof=1) / np.mean(draws, axis=0).var(ddof=1)
    return f"{run_summary}: A_phi = {np.mean(draws):.3f} +- {np.std(draws):.3f}, ESS = {ess:.0f}.\n"


def count_gradient_operations(side: int, chain_count: int) -> str:
    """Report the array operations of one gradient on the fake CuPy, and the bytes they read and write."""
    posterior, _ = simulate_posterior(fl.Grid(side, 3.0, backend="cuda"), 0)
    evaluate_gradient = build_mixed_gradient_task(posterior, 0, (chain_count,))
    for _ in range(2):  # the second call captures the CUDA graph
        evaluate_gradient()
    with fl.count_operations() as counts:
        evaluate_gradient()
    megabytes_per_chain = counts["bytes"] / chain_count / 1e6
    return (
        f"One gradient: {counts['launch']} kernel launches, "
        f"{megabytes_per_chain:.0f} MB of memory traffic per chain.\n"
    )


def install_fake_cupy() -> None:
    import pytest

    from tests.devices import fake_cupy

    fake_cupy.install(pytest.MonkeyPatch())


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="path of the results file")
    parser.add_argument("--side", type=int, default=260, help="side length of the grid in pixels")
    parser.add_argument("--chains", type=int, default=32, help="number of chains in the batch")
    parser.add_argument(
        "--stand-in",
        action="store_true",
        dest="use_fake_cupy",
        help="use the fake CuPy instead of a GPU, and count operations instead of timing them",
    )
    return parser


def main() -> int:
    parser = build_parser()
    args = parser.parse_args()
    deadline = time.monotonic() + TOTAL_TIME_BUDGET_SECONDS
    if args.use_fake_cupy:
        install_fake_cupy()
    try:
        cuda_runtime = fl.Grid(2, 1.0, backend="cuda").device.xp.cuda.runtime
    except fl.InputError as error:
        parser.exit(2, f"{error}\n")
    device_name = "fake CuPy" if args.use_fake_cupy else cuda_runtime.getDeviceProperties(0)["name"].decode()
    tests_passed, test_log = run_tests(use_gpu=not args.use_fake_cupy)

    def generate_sections() -> Iterator[str]:
        yield f"# fieldlens {fl.__version__} on {device_name}\n"
        yield f"## Tests {'passed' if tests_passed else 'FAILED'}\n\n```\n{test_log}\n```\n"
        yield f"## {args.chains} chains at {args.side} x {args.side}, float32\n"
        if args.use_fake_cupy:
            yield count_gradient_operations(args.side, args.chains)
        else:
            yield benchmark_operations(args.side, args.chains)
            sampling_seconds = min(MAX_SAMPLING_SECONDS, deadline - time.monotonic())
            yield benchmark_sampling(args.side, args.chains, sampling_seconds)

    with args.out.open("w") as results_file:
        # Each section is flushed, so that a failure in a later section does not discard it.
        for section in generate_sections():
            print(section, file=results_file, flush=True)
            print(section, flush=True)
    return 0 if tests_passed else 1


if __name__ == "__main__":
    sys.exit(main())
