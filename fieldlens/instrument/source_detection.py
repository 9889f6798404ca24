"""Detection of unmasked point sources with a matched filter."""

from typing import NamedTuple

import numpy as np

from fieldlens.fields import Basis, Field
from fieldlens.instrument.spectrum_comparison import SpectrumComparison

_DETECTION_SIGMAS = 6.5
_MIN_MASK_VALUE = 0.1
_PEAK_SEPARATION_PIXELS = 9
# The median of the chi-squared distribution by its degrees of freedom: 1 for T, and 2 for Q and U.
_CHI_SQUARED_MEDIANS = {1: 0.455, 2: 1.386}


class SourcePeaks(NamedTuple):
    """The number of detected peaks, and the significance in standard deviations and pixel of the highest."""

    peak_count: int
    max_sigmas: float
    row: int
    column: int


def find_source_peaks(comparison: SpectrumComparison, masked: Field) -> SourcePeaks:
    """Find point sources in a result of ``comparison.apply_pixel_masks``."""
    from scipy.ndimage import gaussian_filter, maximum_filter

    channel = comparison.channel
    grid = comparison.grid
    matched_filter = comparison.inverse_power.mean(axis=0) * channel.beam(grid.multipole)
    matched_filter = (matched_filter / matched_filter.max()).astype(grid.dtype)

    def compute_filtered_power(modes: Field) -> np.ndarray:
        filtered = modes.wrap(modes.array * matched_filter, grid).to(Basis.STOKES_MAP)
        return (filtered.planes.astype(float) ** 2).sum(axis=0)

    simulated_power = np.mean(
        [compute_filtered_power(maps) for maps in comparison.masked_simulations], axis=0
    )
    expected_power = gaussian_filter(simulated_power, 2.0, mode="wrap")
    is_unmasked = channel.mask.array > _MIN_MASK_VALUE
    power_ratio = is_unmasked * compute_filtered_power(masked) / (expected_power + 1e-300)
    expected_median = _CHI_SQUARED_MEDIANS[channel.space.component_count]
    sigmas = np.sqrt(power_ratio * expected_median / (np.median(power_ratio[is_unmasked]) + 1e-300))
    is_peak = (sigmas == maximum_filter(sigmas, _PEAK_SEPARATION_PIXELS)) & (sigmas > _DETECTION_SIGMAS)
    row, column = np.unravel_index(sigmas.argmax(), sigmas.shape)
    return SourcePeaks(int(is_peak.sum()), float(sigmas.max()), int(row), int(column))
