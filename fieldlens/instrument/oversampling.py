"""The choice of a sky grid whose pixels are fine enough for aliasing to be undetectable in the data.

Lensing on a grid aliases power from beyond the Nyquist frequency into the band, and omits the contribution of
modes beyond it. The significance of that error bounds the bias of any parameter, in standard deviations.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fieldlens.backends import find_fast_fft_length
from fieldlens.errors import InputError
from fieldlens.fields import Grid
from fieldlens.fields.resampling import copy_modes, find_common_orders, resample_grid
from fieldlens.instrument.observables import FieldOrExpression, get_field_space
from fieldlens.lensing.mode_coupling import FourierConvolver
from fieldlens.lensing.reconstruction_noise import compute_lensing_power
from fieldlens.operators import Resample
from fieldlens.theory import Response, Spectra

MAX_ALIASING_SIGMAS = 0.1
MAX_OVERSAMPLING = 4.0
_CANDIDATE_FACTORS = (1, 1.12, 1.25, 1.5, 1.75, 2, 2.5, 3)
# The error is smooth over the Fourier plane, so a small patch with the same pixels is enough to compute it.
# With an odd side it has no Nyquist modes.
_PATCH_SIDE = 45


def validate_oversampling(factor: float) -> None:
    """Raise ``InputError`` unless ``factor`` is a supported value of ``oversample``."""
    if not 1 <= factor <= MAX_OVERSAMPLING:
        raise InputError(f"oversample must be from 1 to {MAX_OVERSAMPLING:g}; got {factor}")


def build_oversampled_grid(grid: Grid, factor: float) -> Grid:
    """Return a grid of the same patch with at least ``factor`` times as many pixels along each axis."""
    if factor == 1:
        return grid
    ny, nx = (find_fast_fft_length(math.ceil(factor * length)) for length in grid.shape)
    return resample_grid(grid, (ny, nx))


def resample_to_grid(field: FieldOrExpression, grid: Grid) -> Any:
    """Resample a field, or an expression for one, to another grid of the same patch."""
    space = get_field_space(field)
    return field if space.grid == grid else Resample(space, grid) @ field


def _compute_patch_lensing_power(patch: Grid, factor: float, spectra: Spectra) -> dict[str, np.ndarray]:
    """Return the power that lensing on ``factor`` times finer pixels adds to the modes of ``patch``."""
    odd_side = 2 * round((factor * _PATCH_SIDE - 1) / 2) + 1
    fine_grid = resample_grid(patch, (odd_side, odd_side))
    unlensed = {name: spectra[name](fine_grid.ell) for name in ("TT", "EE") if name in spectra}
    potential_variance = spectra["PP"](fine_grid.ell) / fine_grid.spectrum_normalization
    powers = compute_lensing_power(FourierConvolver(fine_grid), unlensed, potential_variance)
    orders = find_common_orders(patch.shape)
    return {name: copy_modes(power, np.zeros(patch.fourier_shape), orders) for name, power in powers.items()}


def compute_aliasing_significance(
    grid: Grid, factor: float, spectra: Spectra, inverse_noise: Mapping[str, np.ndarray], f_sky: float
) -> float:
    """Return the significance, in standard deviations, of the error of lensing on an oversampled grid.

    Args:
        grid: The grid of the data.
        factor: The oversampling factor.
        spectra: The unlensed spectra.
        inverse_noise: The inverse noise spectrum on each mode of ``grid``, for some of TT, EE and BB.
        f_sky: The unmasked fraction of the grid.
    """
    patch = Grid(_PATCH_SIDE, grid.pixel_arcmin)
    aliased = _compute_patch_lensing_power(patch, factor, spectra)
    reference = _compute_patch_lensing_power(patch, MAX_OVERSAMPLING + 1, spectra)

    def interpolate_power(power: np.ndarray) -> np.ndarray:
        return Response(power, patch).interpolate_to_grid(grid)[0]

    chi_squared = 0.0
    for name, weights in inverse_noise.items():
        error = interpolate_power(aliased[name] - reference[name])
        # The variance of BB assumes that delensing removes three quarters of its power.
        signal_power = interpolate_power(reference[name]) / 4 if name == "BB" else spectra[name](grid.ell)
        chi_squared += (grid.mode_weights * (error * weights / (1 + weights * signal_power)) ** 2).sum()
    return math.sqrt(f_sky * chi_squared / 2)


def choose_oversampling(
    grid: Grid, spectra: Spectra, inverse_noise: Mapping[str, np.ndarray], f_sky: float
) -> float:
    """Return the smallest candidate factor whose aliasing is within ``MAX_ALIASING_SIGMAS``."""
    for factor in _CANDIDATE_FACTORS:
        if compute_aliasing_significance(grid, factor, spectra, inverse_noise, f_sky) <= MAX_ALIASING_SIGMAS:
            return factor
    return MAX_OVERSAMPLING
