"""``fieldlens demo``: a small simulated survey, written as a user's input files and then sampled."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fieldlens.inference.mcmc.settings import validate_sample_arguments
from fieldlens.io import read_map
from fieldlens.io.paths import PathLike
from fieldlens.pipeline.commands.base import RunCommand, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.options import (
    ExecutionFlags,
    ExecutionOptions,
    OutputDirectory,
    expand_fields,
)
from fieldlens.pipeline.commands.sample import (
    SampleCommand,
    SampleOptions,
    build_sampler_settings,
    has_requested_length,
    sample_analysis,
)
from fieldlens.pipeline.commands.simulate import SimulateCommand, SimulateOptions
from fieldlens.pipeline.loading.analysis import load_analysis
from fieldlens.pipeline.output.run_directory import DEMO_SURVEY_DIRECTORY, RunDirectory
from fieldlens.pipeline.output.survey_writer import CONFIG_FILE, TRUE_KAPPA_FILE
from fieldlens.pipeline.reporting.chain_sections import SimulationTruth
from fieldlens.pipeline.reporting.quality_checks import CheckResult
from fieldlens.runtime import report_write_errors, write_atomically

DEFAULT_ESS = 100
_SURVEY_OPTIONS = SimulateOptions(shape=(128, 128), noise=5.0)


@dataclass(frozen=True)
class _DemoSampleOptions(SampleOptions):
    """The options of ``fieldlens sample``, with a lower default ESS."""

    ess: Annotated[int | None, Parameter(show_default=str(DEFAULT_ESS))] = None


def _write_missing_survey_files(survey_directory: Path, options: SimulateOptions) -> None:
    """Write the example survey, but keep existing files: a resumed chain needs the same data bit for bit."""
    with report_write_errors(survey_directory), tempfile.TemporaryDirectory() as temporary_directory:
        SimulateCommand(None, options).write_simulation(Path(temporary_directory))
        survey_directory.mkdir(exist_ok=True)
        for source in sorted(Path(temporary_directory).iterdir()):
            destination = survey_directory / source.name
            if not destination.exists():
                with write_atomically(destination) as temporary_path:
                    shutil.copyfile(source, temporary_path)


class DemoCommand(RunCommand):
    """Simulate a small survey and sample its posterior."""

    name = "demo"
    estimates_parameters = True
    inherited_settings = SampleCommand.inherited_settings

    def __init__(self, options: SampleOptions, execution: ExecutionOptions) -> None:
        validate_sample_arguments(**asdict(options))
        super().__init__(execution)
        if options.ess is None and options.steps is None:
            options = replace(options, ess=DEFAULT_ESS)
        self._options = options

    def build_settings(self) -> dict[str, Any]:
        return build_sampler_settings(self._options) | {"backend": self.backend}

    def is_complete(self, summary: Summary) -> bool:
        return has_requested_length(summary, self._options)

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        survey_directory = directory.path / DEMO_SURVEY_DIRECTORY
        _write_missing_survey_files(survey_directory, replace(_SURVEY_OPTIONS, seed=self._options.seed))
        analysis = load_analysis(survey_directory / CONFIG_FILE, self.backend)
        true_kappa = analysis.frame.enter(read_map(survey_directory / TRUE_KAPPA_FILE))
        truth = SimulationTruth(true_kappa, {"A_phi": 1.0})
        return sample_analysis(
            directory, analysis, self._options, self.execution, self.elapsed_seconds, truth
        )

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        return SampleCommand.format_estimates(summary)

    @classmethod
    def evaluate_checks(cls, summary: Summary) -> list[CheckResult]:
        return SampleCommand.evaluate_checks(summary)

    @classmethod
    def run_cli(
        cls,
        *,
        out: OutputDirectory,
        options: Annotated[_DemoSampleOptions, expand_fields()] = _DemoSampleOptions(),
        flags: Annotated[ExecutionFlags, expand_fields(exclude=("no_check",))] = ExecutionFlags(),
    ) -> Iterator[str]:
        with flags.open_execution() as execution:
            if execution is not None:
                yield from cls.format_result(run_demo(out, options, execution))


def run_demo(
    out: PathLike, options: SampleOptions = SampleOptions(), execution: ExecutionOptions = ExecutionOptions()
) -> RunResult:
    """Simulate a small survey with A_phi = 1 and sample its posterior, as ``fieldlens demo`` does.

    Args:
        out: The output directory. The survey is written to its subdirectory ``demo-survey``.
        options: The sampler and the length of the chains. The seed also draws the survey. With neither
            ``ess`` nor ``steps``, the target ESS is 100.
        execution: The backend, the workers, and whether to show progress bars.

    Returns:
        The directory and the summary, as ``run_sample`` does.

    Raises:
        InputError: If an option is invalid, or ``out`` contains another run.
    """
    return DemoCommand(options, execution).execute(out)
