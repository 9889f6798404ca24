"""The base classes of commands, and the run sequence that they share.

``Command`` is anything on the command line. ``RunCommand`` writes a resumable run directory, and
``EstimatorCommand`` does so for the maps of a configuration.
"""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

from fieldlens.backends import NO_PLANS, get_backend, use_plans
from fieldlens.errors import InputError, prefix_errors_with
from fieldlens.io.paths import PathLike
from fieldlens.pipeline.commands.options import (
    ConfigPath,
    ExecutionFlags,
    ExecutionOptions,
    OutputDirectory,
    expand_fields,
)
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.loading.analysis import Analysis, build_analysis
from fieldlens.pipeline.loading.memory_estimate import require_memory
from fieldlens.pipeline.loading.preflight import assess_inputs
from fieldlens.pipeline.loading.survey_loader import parse_additional_map_paths, read_inputs
from fieldlens.pipeline.output.run_directory import REPORT_FILE, RunDirectory
from fieldlens.pipeline.output.run_format import SUMMARY_FILE
from fieldlens.pipeline.reporting.html_report import Section, render_report
from fieldlens.pipeline.reporting.quality_checks import CheckResult
from fieldlens.runtime import CheckpointWarning
from fieldlens.version import __version__

type Summary = dict[str, Any]

_DEFAULT_LEGEND = (
    "Digits in parentheses are the Monte Carlo error of the last digits. "
    "Figure numbers refer to Millea et al. 2021."
)
_MAX_LISTED_FILES = 3


class RunResult(NamedTuple):
    """The result of a ``run_*`` function.

    Attributes:
        directory: The output directory.
        summary: The content of its ``summary.json``.
        was_cached: Whether the run had already finished, so that nothing was computed or written.
    """

    directory: Path
    summary: Summary
    was_cached: bool


@dataclass(frozen=True)
class Report:
    """The content of ``report.html``, besides the command's quality checks and estimates.

    Attributes:
        title: The heading of the page.
        sections: The figures, in order.
        config_file: The configuration, whose settings are listed in a table.
        run_details: Rows for the table that has the run's time and cores.
        tables: Additional tables, by heading.
        legend: A note on the notation.
        shows_estimates: Whether to list the lines of ``format_estimates``.
        labels: The user's paths or names that start a line before a colon, and must not be typeset.
    """

    title: str
    sections: Iterable[Section]
    config_file: ConfigFile | None = None
    run_details: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    legend: str = _DEFAULT_LEGEND
    shows_estimates: bool = True
    labels: Collection[str] = ()


@dataclass(frozen=True)
class RunOutput:
    """What a command computed.

    Attributes:
        summary: The command's entries of ``summary.json``. They take precedence over the shared ones.
        report: The content of the report, or None to write none.
        core_count: The number of cores that the computation used.
        stage_seconds: The wall-clock time by stage, if the command measures it across resumptions.
    """

    summary: Summary
    report: Report | None = None
    core_count: int = 1
    stage_seconds: Mapping[str, float] | None = None


class Command:
    """A command of ``fieldlens``. The docstring of a subclass is its help.

    Attributes:
        name: The words after ``fieldlens``, such as ``"map"`` or ``"neural train"``.
        run_cli: A class method that takes the command-line arguments and yields the terminal lines. The
            command line is derived from its signature.
    """

    name: ClassVar[str]
    run_cli: ClassVar[Callable[..., Iterator[str]]]

    @classmethod
    def get_cli_function(cls) -> Callable[..., Iterator[str]]:
        """Return ``run_cli``, or a function that a subclass generates in its place."""
        return cls.run_cli


class RunCommand(Command, ABC):
    """A command that writes a run directory, and resumes or extends the run that it finds there.

    The constructor validates the options and reads the inputs, and writes nothing. ``execute`` then calls the
    other methods.

    Attributes:
        stage_name: The key of the computation in the summary's ``seconds``, beside ``setup``. With None,
            there is only a ``total``.
        estimates_parameters: Whether the summary's ``parameters`` has a mean and an error for each parameter.
        inherited_settings: The settings for which None means the value of the stored run.
        result_names: The files that the command writes, beyond those that ``RunDirectory`` reserves.
    """

    stage_name: ClassVar[str | None] = None
    estimates_parameters: ClassVar[bool] = False
    inherited_settings: ClassVar[tuple[str, ...]] = ()
    result_names: Collection[str] = ()

    def __init__(self, execution: ExecutionOptions = ExecutionOptions()) -> None:
        self._start_time = time.perf_counter()
        self.execution = execution
        self.backend = get_backend(execution.backend).name

    @property
    def elapsed_seconds(self) -> float:
        """The wall-clock time since the command was constructed."""
        return time.perf_counter() - self._start_time

    @abstractmethod
    def build_settings(self) -> dict[str, Any]:
        """Return the fingerprint: the settings that must be equal for a stored run to be resumed."""

    def run_preflight_checks(self) -> None:
        """Raise ``InputError`` if the run should not start. Skipped if a finished run is stored."""

    def is_complete(self, summary: Summary) -> bool:
        """Return whether a finished run with this summary needs no extension, such as more simulations."""
        return True

    @abstractmethod
    def compute_results(self, directory: RunDirectory) -> RunOutput:
        """Run the computation, and write every result into the locked directory except report and summary."""

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        """Return the lines that state the results, for the terminal and the report."""
        return []

    @classmethod
    def evaluate_checks(cls, summary: Summary) -> list[CheckResult]:
        """Return the quality checks, for the terminal and the report."""
        return []

    def execute(self, out: PathLike) -> RunResult:
        """Compute the run in ``out``, unless it is already complete there.

        If a result has been deleted, it is computed again from the checkpoints and simulations that remain.
        """
        settings = {"command": self.name, **self.build_settings()}
        directory = RunDirectory(out, settings, self.result_names, self.inherited_settings)
        stored_summary = directory.read_finished_summary()
        if stored_summary is None:
            self.run_preflight_checks()
        elif self.is_complete(stored_summary):
            missing_names = directory.find_missing_results()
            if not missing_names:
                return RunResult(directory.path, stored_summary, was_cached=True)
            _warn_of_missing_results(directory.path, missing_names)
        with directory.acquire_lock():
            summary = self._write_results(directory)
        return RunResult(directory.path, summary, was_cached=False)

    def _write_results(self, directory: RunDirectory) -> Summary:
        setup_seconds = self.elapsed_seconds
        output = self.compute_results(directory)
        if output.stage_seconds is not None:
            seconds = dict(output.stage_seconds)
        elif self.stage_name is not None:
            seconds = {"setup": setup_seconds, self.stage_name: self.elapsed_seconds - setup_seconds}
        else:
            seconds = {"total": self.elapsed_seconds}
        summary = {
            "command": self.name,
            "seconds": seconds,
            "cores": output.core_count,
            "backend": self.backend,
            **output.summary,
            "fieldlens": __version__,
        }
        if output.report is not None:
            cost = {"seconds": round(sum(seconds.values())), "cores": output.core_count}
            directory.write_text(REPORT_FILE, self._render_report(output.report, summary, cost))
        directory.write_json(SUMMARY_FILE, summary)  # last, since it marks the run as finished
        return summary

    def _render_report(self, report: Report, summary: Summary, cost: Mapping[str, int]) -> str:
        tables = {**report.tables, "Run": {**report.run_details, **cost}}
        source = ""
        if report.config_file is not None:
            settings = report.config_file.config.get_settings()
            parameter_values = settings.pop("values", {})
            tables = {"Settings": settings | parameter_values, **tables}
            source = report.config_file.path.name
        return render_report(
            report.title,
            report.sections,
            tables,
            check_results=self.evaluate_checks(summary),
            estimates=self.format_estimates(summary) if report.shows_estimates else [],
            source=source,
            legend=report.legend,
            labels=report.labels,
        )

    @classmethod
    def format_result(cls, result: RunResult) -> Iterator[str]:
        """Yield the terminal lines of a finished run."""
        if result.was_cached:
            yield "This run has already finished; nothing was changed."
        yield from cls.format_estimates(result.summary)
        yield from (check.text for check in cls.evaluate_checks(result.summary))
        report_path = result.directory / REPORT_FILE
        if report_path.exists():
            yield f"Open {report_path}"


def _warn_of_missing_results(directory: Path, missing_names: Sequence[str]) -> None:
    listed_names = ", ".join(missing_names[:_MAX_LISTED_FILES])
    if len(missing_names) > _MAX_LISTED_FILES:
        listed_names += f" and {len(missing_names) - _MAX_LISTED_FILES} more files"
    message = f"{directory}: lacks {listed_names}, so the results are written again"
    warnings.warn(message, CheckpointWarning, stacklevel=3)


class EstimatorCommand[Options](RunCommand):
    """A command of the form ``fieldlens NAME analysis.toml --out DIR [OPTIONS]``.

    The constructor reads the configuration and its maps, and compares the maps with the model. A subclass's
    constructor must accept ``(config, options, execution)``.

    Args:
        config: The path of the configuration file.
        options: An instance of ``options_class``.
        execution: Where and how the run executes.
        additional_maps: FITS files to analyse with the same mask and model.
        is_marginalized: Whether the estimator marginalizes the instrument's parameters or fixes them.

    Attributes:
        options_class: The dataclass whose fields are the command's own flags.
    """

    options_class: ClassVar[type[Any]]
    estimates_parameters = True

    def __init__(
        self,
        config: PathLike,
        options: Options,
        execution: ExecutionOptions,
        *,
        additional_maps: Sequence[PathLike] = (),
        is_marginalized: bool = True,
    ) -> None:
        super().__init__(execution)
        self.options = options
        self.additional_map_paths = parse_additional_map_paths(additional_maps)
        self.config_file = ConfigFile.read(config)
        with use_plans(NO_PLANS):  # so that a resumed run has the same data, bit for bit
            self.inputs = read_inputs(self.config_file, self.additional_map_paths)
        self.assessment = assess_inputs(
            self.config_file, self.inputs, self.additional_map_paths, is_marginalized=is_marginalized
        )

    @property
    def task_count(self) -> int:
        """The number of tasks that can run at once, for the estimate of the memory."""
        return 1

    def build_analysis(self, *, windows: bool = False) -> Analysis:
        """Fill the noise and build the posterior, with the parameters of window functions if ``windows``."""
        return build_analysis(self.config_file, self.inputs, self.assessment, self.backend, windows=windows)

    def run_preflight_checks(self) -> None:
        """Require enough memory and no fatal mismatch between maps and model. Warn of other mismatches."""
        survey = self.inputs.survey
        config_path = self.config_file.path
        if self.backend == "cpu" and self.execution.workers is None:
            with prefix_errors_with(config_path):
                require_memory(survey.sky_grid, survey.signal_prior.space.component_count, self.task_count)
        if not self.execution.check:
            return
        for mismatch in self.assessment.mismatches:
            if mismatch.is_fatal:
                raise InputError(f"{config_path}: {mismatch.text}. To run regardless, add --no-check")
            warnings.warn(f"{config_path}: {mismatch.text}", stacklevel=2)

    @classmethod
    def get_cli_function(cls) -> Callable[..., Iterator[str]]:
        default_options = cls.options_class()

        def run_cli(
            config: ConfigPath,
            /,
            *,
            out: OutputDirectory,
            options: Annotated[cls.options_class, expand_fields()] = default_options,  # type: ignore[name-defined]
            flags: Annotated[ExecutionFlags, expand_fields()] = ExecutionFlags(),
        ) -> Iterator[str]:
            with flags.open_execution() as execution:
                if execution is not None:
                    yield from cls.format_result(cls(config, options, execution).execute(out))

        return run_cli
