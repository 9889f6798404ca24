"""``fieldlens qe``: the quadratic estimate (QE) of the lensing map and its bandpowers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from fieldlens.errors import InputError, prefix_errors_with
from fieldlens.fields import Field
from fieldlens.inference.mcmc.checkpointing import CHAIN_STORE_NAME
from fieldlens.inference.quadratic import QuadraticSpectrum, quadratic_spectra
from fieldlens.inference.quadratic.bias_simulations import SIMULATIONS_PER_SET
from fieldlens.inference.quadratic.driver import (
    DEFAULT_SIMULATIONS,
    INSTRUMENT_PARAMETERS,
    count_simulation_sets,
)
from fieldlens.inference.quadratic.masked_estimator import MaskedEstimator, select_pairs
from fieldlens.inference.quadratic.null_tests import ChiSquaredTest, run_null_tests
from fieldlens.inference.quadratic.systematics import build_systematic_variants, subtract_leakage
from fieldlens.instrument import PRIMARY_CHANNEL
from fieldlens.instrument.parameters import SYSTEMATICS
from fieldlens.io import read_chain
from fieldlens.io.paths import PathLike, as_path
from fieldlens.pipeline.commands.base import EstimatorCommand, Report, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.options import ExecutionOptions, accept_list
from fieldlens.pipeline.output.bandpower_tables import (
    BANDPOWERS_FILE,
    COVARIANCE_FILE,
    write_quadratic_tables,
)
from fieldlens.pipeline.output.map_writer import write_kappa
from fieldlens.pipeline.output.run_directory import SIMULATIONS_DIRECTORY, RunDirectory
from fieldlens.pipeline.reporting.formatting import format_pte, format_with_error
from fieldlens.pipeline.reporting.html_report import Section
from fieldlens.pipeline.reporting.map_sections import build_kappa_section
from fieldlens.pipeline.reporting.quality_checks import (
    CheckResult,
    build_check_result,
    describe_instrument_fits,
)
from fieldlens.runtime import open_workers
from fieldlens.runtime.fingerprint import compute_file_digest


@dataclass(frozen=True)
class QuadraticOptions:
    """The options of ``fieldlens qe``.

    Attributes:
        pairs: The estimators to combine, such as EE and EB. By default, all that the maps allow.
        bins: The edges of the multipole bins. By default, the bins span the window of A_phi.
        simulations: The number of simulations for the mean field, RDN0, N1 and the covariance.
        seed: The random seed of the simulations.
        systematics: A run of fieldlens sample, or a chain, that gives the instrument's parameters and their
            errors.
        more_maps: Additional FITS cubes on the same pixels, to analyse with the same mask and simulations.
    """

    pairs: Annotated[Sequence[str] | None, accept_list("XY")] = None
    bins: Annotated[Sequence[float] | None, accept_list("L")] = None
    simulations: int = DEFAULT_SIMULATIONS
    seed: int = 0
    systematics: Annotated[PathLike | None, Parameter(metavar="RUN")] = None
    more_maps: Annotated[Sequence[PathLike], accept_list("FITS")] = ()


def _read_systematics(source: PathLike | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the posterior means and standard deviations of the instrument's parameters in a chain."""
    if source is None:
        return {}, {}
    path = as_path(source)
    chain = read_chain(path / CHAIN_STORE_NAME if (path / CHAIN_STORE_NAME).exists() else path)
    draws = {name: np.asarray(chain["posterior"][name]) for name in SYSTEMATICS if name in chain["posterior"]}
    if not draws:
        raise InputError(f"{path}: samples none of {', '.join(SYSTEMATICS)}")
    if not chain.attrs.get("converged"):
        raise InputError(f"{path}: has not converged, so --systematics cannot use it; extend that run")
    means = {name: np.mean(values, axis=(0, 1)).tolist() for name, values in draws.items()}
    sds = {name: np.std(values, axis=(0, 1)).tolist() for name, values in draws.items()}
    return means, sds


def _summarize_chi_squared(test: ChiSquaredTest) -> Summary:
    return {
        "value": test.value,
        "expected": test.degrees_of_freedom,
        "probability": test.pte,
        "in_band": test.is_within_tolerance,
    }


def _summarize_spectrum(spectrum: QuadraticSpectrum) -> Summary:
    null_tests = run_null_tests(spectrum)
    return {
        "parameters": {
            "A_phi": {"mean": spectrum.A_phi, "sd": spectrum.sd, "mean_error": spectrum.monte_carlo_error}
        },
        "converged": spectrum.converged,
        "chi_squared": _summarize_chi_squared(null_tests.lensing),
        "curl": {
            "mean": spectrum.curl.amplitude,
            "sd": spectrum.curl.sd,
            "chi_squared": _summarize_chi_squared(null_tests.curl),
        },
        "powers": {
            name: {"ratio": test.ratio, "sd": test.sd, "in_band": test.is_within_tolerance}
            for name, test in null_tests.power_ratios.items()
        },
    }


def _build_sections(spectrum: QuadraticSpectrum, mask: Field) -> Iterator[Section]:
    from fieldlens.plotting.quadratic import plot_bandpowers

    caption = (
        "The spectrum of the QE's kappa with its noise biases RDN0 and N1, the debiased bandpowers, "
        "and the curl null test (Figure 5)."
    )
    yield Section("Convergence spectrum", caption, plot_bandpowers(spectrum.lensing, spectrum.curl))
    yield build_kappa_section(mask, {"Wiener-filtered QE": spectrum.filtered_kappa.to_backend("cpu")})


def _format_a_phi(summary: Summary) -> str:
    estimate = summary["parameters"]["A_phi"]
    return f"A_phi = {format_with_error(estimate['mean'], estimate['mean_error'])} +- {estimate['sd']:.3f}"


def _format_chi_squared(entry: Mapping[str, Any]) -> str:
    pte = format_pte(entry["probability"])
    return f"chi-squared is {entry['value']:.1f} for {entry['expected']} degrees of freedom ({pte})"


def _check_spectrum(summary: Summary) -> list[CheckResult]:
    """Check the entries from ``_summarize_spectrum``."""
    estimate = summary["parameters"]["A_phi"]
    relative_error = estimate["mean_error"] / estimate["sd"]
    power_ratios = " and ".join(
        f"{entry['ratio']:.2f} in {name}" for name, entry in summary["powers"].items()
    )
    curl_chi_squared = summary["curl"]["chi_squared"]
    return [
        build_check_result(
            summary["converged"],
            f"There are {{}} simulations: the Monte Carlo error is {relative_error:.2f} "
            "of the statistical error.",
            if_passed="enough",
            if_failed="NOT enough",
            advice="Raise --simulations.",
        ),
        build_check_result(
            all(entry["in_band"] for entry in summary["powers"].values()),
            f"The maps {{}} the simulations that RDN0 uses: the power ratio is {power_ratios}.",
            if_passed="match",
            if_failed="do NOT match",
            advice="Check the calibration, noise, units, beam and sign of U.",
        ),
        build_check_result(
            summary["chi_squared"]["in_band"],
            f"The theory {{}} the bandpowers: {_format_chi_squared(summary['chi_squared'])}.",
            if_passed="fits",
            if_failed="does NOT fit",
        ),
        build_check_result(
            curl_chi_squared["in_band"],
            f"The curl {{}} consistent with zero: {_format_chi_squared(curl_chi_squared)}.",
            if_passed="is",
            if_failed="is NOT",
        ),
    ]


class QuadraticCommand(EstimatorCommand[QuadraticOptions]):
    """Reconstruct the lensing map and its spectrum with the quadratic estimator."""

    name = "qe"
    options_class = QuadraticOptions
    stage_name = "simulating"
    result_names = (BANDPOWERS_FILE, COVARIANCE_FILE)

    def __init__(self, config: PathLike, options: QuadraticOptions, execution: ExecutionOptions) -> None:
        count_simulation_sets(options.simulations, options.seed)  # fails before any file is read
        self._chain_means, self._chain_sds = _read_systematics(options.systematics)
        super().__init__(config, options, execution, additional_maps=options.more_maps, is_marginalized=False)
        self.assessment = self.assessment.omit_fits(self._chain_means)
        configured_values = {
            name: value
            for name, value in self.config_file.config.model.values.items()
            if name in (*SYSTEMATICS, *INSTRUMENT_PARAMETERS)
        }
        self._values = configured_values | self.assessment.get_fitted_values() | self._chain_means
        self._bins = None if options.bins is None else [float(edge) for edge in options.bins]
        survey = self.inputs.survey
        with prefix_errors_with(self.config_file.path):
            self._pairs = list(select_pairs(survey, options.pairs))
            estimator = MaskedEstimator(survey, survey.resolve_values(self._values), self._pairs, self._bins)
        self._set_count = count_simulation_sets(options.simulations, options.seed, len(estimator.bins.ell))
        self._simulation_count = SIMULATIONS_PER_SET * self._set_count
        with prefix_errors_with(*self.config_file.resolve_map_paths(PRIMARY_CHANNEL)):
            self._data_sets = [subtract_leakage(survey, self.inputs.maps_by_channel, self._values)]
            self._variants = build_systematic_variants(
                survey, self.inputs.maps_by_channel, self._values, self._chain_sds
            )
        for path, maps in zip(self.additional_map_paths, self.inputs.additional_maps, strict=True):
            with prefix_errors_with(path):
                self._data_sets.append(subtract_leakage(survey, maps, self._values))

    @property
    def task_count(self) -> int:
        return self._set_count

    def build_settings(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "pairs": self._pairs,
            "bins": self._bins,
            "seed": self.options.seed,
            "systematics": [self._chain_means, self._chain_sds],
            "more_maps": [compute_file_digest(path) for path in self.additional_map_paths],
            **self.config_file.compute_fingerprint(),
            **self.inputs.compute_model_fingerprint(self.assessment.get_fitted_values()),
        }

    def is_complete(self, summary: Summary) -> bool:
        return summary["estimator"]["simulations"] >= self._simulation_count

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        survey = self.inputs.survey
        instrument_values: dict[str, Any] = {
            name: value for name, value in self._values.items() if name in INSTRUMENT_PARAMETERS
        }
        with open_workers(self.execution.workers, self._set_count, self.backend) as workers:
            data_sets = [
                {name: field.to_backend(self.backend) for name, field in maps.items()}
                for maps in (*self._data_sets, *self._variants.values())
            ]
            spectra = quadratic_spectra(
                survey.to_backend(self.backend),
                data_sets,
                pairs=self._pairs,
                bins=self._bins,
                simulations=self._simulation_count,
                seed=self.options.seed,
                out=directory.path / SIMULATIONS_DIRECTORY,
                workers=workers,
                progress=self.execution.progress,
                **instrument_values,
            )
        spectrum = spectra[0]
        additional_spectra = zip(self.additional_map_paths, spectra[1 : len(self._data_sets)], strict=True)
        variant_spectra = zip(self._variants, spectra[len(self._data_sets) :], strict=True)
        estimator = {"pairs": self._pairs, "seed": self.options.seed, "simulations": self._simulation_count}
        summary = {
            **_summarize_spectrum(spectrum),
            "shifts": {name: variant.A_phi - spectrum.A_phi for name, variant in variant_spectra},
            "more_maps": {str(path): _summarize_spectrum(result) for path, result in additional_spectra},
            **self.assessment.summarize(is_marginalized=False),
            "estimator": estimator,
        }
        write_kappa(directory, self.inputs.frame, spectrum.kappa.to_backend("cpu"), "quadratic")
        write_quadratic_tables(directory, spectrum)
        sections = _build_sections(spectrum, survey.primary_channel.mask)
        labels = [str(path) for path in self.additional_map_paths]
        run_details = estimator | self._chain_means
        report = Report("Quadratic estimate", sections, self.config_file, run_details, labels=labels)
        return RunOutput(summary, report, workers.core_count)

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        lines = [
            _format_a_phi(summary),
            f"The curl's amplitude is {summary['curl']['mean']:.3f} +- {summary['curl']['sd']:.3f}",
        ]
        for name, shift in summary["shifts"].items():
            lines.append(f"One standard deviation of {name} shifts A_phi by {shift:+.3f}")
        for path, additional_summary in summary["more_maps"].items():
            lines.append(f"{path}: {_format_a_phi(additional_summary)}")
        return lines

    @classmethod
    def evaluate_checks(cls, summary: Summary) -> list[CheckResult]:
        additional_failures = [
            CheckResult(False, f"{path}: {result.text}")
            for path, additional_summary in summary["more_maps"].items()
            for result in _check_spectrum(additional_summary)
            if not result.passed
        ]
        return [*_check_spectrum(summary), *additional_failures, *describe_instrument_fits(summary)]


def run_qe(
    config: PathLike,
    out: PathLike,
    options: QuadraticOptions = QuadraticOptions(),
    execution: ExecutionOptions = ExecutionOptions(),
) -> RunResult:
    """Reconstruct the lensing map and its bandpowers with the quadratic estimator, as ``fieldlens qe`` does.

    Args:
        config: The path of the configuration file.
        out: The output directory. A run with the same settings is resumed there, and is extended if
            ``options`` has more simulations.
        options: The estimators, bins and simulations, and any systematics or additional maps.
        execution: The backend, the workers, and whether to check the maps and show progress bars.

    Returns:
        The directory and the summary, which includes the null tests.

    Raises:
        InputError: If an option or input is invalid, the maps do not match the model, or ``out`` contains
            another run.
    """
    return QuadraticCommand(config, options, execution).execute(out)
