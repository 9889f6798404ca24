"""Predicts the truncation error of a single forward step of LenseFlow, from the potential alone.

Such a step is a Taylor series in the deflection.
"""

import math

import numpy as np

from fieldlens.backends import Array, Span, iter_columns, iter_rows, kernel
from fieldlens.lensing.lenseflow.schedule import Step
from fieldlens.lensing.lenseflow.taylor_kernels import XX, XY, YY, X, Y
from fieldlens.lensing.potential_derivatives import PotentialDerivatives

# The error is computed for even term counts. For odd ones it is interpolated, with a safety factor.
_EVEN_TERM_COUNTS = np.arange(2, 33, 2)
_ODD_SAFETY_FACTOR = 1.25
_NORM_PER_ROOT_MOMENT = np.array(
    [math.pi**k / math.gamma(k + 1) / math.sqrt(2 * k + 1) for k in _EVEN_TERM_COUNTS + 1]
)
# Cancellation between terms leaves an error of up to this many machine epsilons times the largest term.
_ROUNDING_EPSILONS = 4
# A step covers at most this fraction of the radius of convergence, and this many pixels of deflection.
_MAX_RADIUS_FRACTION = 0.8
_MAX_PIXELS_PER_STEP = 5.5
# Above this Hessian eigenvalue aliasing dominates the error, and its bound requires too many terms.
_MAX_PREDICTABLE_CURVATURE = 0.7
# A grid with at least this many pixels per side counts as large, and is subsampled with this stride.
_MIN_LARGE_SIDE = 128
_SUBSAMPLING_STRIDE = 3
_PEAK_FRACTION_SAFETY_FACTOR = 3
# On a large grid, the error at this many terms or more follows the locally averaged deflection.
_FULL_SMOOTHING_TERM_COUNT = 20
# On a large grid the error comes from a narrow band of frequencies in t. Weights on the last four terms
# cancel it at two frequencies, given as squares relative to the band's centre. The gain is a factor 8 to 50.
_TAIL_SQUARED_FREQUENCIES = np.array([[0.65], [1.05]])
_TAIL_WEIGHT_GAIN = 8
_MIN_TERMS_FOR_TAIL_WEIGHTS = 9


@kernel
def _compute_pixel_statistics(
    span: Span, out: Array, derivatives: Array, inverse_dx: float, inverse_dy: float
) -> None:
    """Write the absolute deflection in pixels along x and y, and the two eigenvalues of the Hessian."""
    for row in iter_rows(span):
        for x in iter_columns(derivatives.shape[2]):
            xx, xy, yy = derivatives[row, XX, x], derivatives[row, XY, x], derivatives[row, YY, x]
            gap = math.sqrt((xx - yy) * (xx - yy) + (xy + xy) * (xy + xy))
            out[row, 0, x] = abs(derivatives[row, X, x] * inverse_dx)
            out[row, 1, x] = abs(derivatives[row, Y, x] * inverse_dy)
            out[row, 2, x] = (xx + yy - gap) / 2
            out[row, 3, x] = (xx + yy + gap) / 2


@kernel
def _sum_error_moments(span: Span, sums: Array, deflections: Array, scratch: Array) -> None:
    """For each power k, sum over a row the mean of (deflection . wave vector)^2k over the Fourier plane."""
    for row in iter_rows(span):
        for x in range(deflections.shape[2]):
            along_x, along_y = np.float64(deflections[row, 0, x]), np.float64(deflections[row, 1, x])
            square = (along_x + along_y + 1e-4) ** 2
            # The corners of the plane dominate the moment, and an oblique deflection makes them narrower.
            obliquity = 4 * along_x * along_y / square
            scratch[row, 0, x] = square
            scratch[row, 1, x] = square * square
            scratch[row, 2, x] = obliquity
        for index in range(sums.shape[1]):
            total = 0.0
            for x in range(deflections.shape[2]):
                scratch[row, 0, x] *= scratch[row, 1, x]
                total += scratch[row, 0, x] / (1 + (2 * index + 3) * scratch[row, 2, x])
            sums[row, index] = total


def _compute_tail_weights(term_count: int, decay_ratio: float) -> np.ndarray:
    """Return the weights of the last four terms, if the terms shrink by ``decay_ratio`` every two powers."""
    frequencies = np.sqrt(_TAIL_SQUARED_FREQUENCIES * decay_ratio * (term_count + 1) * (term_count + 2))
    terms = np.cumprod(1j * frequencies / np.arange(term_count - 3, term_count + 20), axis=1)
    weighted_terms = terms[:, :4]
    remainder = terms[:, 4:].sum(axis=1)
    matrix = np.vstack([weighted_terms.real, weighted_terms.imag])
    return 1 + np.linalg.solve(matrix, np.append(remainder.real, remainder.imag))


class TruncationErrorModel:
    """The extreme values of a batch of potentials, and the predicted error of a single forward step.

    Attributes:
        min_eigenvalue: The smallest eigenvalue of the Hessian in any pixel.
        max_eigenvalue: The largest one.
        curvature: The largest absolute eigenvalue.
        max_deflection: The largest sum of the absolute deflections along x and y, in pixels.
    """

    def __init__(self, derivatives: PotentialDerivatives) -> None:
        grid = derivatives.phi.grid
        ny, nx = grid.shape
        self._grid = grid
        self._is_large_grid = min(grid.shape) >= _MIN_LARGE_SIDE
        rows = derivatives.array.reshape(-1, 5, nx)
        statistics = grid.device.xp.empty((len(rows), 4, nx), grid.dtype)
        inverse_dx, inverse_dy = grid.dtype.type(1 / grid.dx), grid.dtype.type(1 / grid.dy)
        grid.device.launch_kernel(_compute_pixel_statistics, statistics, rows, inverse_dx, inverse_dy)
        self._pixel_statistics = statistics.reshape(-1, ny, 4, nx)
        self.min_eigenvalue = float(statistics[:, 2].min())
        self.max_eigenvalue = float(statistics[:, 3].max())
        self.curvature = max(-self.min_eigenvalue, self.max_eigenvalue)
        self.max_deflection = float((statistics[:, 0] + statistics[:, 1]).max())

    def predict_single_step(self, tolerance: float) -> Step | None:
        """Return a step from t = 0 to 1 that meets ``tolerance``, or None if none can be predicted."""
        epsilon = np.finfo(self._grid.dtype).eps
        is_weak = self.max_deflection <= _MAX_PIXELS_PER_STEP and self.curvature < _MAX_PREDICTABLE_CURVATURE
        if not is_weak or tolerance < 100 * epsilon:
            return None
        even_errors = self._predict_truncation_errors()
        term_counts = np.arange(_EVEN_TERM_COUNTS[0], _EVEN_TERM_COUNTS[-1] + 1)
        truncation_errors = np.exp(np.interp(term_counts, _EVEN_TERM_COUNTS, np.log(even_errors)))
        max_error = tolerance - _ROUNDING_EPSILONS * even_errors.max() * epsilon
        peak_fraction = self._estimate_peak_fraction() if self._is_large_grid else 1.0

        for index, term_count in enumerate(term_counts[:-1].tolist()):
            truncation_error = truncation_errors[index]
            is_long_series = term_count >= _MIN_TERMS_FOR_TAIL_WEIGHTS
            # Aliasing leaves a geometric series in the eigenvalues, which cancels only in the continuum.
            aliasing_error = (peak_fraction if is_long_series else 1) * self.curvature ** (term_count + 1)
            safety_factor = _ODD_SAFETY_FACTOR if term_count % 2 else 1
            if (truncation_error + aliasing_error) * safety_factor <= max_error:
                return Step(0.0, 1.0, term_count)
            if self._is_large_grid and is_long_series and truncation_error <= _TAIL_WEIGHT_GAIN * max_error:
                decay_ratio = truncation_errors[index + 1] / truncation_errors[index - 1]
                tail_weights = _compute_tail_weights(term_count, decay_ratio)
                curvature_powers = self.curvature ** np.arange(term_count - 3, term_count + 2)
                peak_aliasing_error = abs(1 - np.append(tail_weights, 0)) @ curvature_powers
                if truncation_error / _TAIL_WEIGHT_GAIN + peak_fraction * peak_aliasing_error <= max_error:
                    return Step(0.0, 1.0, term_count, tuple(tail_weights.tolist()))
        return None

    def _estimate_peak_fraction(self) -> float:
        """Bound the RMS over the map of a high power of the eigenvalues, as a fraction of its peak."""
        eigenvalues = self._pixel_statistics[:, ::_SUBSAMPLING_STRIDE, 2:, ::_SUBSAMPLING_STRIDE]
        squares = (eigenvalues / (self.curvature + 1e-30)) ** 2
        mean_12th_power = float(((squares**2) ** 2 * squares**2).mean(axis=(1, 2, 3)).max())
        missed_peak = _SUBSAMPLING_STRIDE**2 / self._grid.size
        return min(1.0, _PEAK_FRACTION_SAFETY_FACTOR * math.sqrt(mean_12th_power + missed_peak))

    def _predict_truncation_errors(self) -> np.ndarray:
        """Predict the RMS on white noise of the first truncated term, for each of ``_EVEN_TERM_COUNTS``."""
        # Deflections vary slowly, and the aliasing term covers the potentials for which they do not.
        device = self._grid.device
        stride = _SUBSAMPLING_STRIDE if self._is_large_grid else 1
        deflections = device.asarray(self._pixel_statistics[:, ::stride, :2, ::stride], self._grid.dtype)
        errors = self._compute_shift_errors(deflections)
        if self._is_large_grid:
            # A high power is dominated by wave packets so close to the corner of the Fourier plane that they
            # are wider than the peaks of the deflection, and so depend on its local mean.
            for axis in (1, 3):
                deflections = (
                    deflections + device.xp.roll(deflections, 1, axis) + device.xp.roll(deflections, -1, axis)
                ) / 3
            smoothing_weight = np.minimum(_EVEN_TERM_COUNTS / _FULL_SMOOTHING_TERM_COUNT, 1)
            smoothed_errors = self._compute_shift_errors(deflections)
            errors = errors ** (1 - smoothing_weight) * smoothed_errors**smoothing_weight
        return errors.max(axis=0)

    def _compute_shift_errors(self, deflections: Array) -> np.ndarray:
        """Compute the first truncated term of a local shift, per batch element and even term count."""
        device = self._grid.device
        batch_size, ny, _, nx = deflections.shape
        sums = device.xp.empty((batch_size * ny, len(_EVEN_TERM_COUNTS)))
        scratch = device.xp.empty((len(sums), 3, nx))
        device.launch_kernel(_sum_error_moments, sums, deflections.reshape(-1, 2, nx), scratch)
        moments = device.to_host(sums).reshape(batch_size, ny, -1).mean(axis=1) / nx
        return _NORM_PER_ROOT_MOMENT * np.sqrt(moments)

    def compute_max_step(self, t: float) -> float:
        """Return the largest step size to try from the time ``t``."""
        # The flow is singular at the time -1 / eigenvalue, which limits the radius of convergence.
        eigenvalues = self.min_eigenvalue, self.max_eigenvalue
        radius = min((abs(t + 1 / eigenvalue) for eigenvalue in eigenvalues if eigenvalue), default=2)
        return min(_MAX_RADIUS_FRACTION * radius, _MAX_PIXELS_PER_STEP / (self.max_deflection + 1e-9))
