"""The modes of a reconstruction as one vector sorted by L, and their weighted means in bins."""

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import Field, Fourier, Grid, validate_bin_edges
from fieldlens.inference.quadratic.estimator import LENSING, QuadraticEstimator
from fieldlens.instrument import Survey
from fieldlens.lensing.mode_coupling import FourierConvolver

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_BINS = 40
_DEFAULT_BIN_COUNT = 10
_MIN_MODES_PER_BIN = 24  # with fewer, a bandpower is far from Gaussian
_MIN_MODES_IN_LOW_BIN = 12


def build_default_edges(survey: Survey) -> np.ndarray:
    """Return logarithmic edges over the reconstructible part of A_phi's window, with sparse bins merged."""
    grid = survey.grid
    ell = np.sort(grid.ell, axis=None)
    window_min, window_max = survey.a_phi_window
    lower = max(window_min, ell[1])
    upper = min(window_max, 1.5 * survey.primary_channel.ell_max, 0.95 * grid.nyquist)
    edges = [lower]
    for edge in np.geomspace(lower, max(lower, upper), _DEFAULT_BIN_COUNT + 1)[1:].round():
        if 2 * np.count_nonzero((ell >= edges[-1]) & (ell < edge)) >= _MIN_MODES_PER_BIN:
            edges.append(edge)
    if len(edges) < 2:
        raise InputError(
            f"a bandpower needs {_MIN_MODES_PER_BIN} modes, but these maps reconstruct fewer in "
            f"a_phi_window, {window_min:g} < L < {window_max:g}"
        )
    return np.array(edges)


def validate_lensing_edges(edges: ArrayLike, grid: Grid) -> np.ndarray:
    """Return ``edges`` as a vector, if they define at most ``MAX_BINS`` bins below the Nyquist multipole."""
    array = validate_bin_edges(edges)
    if len(array) > MAX_BINS + 1 or array[-1] > grid.nyquist:
        raise InputError(
            f"bins must be 2 to {MAX_BINS + 1} increasing edges from 0 to {grid.nyquist:.0f}; "
            f"got {edges!r:.80}"
        )
    return array


def _gather_modes(planes: np.ndarray, flat_indices: np.ndarray) -> np.ndarray:
    return planes.reshape(*planes.shape[:-2], -1)[..., flat_indices]


class LensingBins:
    """Bins of the convergence spectrum, in which each mode is weighted by its information on A_phi.

    An axis of length 2 has lensing and then the curl. An additional low bin contains all modes below the
    first edge. It measures the power that the mask leaks from there into the other bins.

    Args:
        estimator: The estimator whose modes are binned.
        edges: The bin edges in L.
        phi_spectrum: The fiducial spectrum of the potential at each Fourier mode.
        squared_mask: The square of the mask.

    Attributes:
        ell: The weighted mean multipole of each bin.
        theory: The fiducial spectrum in each bin, of shape ``(2, bin_count)``.
        subtracts_leakage: Whether the low bin has enough modes for its leakage to be subtracted.
        mode_ell: The multipole of each mode that has an estimate, in increasing order.
        mode_theory: The fiducial spectrum at each such mode.
        mode_noise: N0, of shape ``(2, mode_count)``.
        mode_multiplicity: The number of real degrees of freedom of each mode.
        normalization: The factors from the unnormalized estimator to the convergence and the curl, of shape
            ``(2, mode_count)``.
    """

    def __init__(
        self,
        estimator: QuadraticEstimator,
        edges: np.ndarray,
        phi_spectrum: np.ndarray,
        squared_mask: np.ndarray,
    ) -> None:
        grid = estimator.grid
        self.edges = edges
        self._grid = grid
        usable_indices = np.flatnonzero(np.isfinite(estimator.n0 + estimator.curl_n0))
        order = np.argsort(_gather_modes(grid.ell, usable_indices), kind="stable")
        self._flat_indices = usable_indices[order]
        self.mode_ell = self._select_modes(grid.ell)
        self.mode_multiplicity = self._select_modes(grid.mode_weights)
        self.mode_theory = self.convert_to_kappa_spectrum(phi_spectrum)
        self.mode_noise = self.convert_to_kappa_spectrum(np.stack([estimator.n0, estimator.curl_n0]))
        self.normalization = (self.mode_ell**2 / 2 / self._select_modes(estimator.responses)).astype(
            grid.dtype
        )

        self._weights = self.mode_multiplicity * self.mode_theory / (self.mode_theory + self.mode_noise) ** 2
        self._boundaries = np.append(0, np.searchsorted(self.mode_ell, edges))
        self._weight_sums = np.transpose(
            [self._weights[:, start:stop].sum(axis=1) for start, stop in pairwise(self._boundaries)]
        )
        self._reject_empty_bins()
        self._weight_sums[self._weight_sums == 0] = np.inf  # the low bin may be empty
        self.ell = self._average_with_low_bin(self.mode_ell)[LENSING, 1:]
        self.theory = self._average_with_low_bin(self.mode_theory)[:, 1:]

        # A bandpower is gain * (the bin's mean) - leakage * (the low bin's mean).
        self._gain = np.ones_like(self.theory)
        self._leakage = np.zeros_like(self.theory)
        self.subtracts_leakage = self.mode_multiplicity[: self._boundaries[1]].sum() >= _MIN_MODES_IN_LOW_BIN
        if self.subtracts_leakage:
            self._fit_leakage(phi_spectrum * grid.ell**4, squared_mask)

    def _reject_empty_bins(self) -> None:
        weight_sums = self._weight_sums[:, 1:]
        if not weight_sums.all():
            index = int(np.argmin(weight_sums.min(axis=0)))
            lower, upper = self.edges[index : index + 2]
            raise InputError(f"bins: {lower:g} <= L < {upper:g} has no mode that can be reconstructed")

    def _fit_leakage(self, spectrum: np.ndarray, squared_mask: np.ndarray) -> None:
        """Make the lensing bandpowers independent of the low bin's amplitude, which need not be A_phi."""
        grid = self._grid
        convolver = FourierConvolver(grid)
        mask_correlation = convolver.compute_correlation(abs(np.fft.rfft2(squared_mask)) ** 2)

        def bin_masked_spectrum(unmasked: np.ndarray) -> np.ndarray:
            masked = convolver.compute_spectrum(mask_correlation * convolver.compute_correlation(unmasked))
            return self._average_with_low_bin(self._select_modes(masked))[LENSING]

        # The real sky is not periodic, so each mode represents a cell of the plane, which the edge may cut.
        cell_size = abs(grid.ly[1, 0] * grid.lx[0, 1]) ** 0.5
        fraction_below_edge = np.clip(0.5 + (self.edges[0] - grid.ell) / cell_size, 0, 1)
        low_fractions = bin_masked_spectrum(spectrum * fraction_below_edge) / bin_masked_spectrum(spectrum)
        theory = self._average_with_low_bin(self.mode_theory)[LENSING]
        self._gain[LENSING] = low_fractions[0] / (low_fractions[0] - low_fractions[1:])
        self._leakage[LENSING] = (self._gain[LENSING] - 1) * theory[1:] / theory[0]

    def _select_modes(self, planes: np.ndarray) -> np.ndarray:
        return _gather_modes(planes, self._flat_indices)

    def extract_modes(self, field: Field) -> np.ndarray:
        """Return the modes of a scalar field on the host, of shape ``(..., mode_count)``."""
        return self._select_modes(self._grid.device.to_host(field.to(Fourier).array))

    def build_field(self, modes: np.ndarray) -> Field:
        """Invert ``extract_modes`` for one field, with zeros in the modes that have no estimate."""
        plane = np.zeros(self._grid.fourier_shape, complex)
        plane.ravel()[self._flat_indices] = modes
        return Fourier(plane, self._grid)

    def convert_to_kappa_spectrum(self, phi_spectrum: np.ndarray) -> np.ndarray:
        """Convert a spectrum of the potential on the Fourier plane to the kappa spectrum at each mode."""
        return self._select_modes(phi_spectrum) * self.mode_ell**4 / 4

    def _average_with_low_bin(self, mode_values: np.ndarray) -> np.ndarray:
        """Return the weighted means without a leakage correction, of shape ``(..., 2, 1 + bin_count)``."""
        weighted = (mode_values * self._weights)[..., : self._boundaries[-1]]
        return np.add.reduceat(weighted, self._boundaries[:-1], axis=-1) / self._weight_sums

    def bin_spectrum(self, mode_spectrum: np.ndarray) -> np.ndarray:
        """Reduce a spectrum of shape ``(..., 1 or 2, mode_count)`` to bandpowers, ``(..., 2, bin_count)``."""
        means = self._average_with_low_bin(mode_spectrum)
        return self._gain * means[..., 1:] - self._leakage * means[..., :1]

    def compute_spectrum(self, first: np.ndarray, second: np.ndarray | None = None) -> np.ndarray:
        """Return the bandpowers of the cross-spectrum of two arrays of modes, or of the spectrum of one."""
        if second is None:
            second = first
        power = first.real * second.real + first.imag * second.imag
        return self.bin_spectrum(power) * (self._grid.spectrum_normalization / self._grid.size)

    def build_weight_matrix(self) -> "csr_array":
        """Return the ``(bin_count, mode_count)`` matrix that ``bin_spectrum`` applies for lensing."""
        from scipy.sparse import csr_array

        mode_indices = np.arange(self._boundaries[-1])
        bin_indices = np.searchsorted(self._boundaries, mode_indices, side="right") - 1
        weights = self._weights[LENSING, mode_indices] / self._weight_sums[LENSING, bin_indices]
        averaging = csr_array(
            (weights, (bin_indices, mode_indices)), shape=(len(self.edges), len(self.mode_ell))
        )
        correction = np.column_stack([-self._leakage[LENSING], np.diag(self._gain[LENSING])])
        return csr_array(correction) @ averaging

    def get_mode_positions(self, mode_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the signed row and the column in the Fourier plane of the first ``mode_count`` modes."""
        row_count, column_count = self._grid.fourier_shape
        rows, columns = np.divmod(self._flat_indices[:mode_count], column_count)
        return np.where(2 * rows < row_count, rows, rows - row_count), columns
