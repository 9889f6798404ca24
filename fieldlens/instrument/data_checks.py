"""Checks of raw maps against their model, which diagnose common errors in units, conventions and settings."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fieldlens.fields import Basis, Field
from fieldlens.fields.grid import ARCMIN
from fieldlens.instrument.channel import Channel
from fieldlens.instrument.source_detection import find_source_peaks
from fieldlens.instrument.spectrum_comparison import SpectrumComparison, SpectrumFit
from fieldlens.operators import Component, Operator, Rotation
from fieldlens.operators.fourier_approximation import compute_fourier_entries
from fieldlens.projection.pixel_coordinates import convert_pixel_to_world

# The decrease in chi-squared that establishes an amplitude error, and an error of convention.
_AMPLITUDE_DELTA_CHI_SQUARED = 16.0
_CONVENTION_DELTA_CHI_SQUARED = 30.0
# The amplitude ratios between maps and model that give a warning, that stop a run, and that suggest a unit.
_WARNING_FACTOR = 1.12
_FATAL_FACTOR = 1.5
_UNIT_ERROR_FACTOR = 10
_MAX_QU_AMPLITUDE_RATIO = 3.0
_MIN_BEAM_RATIO = 1e-3  # between ell_max and ell_min
_FATAL_SOURCE_SIGMAS = 12.0
_MIN_NOISE_UK_ARCMIN = 0.03  # a tenth of the noise of the deepest planned survey
# The mask values that count as apodized, and the pixel count of all planes that gives an amplitude to 10%.
_APODIZED_RANGE = (0.05, 0.6)
_MIN_APODIZED_PIXELS = 200
_MIN_APODIZED_AMPLITUDE = 0.6


class Mismatch(NamedTuple):
    """A disagreement between maps and their model.

    Attributes:
        is_fatal: Whether it would invalidate any result.
        text: A description, with the setting to check.
    """

    is_fatal: bool
    text: str


def find_mismatches(comparison: SpectrumComparison, maps: Field, temperature: Field | None) -> list[Mismatch]:
    """Check the raw maps of one channel, on the CPU.

    Errors that would distort the later checks are reported alone. The spectra are not checked if the band has
    too few modes.

    Args:
        comparison: The simulations of the channel.
        maps: The raw maps.
        temperature: The channel's leakage template, if it has one.
    """
    channel = comparison.channel
    observed = channel.zero_masked_pixels(channel.select_component(maps))
    if not observed.array.any():
        return [Mismatch(True, "the maps are zero in every unmasked pixel")]
    if unit_mismatches := list(check_noise_unit(channel)):
        return unit_mismatches
    if not comparison.has_enough_bins:
        return []

    masked = comparison.apply_pixel_masks(observed)
    if plane_mismatches := list(_check_qu_amplitudes(comparison, masked)):
        return plane_mismatches
    source_mismatches = list(_check_point_sources(comparison, masked))
    if any(mismatch.is_fatal for mismatch in source_mismatches):
        return source_mismatches
    if apodization_mismatches := list(_check_apodization(comparison, observed)):
        return apodization_mismatches

    spectra = _compute_corrected_spectra(comparison, masked, temperature)
    fit = comparison.fit_amplitudes(spectra)
    if convention_mismatches := list(_check_conventions(comparison, observed, temperature, spectra, fit)):
        return source_mismatches + convention_mismatches
    return source_mismatches + list(_check_amplitudes(comparison, spectra, fit))


def check_noise_unit(channel: Channel) -> Iterator[Mismatch]:
    """Detect an implausibly low noise level, which spectra cannot show if the signal dominates every bin."""
    variances = next(iter(compute_fourier_entries(channel.noise_covariance, channel.space).values()))
    power = np.median(variances[channel.analysed_modes]) * channel.mask.grid.spectrum_normalization
    level = math.sqrt(power) / ARCMIN
    if level < _MIN_NOISE_UK_ARCMIN:
        problem = f"the model's noise is {level:.2g} uK arcmin, far below that of any survey"
        yield Mismatch(True, f"{problem}: check the noise, which is in uK arcmin")


def _check_qu_amplitudes(comparison: SpectrumComparison, masked: Field) -> Iterator[Mismatch]:
    """Detect a T map in place of Q or U, and planes with different units."""
    channel = comparison.channel
    if not channel.observable.is_polarization:
        return
    is_unmasked = channel.mask.array > 0

    def compute_qu_ratio(field: Field) -> float:
        # The median difference of adjacent pixels is insensitive to sources and to large-scale leakage.
        pixels = (channel.observation_rotation @ field).to(Basis.STOKES_MAP).array
        q, u = np.median(abs(np.diff(pixels))[:, is_unmasked[:, 1:]], axis=1).astype(float) + 1e-300
        return q / u

    ratio = compute_qu_ratio(masked) / compute_qu_ratio(comparison.masked_simulations[0])
    factor = math.exp(abs(math.log(ratio)))
    if factor > _MAX_QU_AMPLITUDE_RATIO:
        problem = f"Q and U differ in amplitude by a factor of {factor:.2g}"
        yield Mismatch(True, f"{problem}: check that the maps are in the order T, Q, U, and have one unit")


def _check_point_sources(comparison: SpectrumComparison, masked: Field) -> Iterator[Mismatch]:
    peaks = find_source_peaks(comparison, masked)
    if not peaks.peak_count:
        return
    if wcs := comparison.grid.wcs:
        longitude, latitude = convert_pixel_to_world(wcs, peaks.column, peaks.row)
        location = f"({float(longitude):.3f}, {float(latitude):.3f}) degrees"
    else:
        location = f"pixel [{peaks.row}, {peaks.column}]"
    problem = f"a point source is not masked, of {peaks.max_sigmas:.0f} standard deviations at {location}"
    if peaks.peak_count > 1:
        problem += f", with {peaks.peak_count - 1} more peaks"
    is_fatal = peaks.max_sigmas > _FATAL_SOURCE_SIGMAS
    yield Mismatch(is_fatal, f"{problem}: set sources in [masking] to a catalogue")


def _check_apodization(comparison: SpectrumComparison, maps: Field) -> Iterator[Mismatch]:
    """Detect maps that were already multiplied by the mask, which the model would apply a second time."""
    from scipy.ndimage import laplace, minimum_filter

    mask = comparison.channel.mask.array
    local_minimum = minimum_filter(mask, 3)
    is_apodized = (mask > _APODIZED_RANGE[0]) & (mask < _APODIZED_RANGE[1]) & (local_minimum > 0)
    is_interior = local_minimum > 0.9
    pixel_count = comparison.channel.space.component_count * min(is_apodized.sum(), is_interior.sum())
    if pixel_count < _MIN_APODIZED_PIXELS:
        return

    def compute_edge_ratio(field: Field) -> float:
        laplacian = abs(laplace(field.to(Basis.STOKES_MAP).planes.astype(float), axes=(-2, -1)))
        return np.median(laplacian[:, is_apodized]) / (np.median(laplacian[:, is_interior]) + 1e-300)

    amplitude = compute_edge_ratio(maps) / compute_edge_ratio(comparison.raw_simulation)
    if amplitude < _MIN_APODIZED_AMPLITUDE:
        problem = f"the maps have {amplitude:.2f} times the expected amplitude where the mask is apodized"
        yield Mismatch(True, f"{problem}, so they were multiplied by it already: give the unmasked maps")


def _compute_corrected_spectra(
    comparison: SpectrumComparison, masked: Field, temperature: Field | None
) -> np.ndarray:
    """Return the spectra after removing the angle and the leakage that a fit to the B modes finds.

    The model has parameters for both, so neither counts as a mismatch.
    """
    channel = comparison.channel
    if not channel.observable.is_polarization:
        return comparison.compute_spectra(masked)
    leakage_templates = []
    if temperature is not None:
        for stokes in "QU":
            template = Component(channel.space, stokes).H @ temperature
            leakage_templates.append(comparison.apply_pixel_masks(template))
    weights = np.sqrt(comparison.inverse_power[1] * comparison.grid.mode_weights)

    def flatten_weighted(modes: np.ndarray) -> np.ndarray:
        return (weights * modes).ravel().view(float)

    e_modes, b_modes = masked.array
    regressors = [flatten_weighted(e_modes)]
    regressors += [flatten_weighted(template.array[1]) for template in leakage_templates]
    norms = np.linalg.norm(regressors, axis=1) + 1e-300
    coefficients = np.linalg.lstsq(np.transpose(regressors) / norms, flatten_weighted(b_modes))[0] / norms
    angle_deg = math.degrees(math.atan(coefficients[0])) / 2
    leakage = sum(
        float(coefficient) * template
        for coefficient, template in zip(coefficients[1:], leakage_templates, strict=True)
    )
    return comparison.compute_spectra(Rotation(degrees=-angle_deg) @ (masked - leakage))


def _undo_convention_errors(maps: Field, rotation: Operator) -> dict[str, Field]:
    """Return the Q and U maps corrected for each possible error, by the message that reports that error."""
    u_negated = maps.wrap(maps.array * np.array([1, -1], maps.array.dtype)[:, None, None], maps.grid)
    swapped = maps.wrap(maps.array[::-1].copy(), maps.grid)
    return {
        'U has the wrong sign: set convention = "IAU", or "COSMO" if the maps are read as IAU now': u_negated,
        "Q and U are swapped: check the order of maps, or of layers": swapped,
        "Q and U are flattened already, and would be flattened twice: set flattened = true": rotation @ maps,
        "the reader undid a flattening that Q and U do not have: set flattened = false": rotation.H @ maps,
    }


def _check_conventions(
    comparison: SpectrumComparison,
    maps: Field,
    temperature: Field | None,
    spectra: np.ndarray,
    fit: SpectrumFit,
) -> Iterator[Mismatch]:
    """Detect the error of polarization convention whose correction most improves ``fit`` to ``spectra``."""
    channel = comparison.channel
    if not channel.observable.is_polarization:
        return
    chi_squared_by_message = {}
    for message, corrected in _undo_convention_errors(maps, channel.observation_rotation).items():
        masked = comparison.apply_pixel_masks(corrected)
        corrected_spectra = _compute_corrected_spectra(comparison, masked, temperature)
        # Each error mixes E into B. A change that raises BB could only compensate for another model error.
        if np.log(corrected_spectra[1] / spectra[1]).mean() < 0:
            chi_squared_by_message[message] = comparison.fit_amplitudes(corrected_spectra).chi_squared
    if not chi_squared_by_message:
        return
    message, chi_squared = min(chi_squared_by_message.items(), key=lambda item: item[1])
    if chi_squared < min(fit.chi_squared - _CONVENTION_DELTA_CHI_SQUARED, fit.chi_squared / 2):
        yield Mismatch(True, message)


def _check_amplitudes(
    comparison: SpectrumComparison, spectra: np.ndarray, fit: SpectrumFit
) -> Iterator[Mismatch]:
    """Detect significant errors in the amplitudes of the signal, the noise and the beam."""

    def compute_error_factor(name: str, amplitude: float) -> float:
        """Return the larger of ``amplitude`` and its inverse, or 1 if the error is small or insignificant."""
        factor = max(amplitude, 1 / amplitude)
        if factor <= _WARNING_FACTOR:
            return 1.0
        null_fit = comparison.fit_amplitudes(spectra, **{name: 1.0})
        return factor if null_fit.chi_squared > fit.chi_squared + _AMPLITUDE_DELTA_CHI_SQUARED else 1.0

    channel = comparison.channel
    signal_factor = compute_error_factor("signal", fit.signal)
    noise_factor = compute_error_factor("noise", fit.noise)
    beam_factor = compute_error_factor("beam", fit.beam)
    is_beam_too_wide = (
        channel.beam(channel.ell_max) < _MIN_BEAM_RATIO * channel.beam(channel.ell_min)
        and max(signal_factor, beam_factor) > _FATAL_FACTOR
        # A wrong unit or calibration would scale the signal and the noise equally.
        and abs(math.log(fit.signal / fit.noise)) > math.log(_FATAL_FACTOR)
    )
    if is_beam_too_wide:
        problem = "the maps contain signal that the model's beam would suppress"
        yield Mismatch(True, f"{problem}: check beam, whose FWHM is in arcmin")
        return
    if signal_factor > 1:
        if signal_factor > _UNIT_ERROR_FACTOR:
            advice = "check unit"
        else:
            advice = "check the calibration, the unit and the beam's normalization"
        problem = f"the signal amplitude is {fit.signal:.2g} times the model's"
        yield Mismatch(signal_factor > _FATAL_FACTOR, f"{problem}: {advice}")
    if noise_factor > 1 and signal_factor <= _UNIT_ERROR_FACTOR:
        if noise_factor > _UNIT_ERROR_FACTOR:
            advice = "check unit, and the noise, which is in uK arcmin"
        else:
            advice = "check the noise, which is the level of each Stokes parameter"
        problem = f"the noise is {fit.noise:.3g} times the model's"
        yield Mismatch(noise_factor > _FATAL_FACTOR, f"{problem}: {advice}")
    if beam_factor > 1:
        direction = "narrower" if fit.beam > 1 else "wider"
        problem = f"the beam is {direction} than the model's, with {fit.beam:.2g} times its B_l at ell_max"
        yield Mismatch(beam_factor > _FATAL_FACTOR, f"{problem}: check beam, pixel_window and transfer")
