"""``fieldlens map``: the maximum a posteriori (MAP) estimate of the lensing potential."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from cyclopts import Parameter

from fieldlens.backends.threads import choose_thread_count
from fieldlens.errors import ConvergenceWarning
from fieldlens.inference import joint_map, marginal_map
from fieldlens.inference.map_estimation.joint import MapEstimate
from fieldlens.inference.map_estimation.marginal import DEFAULT_SIMULATIONS, validate_mean_field_options
from fieldlens.inference.muse.solver import count_min_simulations, muse
from fieldlens.io.paths import PathLike
from fieldlens.model import Posterior
from fieldlens.pipeline.commands.base import EstimatorCommand, Report, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.options import ExecutionOptions
from fieldlens.pipeline.loading.analysis import LENSING_AMPLITUDES
from fieldlens.pipeline.loading.preflight import get_parameter_name
from fieldlens.pipeline.output.delensed_maps import write_delensed_maps
from fieldlens.pipeline.output.map_writer import (
    JOINT_MAP_NAME,
    MARGINAL_MAP_NAME,
    compute_map_kappa,
    write_kappa,
    write_noise_fills,
)
from fieldlens.pipeline.output.run_directory import SIMULATIONS_DIRECTORY, RunDirectory
from fieldlens.pipeline.reporting.fit_statistics import summarize_model_fit
from fieldlens.pipeline.reporting.formatting import format_parameter_estimate
from fieldlens.pipeline.reporting.instrument_sections import build_instrument_sections, describe_grids
from fieldlens.pipeline.reporting.map_sections import (
    build_delensing_sections,
    build_kappa_section,
    build_kappa_spectrum_section,
    build_optimization_section,
)
from fieldlens.pipeline.reporting.quality_checks import CheckResult, evaluate_model_checks
from fieldlens.runtime import open_workers


@dataclass(frozen=True)
class MapOptions:
    """The options of ``fieldlens map``.

    Attributes:
        joint: Write the joint MAP estimate, which is faster than the marginal one but has a mean field.
        simulations: The number of simulations for the mean field.
        seed: The random seed of those simulations.
    """

    joint: bool = False
    simulations: int = DEFAULT_SIMULATIONS
    seed: Annotated[int | None, Parameter(show_default="derived from the data")] = None


class _ParameterEstimates(NamedTuple):
    """The value at which each parameter is fixed, and MUSE's estimates and convergence, if it was needed."""

    values: dict[str, Any]
    muse_estimates: dict[str, dict[str, float]]
    converged: bool


class MapCommand(EstimatorCommand[MapOptions]):
    """Compute the MAP estimate of the lensing map, and delens the maps."""

    name = "map"
    options_class = MapOptions
    stage_name = "maximising"

    def __init__(self, config: PathLike, options: MapOptions, execution: ExecutionOptions) -> None:
        validate_mean_field_options(simulations=options.simulations, seed=options.seed)
        super().__init__(config, options, execution)
        self._analysis = self.build_analysis()

    @property
    def task_count(self) -> int:
        return 1 if self.options.joint else self.options.simulations

    def build_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"joint": self.options.joint}
        if not self.options.joint:
            settings |= {"simulations": self.options.simulations, "seed": self.options.seed}
        return settings | self._analysis.compute_fingerprint(fixes_parameters=True)

    def _estimate_parameters(self, store_directory: Path) -> _ParameterEstimates:
        """Estimate by MUSE the parameters that are neither lensing amplitudes nor in the instrument's fit."""
        parameters = self._analysis.posterior.parameters
        fitted_values = self.assessment.get_fitted_values()
        values = {name: parameters[name].default for name in parameters if name in LENSING_AMPLITUDES}
        values |= fitted_values
        remaining_names = parameters.keys() - values.keys()
        if not remaining_names:
            return _ParameterEstimates(values, {}, converged=True)
        posterior = self._analysis.posterior.given(**fitted_values)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the quality checks report it
            estimate = muse(
                posterior,
                simulations=count_min_simulations(posterior),
                out=store_directory / "parameters",
                workers=self.execution.workers,
                progress=self.execution.progress,
            )
        means = estimate.flatten_entries(estimate.mean)
        sds = estimate.flatten_entries(estimate.sd)
        entries = {
            entry: {"mean": means[entry], "sd": sds[entry]}
            for entry in means
            if get_parameter_name(entry) in remaining_names
        }
        # MUSE's mean may lie outside a flat prior. The median of its Gaussian within the prior does not.
        for name in remaining_names:
            medians = [
                estimate.quantile(entry, 0.5) for entry in entries if get_parameter_name(entry) == name
            ]
            values[name] = np.reshape(medians, parameters[name].shape)
        return _ParameterEstimates(values, entries, estimate.converged)

    def _compute_marginal_map(self, posterior: Posterior, store_directory: Path) -> tuple[MapEstimate, int]:
        """Return the marginal MAP estimate, and the number of cores that computed it."""
        with open_workers(self.execution.workers, self.options.simulations, self.backend) as workers:
            estimate = marginal_map(
                posterior,
                simulations=self.options.simulations,
                seed=self.options.seed,
                out=store_directory,
                workers=workers,
                progress=self.execution.progress,
            )
            return estimate, workers.core_count

    def _summarize_fit(self, posterior: Posterior, estimates: Mapping[str, MapEstimate]) -> Summary:
        """Test the chi-squared of data and priors together, between its values at the ``estimates``.

        The priors add back what the fitted fields remove from the data's chi-squared. A mean field lowers
        the sum at the joint MAP, and the noise of the estimated mean field raises it at the marginal MAP.
        """
        totals = [float(sum(posterior.chi_squared(**estimate).values())) for estimate in estimates.values()]
        return summarize_model_fit(self._analysis, min(totals), upper_bound=max(totals))

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        analysis = self._analysis
        store_directory = directory.path / SIMULATIONS_DIRECTORY
        write_noise_fills(directory, analysis)
        parameters = self._estimate_parameters(store_directory)
        posterior = analysis.posterior.given(**parameters.values)
        joint_estimate = joint_map(posterior, out=store_directory, progress=self.execution.progress)
        if self.options.joint:
            final_estimate = joint_estimate
            estimates = {"joint MAP": joint_estimate}
            estimate_name = JOINT_MAP_NAME
            core_count = choose_thread_count(4 * analysis.frame.grid.size)
        else:
            final_estimate, core_count = self._compute_marginal_map(posterior, store_directory)
            estimates = {"marginal MAP": final_estimate, "joint MAP": joint_estimate}
            estimate_name = MARGINAL_MAP_NAME
        summary = {
            "parameters": parameters.muse_estimates,
            "converged": parameters.converged,  # L-BFGS raises an error if it does not converge
            **self._summarize_fit(posterior, estimates),
            **self.assessment.summarize(is_marginalized=False),
            "values": {name: np.asarray(value).tolist() for name, value in sorted(parameters.values.items())},
            "estimate": estimate_name,
            "steps": len(joint_estimate.log_densities) - 1,
        }
        write_kappa(
            directory, analysis.frame, compute_map_kappa(analysis.survey, final_estimate), estimate_name
        )
        b_spectra = write_delensed_maps(directory, analysis, final_estimate, parameters.values)
        kappa_maps = {
            label: compute_map_kappa(analysis.survey, fields) for label, fields in estimates.items()
        }
        final_label = next(iter(kappa_maps))
        sections = [
            build_kappa_section(analysis.survey.primary_channel.mask, kappa_maps),
            build_kappa_spectrum_section(analysis, final_label, kappa_maps[final_label], parameters.values),
            build_optimization_section(joint_estimate.log_densities),
            *build_delensing_sections(analysis.survey, b_spectra),
            *build_instrument_sections(analysis),
        ]
        report = Report("Lensing map", sections, self.config_file, describe_grids(analysis))
        return RunOutput(summary, report, core_count)

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        lines = [
            format_parameter_estimate(name, estimate) for name, estimate in summary["parameters"].items()
        ]
        instrument_parameters = {get_parameter_name(entry) for entry in summary.get("instrument", {})}
        lines += [
            f"The MAP estimate is for {name} = {np.array2string(np.asarray(value), precision=3)}"
            for name, value in summary.get("values", {}).items()
            if name not in instrument_parameters
        ]
        return lines

    @classmethod
    def evaluate_checks(cls, summary: Summary) -> list[CheckResult]:
        text = f"The MAP optimization converged in {summary['steps']} L-BFGS iterations."
        if not summary["converged"]:
            text += " MUSE did NOT converge for the parameters: use fieldlens sample."
        return [CheckResult(summary["converged"], text), *evaluate_model_checks(summary)]


def run_map(
    config: PathLike,
    out: PathLike,
    options: MapOptions = MapOptions(),
    execution: ExecutionOptions = ExecutionOptions(),
) -> RunResult:
    """Compute the MAP estimate of the lensing potential and delens the maps, as ``fieldlens map`` does.

    The configuration's sampled parameters are fitted first, except the lensing amplitudes.

    Args:
        config: The path of the configuration file.
        out: The output directory. An interrupted run with the same settings is resumed there.
        options: The choice of the joint or the marginal estimate, and the simulations of the mean field.
        execution: The backend, the workers, and whether to check the maps and show progress bars.

    Returns:
        The directory and the summary.

    Raises:
        InputError: If an option or input is invalid, the maps do not match the model, or ``out`` contains
            another run.
        ConvergenceError: If L-BFGS or the mean field does not converge.
    """
    return MapCommand(config, options, execution).execute(out)
