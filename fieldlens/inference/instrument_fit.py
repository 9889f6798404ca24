"""A fast fit of the calibration, angle and leakage of raw maps, with the lensed CMB taken as Gaussian."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fieldlens.fields import Field, dot, stack
from fieldlens.inference.linear.wiener import GaussianConditional
from fieldlens.instrument import Survey
from fieldlens.instrument.channel import Channel
from fieldlens.instrument.spectrum_comparison import LinearModel, SpectrumComparison
from fieldlens.model import Latent, Normal, Observed, Posterior
from fieldlens.operators import Component, Rotation, covariance
from fieldlens.theory import to_wavenumber_function

# The inner products are stationary at the solution, so their error is of second order in this.
_SOLVER_TOLERANCE = 1e-3
_MIN_RELATIVE_POWER = 0.01


class ParameterFit(NamedTuple):
    """A fitted value and its standard deviation."""

    value: float
    sd: float


type ParameterFits = dict[str, ParameterFit]


class ChannelFit(NamedTuple):
    """A channel's fitted angle and leakage, its spectra after correction for them, and their model."""

    fits: ParameterFits
    spectra: np.ndarray
    model: LinearModel


def _compute_inner_products(
    survey: Survey, channel: Channel, maps: list[Field], values: Mapping[str, Any]
) -> np.ndarray:
    """Return the matrix of x† C^-1 y over the masked ``maps``, where C is lensed CMB plus noise."""
    grid = channel.mask.grid
    spectra = {}
    for name in ("EE", "BB"):
        spectra[name] = values["A_f"] * to_wavenumber_function(survey.lensed_spectra[name])(grid.ell)
        if survey.foreground is not None and name in survey.foreground:
            foreground = to_wavenumber_function(survey.foreground[name])(grid.ell)
            spectra[name] += values["A_fg"] * channel.foreground_weight**2 * foreground
    instrument = (
        values["P_cal"]
        * channel.masks
        @ channel.observation_rotation
        @ channel.build_beam_transfer_operator()
    )
    cmb_field = Latent("f", grid, spin=2)
    data = stack([channel.masks @ field for field in maps])
    posterior = Posterior(
        Normal(cmb_field, cov=covariance(grid, **spectra)),
        Normal(Observed("d", data), mean=instrument @ cmb_field, cov=channel.data_covariance),
    )
    conditional = GaussianConditional(posterior, "f")
    filtered, white = conditional.solve({"d": data}, None, data.batch_shape, tolerance=_SOLVER_TOLERANCE)
    residuals = channel.data_covariance.sqrt.inv @ (data - instrument @ filtered)
    return np.array(
        [dot(residuals[index], residuals) + dot(white[index], white) for index in range(len(maps))]
    )


def _fit_angle_and_leakage(
    survey: Survey, channel: Channel, maps: Field, temperature: Field | None, values: Mapping[str, Any]
) -> tuple[ParameterFits, Field]:
    """Maximize the likelihood of the maps, rotated back and minus the leakage. Also return those maps."""
    polarization = channel.zero_masked_pixels(channel.select_component(maps))
    basis = [polarization, Rotation(degrees=-45) @ polarization]
    if temperature is not None and (temperature.array * channel.mask.array).any():
        basis += [
            channel.observation_rotation @ Component(channel.space, stokes).H @ temperature for stokes in "QU"
        ]
    products = _compute_inner_products(survey, channel, basis, values)
    # The corrected maps have the coefficients (cos 2 psi, sin 2 psi, minus the rotated leakage) in the basis.
    regression = np.linalg.solve(products[2:, 2:], products[2:, :2])
    eigenvalues, eigenvectors = np.linalg.eigh(products[:2, :2] - products[:2, 2:] @ regression)
    cosine, sine = eigenvectors[:, 0] * math.copysign(1, eigenvectors[0, 0])
    rotated_leakage = regression @ [cosine, sine]
    angle_sd = 1 / math.sqrt(max(eigenvalues[1] - eigenvalues[0], 1e-30))
    fits = {
        "psi_pol_deg": ParameterFit(math.degrees(math.atan2(sine, cosine)) / 2, math.degrees(angle_sd) / 2)
    }
    if len(basis) > 2:
        rotation = np.array([[cosine, -sine], [sine, cosine]])
        shift = rotation @ regression @ [-sine, cosine] * angle_sd
        variances = np.diag(rotation @ np.linalg.inv(products[2:, 2:]) @ rotation.T) + shift**2
        offsets = survey.compute_leakage_bias(channel)
        for name, value, variance in zip(offsets, rotation @ rotated_leakage, variances, strict=True):
            fits[name] = ParameterFit(float(value) - offsets[name], math.sqrt(variance))
    coefficients = [cosine, sine, *-rotated_leakage]
    terms = [float(coefficient) * field for coefficient, field in zip(coefficients, basis, strict=True)]
    return fits, sum(terms[1:], terms[0])


def fit_channel(
    survey: Survey,
    comparison: SpectrumComparison,
    maps: Field,
    temperature: Field | None,
    values: Mapping[str, Any],
) -> ChannelFit:
    """Fit ``psi_pol_deg``, and with a template ``eps_Q`` and ``eps_U``, to one channel's maps, on the CPU.

    Args:
        survey: The survey that contains the channel.
        comparison: The channel's simulated spectra at ``values``.
        maps: The channel's raw maps. A temperature channel has no parameter to fit.
        temperature: The channel's leakage template, or None.
        values: A value for every parameter.
    """
    channel = comparison.channel
    if channel.observable.is_polarization:
        fits, corrected = _fit_angle_and_leakage(survey, channel, maps, temperature, values)
    else:
        fits = {}
        corrected = channel.zero_masked_pixels(channel.select_component(maps))
    spectra = comparison.compute_spectra(comparison.apply_pixel_masks(corrected))
    model = comparison.linear_model
    # Stronger lensing or noise than the model's makes the B modes, and so these fits, scatter more.
    error_scale = math.sqrt(max(1.0, np.mean(spectra[-1] / model.spectra[-1])))
    fits = {name: ParameterFit(value, error_scale * sd) for name, (value, sd) in fits.items()}
    return ChannelFit(fits, spectra, model)


def _fit_templates(
    channel_fits: Sequence[ChannelFit], templates: Sequence[Mapping[str, np.ndarray]]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the names, means and covariance of the templates' amplitudes, under unit normal priors."""
    names = sorted({name for channel_templates in templates for name in channel_templates})
    design = np.hstack(
        [
            [np.ravel(channel_templates.get(name, np.zeros_like(fit.spectra))) for name in names]
            for fit, channel_templates in zip(channel_fits, templates, strict=True)
        ]
    )
    data = np.concatenate([fit.spectra.ravel() for fit in channel_fits])
    model = np.concatenate([fit.model.spectra.ravel() for fit in channel_fits])
    relative_errors = np.concatenate([np.ravel(fit.model.relative_errors) for fit in channel_fits])
    amplitudes = np.zeros(len(names))
    for _ in range(2):  # the second iteration takes the errors from the fitted spectra
        errors = relative_errors * np.maximum(model + amplitudes @ design, model / 10)
        weighted = design / errors
        fit_covariance = np.linalg.inv(weighted @ weighted.T + np.eye(len(names)))
        amplitudes = fit_covariance @ weighted @ ((data - model) / errors)
    return names, amplitudes, fit_covariance


def fit_calibrations(
    channel_fits: Mapping[str, ChannelFit], values: Mapping[str, Any], free: Collection[str]
) -> ParameterFits:
    """Fit calibrations and beam errors to spectra, with the noise and the CMB's free parameters marginalized.

    Args:
        channel_fits: The fits of a channel of Q and U, of T or of both, under ``"P"`` and ``"T"``.
        values: A value for every parameter, at which the models were simulated.
        free: Which of ``A_f`` and ``P_cal`` to fit. Both need both channels.

    Returns:
        The fits of ``free``, and of ``beta[0]`` and so on if the models have templates for them.
    """
    templates = []
    for observable_name, fit in channel_fits.items():
        signal_templates = {
            name: fit.model.signal for name in free if name == "A_f" or observable_name == "P"
        }
        noise_template = {f"noise of {observable_name}": fit.model.noise}
        templates.append(fit.model.templates | signal_templates | noise_template)
    names, amplitudes, fit_covariance = _fit_templates([*channel_fits.values()], templates)
    shifts = dict(zip(names, amplitudes.tolist(), strict=True))
    sds = dict(zip(names, np.sqrt(np.diag(fit_covariance)).tolist(), strict=True))
    beam_values = {f"beta[{index}]": value for index, value in enumerate(values["beta"])}
    fits = {
        name: ParameterFit(value + shifts[name], sds[name])
        for name, value in beam_values.items()
        if name in shifts
    }
    cmb_power = max(1 + shifts.get("A_f", 0.0), _MIN_RELATIVE_POWER)
    if "A_f" in free:
        fits["A_f"] = ParameterFit(values["A_f"] * cmb_power, values["A_f"] * sds["A_f"])
    if "P_cal" in free:
        factor = math.sqrt(max(1 + shifts["P_cal"] / cmb_power, _MIN_RELATIVE_POWER))
        sd = sds["P_cal"] / cmb_power / (2 * factor)
        fits["P_cal"] = ParameterFit(values["P_cal"] * factor, values["P_cal"] * sd)
    return fits
