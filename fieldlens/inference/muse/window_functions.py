"""The per-multipole window functions of MUSE's bandpowers, as a likelihood code needs them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.inference.muse.result import MuseEstimate
from fieldlens.instrument import Survey

# Power above this multiple of a channel's ell_max hardly affects the data, and keeps its fiducial value.
_ELL_MAX_FACTOR = 1.5
_MAX_MULTIPOLE = 8000


@dataclass(frozen=True, eq=False)
class BandpowerWindows:
    """Estimated bandpower amplitudes, and the linear map that predicts them from a theory.

    Raw unlensed spectra ``C[name]``, indexed by multipole, predict the amplitudes
    ``offsets + sum(C[name][: len(window)] @ window for name, window in windows.items())``.
    Spectra are in uK^2, except the unitless PP. Arrays have shape ``(band_count,)`` unless stated otherwise.

    Attributes:
        spectrum_names: The spectrum of each band, such as ``"EE"``.
        ell_min: The lower edge of each band.
        ell_max: The upper edge of each band, which it excludes.
        amplitudes: The estimates, as multiples of ``theory``.
        sd: The standard deviations of ``amplitudes``.
        covariance: The covariance of ``amplitudes``, of shape ``(band_count, band_count)``, with the other
            parameters marginalized.
        theory: The mean over each band of the spectrum that its amplitude multiplies.
        offsets: The constant term of the prediction.
        windows: The derivatives of the amplitudes with respect to C_l, of shape
            ``(multipole_count, band_count)`` from l = 0, for each spectrum on which they depend.
    """

    spectrum_names: list[str]
    ell_min: np.ndarray
    ell_max: np.ndarray
    amplitudes: np.ndarray
    sd: np.ndarray
    covariance: np.ndarray
    theory: np.ndarray
    offsets: np.ndarray
    windows: dict[str, np.ndarray]


def _list_multipoles(survey: Survey) -> np.ndarray:
    """Return the multipoles, from 0, at which the windows are tabulated."""
    prior = survey.signal_prior
    limits = [_ELL_MAX_FACTOR * channel.ell_max for channel in survey.channels.values()]
    limits += [edges[-1] for edges in prior.bandpowers.values()]
    return np.arange(int(min(max(limits), prior.space.grid.ell.max(), _MAX_MULTIPOLE)) + 1)


def _expand_responses(survey: Survey, spectrum_name: str, responses: np.ndarray) -> np.ndarray:
    """Convert responses to narrow bins, ``(band_count, bin_count)``, to ``(multipole_count, band_count)``."""
    ell = _list_multipoles(survey)
    edges = survey.signal_prior.get_window_edges(spectrum_name)
    scale = survey.signal_prior.compute_window_scale(spectrum_name, ell)
    bin_indices = np.searchsorted(edges, ell, side="right") - 1
    mode_counts = np.where((bin_indices >= 0) & (scale > 0), 2 * ell + 1, 0)
    bin_indices = bin_indices.clip(0, len(edges) - 2)
    bin_mode_counts = np.bincount(bin_indices, mode_counts)[bin_indices]
    weights = mode_counts / np.where(mode_counts, bin_mode_counts * scale, 1)
    return (responses[:, bin_indices] * weights).T


def _average_over_band(spectrum: np.ndarray, ell_min: float, ell_max: float) -> float:
    ell = np.arange(len(spectrum))
    mode_counts = np.where((ell >= ell_min) & (ell < ell_max), 2 * ell + 1, 0)
    return mode_counts @ spectrum / max(mode_counts.sum(), 1)


def _validate_estimate(survey: Survey, estimate: MuseEstimate) -> None:
    if not survey.bandpowers:
        raise InputError("survey must have bandpowers to compute their window functions; it has none")
    for name in survey.bandpowers:
        if f"A_{name}" not in estimate.mean:
            raise InputError(f"estimate must include A_{name}; it has {', '.join(estimate.mean)}")
    for name in survey.signal_prior.spectrum_names:
        if f"window_{name}" not in estimate.responses:
            raise InputError(
                f"estimate has no response to window_{name}; run muse on survey.posterior(..., windows=True)"
            )


def compute_window_functions(
    survey: Survey, estimate: MuseEstimate, values: Mapping[str, ArrayLike] | None = None
) -> BandpowerWindows:
    """Compute the window functions of the bandpowers in a MUSE estimate.

    The responses are measured on the simulations in bins of 20 or more multipoles, so a window is noisy
    within a band and exact for its sum.

    Args:
        survey: A survey with ``bandpowers``.
        estimate: The result of ``muse`` for ``survey.posterior(..., windows=True)``.
        values: The values of the parameters that this posterior fixed, where they are not the defaults.

    Returns:
        The amplitudes with their covariance, offsets and windows, in the order of ``survey.bandpowers``.

    Raises:
        InputError: If ``survey`` has no bandpowers, or ``estimate`` lacks their amplitudes or the responses.
    """
    _validate_estimate(survey, estimate)
    prior = survey.signal_prior
    point_values = survey.resolve_values({**(values or {}), **estimate.point})
    spectrum_names = []
    entry_indices = []
    theory = []
    for name, edges in prior.bandpowers.items():
        unscaled_spectrum = prior.compute_spectrum(name, point_values | {f"A_{name}": None}, _MAX_MULTIPOLE)
        for index in range(len(edges) - 1):
            spectrum_names.append(name)
            entry_indices.append(estimate.names.index(f"A_{name}[{index}]"))
            theory.append(_average_over_band(unscaled_spectrum, edges[index], edges[index + 1]))

    def concatenate_bands(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([arrays[f"A_{name}"] for name in prior.bandpowers])

    offsets = concatenate_bands(estimate.point)
    windows = {}
    for name in prior.spectrum_names:
        window = _expand_responses(survey, name, estimate.responses[f"window_{name}"][entry_indices])
        if window.any():
            windows[name] = window
            offsets -= prior.compute_spectrum(name, point_values, len(window) - 1) @ window
    return BandpowerWindows(
        spectrum_names=spectrum_names,
        ell_min=np.concatenate([edges[:-1] for edges in prior.bandpowers.values()]),
        ell_max=np.concatenate([edges[1:] for edges in prior.bandpowers.values()]),
        amplitudes=concatenate_bands(estimate.mean),
        sd=concatenate_bands(estimate.sd),
        covariance=estimate.covariance[np.ix_(entry_indices, entry_indices)],
        theory=np.array(theory),
        offsets=offsets,
        windows=windows,
    )
