"""The instrument model: masks, noise, beams and transfer functions, and the surveys that combine them."""

from fieldlens.instrument.channel import PRIMARY_CHANNEL
from fieldlens.instrument.downsampling import downgrade, downgrade_weights
from fieldlens.instrument.lensing_like_power import LensingLikePower
from fieldlens.instrument.masks import depth_mask, source_mask
from fieldlens.instrument.noise.covariance import Noise, pixel_variance
from fieldlens.instrument.noise.estimation import estimate_noise
from fieldlens.instrument.noise.fill import fill_white_noise, noise_fill, noise_inflation
from fieldlens.instrument.noise.sign_flipping import sign_flips
from fieldlens.instrument.polarization_angle import observation_rotation
from fieldlens.instrument.simulation import simulate_survey
from fieldlens.instrument.survey import Survey
from fieldlens.instrument.transfer_function import (
    estimate_transfer,
    pixel_window,
    response_filter,
    transfer_residuals,
)
from fieldlens.instrument.working_grid import Frame

__all__ = [
    "PRIMARY_CHANNEL",
    "Frame",
    "LensingLikePower",
    "Noise",
    "Survey",
    "depth_mask",
    "downgrade",
    "downgrade_weights",
    "estimate_noise",
    "estimate_transfer",
    "fill_white_noise",
    "noise_fill",
    "noise_inflation",
    "observation_rotation",
    "pixel_variance",
    "pixel_window",
    "response_filter",
    "sign_flips",
    "simulate_survey",
    "source_mask",
    "transfer_residuals",
]
