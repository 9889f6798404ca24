"""Masked, lensed simulations of the survey that a ``MaskedEstimator`` analyzes."""

from typing import NamedTuple

import numpy as np

from fieldlens.backends import find_fast_fft_length
from fieldlens.fields import Field, Grid, Map, Space
from fieldlens.fields.resampling import resample_field, resample_grid
from fieldlens.inference.quadratic.masked_estimator import MaskedEstimator
from fieldlens.instrument import Survey
from fieldlens.instrument.signal_prior import SPECTRA_BY_SPIN
from fieldlens.lensing import LenseFlow, kappa
from fieldlens.operators import Diagonal, covariance
from fieldlens.theory import to_wavenumber_function

_LENSING_TOLERANCE = 1e-3
# The CMB is lensed on pixels that resolve this multiple of ell_max, which limits aliasing below ell_max.
_RESOLUTION_FACTOR = 1.35


class Realizations(NamedTuple):
    """A batch of unlensed CMB fields, of potentials, and of each channel's noise plus any foreground."""

    unlensed: Field
    phi: Field
    noise: dict[str, Field]

    def select_batch(self, batch_slice: slice) -> "Realizations":
        noise = {name: field[batch_slice] for name, field in self.noise.items()}
        return Realizations(self.unlensed[batch_slice], self.phi[batch_slice], noise)


def _build_lensing_grid(survey: Survey, L_max: float) -> Grid:
    """Return a grid over the same patch that resolves the simulations, and is as fine as ``sky_grid``."""
    grid = survey.grid
    ell_max = max(channel.ell_max for channel in survey.cmb_channels.values())
    nyquist = max(_RESOLUTION_FACTOR * ell_max, L_max)
    min_shape = survey.sky_grid.shape if survey.oversampling > 1 else (0, 0)
    ny, nx = (
        max(find_fast_fft_length(int(nyquist * length * abs(pixel_size) / np.pi) + 1), min_length)
        for length, pixel_size, min_length in zip(grid.shape, (grid.dy, grid.dx), min_shape, strict=True)
    )
    return resample_grid(grid, (ny, nx))


class SurveySimulator:
    """Draws realizations, and observes them with the parameter values of ``estimator``."""

    def __init__(self, estimator: MaskedEstimator) -> None:
        survey = estimator.survey
        self.estimator = estimator
        self._survey = survey
        lensing_grid = _build_lensing_grid(survey, estimator.bins.edges[-1])
        spectra = {
            name: to_wavenumber_function(survey.spectra[name]) for name in SPECTRA_BY_SPIN[survey.spin]
        }
        self._cmb_covariance = covariance(lensing_grid, "C_f", **spectra)
        self._phi_covariance = covariance(lensing_grid, PP=to_wavenumber_function(survey.spectra["PP"]))
        self._squared_mask = Diagonal(Map(estimator.squared_mask, survey.grid))

    def draw_realizations(self, rng: np.random.Generator, count: int) -> Realizations:
        survey = self._survey
        unlensed = self._cmb_covariance.sample(rng, (count,))
        phi = self._phi_covariance.sample(rng, (count,))
        noise = {
            name: channel.noise_covariance.sample(rng, (count,), channel.space)
            for name, channel in survey.cmb_channels.items()
        }
        foreground_covariance = survey.build_foreground_covariance(self.estimator.values)
        if foreground_covariance is not None:
            foreground = foreground_covariance.sample(rng, (count,), Space(survey.grid, survey.spin))
            signals = self.estimator.compute_signals(0.0 * foreground, foreground)
            noise = {name: noise[name] + signal for name, signal in signals.items()}
        return Realizations(unlensed, phi, noise)

    def compute_masked_maps(self, realizations: Realizations) -> dict[str, Field]:
        """Lens and observe ``realizations``, and return each channel's masked maps."""
        lensed = LenseFlow(realizations.phi, _LENSING_TOLERANCE) @ realizations.unlensed
        signals = self.estimator.compute_signals(resample_field(lensed, self._survey.grid))
        return {
            name: channel.masks @ (signals[name] + realizations.noise[name])
            for name, channel in self._survey.cmb_channels.items()
        }

    def compute_masked_kappa(self, phi: Field) -> np.ndarray:
        """Return the modes of kappa times the squared mask, which approximate its mean reconstruction."""
        convergence = kappa(resample_field(phi, self._survey.grid))
        return self.estimator.bins.extract_modes(self._squared_mask @ convergence)
