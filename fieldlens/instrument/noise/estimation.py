"""Estimation of a noise covariance from a stack of noise maps (Eqs. 16 and 17 of Millea et al. 2021)."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Field, Grid, Map, QUMap, Space
from fieldlens.instrument.noise.covariance import Noise, pixel_variance
from fieldlens.instrument.noise.sign_flipping import extract_qu_stack
from fieldlens.instrument.noise.whitening import MaskedFilter
from fieldlens.theory import Response

MIN_NOISE_MAP_COUNT = 10
# The limit on the RMS relative error of a smoothed variance. This error widens error bars by 0.5%.
_MAX_RELATIVE_ERROR = 0.1
_SMOOTHING_WIDTHS_PIXELS = 2.0 ** np.arange(-1, 5.5, 0.5)
# Noise is prewhitened if its variance is this many times the white noise variance at its median power.
_MAX_VARIANCE_RATIO = 1.25
_PREWHITENING_ITERATIONS = 3
_PREWHITENING_MAP_COUNT = 8
_PREWHITENING_BIN_COUNT = 16

type _MapFilter = Callable[[np.ndarray], np.ndarray]


class _SmoothedVariance(NamedTuple):
    """A smoothed variance, and the mean ratio of measured to smoothed variance in and out of the sample."""

    variance: np.ndarray
    in_sample_ratio: float
    out_of_sample_ratio: float


def _smooth_variance(variance: np.ndarray, weights: np.ndarray, width: float, boundary: str) -> np.ndarray:
    """Apply a weighted Gaussian filter of ``width`` pixels, with SciPy's ``boundary`` mode."""
    from scipy.ndimage import gaussian_filter

    normalization = np.maximum(gaussian_filter(weights, width, mode=boundary), 1e-300)

    def apply_filter(values: np.ndarray) -> np.ndarray:
        weighted_sum = gaussian_filter(values * weights, width, mode=boundary, axes=(-2, -1))
        return np.where(weights > 0, weighted_sum / normalization, 1.0)

    first_estimate = np.maximum(apply_filter(variance), 1e-12 * variance.max())
    # Filtering the ratio restores the curvature that the first filter removed.
    return first_estimate * apply_filter(variance / first_estimate)


def _smooth_by_cross_validation(
    half_variances: np.ndarray, weights: np.ndarray, boundary: str, map_count: int
) -> _SmoothedVariance:
    """Smooth the mean of two noisy variances, with the width at which each best predicts the other."""

    def compute_mean(values: np.ndarray) -> float:
        return float((values * weights).mean() / weights.mean())

    best_loss = np.inf
    best_width = 0.0
    best_ratio = 0.0
    for width in _SMOOTHING_WIDTHS_PIXELS:
        predictions = _smooth_variance(half_variances[::-1], weights, width, boundary)
        predictions = np.maximum(predictions, 1e-12 * half_variances.max())
        ratio = compute_mean(half_variances / predictions)
        loss = ratio + compute_mean(np.log(predictions))  # the Gaussian negative log likelihood
        if loss >= best_loss:
            break
        best_loss = loss
        best_width = width
        best_ratio = ratio
    squared_error = (best_ratio - 1) / 2  # the full stack has half the squared error of each half
    if squared_error > _MAX_RELATIVE_ERROR**2:
        required_count = int(1.2 * map_count * squared_error / _MAX_RELATIVE_ERROR**2)
        raise InputError(
            f"the noise variance must be known to {_MAX_RELATIVE_ERROR:.0%}; {map_count} noise maps give "
            f"{squared_error**0.5:.0%} at the best smoothing width: provide about {required_count} maps"
        )
    measured = half_variances.mean(axis=0)
    variance = np.maximum(_smooth_variance(measured, weights, best_width, boundary), 1e-12 * measured.max())
    return _SmoothedVariance(variance, compute_mean(measured / variance), 1 + squared_error)


def _build_prewhitening(
    maps: np.ndarray, window: np.ndarray, grid: Grid
) -> tuple[_MapFilter, np.ndarray | float]:
    """Return an isotropic filter that approximately whitens the Q and U ``maps``, and its gain per mode.

    Without it the large scales of steep noise dominate every pixel's variance, and leak through the window
    into the power of all other modes. For noise that is not steep the filter is the identity.
    """
    grid = grid.replace(dtype="float64")
    ell = np.maximum(grid.ell, grid.ell[grid.ell > 0].min())
    edges = np.geomspace(2 * ell.min(), ell.max(), _PREWHITENING_BIN_COUNT)[:-1]
    bin_indices = np.digitize(ell, edges).ravel()
    mode_counts = np.bincount(bin_indices)
    is_populated = mode_counts > 0

    def compute_bin_means(values: np.ndarray) -> np.ndarray:
        return np.bincount(bin_indices, values.ravel())[is_populated] / mode_counts[is_populated]

    def measure_power(samples: np.ndarray, filter_power: np.ndarray | float = 1.0) -> np.ndarray:
        power = (abs(np.fft.rfft2(window * samples)) ** 2).mean(axis=(0, 1))
        log_power = np.interp(np.log(ell), compute_bin_means(np.log(ell)), np.log(compute_bin_means(power)))
        smooth_power = filter_power * np.exp(log_power)
        # The map-maker may have filtered some modes, and their residual must not be amplified.
        return np.maximum(smooth_power / np.median(smooth_power), 1)

    def build_filter(power: np.ndarray) -> _MapFilter:
        operator = MaskedFilter(Map(window > 0, grid), Response(power**-0.5, grid), Space(grid, 2))
        return lambda samples: (operator @ QUMap(samples, grid)).array

    power = measure_power(maps)
    if power.mean() <= _MAX_VARIANCE_RATIO:
        return lambda samples: samples, 1.0
    for _ in range(_PREWHITENING_ITERATIONS):
        power = measure_power(build_filter(power)(maps), power)
    return build_filter(power), Response(power**-0.5, grid).values


def _compute_half_variances(squares: Iterable[np.ndarray], map_count: int, grid: Grid) -> np.ndarray:
    """Return unbiased variances of the even and the odd maps, from squared deviations from their mean."""
    sums = np.zeros((2, 2, *grid.shape))
    for index, square in enumerate(squares):
        sums[index % 2] += square
    half_counts = np.array([(map_count + 1) // 2, map_count // 2])
    return sums * (map_count / (map_count - 1) / half_counts)[:, None, None, None]


def _build_window(is_observed: np.ndarray, mask: Map | None, grid: Grid) -> np.ndarray:
    """Return the float64 weight of each pixel, after checking that every weighted pixel is observed."""
    if mask is None:
        window = 1.0 * is_observed
    else:
        grid.require_same(mask.grid, "use a mask and noise maps")
        window = mask.to_backend("cpu").to(Map).array.astype(np.float64)
    missing_count = np.count_nonzero(window[~is_observed])
    if missing_count or not window.any():
        raise InputError(
            f"the noise maps are NaN or constant at {missing_count or grid.size} pixels that are not masked"
        )
    return window


def estimate_noise(maps: Field, mask: Map | None = None) -> Noise:
    """Estimate the depth of each pixel and the power of each mode, for Q and for U, from noise maps.

    Cross-validation between two halves of the stack chooses the smoothing width of both estimates. They are
    scaled so that new noise, and not this stack, has a chi-squared of one per mode.

    Args:
        maps: At least 10 independent noise maps in uK, of shape ``(count, 2, ny, nx)``, such as the result
            of ``sign_flips``. A pixel that is NaN, or constant over the stack, is unobserved.
        mask: The weight of each pixel. By default every observed pixel has weight 1.

    Returns:
        A ``Noise`` on the grid of ``maps``, whose depth is 0 where the mask is 0.

    Raises:
        InputError: If ``maps`` is not such a stack, the mask includes unobserved pixels, or the stack is too
            small to determine the variance to 10%.
    """
    stack = extract_qu_stack(maps, "the noise maps")
    grid = maps.grid.replace(backend="cpu")
    map_count = len(stack)
    if map_count < MIN_NOISE_MAP_COUNT:
        raise InputError(
            f"{map_count} noise maps are too few for a covariance: provide at least {MIN_NOISE_MAP_COUNT}"
        )
    with np.errstate(invalid="ignore"):
        mean_map = stack.mean(axis=0, dtype=np.float64)
        is_observed = (np.isfinite(mean_map) & (np.ptp(stack, axis=0) > 0)).all(axis=0)
    window = _build_window(is_observed, mask, maps.grid)

    def iter_deviations() -> Iterator[np.ndarray]:
        return (np.where(window > 0, noise_map - mean_map, 0) for noise_map in stack)

    first_deviations = np.array(list(islice(iter_deviations(), _PREWHITENING_MAP_COUNT)))
    prewhiten, gains = _build_prewhitening(first_deviations, window, grid)

    pixel_squares = (prewhiten(deviation) ** 2 for deviation in iter_deviations())
    pixel_variances = _compute_half_variances(pixel_squares, map_count, grid)
    pixels = _smooth_by_cross_validation(pixel_variances, window, "reflect", map_count)

    weights = window / np.sqrt((window**2).sum())
    pixel_sd = np.sqrt(pixels.variance)
    mode_squares = (
        abs(np.fft.fft2(weights * prewhiten(deviation / pixel_sd))) ** 2 for deviation in iter_deviations()
    )
    mode_variances = _compute_half_variances(mode_squares, map_count, grid)
    modes = _smooth_by_cross_validation(mode_variances, np.ones(grid.shape), "wrap", map_count)

    power = modes.variance / gains**2 * modes.out_of_sample_ratio
    power = power * pixels.out_of_sample_ratio / pixels.in_sample_ratio
    median_power = np.median(power)  # moved into the depth, which then describes a typical mode
    depth = np.sqrt(pixels.variance * median_power / pixel_variance(1.0, grid))
    return Noise(QUMap(np.where(window > 0, depth, 0), maps.grid), Response(power / median_power, grid))
