"""The overhead of the expression graph, of dispatch and of checkpointing, at 256 x 256."""

import cProfile
import pstats
import tempfile
from typing import Any
from unittest import mock

import fieldlens as fl
from benchmarks.problems import build_mixed_gradient_task, build_survey_mask, simulate_posterior
from benchmarks.timing import Task, format_table, measure_min_seconds, measure_seconds
from fieldlens.inference.mcmc.chain_runner import ChainRunner
from fieldlens.inference.mcmc.checkpointing import RunStorage

GRID = fl.Grid(256, 3.0)
# A function counts as graph or dispatch overhead if the path of its source file contains one of these.
GRAPH_PATH_SUBSTRINGS = (
    "fieldlens/expressions/",
    "fieldlens/operators/application",
    "fieldlens/operators/base",
    "multipledispatch",
)


def build_explicit_posterior(data: fl.Field) -> fl.Posterior:
    """Build Eq. 8 of Millea et al. 2021 from operators, as notebooks/posterior.ipynb does."""
    spectra = fl.fiducial_spectra()
    A_phi = fl.Parameter("A_phi", 1.0, fl.Uniform(0, 3))
    f = fl.Latent("f", GRID, 2)
    phi = fl.Latent("phi", GRID)
    C_phi = fl.covariance(GRID, PP=spectra["PP"])
    B = fl.fourier_filter(GRID, fl.gaussian_beam(1.2))
    V = fl.fourier_filter(GRID, lambda ell: (ell > 100) & (ell < 2000))
    M_f = fl.fourier_filter(GRID, lambda ell: (ell > 300) & (ell < 3000))
    M_p = fl.Diagonal(build_survey_mask(GRID))
    signal = M_f @ M_p @ B @ fl.LenseFlow(phi) @ f
    return fl.Posterior(
        fl.Normal(f, cov=fl.covariance(GRID, EE=spectra["EE"], BB=spectra["BB"])),
        fl.Normal(phi, cov=C_phi + (A_phi - 1) * V @ C_phi),
        fl.Normal(fl.Observed("d", data), mean=signal, cov=fl.pixel_variance(5.8, GRID)),
    )


def measure_graph_time_fraction(evaluate_gradient: Task) -> float:
    """Return the fraction of profiled self time in graph and dispatch code, which the profiler inflates."""
    with cProfile.Profile() as profile:
        for _ in range(20):
            evaluate_gradient()
    total_seconds = 0.0
    graph_seconds = 0.0
    function_statistics = pstats.Stats(profile).stats  # type: ignore[attr-defined]
    for (source_path, _, _), (_, _, self_seconds, _, _) in function_statistics.items():
        total_seconds += self_seconds
        if any(substring in source_path for substring in GRAPH_PATH_SUBSTRINGS):
            graph_seconds += self_seconds
    return graph_seconds / total_seconds


def measure_total_memory_mib() -> float:
    """Return the summed RSS of this process and its worker processes."""
    import psutil

    parent = psutil.Process()
    return sum(process.memory_info().rss for process in [parent, *parent.children(recursive=True)]) / 2**20


def measure_checkpoint_overhead(posterior: fl.Posterior) -> tuple[float, float]:
    """Return the fraction of an MCMC run's time spent on checkpoints, and its RSS growth in MiB."""
    original_save = RunStorage.save
    save_seconds = []
    memory_samples_mib = []

    def save_and_measure(storage: RunStorage, runner: ChainRunner, *arguments: Any) -> None:
        save_seconds.append(measure_seconds(lambda: original_save(storage, runner, *arguments)))
        if min(runner.draw_counts) > 10:
            memory_samples_mib.append(measure_total_memory_mib())

    def run_mcmc() -> None:
        with tempfile.TemporaryDirectory() as output_directory:
            fl.sample(posterior, chains=2, steps=120, seed=1, out=output_directory, progress=False)

    with mock.patch.object(RunStorage, "save", save_and_measure):
        run_seconds = measure_seconds(run_mcmc)
    # The last sample is excluded, because it is taken after sampling has ended.
    memory_growth_mib = memory_samples_mib[-2] - memory_samples_mib[0]
    return sum(save_seconds) / run_seconds, memory_growth_mib


def benchmark_overheads() -> str:
    posterior, simulation = simulate_posterior(GRID, 10)
    with fl.using_threads(1):
        survey_task = build_mixed_gradient_task(posterior, 10)
        explicit_task = build_mixed_gradient_task(build_explicit_posterior(simulation["d"]), 10)
        survey_seconds, explicit_seconds = measure_min_seconds(survey_task, explicit_task, repeat_count=20)
        graph_fraction = measure_graph_time_fraction(survey_task)
    checkpoint_fraction, memory_growth_mib = measure_checkpoint_overhead(posterior)
    rows = [
        ["Gradient time, explicit Eq. 8 / `Survey.posterior`", f"{explicit_seconds / survey_seconds:.2f}"],
        ["Fraction of gradient time in the expression graph", f"{graph_fraction:.1%}"],
        ["Fraction of MCMC run time in checkpoints", f"{checkpoint_fraction:.1%}"],
        ["RSS growth of all processes over 100 draws, MiB", f"{memory_growth_mib:.0f}"],
    ]
    return format_table(["", "Measured"], rows)
