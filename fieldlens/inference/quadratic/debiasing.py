"""Debiased bandpowers and A_phi (Eqs. 35 to 38 of Millea et al. 2021), with their Monte Carlo error."""

import math
from typing import NamedTuple

import numpy as np

from fieldlens.inference.postprocessing.significance import compute_jackknife_error
from fieldlens.inference.quadratic.binning import LensingBins
from fieldlens.inference.quadratic.estimator import CURL, LENSING
from fieldlens.inference.quadratic.jackknife import JackknifeAccumulator
from fieldlens.inference.quadratic.mean_field import compute_jackknife_mean_fields, subtract_mean_fields
from fieldlens.inference.quadratic.rdn0_n1 import approximate_simulation_rdn0, compute_rdn0
from fieldlens.inference.quadratic.result import Bandpowers, QuadraticSpectrum
from fieldlens.inference.quadratic.scattering import ScatteringModel

_FIT_ITERATIONS = 4
_PIVOT_MULTIPOLE = 400
# The common mode is limited to this fraction of the size that would leave the remaining covariance singular.
_MAX_COMMON_MODE_FRACTION = 0.8


class DebiasingInputs(NamedTuple):
    """The reconstructions of the data, and what debiasing them needs besides the simulations' statistics.

    Attributes:
        modes: The reconstruction of each dataset, of shape ``(dataset_count, 2, mode_count)``.
        powers: The power of each dataset's filtered maps, of shape ``(dataset_count, len(components))``.
        components: The components of the maps, out of T, E and B.
        bins: The bins of the estimator.
        window_normalization: The mean fourth power of the mask.
        initial_simulation_count: The number of simulations in the mean field that was subtracted from the
            other simulations.
        scattering_model: The contribution of lensing below the window of A_phi.
    """

    modes: np.ndarray
    powers: np.ndarray
    components: tuple[str, ...]
    bins: LensingBins
    window_normalization: float
    initial_simulation_count: int
    scattering_model: ScatteringModel


def _compute_amplitude_weights(covariance: np.ndarray, theory: np.ndarray) -> np.ndarray:
    """Return the weights of Eq. 37. They omit correlations beyond neighboring bins, which are only noise."""
    indices = np.arange(len(theory))
    separation = abs(indices - indices[:, None])
    # With 0.5 beside the diagonal the taper is positive definite, and so is its product with the covariance.
    taper = np.select([separation == 0, separation == 1], [1.0, 0.5])
    weights = np.linalg.solve(covariance * taper, theory)
    return weights / (weights @ theory)


def _fit_common_mode(covariance: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return the term of ``covariance`` due to each realization's response, which scales with signal."""
    indices = np.arange(len(signal))
    is_distant = abs(indices - indices[:, None]) > 1
    sd = np.sqrt(np.diag(covariance))
    template = np.outer(signal, signal)
    weights = is_distant * template / np.outer(sd, sd) ** 2
    variance = (weights * covariance).sum() / (weights * template).sum() if weights.any() else 0.0
    max_variance = _MAX_COMMON_MODE_FRACTION / (signal @ np.linalg.solve(covariance, signal))
    return template * np.clip(variance, 0, max_variance)


def _fit_response(cross: np.ndarray, truth: np.ndarray, noise: np.ndarray, ell: np.ndarray) -> np.ndarray:
    """Return the Monte Carlo response: at most a parabola in log L, fitted to ``cross / truth``."""
    log_ell = np.log(ell)
    degree = min(2, len(ell) // 3)
    weights = ell * np.sqrt(truth / noise)
    return np.polynomial.Polynomial.fit(log_ell, cross / truth, degree, w=weights, domain=(3, 9))(log_ell)


def _fit_spectrum_correction(signal: np.ndarray, covariance: np.ndarray, bins: LensingBins) -> np.ndarray:
    """Return f_ps, which scales the simulations' debiased ``signal`` to the theory.

    Its inverse is a constant, plus a slope in log L if there are more than three bins.
    """
    rows = [np.ones_like(bins.ell)]
    if len(bins.ell) > 3:
        rows.append(np.log(bins.ell / _PIVOT_MULTIPOLE))
    trends = np.stack(rows)
    templates = bins.theory[LENSING] * trends
    # The first row is the weights of A_phi, so that the simulations return exactly their input amplitude.
    amplitude_weights = _compute_amplitude_weights(covariance, templates[0])
    weights = np.vstack([amplitude_weights, templates[1:] / np.diag(covariance)])
    return 1 / (np.linalg.solve(weights @ templates.T, weights @ signal) @ trends)


class _Debiaser:
    """The biases, corrections and covariances that the included jackknife groups imply.

    Attributes:
        response: The Monte Carlo correction of the map in each bin.
        kappa_modes: Each dataset's convergence minus the mean field, before that correction.
    """

    def __init__(
        self, accumulator: JackknifeAccumulator, is_included: np.ndarray, inputs: DebiasingInputs
    ) -> None:
        def compute_mean(name: str) -> np.ndarray:
            return accumulator.compute_mean(name, is_included)

        bins = inputs.bins
        self._bins = bins
        self._scattering_model = inputs.scattering_model
        mean_fields = compute_jackknife_mean_fields(accumulator, is_included)
        first_factor, second_factor = subtract_mean_fields(inputs.modes, mean_fields)
        self.kappa_modes = (first_factor[:, LENSING] + second_factor[:, LENSING]) / 2
        self.response = _fit_response(
            cross=compute_mean("cross")[LENSING],
            truth=compute_mean("truth")[LENSING],
            noise=compute_mean("n0")[LENSING],
            ell=bins.ell,
        )
        scale = 1 / (inputs.window_normalization * self.response**2)
        self._biased = scale * bins.compute_spectrum(first_factor, second_factor)
        self._mc_n0 = scale * compute_mean("n0")
        self._rdn0 = compute_rdn0(scale * compute_mean("with_data"), self._mc_n0)
        self._n1 = scale * compute_mean("n1")[LENSING]

        realized_n0 = accumulator.select_rows("realized_n0", is_included)
        simulated_spectra = scale * accumulator.select_rows("auto", is_included)
        simulated_signals = simulated_spectra - approximate_simulation_rdn0(realized_n0, self._mc_n0)
        self._mean_signal = simulated_signals.mean(axis=0)
        # The inverse of a sample covariance is too large (Hartlap et al. 2007), and the mean field that was
        # subtracted from the simulations is noisier than the data's.
        simulation_count = len(simulated_signals)
        hartlap_factor = (simulation_count - 1) / (simulation_count - len(bins.ell) - 2)
        correction = hartlap_factor / (1 + 2 / inputs.initial_simulation_count)
        self._covariances = [
            correction * np.atleast_2d(np.cov(simulated_signals[:, index].T)) for index in (LENSING, CURL)
        ]
        self._f_ps = _fit_spectrum_correction(
            self._mean_signal[LENSING] - self._n1, self._covariances[LENSING], bins
        )

    def _subtract_rdn0(self, dataset_index: int, reconstruction_index: int) -> np.ndarray:
        index = dataset_index, reconstruction_index
        return self._f_ps * (self._biased[index] - self._rdn0[index])

    def _compute_sd_scale(
        self, dataset_index: int, reconstruction_index: int, amplitude: float
    ) -> np.ndarray:
        """Return the ratio of a dataset's bandpower standard deviations to the simulations' deviations."""
        signal = np.maximum(self._mean_signal[reconstruction_index], 0)
        total_power = max(amplitude, 0) * signal + self._rdn0[dataset_index, reconstruction_index]
        return self._f_ps * total_power / (signal + self._mc_n0[reconstruction_index])

    def _build_bandpowers(
        self,
        dataset_index: int,
        reconstruction_index: int,
        *,
        values: np.ndarray,
        expected_values: np.ndarray,
        covariance: np.ndarray,
        n1: np.ndarray,
        weights: np.ndarray,
        amplitude: float,
    ) -> Bandpowers:
        residuals = values - expected_values
        return Bandpowers(
            edges=self._bins.edges,
            ell=self._bins.ell,
            theory=self._bins.theory[reconstruction_index],
            values=values,
            covariance=covariance,
            biased=self._biased[dataset_index, reconstruction_index],
            n0=self._rdn0[dataset_index, reconstruction_index],
            n1=n1 / self._f_ps,
            response=self.response,
            f_ps=self._f_ps,
            amplitude=amplitude,
            sd=math.sqrt(weights @ covariance @ weights),
            chi_squared=float(residuals @ np.linalg.solve(covariance, residuals)),
        )

    def fit_lensing(self, dataset_index: int) -> Bandpowers:
        """Fit A_phi to one dataset, with N1 and the covariance scaled to the fitted amplitude."""
        f_ps = self._f_ps
        theory = self._bins.theory[LENSING]
        # The simulations' signal includes this power, which does not scale with A_phi.
        scattered_power = self._scattering_model.scattered_power
        excess = self._subtract_rdn0(dataset_index, LENSING) - scattered_power
        unit_n1 = f_ps * self._n1 - scattered_power
        noise = f_ps * self._rdn0[dataset_index, LENSING]
        common_mode = _fit_common_mode(self._covariances[LENSING], self._mean_signal[LENSING])
        amplitude = 1.0
        for _ in range(_FIT_ITERATIONS):
            sd_scale = self._compute_sd_scale(dataset_index, LENSING, amplitude)
            sd_scale *= self._scattering_model.compute_sd_correction(max(amplitude, 0), noise)
            covariance = (self._covariances[LENSING] - common_mode) * np.outer(sd_scale, sd_scale)
            covariance += common_mode * np.outer(f_ps, f_ps) * max(amplitude, 0) ** 2
            weights = _compute_amplitude_weights(covariance, theory)
            weights = weights / (1 + weights @ unit_n1)
            amplitude = float(weights @ excess)
        return self._build_bandpowers(
            dataset_index,
            LENSING,
            values=excess - amplitude * unit_n1,
            expected_values=amplitude * theory,
            covariance=covariance,
            n1=amplitude * unit_n1 + scattered_power,
            weights=weights,
            amplitude=amplitude,
        )

    def fit_curl(self, dataset_index: int, A_phi: float) -> Bandpowers:
        """Fit the curl of one dataset. Its N1 is all the power that lensing of amplitude ``A_phi`` adds."""
        n1 = A_phi * (self._f_ps * self._mean_signal[CURL])
        values = self._subtract_rdn0(dataset_index, CURL) - n1
        sd_scale = self._compute_sd_scale(dataset_index, CURL, A_phi)
        covariance = self._covariances[CURL] * np.outer(sd_scale, sd_scale)
        weights = _compute_amplitude_weights(covariance, self._bins.theory[CURL])
        return self._build_bandpowers(
            dataset_index,
            CURL,
            values=values,
            expected_values=np.zeros_like(values),
            covariance=covariance,
            n1=n1,
            weights=weights,
            amplitude=float(weights @ values),
        )


def _compute_monte_carlo_errors(accumulator: JackknifeAccumulator, inputs: DebiasingInputs) -> np.ndarray:
    """Return the jackknife error of each dataset's A_phi over the groups of simulations."""
    amplitudes = []
    for is_included in accumulator.list_leave_one_out_selections():
        debiaser = _Debiaser(accumulator, is_included, inputs)
        amplitudes.append([debiaser.fit_lensing(index).amplitude for index in range(len(inputs.modes))])
    return compute_jackknife_error(amplitudes)


def debias_spectra(accumulator: JackknifeAccumulator, inputs: DebiasingInputs) -> list[QuadraticSpectrum]:
    """Return the convergence, bandpowers and A_phi of each dataset in ``inputs``."""
    bins = inputs.bins
    monte_carlo_errors = _compute_monte_carlo_errors(accumulator, inputs)
    debiaser = _Debiaser(accumulator, accumulator.is_populated, inputs)
    mode_response = np.interp(bins.mode_ell, bins.ell, debiaser.response)
    wiener_weights = bins.mode_theory / (bins.mode_theory + bins.mode_noise[LENSING])
    simulated_powers = accumulator.select_rows("powers", accumulator.is_populated)
    mean_powers = simulated_powers.mean(axis=0)
    ratio_sds = simulated_powers.std(axis=0) / mean_powers
    spectra = []
    for index, powers in enumerate(inputs.powers):
        lensing = debiaser.fit_lensing(index)
        kappa_modes = debiaser.kappa_modes[index] / mode_response
        power_ratios = {
            component: (float(ratio), float(sd))
            for component, ratio, sd in zip(inputs.components, powers / mean_powers, ratio_sds, strict=True)
        }
        spectrum = QuadraticSpectrum(
            kappa=bins.build_field(kappa_modes),
            filtered_kappa=bins.build_field(wiener_weights * kappa_modes),
            lensing=lensing,
            curl=debiaser.fit_curl(index, lensing.amplitude),
            monte_carlo_error=float(monte_carlo_errors[index]),
            power_ratios=power_ratios,
        )
        spectra.append(spectrum)
    return spectra
