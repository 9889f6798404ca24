"""Tests of how well a survey's model describes its data."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.fields import Field, power_spectrum
from fieldlens.fields.spectra import BinnedSpectrum
from fieldlens.inference.postprocessing.significance import MAX_DEVIATION_SIGMAS, compute_pte
from fieldlens.instrument import Survey
from fieldlens.instrument.channel import Channel
from fieldlens.instrument.noise.fill import estimate_chi_squared_moments


class GoodnessOfFit(NamedTuple):
    """A chi-squared, with its expectation and standard deviation if the model is correct."""

    chi_squared: float
    expected: float
    sd: float

    @property
    def pte(self) -> float:
        """The probability to exceed ``chi_squared``."""
        # A chi-squared from which simulations subtracted a mean field can be negative.
        return compute_pte(max(self.chi_squared, 0.0), self.expected, self.sd)

    @property
    def is_within_tolerance(self) -> bool:
        """Whether ``chi_squared`` is within ``MAX_DEVIATION_SIGMAS`` of its expectation."""
        return abs(self.chi_squared - self.expected) <= MAX_DEVIATION_SIGMAS * self.sd


def assess_goodness_of_fit(
    survey: Survey, noise_fills: Mapping[str, Field], chi_squared: float, upper_bound: float | None = None
) -> GoodnessOfFit:
    """Compare a chi-squared with its distribution given the noise fill, whose scatter would hide a misfit.

    Args:
        survey: The model of the data.
        noise_fills: The noise that was added to the masked maps, by channel name.
        chi_squared: The sum over all channels.
        upper_bound: If given, the chi-squared is known only to lie between ``chi_squared`` and this value,
            and the point of that interval that is closest to the expectation is tested.
    """
    moments = [
        estimate_chi_squared_moments(
            channel.noise_covariance, channel.masks, channel.data_covariance, noise_fills[name]
        )
        for name, channel in survey.channels.items()
    ]
    means, sds = np.transpose(moments)
    expected = float(means.sum())
    closest_value = float(np.clip(expected, chi_squared, upper_bound or chi_squared))
    return GoodnessOfFit(closest_value, expected, math.hypot(*sds))


def compute_masked_noise_spectrum(
    channel: Channel, bins: int | ArrayLike, draw_count: int = 20
) -> BinnedSpectrum:
    """Return the spectra of ``draw_count`` masked draws from the noise model, with a fixed seed."""
    noise = channel.noise_covariance.sample(0, (draw_count,), channel.space)
    return power_spectrum(channel.apply_masks(noise), bins=bins)


def compute_transfer_residual(channel: Channel, residual_spectrum: BinnedSpectrum) -> float:
    """Return the power that a transfer function fails to model, as a fraction of the noise power.

    Args:
        channel: The polarization channel of the transfer function.
        residual_spectrum: The spectra of a batch of held-out simulations minus their model.

    Returns:
        The mean of the ratio over EE, BB and the bins inside the channel's multipole range.
    """
    noise_spectrum = compute_masked_noise_spectrum(channel, residual_spectrum.edges)
    is_analysed = (residual_spectrum.ell > channel.ell_min) & (residual_spectrum.ell < channel.ell_max)
    ratios = [
        residual_spectrum[name].mean(axis=0)[is_analysed] / noise_spectrum[name].mean(axis=0)[is_analysed]
        for name in ("EE", "BB")
    ]
    return float(np.mean(ratios))
