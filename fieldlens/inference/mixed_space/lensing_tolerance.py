"""Chooses the tolerance of the lensing operators from the noise level of the data."""

import numpy as np

from fieldlens.fields import Geometry
from fieldlens.inference.linear.lensing_graph import find_lensing, replace_default_tolerance
from fieldlens.inference.linear.wiener import GaussianConditional
from fieldlens.model import Posterior
from fieldlens.operators import Diagonal, NotLinearError

_MIN_TOLERANCE = 1e-5
_MAX_TOLERANCE = 0.03
_SAFETY_FACTOR = 0.4
# The error of a flow is concentrated at the pixel scale, which a weight of ell to this power selects.
_ERROR_SPECTRUM_EXPONENT = 12


def _estimate_unit_error_chi_squared(conditional: GaussianConditional, posterior: Posterior) -> float:
    """Estimate the chi-squared that a lensing operator with a tolerance of 1 would add."""
    space = conditional.space
    geometry: Geometry = space.grid
    reference_values = posterior.reference_values
    covariance = conditional.prior.cov.given(reference_values).fourier_approximation(space)
    assert isinstance(covariance, Diagonal)
    signal = geometry.device.to_host(covariance.entries.array)
    precision = conditional.approximate_data_precision(reference_values)
    inverse_noise = geometry.device.to_host(precision.entries.array)
    ell = geometry.ell
    mode_axes = tuple(range(-ell.ndim, 0))
    pixel_scale_signal = np.average(signal, mode_axes, (ell / ell.max()) ** _ERROR_SPECTRUM_EXPONENT)
    return float(space.dimension * (pixel_scale_signal * inverse_noise.max(axis=mode_axes)).max())


def adapt_lensing_tolerance(posterior: Posterior, error: float = 1.0) -> Posterior:
    """Replace each default lensing tolerance by one that adds well under ``error**2`` to chi-squared.

    A tolerance is the relative error on white noise. That error is at the pixel scale, where the CMB has
    little power. A posterior without one lensed, zero-mean field with a Gaussian conditional is unchanged.
    """
    lensing = find_lensing(posterior)
    if lensing is None or posterior.terms[lensing.cmb].mean is not None:
        return posterior
    try:
        conditional = GaussianConditional(posterior, lensing.cmb)
    except NotLinearError:
        return posterior
    chi_squared = max(_estimate_unit_error_chi_squared(conditional, posterior), 1.0)
    tolerance = max(error * min(_SAFETY_FACTOR / chi_squared**0.5, _MAX_TOLERANCE), _MIN_TOLERANCE)
    cmb = posterior.latents[lensing.cmb]
    return posterior.with_means(lambda mean: replace_default_tolerance(mean, cmb, tolerance))
