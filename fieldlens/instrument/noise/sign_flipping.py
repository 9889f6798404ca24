"""Noise maps from a stack of observations, by flipping the signs of bundles of observations."""

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, QUMap

_MAX_BUNDLE_COUNT = 256


def extract_qu_stack(maps: Field, parameter_name: str) -> np.ndarray:
    """Return the Q and U planes of a stack as a NumPy array of shape ``(map_count, 2, ny, nx)``."""
    if not isinstance(maps, Field) or maps.spin == 0 or len(maps.batch_shape) != 1:
        raise InputError(
            f"{parameter_name} must be a stack of Q and U maps, of shape (maps, 2, ny, nx); got {maps!r}"
        )
    return maps.grid.device.to_host(maps.to(Basis.STOKES_MAP).array[:, -2:])


def find_observed_pixels(planes: np.ndarray) -> np.ndarray:
    """Return whether each pixel was observed. Map-makers mark others with NaN, or with 0 in all planes."""
    return np.isfinite(planes).all(axis=-3) & planes.any(axis=-3)


def _validate_weights(weights: Field | None, observations: Field) -> np.ndarray:
    """Return weights that broadcast against the Q and U planes of ``observations``."""
    (observation_count,) = observations.batch_shape
    if weights is None:
        return np.ones((observation_count, 1, 1, 1))
    if weights.batch_shape != (observation_count,) or weights.grid != observations.grid:
        raise InputError(
            f"weights must be {observation_count} maps on the grid of the observations; got {weights!r}"
        )
    planes = weights.to(Basis.STOKES_MAP).planes[..., -2:, :, :]
    if negative_count := int(np.count_nonzero(planes < 0)):
        raise InputError(
            f"weights are inverse variances and cannot be negative; got {negative_count} negative values"
        )
    return planes


def sign_flips(
    observations: Field, rng: np.random.Generator | int | None, weights: Field | None = None
) -> QUMap:
    """Compute maps that have the noise of the co-added observations and no signal.

    The observations are assigned at random to 2^k bundles, at most 256, which are summed with the orthogonal
    sign patterns of a Hadamard matrix. Unlike random signs, these give independent maps.

    Args:
        observations: A stack of Q and U maps of one sky in uK, of shape ``(count, 2, ny, nx)``. A T plane
            is ignored. NaN or zero marks a pixel that an observation did not cover.
        rng: A random generator or a seed, for the assignment to bundles.
        weights: A stack of inverse variances, with one plane or with Q and U for each observation. By default
            all observations have equal weight.

    Returns:
        Noise maps in uK, of shape ``(2^k - 1, 2, ny, nx)``. Pixels in fewer than two bundles are NaN.

    Raises:
        InputError: If there are fewer than two observations, or ``weights`` do not match or are negative.
    """
    from scipy.linalg import hadamard

    maps = extract_qu_stack(observations, "the observations")
    if len(maps) < 2:
        raise InputError(f"observations must contain at least two maps for sign flips; got {len(maps)}")
    weight_planes = _validate_weights(weights, observations)
    bundle_count = min(2 ** int(np.log2(len(maps))), _MAX_BUNDLE_COUNT)
    bundle_sums = np.zeros((bundle_count, *maps.shape[1:]), maps.dtype)
    bundle_weights = np.zeros_like(bundle_sums)
    for position, map_index in enumerate(np.random.default_rng(rng).permutation(len(maps))):
        is_valid = find_observed_pixels(maps[map_index]) & np.isfinite(weight_planes[map_index])
        map_weights = np.where(is_valid, weight_planes[map_index], 0)
        bundle_sums[position % bundle_count] += np.where(is_valid, maps[map_index], 0) * map_weights
        bundle_weights[position % bundle_count] += map_weights
    with np.errstate(all="ignore"):  # pixels in fewer than two bundles become NaN
        total_weight = bundle_weights.sum(axis=0)
        weight_fractions = bundle_weights / total_weight
        residuals = bundle_sums / total_weight - weight_fractions * (bundle_sums.sum(axis=0) / total_weight)
        # Subtracting the co-add removes a fraction of each bundle's noise, which this factor restores.
        scale = np.sqrt((1 - 1 / bundle_count) / (1 - (weight_fractions**2).sum(axis=0)))
        noise_maps = np.tensordot(hadamard(bundle_count, maps.dtype)[1:], residuals, 1) * scale
    return QUMap(np.where(np.isfinite(noise_maps), noise_maps, np.nan), observations.grid)
