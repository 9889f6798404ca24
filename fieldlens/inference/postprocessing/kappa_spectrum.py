"""The spectrum of a filtered convergence map, with its expectation and its reconstruction noise."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.fields import Field, Grid, Map, Space, power_spectrum, to_wavenumber
from fieldlens.fields.geometry import Geometry
from fieldlens.fields.resampling import copy_modes, find_common_orders
from fieldlens.instrument import Survey
from fieldlens.lensing.reconstruction_noise import compute_iterated_noise
from fieldlens.operators import covariance
from fieldlens.operators.fourier_approximation import compute_fourier_entries

_MAX_DEFAULT_MULTIPOLE = 2000
_DEFAULT_BIN_COUNT = 12


class KappaSpectrum(NamedTuple):
    """Raw C_L of the convergence in bins, of shape ``(bin_count,)``. An empty bin contains NaN.

    Attributes:
        ell: The mean multipole of each bin.
        measured: The spectrum of the masked estimate, divided by the mask's mean square.
        expected: The expectation of ``measured`` for a Wiener-filtered map: C^2 / (C + N), convolved with the
            mask's spectrum, where C is the prior of the estimate.
        expected_sd: The Gaussian standard deviation of ``measured``.
        theory: The survey's theory spectrum, with no parameter applied.
        noise: The reconstruction noise N, as the harmonic mean of each bin.
    """

    ell: np.ndarray
    measured: np.ndarray
    expected: np.ndarray
    expected_sd: np.ndarray
    theory: np.ndarray
    noise: np.ndarray


def _compute_kappa_factor(geometry: Geometry) -> np.ndarray:
    """Return the ratio of the convergence's spectrum to the potential's spectrum."""
    return geometry.ell**4 / 4


def _transfer_modes(power: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """Copy a spectrum to another grid of the same patch. Modes that ``source`` lacks are zero."""
    if source.shape == target.shape:
        return power
    orders = find_common_orders(source.shape, target.shape)
    return copy_modes(power, np.zeros(target.fourier_shape), orders)


def _compute_cmb_inverse_noise(survey: Survey, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return 1 / N_l of the combined CMB channels by spectrum name, with any foreground marginalized."""
    inverse_noise = survey.compute_inverse_noise(values["beta"], values["P_cal"])
    foreground_covariance = survey.build_foreground_covariance(values)
    if foreground_covariance is None:
        return inverse_noise
    normalization = survey.grid.spectrum_normalization
    foreground_variances = compute_fourier_entries(foreground_covariance, Space(survey.grid, survey.spin))
    cross_precisions = {name: np.zeros(survey.grid.ell.shape) for name in inverse_noise}
    foreground_precisions = {name: np.zeros(survey.grid.ell.shape) for name in inverse_noise}
    for channel in survey.cmb_channels.values():
        beam_errors = survey.select_beam_errors(channel, values["beta"])
        precision = channel.build_inverse_noise(beam_errors, values["P_cal"])
        for name, entries in compute_fourier_entries(precision, channel.space).items():
            cross_precisions[name] += channel.foreground_weight * entries
            foreground_precisions[name] += channel.foreground_weight**2 * entries
    for name in inverse_noise:
        variance = foreground_variances[name]
        loss = cross_precisions[name] ** 2 * variance / (1 + variance * foreground_precisions[name])
        inverse_noise[name] = np.maximum(inverse_noise[name] - loss / normalization, 0)
    return inverse_noise


def compute_kappa_signal_and_precision(
    survey: Survey, parameter_values: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the prior C_L and the inverse noise 1 / N_L of the convergence on the modes of ``survey.grid``.

    The noise is the iterated N0 far from the mask's edges, combined with the noise of any tracers.
    """
    grid = survey.grid
    sky_grid = survey.sky_grid
    values = survey.resolve_values() | dict(parameter_values)
    cmb_covariance, phi_covariance = survey.priors(values)
    # A precision's entries are 1 / N_l times the normalization, and covariance() divides by it once.
    precisions = {
        name: _transfer_modes(inverse_noise, grid, sky_grid) * sky_grid.spectrum_normalization**2
        for name, inverse_noise in _compute_cmb_inverse_noise(survey, values).items()
    }
    noise = compute_iterated_noise(
        cmb_covariance, phi_covariance, covariance(sky_grid, **precisions), Space(sky_grid, survey.spin)
    )
    phi_variance = compute_fourier_entries(phi_covariance, Space(sky_grid))["TT"]
    phi_power = _transfer_modes(phi_variance * sky_grid.spectrum_normalization, sky_grid, grid)
    phi_precision = _transfer_modes(noise.inverse_n0 / sky_grid.spectrum_normalization, sky_grid, grid)
    kappa_factor = _compute_kappa_factor(grid)
    precision = phi_precision / np.where(kappa_factor > 0, kappa_factor, np.inf)
    for channel in survey.channels.values():
        if not channel.observable.is_cmb:
            (entries,) = compute_fourier_entries(channel.inverse_noise, channel.space).values()
            precision += entries / grid.spectrum_normalization
    return kappa_factor * phi_power, precision


def _convolve_with_window(power: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return the expected spectrum of a flat, periodic map with spectrum ``power``, times ``window``."""
    autocorrelation = np.fft.irfft2(abs(np.fft.rfft2(window)) ** 2, window.shape) / window.size
    return np.fft.rfft2(np.fft.irfft2(power, window.shape) * autocorrelation).real


def _choose_bin_edges(survey: Survey) -> np.ndarray:
    """Return logarithmic edges, at least two fundamental modes apart, up to the measurable multipoles."""
    grid = survey.grid
    fundamental = max(grid.ell[0, 1], grid.ell[1, 0])
    channel_ell_max = max(channel.ell_max for channel in survey.channels.values())
    highest_edge = max(min(_MAX_DEFAULT_MULTIPOLE, channel_ell_max, grid.nyquist), 3 * fundamental)
    candidates = np.geomspace(0.9 * fundamental, highest_edge, _DEFAULT_BIN_COUNT + 1)
    edges = [candidates[0]]
    for edge in candidates[1:]:
        if edge - edges[-1] >= 2 * fundamental:
            edges.append(edge)
    return np.array(edges)


def compute_kappa_spectrum(
    survey: Survey, kappa_map: Field, parameter_values: Mapping[str, Any], edges: ArrayLike | None = None
) -> KappaSpectrum:
    """Compare the spectrum of a MAP estimate or a posterior mean with that of a Wiener-filtered map.

    The expectation omits the higher noise near the mask's edges, any mean field, and Monte Carlo noise.

    Args:
        survey: The survey, on the CPU. The mask of its primary channel weights the pixels.
        kappa_map: The estimate of the convergence on ``survey.grid``, without batch axes.
        parameter_values: The values at which the map was estimated. Other parameters have their defaults.
        edges: The multipoles that bound the bins. By default the bins are logarithmic, up to 2000.
    """
    geometry: Geometry = survey.grid
    edges = _choose_bin_edges(survey) if edges is None else edges
    bins = geometry.build_multipole_bins(edges)
    mask = survey.primary_channel.mask.array.astype(float)
    window = mask / np.sqrt((mask**2).mean())
    signal, precision = compute_kappa_signal_and_precision(survey, parameter_values)
    expected = _convolve_with_window(signal**2 * precision / (1 + signal * precision), window)
    independent_mode_counts = bins.modes / (window**4).mean()
    mean_precision = bins.mean(precision)
    return KappaSpectrum(
        ell=bins.mean(geometry.multipole),
        measured=power_spectrum(Map(window, survey.grid) * kappa_map.to(Map), bins=to_wavenumber(edges)).cl,
        expected=bins.mean(expected),
        expected_sd=np.sqrt(2 * bins.mean(expected**2) / independent_mode_counts),
        theory=bins.mean(_compute_kappa_factor(geometry) * survey.spectra["PP"](geometry.multipole)),
        noise=1 / np.where(mean_precision > 0, mean_precision, np.nan),
    )
