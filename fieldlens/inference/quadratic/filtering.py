"""The Fourier-diagonal inverse-variance filter of periodic maps."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fieldlens.errors import InputError
from fieldlens.lensing.mode_coupling import TEBMatrix


class InverseVarianceFilter(NamedTuple):
    """A filter for each Fourier mode. It is zero where a mode is not used.

    Attributes:
        weights: The inverse covariance of the maps after deconvolution of the beam.
        inverse_beam: The deconvolution.
        filtered_covariance: The covariance of the filtered maps.
        is_exact_inverse: Whether ``weights`` omits no correlation, and so equals ``filtered_covariance``.
    """

    weights: TEBMatrix
    inverse_beam: TEBMatrix
    filtered_covariance: TEBMatrix
    is_exact_inverse: bool


def _can_filter_jointly(pairs: Collection[str]) -> bool:
    """Return whether ``pairs`` includes every pair into which a joint filter of T and E mixes them."""
    return {"TT", "TE", "EE"} <= set(pairs) and ("TB" in pairs) == ("EB" in pairs)


def build_inverse_variance_filter(
    components: Sequence[str],
    pairs: Collection[str],
    signal: TEBMatrix,
    noise: TEBMatrix,
    beam: TEBMatrix,
    is_in_range: np.ndarray,
) -> InverseVarianceFilter:
    """Divide each component by its total power, or T and E by their joint covariance if ``pairs`` allows.

    Args:
        components: The components that the estimator uses, out of T, E and B.
        pairs: The estimator's pairs.
        signal: The covariance of the lensed CMB.
        noise: The covariance of the noise.
        beam: The gain of each component.
        is_in_range: Whether each mode is within the multipole range.
    """
    weights = {}
    inverse_beam = {}
    for component in components:
        entry = component + component
        is_used = is_in_range & (beam[entry] > 0)
        if not is_used.any():
            raise InputError(
                f"beam must be positive for some mode of {component} between ell_min and ell_max"
            )
        if not np.all((noise[entry] > 0) | ~is_used):
            raise InputError(
                f"noise must be positive for every mode of {component} between ell_min and ell_max"
            )
        inverse_noise = is_used * beam[entry] ** 2 / np.where(is_used, noise[entry], 1)
        weights[entry] = inverse_noise / (1 + inverse_noise * signal.get(entry, 0.0))
        inverse_beam[entry] = is_used / np.where(is_used, beam[entry], 1)
    if "TE" in signal and "E" in components:
        cross = weights["TT"] * weights["EE"] * signal["TE"]
        if not _can_filter_jointly(pairs):
            filtered_covariance = weights | {"TE": cross, "ET": cross}
            return InverseVarianceFilter(weights, inverse_beam, filtered_covariance, is_exact_inverse=False)
        block = {"TT": weights["TT"], "EE": weights["EE"], "TE": -cross, "ET": -cross}
        weights |= {entry: value / (1 - cross * signal["TE"]) for entry, value in block.items()}
    return InverseVarianceFilter(weights, inverse_beam, weights, is_exact_inverse=True)
