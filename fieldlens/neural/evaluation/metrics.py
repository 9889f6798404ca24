"""The agreement of convergence estimates with the truth (Eqs. 14 and 15 of Li et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fieldlens.fields import Field, Map, power_spectrum

_BIN_WIDTH = 50
_MAX_MULTIPOLE = 3000


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with 0 for a denominator of 0: an estimate without power has no correlation."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


@dataclass(frozen=True, eq=False)
class Scores:
    """The products of true and estimated convergence maps, and the metrics that follow from them.

    The first axis of ``sums`` and ``spectra`` lists truth x truth, truth x estimate and estimate x estimate.
    Bins have a width of 50 from L = 50 to 3000 or the Nyquist wavenumber. Empty bins are omitted.

    Attributes:
        ell: The mean wavenumber of each bin, of shape ``(bins,)``.
        mode_counts: The number of real modes in each bin, of shape ``(bins,)``.
        sums: The products summed over the pixels, of shape ``(3, maps)``.
        spectra: Raw C_L without a correction for the window, of shape ``(3, maps, bins)``.
    """

    ell: np.ndarray
    mode_counts: np.ndarray
    sums: np.ndarray
    spectra: np.ndarray

    @classmethod
    def from_maps(cls, truth: Field, estimate: Field) -> Self:
        """Score a batch of estimates.

        Args:
            truth: The true convergence times the window: a scalar field of batch shape ``(maps,)``.
            estimate: The estimates, with the same grid and batch shape.

        Returns:
            The scores of all maps.
        """
        edges = np.arange(_BIN_WIDTH, min(_MAX_MULTIPOLE, truth.grid.nyquist) + 1, _BIN_WIDTH)
        truth = truth.remembering()
        estimate = estimate.remembering()
        pairs = [(truth, truth), (truth, estimate), (estimate, estimate)]
        spectra = [power_spectrum(left, right, bins=edges) for left, right in pairs]
        sums = [
            (left.to(Map).array * right.to(Map).array).sum((-2, -1), dtype=float) for left, right in pairs
        ]
        has_modes = spectra[0].modes > 0
        return cls(
            ell=spectra[0].ell[has_modes],
            mode_counts=spectra[0].modes[has_modes],
            sums=np.stack(sums),
            spectra=np.stack([spectrum.cl[:, has_modes] for spectrum in spectra]),
        )

    @staticmethod
    def concatenate(batches: Sequence["Scores"]) -> "Scores":
        """Combine the scores of several batches of maps.

        Args:
            batches: One or more scores with the same bins.

        Returns:
            The scores of all maps, in order.
        """
        return replace(
            batches[0],
            sums=np.concatenate([batch.sums for batch in batches], axis=1),
            spectra=np.concatenate([batch.spectra for batch in batches], axis=1),
        )

    def select_first(self, count: int) -> Self:
        """Return the scores of the first ``count`` maps.

        Args:
            count: The number of maps to select.
        """
        return replace(self, sums=self.sums[:, :count], spectra=self.spectra[:, :count])

    @property
    def correlations(self) -> np.ndarray:
        """The correlation coefficient of each estimate with its truth (Eq. 14), of shape ``(maps,)``."""
        truth_sums, cross_sums, estimate_sums = self.sums
        return _divide_or_zero(cross_sums, np.sqrt(truth_sums * estimate_sums))

    @property
    def squared_error(self) -> float:
        """The total squared error relative to the truth's sum of squares, so that a zero map scores 1."""
        truth_sum, cross_sum, estimate_sum = self.sums.sum(axis=1)
        return float((truth_sum - 2 * cross_sum + estimate_sum) / truth_sum)

    @property
    def mean_spectra(self) -> np.ndarray:
        """The mean of ``spectra`` over the maps, of shape ``(3, bins)``."""
        return self.spectra.mean(axis=1)

    @property
    def spectrum_ratio(self) -> np.ndarray:
        """The ratio of the estimates' mean spectrum to the true mean spectrum, of shape ``(bins,)``."""
        truth_power, _, estimate_power = self.mean_spectra
        return estimate_power / truth_power

    @property
    def spectrum_error(self) -> float:
        """The root mean square of ``spectrum_ratio - 1`` over the bins."""
        return float(np.sqrt(np.mean((self.spectrum_ratio - 1) ** 2)))

    @property
    def noise(self) -> np.ndarray:
        """The denominator of Eq. 15, which is the error of the cross-spectrum, of shape ``(bins,)``."""
        truth_power, _, estimate_power = self.mean_spectra
        return np.sqrt(2 * truth_power * estimate_power / self.mode_counts)

    @property
    def signal_to_noise(self) -> np.ndarray:
        """The square root of Eq. 15, with the sign of the cross-spectrum, of shape ``(bins,)``."""
        _, cross_power, _ = self.mean_spectra
        return _divide_or_zero(cross_power, self.noise)

    @property
    def total_signal_to_noise(self) -> float:
        """The sum of ``signal_to_noise`` in quadrature, in which anticorrelated bins are subtracted."""
        signal_to_noise = self.signal_to_noise
        return float(np.sqrt(max(np.sum(signal_to_noise * abs(signal_to_noise)), 0)))

    def summary(self) -> dict[str, float]:
        """Summarize the scores of all maps.

        Returns:
            The mean ``"correlation"``, the ``"squared_error"``, the total ``"signal_to_noise"`` and the
            ``"spectrum_error"``. All are dimensionless.
        """
        return {
            "correlation": float(self.correlations.mean()),
            "squared_error": self.squared_error,
            "signal_to_noise": self.total_signal_to_noise,
            "spectrum_error": self.spectrum_error,
        }
