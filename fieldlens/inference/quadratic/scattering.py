"""The power that a mask scatters into the bandpowers from lensing below the window of A_phi.

That lensing keeps its fiducial amplitude whatever A_phi is, and dominates the variance of the first bin where
A_phi is small. The simulations measure the total at A_phi = 1 only, so a Gaussian model of the
reconstruction, window * (kappa + noise), gives the dependence on A_phi.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fieldlens.fields import Fourier, Grid, Map
from fieldlens.fields.resampling import resample_field, resample_grid
from fieldlens.inference.quadratic.binning import LensingBins
from fieldlens.inference.quadratic.estimator import LENSING
from fieldlens.operators import fourier_filter

type IsotropicSpectrum = Callable[[np.ndarray], np.ndarray]

_BATCH_COUNT = 40
_BATCH_SIZE = 25
_SEED = 34
# Scattering is simulated up to this multiple of the window's lower edge, and neglected above it.
_CUTOFF_FACTOR = 4
_MIN_NOISE_AMPLITUDE = 1e-3


@dataclass(frozen=True)
class ScatteringModel:
    """The variance of each bandpower as a quadratic form in the amplitudes of three components.

    Attributes:
        coefficients: Of shape ``(bin_count, 3, 3)``, for lensing in the window, lensing below it, and noise.
        noise: The noise power in each bin at an amplitude of 1.
        scattered_power: The mean power from below the window in each bin, unless ``bins`` subtracts it.
    """

    coefficients: np.ndarray
    noise: np.ndarray
    scattered_power: np.ndarray

    def compute_sd_correction(self, amplitude: float, noise: np.ndarray) -> np.ndarray:
        """Return each bandpower's sd, divided by its sd if ``amplitude`` scaled all of the lensing."""
        noise_amplitude = np.maximum(noise / self.noise, _MIN_NOISE_AMPLITUDE)

        def compute_variance(amplitude_below: float) -> np.ndarray:
            amplitudes = np.stack(np.broadcast_arrays(amplitude, amplitude_below, noise_amplitude))
            return np.einsum("ib,bij,jb->b", amplitudes, self.coefficients, amplitudes)

        return np.sqrt(compute_variance(1.0) / compute_variance(amplitude))


def _simulate_products(
    bins: LensingBins, window: Map, spectra: list[IsotropicSpectrum], mode_count: int
) -> np.ndarray:
    """Return the components' cross-spectra in the first ``mode_count`` modes, as ``(draws, bins, 3, 3)``."""
    grid = window.grid
    rows, columns = bins.get_mode_positions(mode_count)
    side_lengths = 4 * (np.array([abs(rows).max(), columns.max()]) + 1)
    row_count, column_count = np.minimum(side_lengths, grid.shape).tolist()
    coarse_grid = resample_grid(grid, (row_count, column_count))
    coarse_window = resample_field(window, coarse_grid).to(Map).array
    # A real sky is not periodic, so each draw is cut from a map of twice the side length.
    wide_grid: Grid = coarse_grid.replace(shape=(2 * row_count, 2 * column_count), wcs=None)
    covariances = [fourier_filter(wide_grid, spectrum(wide_grid.ell)) for spectrum in spectra]
    weights = bins.build_weight_matrix()[:, :mode_count].toarray() / (coarse_window**2).sum()
    rng = np.random.default_rng(_SEED)
    products = []
    for _ in range(_BATCH_COUNT):
        pixels = np.stack(
            [covariance.sample(rng, (_BATCH_SIZE,)).to(Map).array for covariance in covariances]
        )
        masked = Map(pixels[..., :row_count, :column_count] * coarse_window, coarse_grid)
        modes = masked.to(Fourier).array[..., rows, columns]
        products.append(np.einsum("idm,jdm,bm->dbij", modes, modes.conj(), weights, optimize=True).real)
    return np.concatenate(products)


def build_scattering_model(
    bins: LensingBins, window: Map, phi_spectrum: IsotropicSpectrum, window_edge: float
) -> ScatteringModel:
    """Build the model for one estimator.

    Args:
        bins: The estimator's bins.
        window: The square of the mask, on the CPU.
        phi_spectrum: The fiducial spectrum of the potential.
        window_edge: The multipole below which A_phi does not scale that spectrum.
    """
    edge = min(window_edge, bins.edges[0])
    # Modes above the cutoff contribute their Gaussian variance, and the others are simulated.
    mode_count = int(np.searchsorted(bins.mode_ell, _CUTOFF_FACTOR * edge))
    mode_noise = bins.mode_noise[LENSING]
    powers = np.stack([bins.mode_theory, np.zeros_like(bins.mode_theory), mode_noise])[:, mode_count:]
    mode_products = 2 * powers[:, None] * powers / bins.mode_multiplicity[mode_count:]
    squared_weights = bins.build_weight_matrix()[:, mode_count:].power(2)
    coefficients = (squared_weights @ mode_products.reshape(9, -1).T).reshape(-1, 3, 3)
    coefficients *= (window.array**4).mean() / (window.array**2).mean() ** 2
    scattered_power = np.zeros_like(bins.ell)
    if mode_count:
        # Each mode of the wide grid represents a cell of the Fourier plane, which the edge may cut.
        cell_size = np.pi / (window.grid.size * window.grid.pixel_area) ** 0.5

        def compute_kappa_power(ell: np.ndarray, side: int) -> np.ndarray:
            return phi_spectrum(ell) * ell**4 / 4 * np.clip(0.5 + side * (ell - edge) / cell_size, 0, 1)

        spectra: list[IsotropicSpectrum] = [
            lambda ell: compute_kappa_power(ell, side=1),
            lambda ell: compute_kappa_power(ell, side=-1),
            lambda ell: np.interp(ell, bins.mode_ell[:mode_count], mode_noise[:mode_count]),
        ]
        products = _simulate_products(bins, window, spectra, mode_count)
        # A cross term occurs twice in a bandpower, and has half of its variance on each side of the diagonal.
        coefficients += products.var(axis=0) * (2 - np.eye(3))
        if not bins.subtracts_leakage:
            scattered_power = products[:, :, 1, 1].mean(axis=0)
    return ScatteringModel(coefficients, bins.bin_spectrum(bins.mode_noise)[LENSING], scattered_power)
