"""``fieldlens forecast``: the gain of the joint MAP estimator over the quadratic estimator (QE)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import batched
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from fieldlens.argument_checks import require_number_or_none
from fieldlens.errors import InputError
from fieldlens.inference.forecast import PRESETS, Experiment, Forecast, compute_gain
from fieldlens.io.paths import PathLike
from fieldlens.pipeline.commands.base import Report, RunCommand, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.options import (
    ExecutionFlags,
    ExecutionOptions,
    OutputDirectory,
    accept_list,
    expand_fields,
    format_default,
)
from fieldlens.pipeline.output.run_directory import SIMULATIONS_DIRECTORY, RunDirectory
from fieldlens.pipeline.reporting.formatting import format_with_error
from fieldlens.pipeline.reporting.html_report import Section
from fieldlens.plotting.symbols import MathText, typeset_mathtext
from fieldlens.runtime.array_store import ArrayStore
from fieldlens.runtime.random_streams import Stream, make_rng
from fieldlens.runtime.task_runner import open_task_runner
from fieldlens.theory import fiducial_spectra

DEFAULT_NOISE_LEVELS = (0.5, 1.0, 2.0, 4.0, 8.0)
DEFAULT_ELL_MAX_VALUES = (2000.0, 3000.0, 4000.0)
MAX_EXPERIMENTS = 200
MAX_SIMULATIONS = 1000
# Foregrounds dominate the temperature above this multipole.
MAX_TEMPERATURE_ELL = 3000
_MAX_PLOTTED_EXPERIMENTS = 4
# The label of each noise curve, by its key in the summary.
_NOISE_LABELS = {
    "quadratic": "QE",
    "map": "joint MAP",
    "analytic_quadratic": "N0",
    "analytic_iterated": "iterated N0",
}


@dataclass(frozen=True)
class ForecastOptions:
    """The options of ``fieldlens forecast``.

    Each pair of a ``noise`` and an ``ell_max`` is an experiment. With no ``preset``, ``noise`` or
    ``ell_max``, the forecast has every preset and every pair of the defaults.

    Attributes:
        preset: The names of predefined experiments.
        noise: The noise levels of Q and U to scan, in uK arcmin.
        ell_max: The maximum multipoles to scan.
        beam: The beam FWHM of the scanned experiments, in arcmin.
        area: The sky area of the scanned experiments, in square degrees.
        simulations: The number of simulations per experiment; 0 gives only the analytic forecasts.
        seed: The random seed of the simulations.
        temperature: Use T as well, up to the multipole at which foregrounds dominate it.
    """

    preset: Annotated[
        Sequence[str], accept_list("NAME"), Parameter(show_default=f"all of {', '.join(PRESETS)}")
    ] = ()
    noise: Annotated[
        Sequence[float],
        accept_list("UK_ARCMIN"),
        Parameter(show_default=format_default(DEFAULT_NOISE_LEVELS)),
    ] = ()
    ell_max: Annotated[
        Sequence[float], accept_list("L"), Parameter(show_default=format_default(DEFAULT_ELL_MAX_VALUES))
    ] = ()
    beam: Annotated[float, Parameter(metavar="ARCMIN")] = Experiment.beam
    area: Annotated[float, Parameter(metavar="DEG2")] = Experiment.area
    simulations: int = 10
    seed: int = 0
    temperature: bool = False


def _select_presets(names: Sequence[str]) -> dict[str, Experiment]:
    """Look up presets by name, ignoring case."""
    canonical_names = {name.upper(): name for name in PRESETS}
    presets = {}
    for name in names:
        if name.upper() not in canonical_names:
            raise InputError(f"preset must be one of {', '.join(PRESETS)}; got {name!r}")
        canonical_name = canonical_names[name.upper()]
        presets[canonical_name] = PRESETS[canonical_name]
    return presets


def _build_scanned_experiments(options: ForecastOptions) -> dict[str, Experiment]:
    noise_levels = sorted(options.noise or DEFAULT_NOISE_LEVELS)
    ell_max_values = sorted(options.ell_max or DEFAULT_ELL_MAX_VALUES)
    pair_count = len(noise_levels) * len(ell_max_values)
    if pair_count > MAX_EXPERIMENTS:
        raise InputError(f"noise and ell_max must give at most {MAX_EXPERIMENTS} pairs; got {pair_count}")
    return {
        f"{noise:g} uK arcmin to l = {ell_max:g}": Experiment(
            noise, ell_max, beam=options.beam, area=options.area
        )
        for ell_max in ell_max_values
        for noise in noise_levels
    }


def _build_experiments(options: ForecastOptions) -> dict[str, Experiment]:
    experiments = _select_presets(options.preset)
    if options.noise or options.ell_max:
        experiments |= _build_scanned_experiments(options)
    elif not experiments:
        experiments = PRESETS | _build_scanned_experiments(options)
    elif (options.beam, options.area) != (Experiment.beam, Experiment.area):
        raise InputError("a preset has its own beam and area; --beam and --area need --noise or --ell-max")
    if not options.temperature:
        return experiments
    return {
        name: replace(experiment, t_ell_max=min(experiment.ell_max, MAX_TEMPERATURE_ELL))
        for name, experiment in experiments.items()
    }


def _list_stored_attributes(experiment: Experiment) -> list[float]:
    """Return the numbers that identify an experiment in ``run.json`` and in the names of its simulations."""
    attributes = [experiment.noise, experiment.ell_max, experiment.ell_min, experiment.beam, experiment.area]
    if experiment.t_ell_max:
        attributes.append(experiment.t_ell_max)
    return [float(value) for value in attributes]


def _format_task_name(experiment: Experiment, simulation_index: int) -> str:
    return "_".join(str(value) for value in (*_list_stored_attributes(experiment), simulation_index))


def _simulate_spectra(experiment: Experiment, seed: int, simulation_index: int) -> dict[str, np.ndarray]:
    return {"powers": experiment.simulate(make_rng(Stream.FORECAST, seed, simulation_index))}


def _summarize_forecast(forecast: Forecast) -> Summary:
    noise = [value if np.isfinite(value) else None for value in forecast.noise.tolist()]
    return {"sd": forecast.sd, "noise_200": forecast.noise_200, "noise": noise}


def _summarize_experiment(experiment: Experiment, simulated_spectra: np.ndarray) -> Summary:
    analytic_quadratic = experiment.quadratic()
    analytic_iterated = experiment.iterated()
    summary = asdict(experiment) | {
        "L": analytic_quadratic.ell.tolist(),
        "analytic_gain": compute_gain(analytic_quadratic, analytic_iterated)._asdict(),
        "analytic_quadratic": _summarize_forecast(analytic_quadratic),
        "analytic_iterated": _summarize_forecast(analytic_iterated),
    }
    if len(simulated_spectra):
        quadratic_forecast, map_forecast = experiment.measured(simulated_spectra.sum(axis=0))
        gain = compute_gain(quadratic_forecast, map_forecast)
        gain_error = experiment.compute_gain_error(simulated_spectra)
        summary |= {
            "quadratic": _summarize_forecast(quadratic_forecast),
            "map": _summarize_forecast(map_forecast),
            "gain": gain._asdict() | {"sd_error": gain_error.sd, "noise_200_error": gain_error.noise_200},
        }
    return summary


def _build_kappa_noise_curves(forecast: Summary) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    ell = np.array(forecast["L"])
    phi_spectra = {"theory": fiducial_spectra()["PP"](ell)}
    for key, label in _NOISE_LABELS.items():
        if key in forecast:
            phi_spectra[label] = np.array(forecast[key]["noise"], float)
    return {typeset_mathtext(label): (ell, spectrum * ell**4 / 4) for label, spectrum in phi_spectra.items()}


def _build_sections(forecasts: Mapping[str, Summary]) -> Iterator[Section]:
    from fieldlens.plotting.quadratic import plot_forecast_gains
    from fieldlens.plotting.spectra import LENSING_MULTIPOLE_LABEL, Curve, plot_spectra_panels

    presets = {}
    scans_by_label: dict[str, list[Summary]] = {}
    for name, forecast in forecasts.items():
        if name in PRESETS:
            presets[name] = forecast
        else:
            label = MathText(rf"$\ell_\mathrm{{max}} = {forecast['ell_max']:g}$")
            scans_by_label.setdefault(label, []).append(forecast)
    caption = (
        "The error and the noise of the QE divided by those of the joint MAP estimate. Filled points are "
        "from simulations; lines and open points are the analytic, iterated forecast (Figure 14)."
    )
    yield Section("Gain over the quadratic estimator", caption, plot_forecast_gains(scans_by_label, presets))
    caption = "The effective noise spectrum of the convergence, with its signal spectrum."
    plotted_names = list(presets or forecasts)[:_MAX_PLOTTED_EXPERIMENTS]
    for names in batched(plotted_names, 2):
        panels: dict[str, Mapping[str, Curve]] = {
            typeset_mathtext(name): _build_kappa_noise_curves(forecasts[name]) for name in names
        }
        figure = plot_spectra_panels(panels, "$N_L^{\\kappa\\kappa}$", xlabel=LENSING_MULTIPOLE_LABEL)
        yield Section(f"Noise: {', '.join(names)}", caption, figure)


def _format_forecast(name: str, forecast: Summary) -> str:
    if "map" in forecast:
        baseline_sd = forecast["quadratic"]["sd"]
        improved = f"{forecast['map']['sd']:.2g} with the joint MAP"
        gain = forecast["gain"]
    else:
        baseline_sd = forecast["analytic_quadratic"]["sd"]
        improved = f"{forecast['analytic_iterated']['sd']:.2g} with the iterated N0"
        gain = forecast["analytic_gain"]
    sd_gain = format_with_error(gain["sd"], gain.get("sd_error"))
    noise_gain = format_with_error(gain["noise_200"], gain.get("noise_200_error"))
    return (
        f"{name}: sigma(A_phi) is {baseline_sd:.2g} with the QE and {improved}: "
        f"a gain of {sd_gain}, and of {noise_gain} in noise at L = 200"
    )


class ForecastCommand(RunCommand):
    """Forecast the gain of the MAP estimator over the quadratic estimator."""

    name = "forecast"

    def __init__(self, options: ForecastOptions, execution: ExecutionOptions) -> None:
        super().__init__(replace(execution, backend="cpu"))
        if options.simulations != 0 and not 2 <= options.simulations <= MAX_SIMULATIONS:
            raise InputError(
                f"simulations must be 0, or from 2 to {MAX_SIMULATIONS}; got {options.simulations}"
            )
        require_number_or_none("seed", options.seed, 0)
        self._options = options
        self._experiments = _build_experiments(options)

    def build_settings(self) -> dict[str, Any]:
        attributes = {
            name: _list_stored_attributes(experiment) for name, experiment in self._experiments.items()
        }
        return {"experiments": attributes, "seed": self._options.seed}

    def is_complete(self, summary: Summary) -> bool:
        return summary["skies"] >= self._options.simulations

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        indices = range(self._options.simulations)
        tasks = {
            _format_task_name(experiment, index): (experiment, self._options.seed, index)
            for experiment in self._experiments.values()
            for index in indices
        }
        with open_task_runner(
            "simulations",
            task_count=len(tasks),
            store=ArrayStore(directory.path / SIMULATIONS_DIRECTORY),
            workers=self.execution.workers,
            show_progress=self.execution.progress,
        ) as runner:
            results = dict(runner.run_tasks(_simulate_spectra, tasks, fft_plans=None))
        forecasts = {}
        for name, experiment in self._experiments.items():
            spectra = np.array([results[_format_task_name(experiment, index)]["powers"] for index in indices])
            forecasts[name] = _summarize_experiment(experiment, spectra)
        run_details = {"simulations": self._options.simulations, "seed": self._options.seed}
        report = Report("Forecast", _build_sections(forecasts), run_details=run_details)
        return RunOutput(
            {"forecasts": forecasts, "skies": self._options.simulations}, report, runner.workers.core_count
        )

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        return [_format_forecast(name, forecast) for name, forecast in summary["forecasts"].items()]

    @classmethod
    def run_cli(
        cls,
        *,
        out: OutputDirectory,
        options: Annotated[ForecastOptions, expand_fields()] = ForecastOptions(),
        flags: Annotated[ExecutionFlags, expand_fields(exclude=("backend", "no_check"))] = ExecutionFlags(),
    ) -> Iterator[str]:
        with flags.open_execution() as execution:
            if execution is not None:
                yield from cls.format_result(run_forecast(out, options, execution))


def run_forecast(
    out: PathLike,
    options: ForecastOptions = ForecastOptions(),
    execution: ExecutionOptions = ExecutionOptions(),
) -> RunResult:
    """Forecast the lensing noise and the error of A_phi for experiments, as ``fieldlens forecast`` does.

    Args:
        out: The output directory. A run with the same experiments and seed is resumed there, and is extended
            if ``options`` has more simulations.
        options: The experiments and the number of simulations.
        execution: The workers, and whether to show progress bars. Forecasts always run on the CPU.

    Returns:
        The directory and the summary, whose ``forecasts`` has one entry per experiment.

    Raises:
        InputError: If an option is invalid, or ``out`` contains another run.
    """
    return ForecastCommand(options, execution).execute(out)
