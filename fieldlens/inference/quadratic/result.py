"""The results of ``quadratic_spectra``. Equation numbers refer to Millea et al. 2021."""

from dataclasses import dataclass

import numpy as np

from fieldlens.fields import Field

# The largest ratio of the Monte Carlo error of A_phi to its statistical error that counts as converged.
MAX_RELATIVE_MONTE_CARLO_ERROR = 0.1


@dataclass(frozen=True, eq=False)
class Bandpowers:
    """Debiased bandpowers of the convergence or of the curl.

    Spectra are raw C_L in the dimensionless units of the convergence. Arrays have shape ``(bin_count,)``
    unless another shape is stated.

    Attributes:
        edges: The bin edges in L, of shape ``(bin_count + 1,)``.
        ell: The weighted mean multipole of each bin.
        theory: The fiducial lensing spectrum.
        values: The bandpowers of Eq. 36, ``f_ps * (biased - n0 - n1)``.
        covariance: The covariance of ``values`` at the fitted amplitude, of shape ``(bin_count, bin_count)``.
            It is scaled up so that its inverse is unbiased.
        biased: The spectrum of the reconstruction after subtraction of the mean field.
        n0: The realization-dependent N0 bias (RDN0).
        n1: The N1 bias at the fitted amplitude. On a small map it includes the correction for power that the
            mask scatters from below the window of A_phi.
        response: The Monte Carlo correction to the response of the reconstructed map.
        f_ps: The Monte Carlo correction to the spectrum.
        amplitude: The best-fitting multiple of ``theory``.
        sd: The standard deviation of ``amplitude``.
        chi_squared: The chi-squared of ``values``, about ``amplitude * theory`` for lensing and about zero
            for the curl.
    """

    edges: np.ndarray
    ell: np.ndarray
    theory: np.ndarray
    values: np.ndarray
    covariance: np.ndarray
    biased: np.ndarray
    n0: np.ndarray
    n1: np.ndarray
    response: np.ndarray
    f_ps: np.ndarray
    amplitude: float
    sd: float
    chi_squared: float


@dataclass(frozen=True, eq=False)
class QuadraticSpectrum:
    """The quadratic estimator's reconstruction and bandpowers for one set of maps.

    Attributes:
        kappa: The convergence up to the last bin edge, with unit response where the mask is 1.
        filtered_kappa: The Wiener-filtered convergence.
        lensing: The bandpowers of the convergence.
        curl: The bandpowers of the curl, which are a null test.
        monte_carlo_error: The error of ``A_phi`` due to the finite number of simulations.
        power_ratios: For each of T, E and B in the maps, the power of the filtered maps divided by its mean
            over the simulations, and the standard deviation of that ratio among the simulations.
    """

    kappa: Field
    filtered_kappa: Field
    lensing: Bandpowers
    curl: Bandpowers
    monte_carlo_error: float
    power_ratios: dict[str, tuple[float, float]]

    @property
    def A_phi(self) -> float:
        """The amplitude of the lensing spectrum, relative to the fiducial spectrum."""
        return self.lensing.amplitude

    @property
    def sd(self) -> float:
        """The standard deviation of ``A_phi``."""
        return self.lensing.sd

    @property
    def converged(self) -> bool:
        """Whether ``monte_carlo_error`` is at most a tenth of ``sd``."""
        return self.monte_carlo_error <= MAX_RELATIVE_MONTE_CARLO_ERROR * self.sd
