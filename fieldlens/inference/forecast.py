"""Forecasts of the lensing noise and of the error of A_phi, for the quadratic estimator and the joint MAP."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fieldlens.backends import find_fast_fft_length
from fieldlens.errors import InputError
from fieldlens.fields import AnnularBins, Field, Grid, Space, Spin, convert_quantity, power_spectrum
from fieldlens.inference.map_estimation.joint import joint_map
from fieldlens.inference.postprocessing.significance import compute_jackknife_error
from fieldlens.inference.quadratic import QuadraticEstimator
from fieldlens.instrument import pixel_variance
from fieldlens.instrument.signal_prior import SPECTRA_BY_SPIN
from fieldlens.lensing import LenseFlow
from fieldlens.lensing.reconstruction_noise import compute_iterated_noise
from fieldlens.model import Latent, Normal, Observed, Posterior
from fieldlens.operators import Operator, as_operator, covariance, fourier_filter
from fieldlens.operators.spectral import build_component_filter
from fieldlens.theory import Response, fiducial_spectra, gaussian_beam

# The bins span the window of A_phi. The second one is centred on L = 200.
BIN_EDGES = np.array([100, 150, 250, 340, 440, 570, 740, 960, 1250, 1600, 2000])
MAX_ELL_MAX = 6000
_SIDE_DEGREES = 8.0
_MAP_TOLERANCE = 0.02
_UNITS = {"noise": "uK arcmin", "beam": "arcmin", "area": "deg2"}


class Forecast(NamedTuple):
    """The sensitivity of one estimator.

    Attributes:
        ell: The central multipole of each of ten bins, which span 100 < L < 2000.
        noise: The effective noise of the potential in each bin, as a raw spectrum.
        sd: The standard deviation of A_phi.
    """

    ell: np.ndarray
    noise: np.ndarray
    sd: float

    @property
    def noise_200(self) -> float:
        """The effective noise of the potential at L = 200."""
        return float(self.noise[1])


class Gain(NamedTuple):
    """The factors by which one estimator reduces ``Forecast.sd`` and ``Forecast.noise_200`` of another."""

    sd: float
    noise_200: float


def compute_gain(baseline: Forecast, improved: Forecast) -> Gain:
    """Return the ratios ``baseline / improved`` of the error and of the noise."""
    return Gain(sd=baseline.sd / improved.sd, noise_200=baseline.noise_200 / improved.noise_200)


def _build_grid(min_nyquist: float) -> Grid:
    side_length = find_fast_fft_length(math.ceil(min_nyquist * _SIDE_DEGREES / 180))
    return Grid(side_length, 60 * _SIDE_DEGREES / side_length)


def _build_phi_covariance(grid: Grid) -> Operator:
    return covariance(grid, PP=fiducial_spectra()["PP"])


def _compute_spectra(estimate: Field, truth: Field) -> list[np.ndarray]:
    """Return the binned spectra of the truth and of the estimate, and their cross-spectrum."""
    field_pairs = [(truth, truth), (estimate, estimate), (estimate, truth)]
    return [power_spectrum(first, second, BIN_EDGES).cl for first, second in field_pairs]


@dataclass(frozen=True)
class Experiment:
    """An experiment with the Planck 2018 spectra, without a mask or foregrounds.

    Attributes:
        noise: The white noise level of Q and of U in uK arcmin, from 0.2 to 100.
        ell_max: The upper limit of the multipoles that are used, from 1000 to 6000.
        ell_min: Their lower limit, at most ``ell_max / 2``.
        beam: The FWHM of the Gaussian beam in arcmin, from 0 to 10.
        area: The sky area in square degrees, from 1 to 41253.
        t_ell_max: The upper limit of the temperature multipoles, from 1000 to ``ell_max``, or 0 for
            polarization only. Temperature has half the noise power of Q and U.

    Raises:
        InputError: If an attribute is outside its range.
    """

    noise: float
    ell_max: float = 3000
    ell_min: float = 100
    beam: float = 1.2
    area: float = 100
    t_ell_max: float = 0

    def __post_init__(self) -> None:
        for name, unit in _UNITS.items():
            object.__setattr__(self, name, convert_quantity(getattr(self, name), name, unit))
        self._require_range("noise", 0.2, 100)
        self._require_range("ell_max", 1000, MAX_ELL_MAX)
        self._require_range("beam", 0, 10)
        self._require_range("area", 1, 41253)
        if self.t_ell_max:
            self._require_range("t_ell_max", 1000, self.ell_max)
        self._require_range("ell_min", 0, self.ell_max / 2)

    def _require_range(self, name: str, minimum: float, maximum: float) -> None:
        value = getattr(self, name)
        if not minimum <= value <= maximum:
            raise InputError(f"an experiment's {name} must be from {minimum:g} to {maximum:g}; got {value}")

    @cached_property
    def grid(self) -> Grid:
        """The grid of the simulations, which is 8 degrees on a side."""
        return _build_grid(1.25 * max(self.ell_max, BIN_EDGES[-1]))

    @property
    def _spin(self) -> Spin:
        return (0, 2) if self.t_ell_max else 2

    def _build_beam_operator(self, grid: Grid) -> Operator:
        """Return the beam, which is zero outside the multipole range of each component."""
        beam = gaussian_beam(self.beam)(grid.ell)
        is_above_minimum = grid.ell > self.ell_min
        polarization = beam * is_above_minimum * (grid.ell < self.ell_max)
        gains = [polarization, polarization]
        if self.t_ell_max:
            # A gain of sqrt(2) represents the lower noise of T, so that all maps have the same noise level.
            gains.insert(0, 2**0.5 * beam * is_above_minimum * (grid.ell < self.t_ell_max))
        return build_component_filter(Space(grid, self._spin), gains)

    @cached_property
    def _estimator(self) -> QuadraticEstimator:
        return QuadraticEstimator(
            self.grid,
            noise=as_operator(pixel_variance(self.noise, self.grid)),
            ell_min=self.ell_min,
            ell_max=self.ell_max,
            pairs="MV" if self.t_ell_max else "pol",
            beam=self._build_beam_operator(self.grid),
            L_max=BIN_EDGES[-1],
        )

    def forecast_from_correlation(self, squared_correlation: np.ndarray) -> Forecast:
        """Convert the correlation of a reconstruction with the true potential to a forecast.

        Args:
            squared_correlation: The squared correlation coefficient in each bin of ``Forecast.ell``, of shape
                ``(10,)``.

        Returns:
            The noise ``C_L * (1 / squared_correlation - 1)``, and the Gaussian error of A_phi on ``area``.
        """
        ell = (BIN_EDGES[1:] + BIN_EDGES[:-1]) / 2
        mode_counts = np.diff(BIN_EDGES**2) * self.area * math.pi / 360**2
        with np.errstate(divide="ignore"):
            noise = fiducial_spectra()["PP"](ell) * (1 / squared_correlation - 1)
        return Forecast(ell, noise, sd=float((mode_counts / 2 * squared_correlation**2).sum() ** -0.5))

    def _forecast_from_noise(self, inverse_noise: np.ndarray, grid: Grid) -> Forecast:
        signal_to_noise = fiducial_spectra()["PP"](grid.ell) * inverse_noise
        bins = AnnularBins(grid.ell, grid.mode_weights, BIN_EDGES)
        return self.forecast_from_correlation(bins.mean(signal_to_noise / (1 + signal_to_noise)))

    def quadratic(self) -> Forecast:
        """Compute the analytic forecast of the quadratic estimator.

        Returns:
            The forecast from the N0 of the minimum-variance combination of all pairs.
        """
        return self._forecast_from_noise(1 / self._estimator.n0, self.grid)

    def iterated(self) -> Forecast:
        """Compute the analytic forecast of an iterative estimator (Smith et al. 2012).

        Returns:
            The forecast from the N0 with the B modes that remain after iterated delensing.
        """
        grid = _build_grid(self.ell_max + BIN_EDGES[-1] / 2)  # no sum of wave vectors aliases into the bins
        # The sharper peaks of the unlensed EE spectrum would predict a gain even where nothing is delensed.
        cmb_covariance = covariance(grid, EE=fiducial_spectra(lensed=True)["EE"])
        polarization_only = replace(self, t_ell_max=0)
        beam = polarization_only._build_beam_operator(grid)
        precision = beam @ beam / pixel_variance(self.noise, grid)
        noise = compute_iterated_noise(cmb_covariance, _build_phi_covariance(grid), precision, Space(grid, 2))
        inverse_noise = noise.inverse_n0 / grid.pixel_area
        if self.t_ell_max:
            # Temperature adds the same inverse noise as it adds to the quadratic estimator.
            temperature_term = 1 / self._estimator.n0 - 1 / polarization_only._estimator.n0
            inverse_noise += Response(temperature_term, self.grid).interpolate_to_grid(grid)[0]
        return self._forecast_from_noise(inverse_noise, grid)

    def _build_posterior(self) -> Posterior:
        """Return the model of one simulation, with data of zeros."""
        grid = self.grid
        spectra = {name: fiducial_spectra()[name] for name in SPECTRA_BY_SPIN[self._spin]}
        f = Latent("f", grid, self._spin)
        phi = Latent("phi", grid, 0)
        data = Observed("d", Space(grid, self._spin).zeros())
        signal = self._build_beam_operator(grid) @ LenseFlow(phi) @ f
        return Posterior(
            Normal(f, cov=covariance(grid, "C_f", **spectra)),
            Normal(phi, cov=_build_phi_covariance(grid)),
            Normal(data, mean=signal, cov=pixel_variance(self.noise, grid)),
        )

    def simulate(self, rng: np.random.Generator | int | None) -> np.ndarray:
        """Simulate a data set, and reconstruct its potential with the quadratic estimator and the joint MAP.

        Args:
            rng: A generator or a seed.

        Returns:
            Binned spectra of the whitened potential, of shape ``(2, 3, 10)``. The first axis has the
            quadratic estimate and the joint MAP estimate. The second has the spectrum of the truth, the
            spectrum of the estimate, and their cross-spectrum. Pass a sum over simulations to ``measured``.

        Raises:
            ConvergenceError: If the joint MAP estimate does not converge.
        """
        posterior = self._build_posterior()
        truth = posterior.simulate(rng)
        phi_spectrum = fiducial_spectra()["PP"](self.grid.ell)
        wiener_filter = fourier_filter(self.grid, phi_spectrum / (phi_spectrum + self._estimator.n0))
        map_phi = joint_map(posterior.with_data(d=truth["d"]), tolerance=_MAP_TOLERANCE)["phi"]
        quadratic_phi = wiener_filter @ self._estimator(truth["d"])
        whitening = _build_phi_covariance(self.grid).sqrt.pinv
        white_truth = whitening @ truth["phi"]
        return np.array([_compute_spectra(whitening @ phi, white_truth) for phi in (quadratic_phi, map_phi)])

    def measured(self, powers: np.ndarray) -> tuple[Forecast, Forecast]:
        """Compute the forecasts that simulations imply.

        Args:
            powers: The sum of one or more results of ``simulate``, of shape ``(2, 3, 10)``.

        Returns:
            The forecasts of the quadratic estimator and of the joint MAP estimator.
        """
        quadratic_forecast, map_forecast = (
            self.forecast_from_correlation(cross_power**2 / (truth_power * estimate_power))
            for truth_power, estimate_power, cross_power in powers
        )
        return quadratic_forecast, map_forecast

    def compute_gain_error(self, spectra: np.ndarray) -> Gain:
        """Compute the jackknife errors of the joint MAP's measured gain over the quadratic estimator.

        Args:
            spectra: The stacked results of ``simulate``, of shape ``(simulation_count, 2, 3, 10)``.

        Returns:
            The standard errors of the ratios of ``sd`` and of ``noise_200`` between the two forecasts of
            ``measured(spectra.sum(axis=0))``.

        Raises:
            InputError: If there are fewer than two simulations.
        """
        if len(spectra) < 2:
            raise InputError(f"spectra must contain at least 2 simulations; got {len(spectra)}")
        total = spectra.sum(axis=0)
        gains = [compute_gain(*self.measured(total - omitted)) for omitted in spectra]
        return Gain(
            sd=float(compute_jackknife_error([gain.sd for gain in gains])),
            noise_200=float(compute_jackknife_error([gain.noise_200 for gain in gains])),
        )


# docs/forecasts.md lists the sources of these values.
PRESETS = {
    "SPTpol": Experiment(noise=5.8, ell_max=3000, ell_min=300, beam=1.2, area=100),
    "SPT-3G": Experiment(noise=3.1, ell_max=4000, ell_min=300, beam=1.2, area=1500),
    # Matches the inverse-variance sum of the baseline 93 and 145 GHz channels within 3%, to ell_max.
    "SO": Experiment(noise=8.8, ell_max=4000, beam=1.9, area=16500),
    "CMB-S4": Experiment(noise=0.6, ell_max=4000, beam=1.6, area=1240),
}
