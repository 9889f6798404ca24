"""``fieldlens validate``: a coverage test of an analysis on many simulations."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from fieldlens.argument_checks import require_number_or_none
from fieldlens.backends import NO_PLANS, use_plans
from fieldlens.errors import InputError
from fieldlens.inference import Calibration
from fieldlens.inference.mcmc.settings import validate_sample_arguments
from fieldlens.inference.postprocessing.validation_statistics import (
    ValidationStatistics,
    compute_mean_pull_pte,
)
from fieldlens.io.paths import PathLike, as_path
from fieldlens.pipeline.commands.base import Report, RunCommand, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.options import (
    ConfigPath,
    ExecutionFlags,
    ExecutionOptions,
    OutputDirectory,
    expand_fields,
)
from fieldlens.pipeline.commands.sample import SampleOptions
from fieldlens.pipeline.commands.validation_cases import (
    CaseResult,
    CaseSampler,
    ExternalCases,
    SimulatedCases,
    ValidationCases,
)
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.output.json_store import JsonStore
from fieldlens.pipeline.output.run_directory import SIMULATIONS_DIRECTORY, RunDirectory
from fieldlens.pipeline.reporting.formatting import format_pte, format_with_error
from fieldlens.pipeline.reporting.html_report import Section
from fieldlens.pipeline.reporting.quality_checks import CheckResult, build_check_result
from fieldlens.runtime.task_runner import open_task_runner

DEFAULT_SIMULATIONS = 20
MAX_SIMULATIONS = 10_000
DEFAULT_ESS = 20


@dataclass(frozen=True)
class ValidateOptions:
    """The options of ``fieldlens validate`` that select the surveys.

    Attributes:
        simulations: The number of surveys to analyse.
        real_noise: Add the configuration's own noise maps, in place of draws from their covariance.
        surveys: Analyse the external surveys in this directory, each in a subdirectory with a truth.json.
    """

    simulations: Annotated[
        int | None, Parameter(show_default=f"{DEFAULT_SIMULATIONS}, or all of --surveys")
    ] = None
    real_noise: bool = False
    surveys: Annotated[PathLike | None, Parameter(metavar="DIR")] = None


@dataclass(frozen=True)
class _ValidateSampleOptions(SampleOptions):
    """The options of ``fieldlens sample``, with the defaults of ``validate``.

    Attributes:
        chains: The number of MCMC chains per survey. By default one on the CPU, and a batch on a GPU.
        seed: The random seed of the simulations and the chains.
    """

    ess: Annotated[int | None, Parameter(show_default=str(DEFAULT_ESS))] = None


def _compute_statistics(results: Sequence[CaseResult]) -> ValidationStatistics:
    shared_names = [
        name for name in results[0]["truth"] if all(name in result["truth"] for result in results)
    ]
    coverage_tests = {
        name: Calibration(
            [result["draws"][name] for result in results], [result["truth"][name] for result in results]
        )
        for name in shared_names
    }
    return ValidationStatistics(coverage_tests, [result["chi_squared_pull"] for result in results])


def _summarize_coverage(test: Calibration) -> Summary:
    pull_scatter = test.pulls.std(ddof=1)
    bias, bias_error = test.product
    return {
        "mean_pull": test.pulls.mean(),
        "mean_pull_error": pull_scatter / math.sqrt(len(test.pulls)),
        "pull_scatter": pull_scatter,
        "bias": bias,
        "bias_error": bias_error,
        "unbiased": test.is_unbiased,
        "covers": test.has_expected_scatter,
        "pulls": test.pulls.tolist(),
        "ranks": test.ranks.tolist(),
        "ess": test.ess.tolist(),
    }


def _summarize_statistics(statistics: ValidationStatistics) -> Summary:
    return {
        "simulations": statistics.simulation_count,
        "parameters": {name: _summarize_coverage(test) for name, test in statistics.coverage_tests.items()},
        "converged": statistics.short_chain_count == 0,
        "short_chains": statistics.short_chain_count,
        "chi_squared": {
            "mean_pull": statistics.mean_chi_squared_pull,
            "pte": compute_mean_pull_pte(statistics.mean_chi_squared_pull, statistics.simulation_count),
            "in_band": statistics.is_chi_squared_within_tolerance,
        },
        "passed": statistics.passed,
    }


def _build_sections(coverage_tests: Mapping[str, Calibration]) -> Iterator[Section]:
    from fieldlens.plotting.coverage import plot_posterior_products, plot_pulls, plot_ranks

    log_densities = {}
    for name, test in coverage_tests.items():
        offsets = np.linspace(-1, 1, 600) * (abs(test.offsets) + 2 * test.widths).max()
        log_densities[name] = (offsets, test.compute_log_densities(offsets))
    caption = (
        "One posterior per simulation. Their product, in black, should cover the true value (Figure 10)."
    )
    yield Section("Product of the posteriors", caption, plot_posterior_products(log_densities))
    caption = "Each posterior mean minus its true value, in standard deviations. They should follow the line."
    yield Section("Pulls", caption, plot_pulls({name: test.pulls for name, test in coverage_tests.items()}))
    caption = "The fraction of each posterior below its true value. The distribution should stay in the band."
    yield Section("Ranks", caption, plot_ranks({name: test.ranks for name, test in coverage_tests.items()}))


class ValidateCommand(RunCommand):
    """Analyse many simulations, and check that the true parameter values are recovered."""

    name = "validate"

    def __init__(
        self,
        config: PathLike,
        options: ValidateOptions,
        sample_options: SampleOptions,
        execution: ExecutionOptions,
    ) -> None:
        super().__init__(execution)
        require_number_or_none("simulations", options.simulations, 2, MAX_SIMULATIONS)
        validate_sample_arguments(**asdict(sample_options))
        if options.real_noise and options.surveys:
            raise InputError(
                "--real-noise and --surveys are mutually exclusive: external surveys include noise"
            )
        if sample_options.ess is None and sample_options.steps is None:
            sample_options = replace(sample_options, ess=DEFAULT_ESS)
        self._sampler = CaseSampler(replace(sample_options, thin=None), self.backend)
        self._config_file = ConfigFile.read(config)
        if not self._config_file.config.sampled_parameters:
            raise InputError(
                f"{self._config_file.path}: samples no parameter, so there is nothing to validate"
            )
        self._cases = self._build_cases(options)

    def _build_cases(self, options: ValidateOptions) -> ValidationCases:
        if options.surveys:
            return ExternalCases(
                self._config_file, self._sampler, as_path(options.surveys), options.simulations
            )
        count = options.simulations or DEFAULT_SIMULATIONS
        return SimulatedCases(self._config_file, self._sampler, count, options.real_noise)

    def build_settings(self) -> dict[str, Any]:
        return {"backend": self.backend, **asdict(self._sampler.options), **self._cases.fingerprint}

    def is_complete(self, summary: Summary) -> bool:
        return summary["cases"] == self._cases.labels

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        store = JsonStore(directory.path / SIMULATIONS_DIRECTORY)
        with open_task_runner(
            "simulations",
            task_count=len(self._cases),
            store=store,
            workers=self.execution.workers,
            max_workers=sum(name not in store for name in self._cases),
            backend=self.backend,
            show_progress=self.execution.progress,
        ) as runner:
            results = dict(runner.run_tasks(self._cases.task, self._cases))
        statistics = _compute_statistics([results[name] for name in self._cases])
        summary = _summarize_statistics(statistics) | {"cases": self._cases.labels}
        sections = _build_sections(statistics.coverage_tests)
        report = Report("Validation", sections, self._config_file, {"simulations": len(results)})
        return RunOutput(summary, report, runner.workers.core_count)

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        return [
            f"{name}: mean pull {entry['mean_pull']:+.2f} +- {entry['mean_pull_error']:.2f}, "
            f"scatter {entry['pull_scatter']:.2f}, "
            f"bias {format_with_error(entry['bias'], entry['bias_error'])}"
            for name, entry in summary["parameters"].items()
        ]

    @classmethod
    def evaluate_checks(cls, summary: Summary) -> list[CheckResult]:
        count = summary["simulations"]
        if summary["short_chains"]:
            text = f"{summary['short_chains']} of {count} simulations have too low an ESS to be tested"
            return [CheckResult(False, f"{text}: raise --ess or --steps.")]
        parameters = summary["parameters"]
        biased_names = ", ".join(name for name, entry in parameters.items() if not entry["unbiased"])
        miscovered_names = ", ".join(name for name, entry in parameters.items() if not entry["covers"])
        mean_pull = summary["chi_squared"]["mean_pull"]
        pte = format_pte(compute_mean_pull_pte(mean_pull, count))  # the summaries of release 0.1.0 have none
        return [
            CheckResult(True, f"The MCMC chains of all {count} simulations are long enough."),
            build_check_result(
                not biased_names,
                "The analysis is {}.",
                if_passed="unbiased in every parameter",
                if_failed=f"BIASED in {biased_names}",
            ),
            build_check_result(
                not miscovered_names,
                "The error bars {}.",
                if_passed="match the scatter",
                if_failed=f"do NOT match the scatter of {miscovered_names}",
            ),
            build_check_result(
                summary["chi_squared"]["in_band"],
                f"The model {{}} the simulations: on average chi-squared is {mean_pull:+.2f} "
                f"standard deviations from its expectation ({pte}).",
                if_passed="fits",
                if_failed="does NOT fit",
            ),
        ]

    @classmethod
    def run_cli(
        cls,
        config: ConfigPath,
        /,
        *,
        out: OutputDirectory,
        options: Annotated[ValidateOptions, expand_fields()] = ValidateOptions(),
        sample_options: Annotated[
            _ValidateSampleOptions, expand_fields(exclude=("thin",))
        ] = _ValidateSampleOptions(),
        flags: Annotated[ExecutionFlags, expand_fields(exclude=("no_check",))] = ExecutionFlags(),
    ) -> Iterator[str]:
        with flags.open_execution() as execution:
            if execution is not None:
                yield from cls.format_result(run_validate(config, out, options, sample_options, execution))


@use_plans(NO_PLANS)  # so that a simulation does not depend on which call of the command computed it
def run_validate(
    config: PathLike,
    out: PathLike,
    options: ValidateOptions = ValidateOptions(),
    sample_options: SampleOptions = SampleOptions(),
    execution: ExecutionOptions = ExecutionOptions(),
) -> RunResult:
    """Sample many surveys and compare the posteriors with the true values, as ``fieldlens validate`` does.

    Args:
        config: The path of the configuration file.
        out: The output directory. Results that are stored there are reused, and corrupt ones are recomputed.
        options: The number and the source of the surveys.
        sample_options: The sampler of each survey; ``thin`` is ignored. With neither ``ess`` nor ``steps``,
            the target ESS is 20.
        execution: The backend, the workers, and whether to show progress bars.

    Returns:
        The directory and the summary, whose ``passed`` states whether every test passed.

    Raises:
        InputError: If an option or input is invalid, no parameter is sampled, or ``out`` contains another
            run.
    """
    return ValidateCommand(config, options, sample_options, execution).execute(out)
