"""The coupling of mode pairs by lensing: the terms of every quadratic estimator, and their covariances.

An estimator is the divergence of a sum, over terms and Stokes parameters, of (P x) grad (G x). Here x is the
inverse-variance filtered data, P selects some of its T, E and B components, and G contains the spectra that
correlate the other leg with the CMB. Expanded in pairs of modes, these are the weights of Hu and
Okamoto 2002.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fieldlens.fields import Grid
from fieldlens.fields.resampling import copy_modes, find_common_orders

# A sparse matrix over T, E and B for each Fourier mode. It maps a key such as "TE" to an array over the
# modes or to a constant, and omits the entries that are zero.
type TEBMatrix = dict[str, Any]

ESTIMATOR_PAIRS = ("TT", "TE", "EE", "TB", "EB", "BB")
# The independent entries yy, xy and xx of a symmetric 2 x 2 tensor: two axes and the multiplicity.
SYMMETRIC_AXIS_PAIRS = ((0, 0, 1), (0, 1, 2), (1, 1, 1))


class EstimatorTerm(NamedTuple):
    """One term (P x) grad (G x) of an estimator, with P as ``selection`` and G as ``gradient_weights``."""

    selection: TEBMatrix
    gradient_weights: TEBMatrix


def build_estimator_terms(pairs: Collection[str], spectra: TEBMatrix) -> list[EstimatorTerm]:
    """Build the terms of the estimator that combines ``pairs``, with weights from ``spectra``.

    Components with the same gradient weights share a term, and therefore its FFTs.
    """
    selections_by_weight_keys: dict[tuple[str, ...], TEBMatrix] = {}
    for component in "TEB":
        # Lensing maps polarization to polarization, and temperature to temperature.
        weight_keys = tuple(
            key
            for key in spectra
            if (key[0] == "T") == (component == "T")
            and (key[1] + component in pairs or component + key[1] in pairs)
        )
        if weight_keys:
            selections_by_weight_keys.setdefault(weight_keys, {})[component + component] = 1.0
    return [
        EstimatorTerm(selection, {key: spectra[key] for key in weight_keys})
        for weight_keys, selection in selections_by_weight_keys.items()
    ]


def compute_sandwich(left: TEBMatrix, middle: TEBMatrix, right: TEBMatrix) -> TEBMatrix:
    """Compute ``left @ middle @ right.T`` for each mode."""
    result: TEBMatrix = {}
    for (left_key, left_entry), (right_key, right_entry) in product(left.items(), right.items()):
        middle_key = left_key[1] + right_key[1]
        if middle_key in middle:
            result_key = left_key[0] + right_key[0]
            result[result_key] = result.get(result_key, 0.0) + left_entry * middle[middle_key] * right_entry
    return result


class FourierConvolver:
    """Convolutions over the Fourier plane of a grid, by FFT in double precision on the host.

    Args:
        grid: The grid of the inputs and results.
        shape: The shape of the FFTs, at which sums of wave vectors wrap around. Defaults to ``grid.shape``.
        orders: The highest order of a mode in the inputs, along y and x. Required with ``shape``.

    Attributes:
        wave_vector: The wavenumbers along y, as a column, and along x, as a row, of the gathered modes.
    """

    def __init__(
        self, grid: Grid, shape: tuple[int, int] | None = None, orders: tuple[int, int] | None = None
    ) -> None:
        self.grid = grid
        self._shape = shape or grid.shape
        self._orders = orders
        ly = self.gather_modes(grid.ly * np.ones(grid.fourier_shape))[:, :1]
        lx = self.gather_modes(grid.lx + 0 * grid.ly)[:1]
        self.wave_vector = ly, lx
        angle = np.arctan2(ly, lx)
        self._cos_and_sin_by_spin = {spin: (np.cos(spin * angle), np.sin(spin * angle)) for spin in (2, 4)}

    def gather_modes(self, array: np.ndarray) -> np.ndarray:
        """Copy an array over the grid's modes to the layout that ``compute_correlation`` takes."""
        if self._orders is None:
            return array
        gathered = np.zeros((*array.shape[:-2], self._shape[0], self._orders[1] + 1))
        return copy_modes(array, gathered, self._orders)

    def compute_correlation(self, spectrum: np.ndarray, odd: bool = False) -> np.ndarray:
        """Transform an even real spectrum, or i times an ``odd`` one, to its correlation function.

        The result contains half of the rows, since the others follow by symmetry.
        """
        from scipy import fft

        rows = fft.ihfft(spectrum, axis=-2)
        return fft.irfft(1j * rows if odd else rows, self._shape[1], overwrite_x=True)

    def compute_spectrum(self, correlation: np.ndarray) -> np.ndarray:
        """Transform a correlation function to a spectrum over the grid's modes."""
        from scipy import fft

        grid = self.grid
        modes = fft.hfft(fft.rfft(correlation)[..., : grid.fourier_shape[1]], self._shape[0], axis=-2)
        if self._orders is None:
            return modes
        modes *= self._shape[0] * self._shape[1] / grid.size
        spectrum = np.zeros((*modes.shape[:-2], *grid.fourier_shape))
        return copy_modes(modes, spectrum, find_common_orders(grid.shape, self._shape))

    def iter_stokes_components(
        self, matrix: TEBMatrix, other: TEBMatrix | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the coefficients of ``matrix`` in an orthonormal basis of matrices over T, Q and U.

        TT has one coefficient, TE and ET have two each, and the polarization block has three. The blocks
        that are zero in ``matrix``, or in ``other`` if it is given, are skipped.
        """
        if other is None:
            other = matrix
        if "TT" in matrix and "TT" in other:
            yield matrix["TT"]
        for key in ("TE", "ET"):
            if key in matrix and key in other:
                yield from (matrix[key] * factor for factor in self._cos_and_sin_by_spin[2])
        if {"EE", "BB"} & matrix.keys() and {"EE", "BB"} & other.keys():
            ee = matrix.get("EE", 0.0) / np.sqrt(2)
            bb = matrix.get("BB", 0.0) / np.sqrt(2)
            yield ee + bb
            yield from ((ee - bb) * factor for factor in self._cos_and_sin_by_spin[4])

    def compute_b_power(self, correlations: Sequence[np.ndarray]) -> np.ndarray:
        """Compute BB from the correlations of the three polarization coefficients. Needs ``shape=None``."""
        isotropic, cos_term, sin_term = map(self.compute_spectrum, correlations)
        cos, sin = self._cos_and_sin_by_spin[4]
        return (isotropic - cos_term * cos - sin_term * sin) / np.sqrt(2)

    def _pair_stokes_components(
        self, first: TEBMatrix, second: TEBMatrix
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(
            self.iter_stokes_components(first, second),
            self.iter_stokes_components(second, first),
            strict=True,
        )

    def _add_direct_contraction(
        self, tensor: list[np.ndarray], selection_power: TEBMatrix, gradient_power: TEBMatrix
    ) -> None:
        """Add to ``tensor`` the Wick contraction that pairs the two gradient legs with each other."""
        k = self.wave_vector
        for selection, gradient in self._pair_stokes_components(selection_power, gradient_power):
            selection_correlation = self.compute_correlation(selection)
            for index, (i, j, multiplicity) in enumerate(SYMMETRIC_AXIS_PAIRS):
                gradient_spectrum = multiplicity * k[i] * k[j] * gradient
                tensor[index] = tensor[index] + selection_correlation * self.compute_correlation(
                    gradient_spectrum
                )

    def _add_crossed_contraction(
        self, tensor: list[np.ndarray], left_power: TEBMatrix, right_power: TEBMatrix, is_same_term: bool
    ) -> None:
        """Add to ``tensor`` the Wick contraction that pairs each gradient leg with a selection leg."""
        for left, right in self._pair_stokes_components(left_power, right_power):
            left_y, left_x = (self.compute_correlation(k * left, odd=True) for k in self.wave_vector)
            if is_same_term and left.shape == right.shape and np.array_equal(left, right):
                right_y, right_x = left_y, left_x
            else:
                right_y, right_x = (self.compute_correlation(k * right, odd=True) for k in self.wave_vector)
            tensor[0] = tensor[0] - left_y * right_y
            tensor[1] = tensor[1] - left_y * right_x - left_x * right_y
            tensor[2] = tensor[2] - left_x * right_x

    def compute_estimator_covariance(
        self, first: list[EstimatorTerm], power: TEBMatrix, second: list[EstimatorTerm]
    ) -> np.ndarray:
        """Compute the covariance of two unnormalized estimators on Gaussian data.

        Args:
            first: The terms of the first estimator.
            power: The covariance of the filtered data. Like the terms, it must come from ``gather_modes``.
            second: The terms of the second estimator. Passing ``first`` itself saves FFTs.

        Returns:
            An array of shape ``(2, ..., *grid.fourier_shape)``: for the lensing potential, then for the curl.
        """
        is_variance = first is second
        tensor = [np.zeros(1) for _ in SYMMETRIC_AXIS_PAIRS]
        for index, left in enumerate(first):
            # In a variance both orders of two terms are equal, so one order is computed and counted twice.
            right_terms = second[index:] if is_variance else second
            for right in right_terms:
                counted_power = power
                if is_variance and left is not right:
                    counted_power = {key: 2 * entry for key, entry in power.items()}
                self._add_direct_contraction(
                    tensor,
                    compute_sandwich(left.selection, counted_power, right.selection),
                    compute_sandwich(left.gradient_weights, power, right.gradient_weights),
                )
                self._add_crossed_contraction(
                    tensor,
                    compute_sandwich(left.selection, counted_power, right.gradient_weights),
                    compute_sandwich(left.gradient_weights, power, right.selection),
                    is_same_term=left is right,
                )
        yy, xy, xx = map(self.compute_spectrum, tensor)
        ly, lx = self.grid.ly, self.grid.lx
        return np.stack([ly**2 * yy + lx * ly * xy + lx**2 * xx, lx**2 * yy - lx * ly * xy + ly**2 * xx])
