"""``fieldlens sample``: MCMC over the lensing potential, the unlensed CMB and the parameters."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import chain as chain_iterables
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from cyclopts import Parameter

from fieldlens.errors import ConvergenceWarning
from fieldlens.fields import Map
from fieldlens.inference import bootstrap, sample, systematic_budget
from fieldlens.inference.mcmc.settings import (
    DEFAULT_ESS,
    DEFAULT_THIN,
    MAX_DEFAULT_CHAINS,
    SAMPLERS_BY_METHOD,
    validate_sample_arguments,
)
from fieldlens.inference.postprocessing.diagnostics import summarize_draws
from fieldlens.instrument.parameters import SYSTEMATICS
from fieldlens.io.paths import PathLike
from fieldlens.lensing import kappa
from fieldlens.model import Posterior, Uniform
from fieldlens.pipeline.commands.base import EstimatorCommand, Report, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.options import ExecutionOptions
from fieldlens.pipeline.loading.analysis import Analysis
from fieldlens.pipeline.loading.preflight import get_parameter_name
from fieldlens.pipeline.output.delensed_maps import write_delensed_maps
from fieldlens.pipeline.output.map_writer import write_kappa, write_noise_fills, write_posterior_maps
from fieldlens.pipeline.output.run_directory import RunDirectory
from fieldlens.pipeline.reporting.chain_sections import SimulationTruth, build_chain_sections
from fieldlens.pipeline.reporting.fit_statistics import (
    UPPER_LIMIT_CONFIDENCE,
    get_parameter_draws,
    sum_channel_chi_squared,
    summarize_model_fit,
)
from fieldlens.pipeline.reporting.formatting import (
    format_parameter_estimate,
    format_upper_limits,
    format_with_error,
)
from fieldlens.pipeline.reporting.instrument_sections import build_instrument_sections, describe_grids
from fieldlens.pipeline.reporting.map_sections import build_delensing_sections
from fieldlens.pipeline.reporting.quality_checks import CheckResult, evaluate_model_checks

if TYPE_CHECKING:
    from xarray import DataTree

# A prior's bound is reported if the posterior mean is within this many standard deviations of it.
_BOUND_DISTANCE_SIGMAS = 2.5


@dataclass(frozen=True)
class SampleOptions:
    """The options of ``fieldlens sample``, which are passed to ``fieldlens.sample``.

    Attributes:
        chains: The number of MCMC chains. By default it depends on the number of cores or GPUs.
        ess: Run until every parameter has this effective sample size (ESS).
        steps: Keep this many draws per chain, in place of a target ESS.
        seed: The random seed of the chains.
        method: The sampler: auto is adaptive HMC, and paper is the Gibbs sampler of Millea et al. 2021.
        thin: Store the fields of one draw in this many; 0 stores none.
    """

    chains: int | None = None
    ess: Annotated[int | None, Parameter(show_default=str(DEFAULT_ESS))] = None
    steps: int | None = None
    seed: int = 0
    method: Annotated[str, Parameter(choices=SAMPLERS_BY_METHOD)] = "auto"
    thin: Annotated[int | None, Parameter(show_default=str(DEFAULT_THIN))] = None


def build_sampler_settings(options: SampleOptions) -> dict[str, Any]:
    """Return the options that identify a run: all but its length, which a later call may increase."""
    return {"chains": options.chains, "seed": options.seed, "method": options.method, "thin": options.thin}


def has_requested_length(summary: Summary, options: SampleOptions) -> bool:
    """Return whether a finished run has at least the draws or the target ESS of ``options``."""
    if options.steps is not None:
        return summary["sampler"]["draws"] >= options.steps
    return (summary["sampler"]["ess_asked"] or 0) >= (options.ess or DEFAULT_ESS)


def _replace_non_finite(numbers: Mapping[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    return {key: float(value) if math.isfinite(value) else None for key, value in numbers.items()}


def _summarize_parameter(draws: np.ndarray) -> dict[str, float | None]:
    errors = {"mean_error": bootstrap(np.mean, draws).error, "sd_error": bootstrap(np.std, draws).error}
    return _replace_non_finite(summarize_draws(draws)._asdict() | errors)


def _find_reached_bounds(draws: Mapping[str, np.ndarray], posterior: Posterior) -> dict[str, float]:
    """Return the bound of each flat prior that truncates its parameter's posterior."""
    bounds = {}
    for name, values in draws.items():
        parameter = posterior.parameters.get(get_parameter_name(name))
        prior = None if parameter is None else parameter.prior
        if isinstance(prior, Uniform):
            nearest_bound = prior.low if 2 * values.mean() < prior.low + prior.high else prior.high
            if abs(nearest_bound - values.mean()) < _BOUND_DISTANCE_SIGMAS * values.std():
                bounds[name] = nearest_bound
    return bounds


def _summarize_a_phi_degeneracies(draws: Mapping[str, np.ndarray]) -> Summary:
    summary: Summary = {}
    systematics = {name: values for name, values in draws.items() if get_parameter_name(name) in SYSTEMATICS}
    if systematics:
        budget = systematic_budget(draws["A_phi"], systematics)
        if math.isfinite(budget.error):
            summary["systematic_budget"] = budget._asdict()
    if "delta_A_L" in draws:
        correlation = bootstrap(lambda x, y: np.corrcoef(x, y)[0, 1], draws["A_phi"], draws["delta_A_L"])
        summary["correlation_with_delta_A_L"] = _replace_non_finite(correlation._asdict())
    return summary


def _summarize_parameters(chain: "DataTree", posterior: Posterior) -> Summary:
    draws = get_parameter_draws(chain)
    estimates = {name: _summarize_parameter(values) for name, values in draws.items()}
    summary: Summary = {"parameters": estimates, "at_bounds": _find_reached_bounds(draws, posterior)}
    if "r" in draws:
        summary["upper_limits"] = {"r": float(np.quantile(draws["r"], UPPER_LIMIT_CONFIDENCE))}
    if "A_phi" in draws and all(estimate["ess"] for estimate in estimates.values()):
        summary |= _summarize_a_phi_degeneracies(draws)
    return summary


def _summarize_chain(chain: "DataTree", analysis: Analysis, options: SampleOptions) -> Summary:
    statistics = chain["sample_stats"]
    return {
        **_summarize_parameters(chain, analysis.posterior),
        "converged": bool(chain.attrs["converged"]),
        "map_convergence": {"ess": chain.attrs.get("map_ess"), "r_hat": chain.attrs.get("map_r_hat")},
        **summarize_model_fit(analysis, float(sum_channel_chi_squared(chain, analysis).mean())),
        **analysis.assessment.summarize(is_marginalized=True),
        "sampler": {
            "method": options.method,
            "seed": options.seed,
            "chains": statistics.sizes["chain"],
            "draws": statistics.sizes["draw"],
            "ess_asked": None if options.steps else options.ess or DEFAULT_ESS,
            "acceptance": float(statistics["acceptance_rate"].mean()),
            "divergences": int(statistics["diverging"].sum()),
        },
    }


def sample_analysis(
    directory: RunDirectory,
    analysis: Analysis,
    options: SampleOptions,
    execution: ExecutionOptions,
    loading_seconds: float,
    truth: SimulationTruth | None = None,
) -> RunOutput:
    """Run or resume the chains in ``directory``, and write their maps. The report shows any ``truth``."""
    write_noise_fills(directory, analysis)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the quality checks report it
        chain = sample(
            analysis.posterior,
            derived=analysis.device_survey.products,
            out=directory.path,
            workers=execution.workers,
            progress=execution.progress,
            **asdict(options),
        )
    summary = _summarize_chain(chain, analysis, options)
    mean_phi = Map(chain["posterior_mean"]["phi"].mean("chain").values, analysis.frame.grid)
    write_kappa(directory, analysis.frame, kappa(mean_phi), "posterior mean")
    write_posterior_maps(directory, analysis.frame, chain)
    posterior_means = {
        str(name): draws.mean(("chain", "draw")).values
        for name, draws in chain["posterior"].data_vars.items()
    }
    b_spectra = write_delensed_maps(directory, analysis, chain, posterior_means)
    sections = chain_iterables(
        build_chain_sections(analysis, summary, chain, truth),
        build_delensing_sections(analysis.survey, b_spectra),
        build_instrument_sections(analysis),
    )
    run_details = describe_grids(analysis) | summary["sampler"]
    stage_seconds = {stage: chain.attrs[f"seconds_{stage}"] for stage in ("setup", "warmup", "sampling")}
    stage_seconds["setup"] += loading_seconds
    report = Report("Lensing posterior", sections, analysis.config_file, run_details)
    return RunOutput(summary, report, chain.attrs["cores"], stage_seconds)


def _format_diagnostics(diagnostics: Mapping[str, Any]) -> str:
    r_hat = "unknown" if diagnostics["r_hat"] is None else f"{diagnostics['r_hat']:.3f}"
    return f"ESS {diagnostics['ess'] or 0:.0f}, R-hat {r_hat}"


def _check_convergence(summary: Summary) -> CheckResult:
    if not summary["converged"]:
        text = "The MCMC chains have NOT converged, so do not use these numbers: raise --ess or --steps."
    elif "map_convergence" in summary:
        text = "The MCMC chains have converged, in the parameters and in the large-scale modes of phi."
    else:
        text = "The MCMC chains have converged in the parameters. To assess phi too, extend the run."
    return CheckResult(summary["converged"], text)


class SampleCommand(EstimatorCommand[SampleOptions]):
    """Sample the posterior of the lensing map and the parameters by MCMC."""

    name = "sample"
    options_class = SampleOptions
    inherited_settings = ("chains", "seed", "thin")

    def __init__(self, config: PathLike, options: SampleOptions, execution: ExecutionOptions) -> None:
        validate_sample_arguments(**asdict(options))
        super().__init__(config, options, execution)
        self._analysis = self.build_analysis()

    @property
    def task_count(self) -> int:
        return self.options.chains or MAX_DEFAULT_CHAINS

    def build_settings(self) -> dict[str, Any]:
        return build_sampler_settings(self.options) | self._analysis.compute_fingerprint()

    def is_complete(self, summary: Summary) -> bool:
        return has_requested_length(summary, self.options)

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        return sample_analysis(directory, self._analysis, self.options, self.execution, self.elapsed_seconds)

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        lines = [
            f"{format_parameter_estimate(name, estimate)} ({_format_diagnostics(estimate)})"
            for name, estimate in summary["parameters"].items()
        ]
        lines += format_upper_limits(summary)
        if diagnostics := summary.get("map_convergence"):
            lines.append(f"The large-scale modes of phi have at worst {_format_diagnostics(diagnostics)}")
        if budget := summary.get("systematic_budget"):
            percentage = format_with_error(100 * budget["value"], 100 * budget["error"])
            lines.append(f"Systematics increase the error of A_phi by {percentage}%")
        if correlation := summary.get("correlation_with_delta_A_L"):
            coefficient = format_with_error(correlation["value"], correlation["error"])
            lines.append(f"The correlation of A_phi and delta_A_L is {coefficient}")
        return lines

    @classmethod
    def evaluate_checks(cls, summary: Summary) -> list[CheckResult]:
        results = [_check_convergence(summary), *evaluate_model_checks(summary)]
        for name, bound in summary.get("at_bounds", {}).items():
            if (name, bound) != ("r", 0):  # for which there is an upper limit
                text = f"The posterior of {name} reaches its bound at {bound:.3g}"
                results.append(CheckResult(False, f"{text}, which affects its mean and error."))
        return results


def run_sample(
    config: PathLike,
    out: PathLike,
    options: SampleOptions = SampleOptions(),
    execution: ExecutionOptions = ExecutionOptions(),
) -> RunResult:
    """Sample the posterior of a configuration by MCMC, as ``fieldlens sample`` does.

    Args:
        config: The path of the configuration file.
        out: The output directory. A run with the same settings is resumed there, and is extended if
            ``options`` has a larger ``ess`` or ``steps``.
        options: The sampler and the length of the chains.
        execution: The backend, the workers, and whether to check the maps and show progress bars.

    Returns:
        The directory and the summary. Unconverged chains raise no error, but set ``converged`` to false.

    Raises:
        InputError: If an option or input is invalid, the maps do not match the model, or ``out`` contains
            another run.
    """
    return SampleCommand(config, options, execution).execute(out)
