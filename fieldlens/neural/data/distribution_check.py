"""Detects maps outside a network's training distribution, by their E and B power."""

from typing import NamedTuple, Self

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import QUMap, power_spectrum
from fieldlens.neural.data.simulator import Recipe

_BAND_COUNT = 4
# The tolerance on the log power: a number of standard deviations, plus a margin for another cosmology.
_TOLERANCE_SIGMAS = 6
_LOG_POWER_MARGIN = 0.1


def _compute_band_edges(recipe: Recipe) -> np.ndarray:
    channel = recipe.survey.primary_channel
    return np.linspace(channel.ell_min, channel.ell_max, _BAND_COUNT + 1)


def _compute_log_powers(recipe: Recipe, planes: np.ndarray) -> np.ndarray:
    """Return log EE and log BB, of shape ``(maps, 2, bands)``, from planes that start with Q and U."""
    spectra = power_spectrum(QUMap(planes[:, :2], recipe.grid), bins=_compute_band_edges(recipe))
    return np.log(np.fmax(np.stack([spectra["EE"], spectra["BB"]], axis=1), 1e-300))


class LogPowerStatistics(NamedTuple):
    """The mean and standard deviation of log EE and log BB in the training maps, of shape ``(2, bands)``."""

    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def from_planes(cls, recipe: Recipe, planes: np.ndarray) -> Self:
        """Estimate the statistics from a batch of preprocessed maps."""
        log_powers = _compute_log_powers(recipe, planes)
        return cls(log_powers.mean(axis=0), log_powers.std(axis=0))

    def require_in_distribution(self, recipe: Recipe, planes: np.ndarray) -> None:
        """Raise ``InputError`` if the power of any preprocessed map is outside the tolerance in any band."""
        log_ratios = _compute_log_powers(recipe, planes) - self.mean
        deviations = abs(log_ratios) / (_TOLERANCE_SIGMAS * self.sd + _LOG_POWER_MARGIN)
        if deviations.max() > 1:
            map_index, component, band = np.unravel_index(deviations.argmax(), deviations.shape)
            ratio = np.exp(log_ratios[map_index, component, band])
            edges = _compute_band_edges(recipe)
            raise InputError(
                f"the maps have {ratio:.3g} times the {'EB'[component]} power of the model's training maps "
                f"at {edges[band]:.0f} < l < {edges[band + 1]:.0f}: check the noise level, the unit, the "
                "beam and the sign of U, and give maps without apodization"
            )
