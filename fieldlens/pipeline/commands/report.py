"""``fieldlens report``: a comparison of A_phi between finished runs."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from fieldlens.errors import InputError
from fieldlens.inference import nested_shift
from fieldlens.inference.mcmc.checkpointing import CHAIN_STORE_NAME
from fieldlens.inference.postprocessing.diagnostics import Estimate
from fieldlens.io import read_chain
from fieldlens.io.paths import PathLike, as_path
from fieldlens.pipeline.commands.base import Report, RunCommand, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.options import OutputDirectory, Quiet
from fieldlens.pipeline.commands.registry import load_commands
from fieldlens.pipeline.output.run_directory import RunDirectory
from fieldlens.pipeline.output.run_format import SUMMARY_FILE, read_summary
from fieldlens.pipeline.reporting.html_report import Section
from fieldlens.pipeline.reporting.quality_checks import CheckResult

MAX_RUNS = 40


def _read_run(directory: Path) -> tuple[Estimate, list[str]]:
    """Return a finished run's estimate of A_phi, and the texts of its failed quality checks."""
    if not (directory / SUMMARY_FILE).exists():
        raise InputError(f"{directory}: has no {SUMMARY_FILE}, so it is not the directory of a finished run")
    summary = read_summary(directory)
    command = load_commands().get(summary["command"])
    if command is None or not issubclass(command, RunCommand):
        raise InputError(f"{directory}: is a run of the unknown command {summary['command']!r}")
    entry = summary["parameters"].get("A_phi") if command.estimates_parameters else None
    if entry is None:
        raise InputError(f"{directory}: has no estimate of A_phi; compare runs of sample, muse and qe")
    ess = entry["ess"] if "ess" in entry else (entry["sd"] / entry["mean_error"]) ** 2
    failures = [result.text for result in command.evaluate_checks(summary) if not result.passed]
    return Estimate(entry["mean"], entry["sd"], ess or 0.0, r_hat=math.nan), failures


def _compare_estimates(baseline: Estimate, estimate: Estimate) -> Summary:
    shift = nested_shift(baseline, estimate)
    return {
        "shift": shift.value,
        "sd_ratio": estimate.sd / baseline.sd if baseline.sd else None,
        "expected_shift": shift.error if math.isfinite(shift.error) else None,
    }


def _build_sections(directories: Mapping[str, Path], rows: Mapping[str, Summary]) -> Iterator[Section]:
    from scipy.stats import gaussian_kde, norm

    from fieldlens.plotting.quadratic import plot_densities, plot_estimates

    lower_limit = min(row["mean"] - 4 * row["sd"] for row in rows.values())
    upper_limit = max(row["mean"] + 4 * row["sd"] for row in rows.values())
    amplitudes = np.linspace(lower_limit, upper_limit, 300)
    draws = {
        label: np.asarray(read_chain(directory / CHAIN_STORE_NAME)["posterior"]["A_phi"])
        for label, directory in directories.items()
        if (directory / CHAIN_STORE_NAME).exists()
    }
    densities = {}
    for label, row in rows.items():
        if row["sd"] > 0 and label in draws:
            densities[label] = gaussian_kde(draws[label].ravel())(amplitudes)
        elif row["sd"] > 0:
            densities[label] = norm.pdf(amplitudes, row["mean"], row["sd"])
    baseline_draws = draws.get(next(iter(rows)))
    caption = "A kernel density estimate for each MCMC run, and a Gaussian for each other run (Figure 12)."
    yield Section("Posteriors", caption, plot_densities(amplitudes, densities, baseline_draws))
    caption = "Means and standard deviations. The band is that of the first run (Figure 13)."
    estimates = {label: (row["mean"], row["sd"]) for label, row in rows.items()}
    yield Section("Estimates", caption, plot_estimates(estimates))


def _format_row(label: str, row: Summary) -> str:
    line = f"{label}: A_phi = {row['mean']:.3f} +- {row['sd']:.3f}"
    if row.get("sd_ratio") and row.get("expected_shift"):
        line += f", an error {row['sd_ratio']:.2f} times the baseline's and a shift of {row['shift']:+.3f}"
        line += f" (+- {row['expected_shift']:.3f} if the analyses are nested)"
    return line


def _list_comparable_rows(rows: Mapping[str, Summary]) -> list[tuple[str, Summary]]:
    """List the rows in order, which determines the baseline. Failed checks are counted, as wording varies."""
    return [(label, row | {"faults": len(row["faults"])}) for label, row in rows.items()]


class ReportCommand(RunCommand):
    """Compare A_phi between runs of sample, muse and qe."""

    name = "report"

    def __init__(self, runs: Sequence[PathLike]) -> None:
        super().__init__()
        if not 1 <= len(runs) <= MAX_RUNS:
            raise InputError(f"runs must have from 1 to {MAX_RUNS} directories; got {len(runs)}")
        paths = [as_path(run).absolute() for run in runs]
        common_parent = os.path.commonpath([path.parent for path in paths])
        self._directories = {str(path.relative_to(common_parent)): path for path in paths}
        self._rows: dict[str, Summary] = {}
        baseline = None
        for label, path in self._directories.items():
            estimate, failures = _read_run(path)
            self._rows[label] = {"mean": estimate.mean, "sd": estimate.sd, "faults": failures}
            if baseline is None:
                baseline = estimate
            else:
                self._rows[label] |= _compare_estimates(baseline, estimate)

    def build_settings(self) -> dict[str, Any]:
        return {}

    def is_complete(self, summary: Summary) -> bool:
        return _list_comparable_rows(summary["runs"]) == _list_comparable_rows(self._rows)

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        report = Report("Comparison", _build_sections(self._directories, self._rows), labels=list(self._rows))
        return RunOutput({"runs": self._rows}, report)

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        return [_format_row(label, row) for label, row in summary["runs"].items()]

    @classmethod
    def evaluate_checks(cls, summary: Summary) -> list[CheckResult]:
        return [
            CheckResult(False, f"{label}: {failure}")
            for label, row in summary["runs"].items()
            for failure in row["faults"]
        ]

    @classmethod
    def run_cli(
        cls,
        runs: Annotated[list[str], Parameter(help="The output directories of the runs, the baseline first.")],
        /,
        *,
        out: OutputDirectory,
        quiet: Quiet = False,
    ) -> Iterator[str]:
        yield from cls.format_result(run_report(runs, out))


def run_report(runs: Sequence[PathLike], out: PathLike) -> RunResult:
    """Compare the A_phi of each run with that of the first, as ``fieldlens report`` does.

    Args:
        runs: The output directories of 1 to 40 finished runs of ``sample``, ``muse`` or ``qe``.
        out: The output directory. An earlier report there is replaced if any run has changed.

    Returns:
        The directory and the summary, whose ``runs`` has one entry per run.

    Raises:
        InputError: If a run is unfinished or has no estimate of A_phi, or ``out`` contains another command's
            run.
    """
    return ReportCommand(runs).execute(out)
