"""Compares the maps with their model before a run, and decides which instrument parameters must be fitted."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any, Self

from fieldlens.backends import NO_PLANS, use_plans
from fieldlens.errors import prefix_errors_with
from fieldlens.fields import Field
from fieldlens.inference.instrument_fit import (
    ChannelFit,
    ParameterFit,
    ParameterFits,
    fit_calibrations,
    fit_channel,
)
from fieldlens.instrument import Survey
from fieldlens.instrument.data_checks import Mismatch, check_noise_unit, find_mismatches
from fieldlens.instrument.observables import TEMPERATURE
from fieldlens.instrument.parameters import PARAMETERS
from fieldlens.instrument.spectrum_comparison import SpectrumComparison
from fieldlens.model import Uniform
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.loading.survey_loader import SurveyInputs

REJECTION_SIGMAS = 3.5
# A calibration with a larger error than this is degenerate with a sampled parameter of the CMB spectra.
_MAX_CALIBRATION_SD = 0.05


def get_parameter_name(entry_name: str) -> str:
    """Return ``beta`` for ``beta[0]``."""
    return entry_name.partition("[")[0]


@dataclass(frozen=True)
class Assessment:
    """The result of comparing maps with their model. The default stands for maps that were not assessed.

    Attributes:
        mismatches: The disagreements. A fatal one stops a run.
        fits: The fits of the sampled and the added parameters, by entry name, such as ``beta[0]``.
        added_parameters: The parameters that the configuration does not mention, but that a run must fit.
        rejected_parameters: The added parameters whose default the data reject.
    """

    mismatches: list[Mismatch] = field(default_factory=list)
    fits: ParameterFits = field(default_factory=dict)
    added_parameters: tuple[str, ...] = ()
    rejected_parameters: tuple[str, ...] = ()

    def get_fitted_values(self) -> dict[str, Any]:
        """Return the fitted values by parameter name. The entries of a vector parameter form a list."""
        values: dict[str, Any] = {}
        for entry_name, fit in self.fits.items():
            parameter_name = get_parameter_name(entry_name)
            if parameter_name == entry_name:
                values[parameter_name] = fit.value
            else:
                values.setdefault(parameter_name, []).append(fit.value)
        return values

    def omit_fits(self, parameter_names: Collection[str]) -> Self:
        """Return a copy without the fits of ``parameter_names``, which have values from elsewhere."""
        fits = {
            name: fit for name, fit in self.fits.items() if get_parameter_name(name) not in parameter_names
        }
        return replace(self, fits=fits)

    def summarize(self, is_marginalized: bool) -> dict[str, Any]:
        """Return the entry of ``summary.json`` for a run that marginalizes the parameters, or fixes them."""
        entries = {
            name: {
                **fit._asdict(),
                "added": name in self.added_parameters,
                "rejected": name in self.rejected_parameters,
                "marginalized": is_marginalized,
            }
            for name, fit in self.fits.items()
            if name in self.added_parameters or not is_marginalized
        }
        return {"instrument": entries} if entries else {}


def _count_decimals(sd: float) -> int:
    """Return the number of decimals that resolves the second significant digit of ``sd``."""
    return 1 - math.floor(math.log10(sd))


def format_fit(name: str, fit: ParameterFit) -> str:
    """Format a fit as ``P_cal = 1.052 +- 0.013``."""
    decimals = max(0, _count_decimals(fit.sd))
    return f"{name} = {fit.value:.{decimals}f} +- {fit.sd:.{decimals}f}"


def _is_rejected(fit: ParameterFit, value: float, value_sd: float = 0.0, test_count: int = 1) -> bool:
    """Return whether ``fit`` excludes ``value``, with a Bonferroni correction for ``test_count`` tests."""
    threshold = -NormalDist().inv_cdf(NormalDist().cdf(-REJECTION_SIGMAS) / test_count)
    return abs(fit.value - value) > threshold * math.hypot(fit.sd, value_sd)


def _round_into_prior(name: str, fit: ParameterFit) -> ParameterFit:
    """Round to a tenth of the sd or finer, so that a resumed run finds the same value on any processor."""
    value = round(fit.value, _count_decimals(fit.sd))
    _, prior = PARAMETERS[get_parameter_name(name)]
    if isinstance(prior, Uniform):
        margin = (prior.high - prior.low) / 1000
        value = min(max(value, prior.low + margin), prior.high - margin)
    return ParameterFit(value, fit.sd)


def _select_smallest_errors(fits_by_table: Mapping[str, ParameterFits]) -> ParameterFits:
    """Return the most precise fit of each parameter."""
    best_fits: ParameterFits = {}
    for fits in fits_by_table.values():
        for name, fit in fits.items():
            if name not in best_fits or fit.sd < best_fits[name].sd:
                best_fits[name] = fit
    return best_fits


def _has_fatal_mismatch(mismatches: Iterable[Mismatch]) -> bool:
    return any(mismatch.is_fatal for mismatch in mismatches)


class _Assessor:
    """Fits instrument parameters to maps of a survey, and compares the fits with the configuration."""

    def __init__(self, config_file: ConfigFile, survey: Survey) -> None:
        config = config_file.config
        self._survey = survey
        self._channel_specs = config.channel_specs
        self._sampled = set(config.sampled_parameters)
        self._fixed = config.model.values.keys() - self._sampled
        with prefix_errors_with(config_file.path):
            self._values = survey.resolve_values(config.model.values)
            self._comparisons = {
                name: SpectrumComparison(survey, channel, self._values, self._sampled)
                for name, channel in survey.cmb_channels.items()
            }

    def compare_maps(self, maps: Mapping[str, Field]) -> tuple[list[Mismatch], dict[str, ParameterFits]]:
        """Return the mismatches, and the fits of each frequency by the name of its table."""
        mismatches = []
        channel_fits = {}
        for name, comparison in self._comparisons.items():
            table_name = self._channel_specs[name].table_name
            temperature = self._survey.get_leakage_template(name, maps)
            for is_fatal, text in find_mismatches(comparison, maps[name], temperature):
                mismatches.append(Mismatch(is_fatal, f"[{table_name}] {text}"))
            # With negligible noise, the linear solves of the fit would not converge.
            if comparison.has_enough_bins and not any(check_noise_unit(comparison.channel)):
                channel_fits[name] = fit_channel(
                    self._survey, comparison, maps[name], temperature, self._values
                )
        return mismatches, self._combine_channel_fits(channel_fits)

    def _combine_channel_fits(self, channel_fits: Mapping[str, ChannelFit]) -> dict[str, ParameterFits]:
        """Fit the calibrations of each frequency, using its temperature channel or else the first one."""
        temperature_fits = {
            name: fit
            for name, fit in channel_fits.items()
            if self._channel_specs[name].observable == TEMPERATURE
        }
        default_temperature_fit = next(iter(temperature_fits.values()), None)
        fits_by_table = {}
        for name, fit in channel_fits.items():
            table_name = self._channel_specs[name].table_name
            if name not in temperature_fits:
                fits_by_observable = {"P": fit}
                if temperature_fit := temperature_fits.get(f"{name}_T", default_temperature_fit):
                    fits_by_observable["T"] = temperature_fit
                fits_by_table[table_name] = fit.fits | self._fit_calibrations(fits_by_observable)
            elif self._survey.spin == 0:
                fits_by_table[table_name] = self._fit_calibrations({"T": fit})
        return fits_by_table

    def _fit_calibrations(self, channel_fits: Mapping[str, ChannelFit]) -> ParameterFits:
        """Polarization measures only P_cal² A_f, so A_f stays fixed unless it is sampled or T rejects it."""
        if "P" not in channel_fits or ("T" not in channel_fits and "A_f" in self._sampled):
            return fit_calibrations(channel_fits, self._values, ["A_f"])
        if "T" in channel_fits:
            fits = fit_calibrations(channel_fits, self._values, ["A_f", "P_cal"])
            if "A_f" in self._sampled or _is_rejected(fits["A_f"], self._values["A_f"]):
                return fits
        return fit_calibrations(channel_fits, self._values, ["P_cal"])

    def _describe_unusable_fit(self, name: str, fit: ParameterFit) -> str | None:
        """Return the reason, if any, why a sampled or rejected parameter cannot take its fitted value."""
        fit_text = format_fit(name, fit)
        if name in self._fixed:
            return (
                f"the data reject the fixed value {name} = {self._values[name]:g}, and give {fit_text}: "
                "correct or remove that value"
            )
        if _is_rejected(fit, _round_into_prior(name, fit).value):
            _, prior = PARAMETERS[get_parameter_name(name)]
            return f"the data give {fit_text}, outside its prior {prior}: correct the maps for it"
        if name.startswith("eps_") and self._survey.spin == 2 and len(self._comparisons) > 1:
            return (
                f"the data give the leakage {fit_text}, which with several frequencies needs temperature in "
                "the model: add [temperature], or correct the maps for it"
            )
        return None

    def _select_fits(self, fits: ParameterFits) -> tuple[ParameterFits, list[str], list[Mismatch]]:
        """Return the fits that a run uses, the parameters with a rejected default, and their mismatches."""
        selected_fits: ParameterFits = {}
        rejected_parameters = []
        mismatches = []
        for name, fit in fits.items():
            is_sampled = get_parameter_name(name) in self._sampled
            if not (is_sampled or _is_rejected(fit, self._values[name])):
                continue
            if reason := self._describe_unusable_fit(name, fit):
                mismatches.append(Mismatch(is_fatal=True, text=reason))
                continue
            selected_fits[name] = _round_into_prior(name, fit)
            if not is_sampled:
                rejected_parameters.append(name)
                text = (
                    f"the data reject the default {name} = {self._values[name]:g}, "
                    f"and give {format_fit(name, fit)}: runs fit it"
                )
                mismatches.append(Mismatch(is_fatal=False, text=text))
        return selected_fits, rejected_parameters, mismatches

    def assess_maps(self, maps: Mapping[str, Field]) -> Assessment:
        """Compare maps with their model, and decide which parameters a run must fit."""
        mismatches, fits_by_table = self.compare_maps(maps)
        best_fits = _select_smallest_errors(fits_by_table)
        selected_fits, rejected_parameters, fit_mismatches = self._select_fits(best_fits)
        # A fatal mismatch is the more likely cause of an anomalous fit, so it is reported alone.
        if not _has_fatal_mismatch(mismatches):
            mismatches += fit_mismatches
        added_parameters = list(rejected_parameters)
        # Maps with one uncorrected error may have another, and a quadratic estimate of A_phi scales as
        # P_cal^4, so even a calibration error below the threshold matters.
        if rejected_parameters and "P_cal" not in {*self._sampled, *self._fixed, *rejected_parameters}:
            calibration = best_fits.get("P_cal")
            if calibration and calibration.sd < _MAX_CALIBRATION_SD:
                selected_fits["P_cal"] = _round_into_prior("P_cal", calibration)
                added_parameters.append("P_cal")
        if len(fits_by_table) > 1 and not _has_fatal_mismatch(mismatches):
            advice = "all channels share that parameter, so correct these maps for it"
            mismatches += self.find_conflicts(fits_by_table, selected_fits, advice)
        return Assessment(mismatches, selected_fits, tuple(added_parameters), tuple(rejected_parameters))

    def find_conflicts(
        self,
        fits_by_table: Mapping[str, ParameterFits],
        adopted_fits: ParameterFits,
        advice: str,
        test_count: int = 1,
    ) -> Iterator[Mismatch]:
        """Yield a mismatch for each fit that rejects its parameter's adopted fit, or else its fixed value."""
        for table_name, fits in fits_by_table.items():
            for name, fit in fits.items():
                value, sd = adopted_fits.get(name) or (self._values.get(name), 0.0)
                if value is not None and _is_rejected(fit, value, sd, test_count):
                    text = f"the maps give {format_fit(name, fit)}, but the model has {value:g}"
                    yield Mismatch(is_fatal=True, text=f"[{table_name}] {text}: {advice}")


@use_plans(NO_PLANS)
def assess_inputs(
    config_file: ConfigFile,
    inputs: SurveyInputs,
    additional_paths: Sequence[Path] = (),
    is_marginalized: bool = True,
) -> Assessment:
    """Compare the maps with their model, and fit the instrument parameters.

    Args:
        config_file: The configuration.
        inputs: The content of its files.
        additional_paths: The files of ``inputs.additional_maps``, which must agree with the same model.
        is_marginalized: Whether the run infers the fitted parameters for each additional data set separately.
    """
    survey = inputs.survey
    for name, channel in survey.cmb_channels.items():
        # Raises for a missing component or an unmasked NaN, with the names of the files.
        with prefix_errors_with(*config_file.resolve_map_paths(name)):
            channel.zero_masked_pixels(channel.select_component(inputs.maps_by_channel[name]))
    assessor = _Assessor(config_file, survey)
    assessment = assessor.assess_maps(inputs.maps_by_channel)
    adopted_fits = {
        name: ParameterFit(fit.value, math.inf if is_marginalized else fit.sd)
        for name, fit in assessment.fits.items()
    }
    for path, maps in zip(additional_paths, inputs.additional_maps, strict=True):
        with prefix_errors_with(path):
            mismatches, fits_by_table = assessor.compare_maps(survey.split_by_channel(maps))
        advice = "analyse these maps in a separate run"
        mismatches += assessor.find_conflicts(fits_by_table, adopted_fits, advice, len(additional_paths))
        assessment.mismatches.extend(Mismatch(is_fatal, f"{path}: {text}") for is_fatal, text in mismatches)
    return assessment
