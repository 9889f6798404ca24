"""``fieldlens muse``: parameter and bandpower estimates by the marginal unbiased score expansion (MUSE)."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from fieldlens.backends import NO_PLANS, use_plans
from fieldlens.errors import ConvergenceWarning, InputError, prefix_errors_with
from fieldlens.fields import Field
from fieldlens.inference import marginal_map
from fieldlens.inference.map_estimation.joint import DEFAULT_TOLERANCE, MapEstimate
from fieldlens.inference.map_estimation.marginal import DEFAULT_SIMULATIONS as MEAN_FIELD_SIMULATIONS
from fieldlens.inference.muse.result import MuseEstimate
from fieldlens.inference.muse.solver import DEFAULT_SIMULATIONS, muse, resolve_simulation_count
from fieldlens.inference.muse.window_functions import compute_window_functions
from fieldlens.io.paths import PathLike
from fieldlens.pipeline.commands.base import EstimatorCommand, Report, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.options import ExecutionOptions, accept_list
from fieldlens.pipeline.output.bandpower_tables import (
    BANDPOWERS_FILE,
    COVARIANCE_FILE,
    WINDOW_FILES,
    write_muse_tables,
)
from fieldlens.pipeline.output.delensed_maps import write_delensed_maps
from fieldlens.pipeline.output.map_writer import (
    MARGINAL_MAP_NAME,
    compute_map_kappa,
    write_kappa,
    write_noise_fills,
)
from fieldlens.pipeline.output.run_directory import SIMULATIONS_DIRECTORY, RunDirectory
from fieldlens.pipeline.reporting.chain_sections import build_bandpower_sections
from fieldlens.pipeline.reporting.fit_statistics import UPPER_LIMIT_CONFIDENCE, summarize_model_fit
from fieldlens.pipeline.reporting.formatting import format_parameter_estimate, format_upper_limits
from fieldlens.pipeline.reporting.instrument_sections import build_instrument_sections, describe_grids
from fieldlens.pipeline.reporting.map_sections import (
    build_delensing_sections,
    build_kappa_section,
    build_kappa_spectrum_section,
)
from fieldlens.pipeline.reporting.quality_checks import CheckResult, build_check_result, evaluate_model_checks
from fieldlens.runtime import Workers, open_workers
from fieldlens.runtime.fingerprint import compute_file_digest
from fieldlens.runtime.random_streams import Stream, make_rng

# As a fraction of the statistical error, which it then increases by 4%.
MAX_RELATIVE_MONTE_CARLO_ERROR = 0.3


@dataclass(frozen=True)
class MuseOptions:
    """The options of ``fieldlens muse``.

    Attributes:
        simulations: The number of simulations.
        seed: The random seed of the simulations.
        more_maps: Additional FITS cubes on the same pixels, to analyse with the same mask and simulations.
        tolerance: The stopping threshold of each MAP estimate, in posterior standard deviations per mode.
    """

    simulations: Annotated[
        int | None, Parameter(show_default=f"{DEFAULT_SIMULATIONS}, or more for many parameters")
    ] = None
    seed: int = 0
    more_maps: Annotated[Sequence[PathLike], accept_list("FITS")] = ()
    tolerance: float = DEFAULT_TOLERANCE


def _summarize_estimate(estimate: MuseEstimate) -> Summary:
    statistics = {
        "mean": estimate.flatten_entries(estimate.mean),
        "sd": estimate.flatten_entries(estimate.sd),
        "mean_error": estimate.flatten_entries(estimate.mean_error),
        "sd_error": estimate.flatten_entries(estimate.sd_error),
    }
    parameters = {name: {key: values[name] for key, values in statistics.items()} for name in estimate.names}
    summary: Summary = {"parameters": parameters, "converged": estimate.converged}
    if "r" in estimate.names:
        summary["upper_limits"] = {"r": estimate.quantile("r", UPPER_LIMIT_CONFIDENCE)}
    return summary


def _check_monte_carlo_error(summary: Summary) -> CheckResult:
    relative_error = max(
        max(estimate["mean_error"], estimate["sd_error"]) / estimate["sd"]
        for estimate in summary["parameters"].values()
    )
    return build_check_result(
        relative_error <= MAX_RELATIVE_MONTE_CARLO_ERROR,
        f"There are {{}} simulations: the Monte Carlo error is at most {relative_error:.2f} "
        "of the statistical error.",
        if_passed="enough",
        if_failed="NOT enough",
        advice="Raise --simulations. If the error remains, the estimate depends on the simulation point: "
        "use fieldlens sample.",
    )


class MuseCommand(EstimatorCommand[MuseOptions]):
    """Estimate many parameters, such as bandpowers, by MUSE and without sampling."""

    name = "muse"
    options_class = MuseOptions
    stage_name = "simulating"
    result_names = (BANDPOWERS_FILE, COVARIANCE_FILE, *WINDOW_FILES.values())

    def __init__(self, config: PathLike, options: MuseOptions, execution: ExecutionOptions) -> None:
        if not 0 < options.tolerance <= 1:
            raise InputError(f"tolerance must be in (0, 1]; got {options.tolerance}")
        super().__init__(config, options, execution, additional_maps=options.more_maps)
        self._analysis = self.build_analysis(windows=bool(self.config_file.config.bandpowers))
        self._additional_data = self._prepare_additional_data()
        self._additional_digests = {
            str(path): compute_file_digest(path) for path in self.additional_map_paths
        }
        self._simulation_count = resolve_simulation_count(
            self._analysis.posterior, options.simulations, options.seed
        )

    def _prepare_additional_data(self) -> list[dict[str, Field]]:
        """Mask each additional set of maps, and add an independent noise fill."""
        survey = self.inputs.survey
        parameter_names = {*self._analysis.posterior.parameters, *self.config_file.config.model.values}
        if self.additional_map_paths and survey.spin == 2 and parameter_names & {"eps_Q", "eps_U"}:
            raise InputError(
                f"{self.config_file.path}: --more-maps cannot be combined with eps_Q or eps_U, "
                "whose leakage templates come from the temperature of the first maps"
            )
        data_sets = []
        paths_and_maps = zip(self.additional_map_paths, self.inputs.additional_maps, strict=True)
        for index, (path, maps) in enumerate(paths_and_maps, 1):
            rng = make_rng(Stream.ADDITIONAL_NOISE_FILL, self.options.seed, index)
            with prefix_errors_with(path), use_plans(NO_PLANS):
                data = survey.prepare_channels(maps, rng)
            data_sets.append({name: field.to_backend(self.backend) for name, field in data.items()})
        return data_sets

    @property
    def task_count(self) -> int:
        return self._simulation_count

    def build_settings(self) -> dict[str, Any]:
        settings = {"seed": self.options.seed, "tolerance": self.options.tolerance}
        return settings | self._analysis.compute_fingerprint()

    def is_complete(self, summary: Summary) -> bool:
        return (
            summary["muse"]["simulations"] >= self._simulation_count
            and self._additional_digests.items() <= summary["muse"]["digests"].items()
        )

    def _compute_estimates(
        self, directory: RunDirectory, workers: Workers
    ) -> tuple[MuseEstimate, MapEstimate]:
        """Return the MUSE estimate, and the marginal MAP estimate of the fields at its simulation point."""
        posterior = self._analysis.posterior
        store_directory = directory.path / SIMULATIONS_DIRECTORY
        estimate = muse(
            posterior,
            simulations=self._simulation_count,
            seed=self.options.seed,
            tolerance=self.options.tolerance,
            more_data=self._additional_data,
            out=store_directory,
            workers=workers,
            progress=self.execution.progress,
        )
        # With temperature, the joint MAP minus its mean field is noisier than a quadratic estimate.
        map_estimate = marginal_map(
            posterior.given(**estimate.point),
            simulations=min(self._simulation_count, MEAN_FIELD_SIMULATIONS),
            tolerance=self.options.tolerance,
            out=store_directory / f"map-of-round{estimate.iterations}",
            workers=workers,
            progress=self.execution.progress,
        )
        return estimate, map_estimate

    def _build_summary(self, estimate: MuseEstimate) -> Summary:
        # The mean field lowers chi-squared at the joint MAP as much in the simulations as in the data.
        data_chi_squared, simulated_chi_squared = estimate.chi_squared
        mode_count = sum(channel.space.dimension for channel in self.inputs.survey.channels.values())
        additional_estimates = zip(self.additional_map_paths, estimate.more_data_estimates, strict=True)
        return {
            **_summarize_estimate(estimate),
            "covariance": estimate.covariance.tolist(),
            **summarize_model_fit(self._analysis, data_chi_squared - (simulated_chi_squared - mode_count)),
            **self.assessment.summarize(is_marginalized=True),
            "more_maps": {str(path): _summarize_estimate(result) for path, result in additional_estimates},
            "muse": {
                "simulations": self._simulation_count,
                "seed": self.options.seed,
                "rounds": estimate.iterations,
                "point": estimate.flatten_entries(estimate.point),
                "digests": self._additional_digests,
            },
        }

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        analysis = self._analysis
        survey = analysis.survey
        write_noise_fills(directory, analysis)
        with (
            warnings.catch_warnings(),
            open_workers(self.execution.workers, self._simulation_count, self.backend) as workers,
        ):
            warnings.simplefilter("ignore", ConvergenceWarning)  # the quality checks report it
            estimate, map_estimate = self._compute_estimates(directory, workers)
        summary = self._build_summary(estimate)
        kappa_map = compute_map_kappa(survey, map_estimate)
        write_kappa(directory, analysis.frame, kappa_map, MARGINAL_MAP_NAME)
        if survey.bandpowers:
            fixed_values = self.config_file.config.model.values
            write_muse_tables(directory, compute_window_functions(survey, estimate, fixed_values))
        b_spectra = write_delensed_maps(directory, analysis, map_estimate, estimate.point)
        sections = [
            build_kappa_section(survey.primary_channel.mask, {"marginal MAP": kappa_map}),
            build_kappa_spectrum_section(analysis, "marginal MAP", kappa_map, estimate.point),
            *build_bandpower_sections(analysis, summary),
            *build_delensing_sections(survey, b_spectra),
            *build_instrument_sections(analysis),
        ]
        run_details = {
            "simulations": self._simulation_count,
            "seed": self.options.seed,
            "iterations": estimate.iterations,
            **describe_grids(analysis),
        }
        report = Report("MUSE estimate", sections, self.config_file, run_details, labels=summary["more_maps"])
        return RunOutput(summary, report, workers.core_count)

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        lines = [
            format_parameter_estimate(name, estimate) for name, estimate in summary["parameters"].items()
        ]
        lines += format_upper_limits(summary)
        lines += [
            f"{path}: {format_parameter_estimate(name, estimate)}"
            for path, additional_summary in summary["more_maps"].items()
            for name, estimate in additional_summary["parameters"].items()
        ]
        return lines

    @classmethod
    def evaluate_checks(cls, summary: Summary) -> list[CheckResult]:
        convergence = build_check_result(
            summary["converged"],
            f"MUSE {{}} the mean score of the simulations in iteration {summary['muse']['rounds']}.",
            if_passed="has converged: the data's score matches",
            if_failed="has NOT converged: the data's score differs from",
        )
        results = [convergence, _check_monte_carlo_error(summary)]
        if summary.get("has_unit_dependent_covariance"):
            text = "These errors are from a release whose covariance depended on the parameters' units"
            results.append(CheckResult(False, f"{text}: raise --simulations to compute them again."))
        results += [
            CheckResult(False, f"{path}: differs too much from the first maps to share their simulations.")
            for path, additional_summary in summary["more_maps"].items()
            if not additional_summary["converged"]
        ]
        return results + evaluate_model_checks(summary)


def run_muse(
    config: PathLike,
    out: PathLike,
    options: MuseOptions = MuseOptions(),
    execution: ExecutionOptions = ExecutionOptions(),
) -> RunResult:
    """Estimate the sampled parameters and bandpowers of a configuration, as ``fieldlens muse`` does.

    Args:
        config: The path of the configuration file.
        out: The output directory. A run with the same settings is resumed there, and is extended if
            ``options`` has more simulations or more maps.
        options: The simulations, the tolerance and any additional maps.
        execution: The backend, the workers, and whether to check the maps and show progress bars.

    Returns:
        The directory and the summary. If MUSE does not converge, the summary's ``converged`` is false.

    Raises:
        InputError: If an option or input is invalid, no parameter is sampled, the maps do not match the
            model, or ``out`` contains another run.
        ConvergenceError: If a MAP estimate does not converge.
    """
    return MuseCommand(config, options, execution).execute(out)
