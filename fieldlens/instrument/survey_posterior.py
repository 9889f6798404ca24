"""The standard posterior of a survey (Eq. 8 of Millea et al. 2021), written with the public algebra only."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from fieldlens.errors import InputError
from fieldlens.fields import Field
from fieldlens.instrument.channel import PRIMARY_CHANNEL
from fieldlens.instrument.parameters import (
    LEAKAGE_PARAMETERS,
    create_parameter_symbols,
    is_active,
    require_samplable,
)
from fieldlens.lensing import LenseFlow
from fieldlens.model import Latent, Normal, Observed, Parameter, Posterior

if TYPE_CHECKING:
    from fieldlens.instrument.survey import Survey

_NEGLIGIBLE_LEAKAGE_BIAS = 1e-12  # a smaller bias is rounding error


def build_posterior(
    survey: "Survey", data: Mapping[str, Field], parameters: Mapping[str, Any], temperature: Field | None
) -> Posterior:
    """Build the posterior from data by channel name and the result of ``build_parameters``."""
    template = _prepare_leakage_template(survey, parameters, temperature)
    f = Latent("f", survey.sky_grid, survey.spin)
    phi = Latent("phi", survey.sky_grid)
    C_f, C_phi = survey.signal_prior.build_covariances(parameters)
    C_g = survey.build_foreground_covariance(parameters)
    C_n = {name: channel.data_covariance for name, channel in survey.channels.items()}
    if is_active(parameters["delta_A_L"]):
        C_f, C_n[PRIMARY_CHANNEL] = survey.lensing_like_power.build_covariances(C_f, parameters["delta_A_L"])

    terms = [Normal(f, cov=C_f), Normal(phi, cov=C_phi)]
    foreground = None
    if C_g is not None:
        foreground = Latent("foreground", survey.grid, survey.spin)
        terms.append(Normal(foreground, cov=C_g))
    signals = survey.compute_signals(LenseFlow(phi) @ f, phi, parameters, foreground, template)
    for name, channel in survey.channels.items():
        terms.append(Normal(Observed(name, data[name]), mean=channel.masks @ signals[name], cov=C_n[name]))
    return Posterior(*terms)


def build_parameters(
    survey: "Survey", values: Mapping[str, Any], sample: Collection[str], with_windows: bool
) -> dict[str, Any]:
    """Return a number for each fixed parameter, and an expression for each parameter in ``sample``."""
    require_samplable(sample, has_t_and_p=survey.spin == (0, 2))
    _reject_unused_parameters(survey, sample)
    prior_overrides = {}
    if "delta_A_L" in sample or values["delta_A_L"]:
        prior = survey.lensing_like_power.prior
        if not prior.low < values["delta_A_L"] < prior.high:
            raise InputError(
                f"at this noise level delta_A_L must be within {prior}; got {values['delta_A_L']}"
            )
        prior_overrides["delta_A_L"] = prior
    parameters = create_parameter_symbols(values, sample, prior_overrides)
    initial_values = {
        name: value.default if isinstance(value, Parameter) else value for name, value in parameters.items()
    }
    survey.signal_prior.require_measurable_bandpowers(initial_values, sample)
    if survey.spin == 2:
        for name in LEAKAGE_PARAMETERS:
            if name in sample and abs(survey.mimicked_leakage[name]) > _NEGLIGIBLE_LEAKAGE_BIAS:
                parameters[name] = parameters[name] + survey.mimicked_leakage[name]
    if with_windows:
        for name in survey.signal_prior.spectrum_names:
            bin_count = len(survey.signal_prior.get_window_edges(name)) - 1
            parameters[f"window_{name}"] = Parameter(f"window_{name}", 1.0, shape=(bin_count,))
    return parameters


def _reject_unused_parameters(survey: "Survey", sample: Collection[str]) -> None:
    if "A_fg" in sample and survey.foreground is None:
        raise InputError("cannot sample A_fg, since the survey has no foreground")
    if survey.spin == 0:
        for name in ("P_cal", "psi_pol_deg", *LEAKAGE_PARAMETERS):
            if name in sample:
                raise InputError(f"cannot sample {name}, since the survey has no polarization channel")


def _prepare_leakage_template(
    survey: "Survey", parameters: Mapping[str, Any], temperature: Field | None
) -> Field | None:
    """Return the observed T map with zeros in masked pixels, or None if the model does not need it."""
    if survey.spin != 2 or not any(is_active(parameters[name]) for name in LEAKAGE_PARAMETERS):
        return None
    if len(survey.cmb_channels) > 1:
        raise InputError(
            "with several frequencies, the leakage eps_Q or eps_U needs temperature in the model; "
            f"got only the polarization channels {', '.join(survey.cmb_channels)}"
        )
    if temperature is None:
        return None
    try:
        return survey.primary_channel.zero_masked_pixels(temperature)
    except InputError as error:
        raise InputError(f"the leakage eps_Q or eps_U needs the T map, but {error}") from error
