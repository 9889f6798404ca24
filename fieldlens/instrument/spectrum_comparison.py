"""Comparison of one channel's masked spectra with the spectra of Gaussian simulations of its model."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fieldlens.fields import Basis, Field, Space, to_multipole
from fieldlens.instrument.channel import Channel
from fieldlens.instrument.parameters import PARAMETERS
from fieldlens.instrument.survey import Survey
from fieldlens.model import Uniform
from fieldlens.operators import Identity, Operator, covariance
from fieldlens.theory import Spectrum
from fieldlens.theory.spectrum_derivatives import COSMOLOGICAL_PARAMETERS

_BIN_COUNT = 12
_MIN_BIN_COUNT = 4
_MIN_MODES_PER_BIN = 4
_MIN_SIMULATION_COUNT = 3
_MAX_SIMULATION_COUNT = 20
_TOTAL_SIMULATED_PIXELS = 2**21
_MIN_RELATIVE_ERROR = 0.02  # of a bandpower, since the cosmology is not known more accurately
_MAX_LENSING_AMPLITUDE = 3.0
_RELATIVE_STEP = 0.01  # of the half width of a prior
_FOREGROUND_PRIOR_SD = 3.0  # relative to the foreground's configured power


class LinearModel(NamedTuple):
    """A channel's binned spectra as a linear function of the parameters, around their configured values.

    Attributes:
        spectra: The model spectra, with a row for each of E and B, or one row for T.
        relative_errors: The standard deviation of each bin's logarithm.
        signal: The part of ``spectra`` that a calibration scales.
        noise: The remainder of ``spectra``.
        templates: The change of ``spectra`` for one standard deviation of a parameter's prior, by entry.
    """

    spectra: np.ndarray
    relative_errors: np.ndarray
    signal: np.ndarray
    noise: np.ndarray
    templates: dict[str, np.ndarray]


class SpectrumFit(NamedTuple):
    """The chi-squared of a fit, and the fitted amplitudes relative to the model; the beam's is at ell_max."""

    chi_squared: float
    signal: float
    noise: float
    beam: float


class SpectrumComparison:
    """One channel's masked spectra in simulations of noise plus a Gaussian CMB with the lensed spectra.

    Args:
        survey: The survey that contains the channel.
        channel: The channel to simulate.
        values: Values of parameters, which replace their defaults.
        sample: The free parameters, in which the data may differ from ``values``.

    Attributes:
        raw_simulation: The unmasked maps of one simulation.
        masked_simulations: The result of ``apply_pixel_masks`` for each simulation.
        inverse_power: The inverse of the mean spectra on each Fourier mode, and 0 on masked modes.
    """

    def __init__(
        self, survey: Survey, channel: Channel, values: Mapping[str, Any], sample: Collection[str] = ()
    ) -> None:
        self.channel = channel
        self.grid = channel.mask.grid
        self._survey = survey
        self._sample = sample
        self._spectrum_names = channel.observable.auto_spectra
        self._pixel_masks = channel.observation_rotation.H @ channel.build_masks(Identity())
        # The angle and the leakage are not simulated, since callers subtract them from the data.
        self._values = survey.resolve_values(values)
        self._values |= {"eps_Q": 0.0, "eps_U": 0.0, "psi_pol_deg": 0.0}
        self._values["beta"] = survey.select_beam_errors(channel, self._values["beta"])

        edges = np.linspace(channel.ell_min, channel.ell_max, _BIN_COUNT + 1)
        self._bins = self.grid.build_multipole_bins(edges)
        self._analysed_modes = channel.analysed_modes
        mode_counts = self._bins.sum(1.0 * self._analysed_modes)
        self._is_populated = mode_counts >= _MIN_MODES_PER_BIN
        self._mode_counts = mode_counts[self._is_populated]
        self._bin_wavenumbers = self._sum_in_bins(self.grid.ell) / self._mode_counts

        self._cmb_spectra = self._compute_cmb_spectra(self._values)
        self.masked_simulations: list[Field] = []
        component_spectra = []
        for components in self._iter_simulations():
            self.raw_simulation: Field = sum(components[1:], components[0])
            masked = [self.apply_pixel_masks(component) for component in components]
            component_spectra.append([self.compute_spectra(component) for component in masked])
            self.masked_simulations.append(sum(masked[1:], masked[0]))
        mean_spectra = np.mean(component_spectra, axis=0)
        foreground_index = 1 + len(self._spectrum_names)
        self._noise_power = mean_spectra[0]
        self._cmb_powers = mean_spectra[1:foreground_index]  # the contribution of each of EE and BB, or TT
        self._foreground_power = mean_spectra[foreground_index:].sum(axis=0)

        total_spectra = np.array([self.compute_spectra(maps) for maps in self.masked_simulations])
        self._relative_errors = self._estimate_relative_errors(total_spectra)
        inverse_spectra = [
            np.interp(self.grid.ell, self._bin_wavenumbers, 1 / row) for row in total_spectra.mean(axis=0)
        ]
        self.inverse_power = np.stack(inverse_spectra) * self._analysed_modes

    def _sum_in_bins(self, values: np.ndarray) -> np.ndarray:
        return self._bins.sum(values * self._analysed_modes)[..., self._is_populated]

    def _compute_cmb_spectra(self, values: Mapping[str, Any]) -> np.ndarray:
        """Return, on each Fourier mode, the lensed spectra plus the change that ``values`` cause unlensed."""
        survey = self._survey
        ell_max = math.ceil(self.grid.ell.max())
        ell = np.arange(ell_max + 1)
        spectra = []
        for name in self._spectrum_names:
            unlensed = survey.signal_prior.compute_spectrum(name, values, ell_max)
            spectrum = Spectrum(ell, survey.lensed_spectra[name](ell) + unlensed - survey.spectra[name](ell))
            spectra.append(spectrum(self.grid.multipole))
        return np.array(spectra)

    def _iter_simulations(self) -> Iterator[list[Field]]:
        """Yield the raw maps of each simulation's components: noise, each CMB spectrum, any foreground."""
        channel = self.channel
        rng = np.random.default_rng(0)
        cmb_covariances = [
            self._values["A_f"] * covariance(self.grid, name, **{name: np.maximum(spectrum, 0)})
            for name, spectrum in zip(self._spectrum_names, self._cmb_spectra, strict=True)
        ]
        foreground_covariance = self._survey.build_foreground_covariance(self._values)

        def draw_signal(signal_covariance: Operator, space: Space) -> Field:
            return channel.compute_signal(signal_covariance.sample(rng, space=space), self._values)

        count = np.clip(
            _TOTAL_SIMULATED_PIXELS // self.grid.size, _MIN_SIMULATION_COUNT, _MAX_SIMULATION_COUNT
        )
        for _ in range(count):
            components = [channel.noise_covariance.sample(rng, space=channel.space)]
            components += [draw_signal(cmb_covariance, channel.space) for cmb_covariance in cmb_covariances]
            if foreground_covariance is not None:
                foreground = draw_signal(foreground_covariance, Space(self.grid, self._survey.spin))
                components.append(channel.foreground_weight * foreground)
            yield components

    def _estimate_relative_errors(self, simulated_spectra: np.ndarray) -> np.ndarray:
        """Combine sample variance, the Monte Carlo error of the mean, and the uncertainty of the theory."""
        weights = self.grid.device.to_host(self.channel.mask.array).astype(float) ** 2
        effective_mode_counts = self._mode_counts * weights.mean() ** 2 / (weights**2).mean()
        measured_variance = simulated_spectra.var(axis=0, ddof=1) / simulated_spectra.mean(axis=0) ** 2
        variance = np.maximum(2 / effective_mode_counts, measured_variance)
        return np.sqrt(variance * (1 + 1 / len(simulated_spectra)) + _MIN_RELATIVE_ERROR**2)

    @property
    def has_enough_bins(self) -> bool:
        """Whether enough bins contain modes for the spectra to be fitted."""
        return len(self._mode_counts) >= _MIN_BIN_COUNT

    def apply_pixel_masks(self, maps: Field) -> Field:
        """Apply the channel's masks without M_f, undo R_obs, and return the T, or E and B, modes."""
        return (self._pixel_masks @ maps).to(Basis.EB_FOURIER)

    def compute_spectra(self, masked: Field) -> np.ndarray:
        """Return the binned power of a result of ``apply_pixel_masks``, with rows for E and B, or for T."""
        return self._sum_in_bins(abs(masked.planes.astype(complex)) ** 2) / self._mode_counts

    def fit_amplitudes(self, spectra: np.ndarray, **fixed_amplitudes: float) -> SpectrumFit:
        """Fit the signal, noise and beam amplitudes to ``spectra``, with a free lensing amplitude.

        Args:
            spectra: A result of ``compute_spectra``.
            **fixed_amplitudes: Values of any of ``signal``, ``noise`` and ``beam`` that are not fitted.
        """
        from scipy.optimize import least_squares

        log_spectra = np.log(np.maximum(spectra, 1e-300))
        beam_exponents = 2 * (self._bin_wavenumbers / self.channel.ell_max) ** 2
        primary_power = self._cmb_powers[0]  # from TT or EE
        lensing_power = self._cmb_powers[1:].sum(axis=0)  # from BB

        # The fitted vector is (log signal, log noise, log beam, lensing amplitude, foreground amplitude).
        def get_amplitudes(vector: np.ndarray) -> dict[str, float]:
            amplitudes = dict(zip(("signal", "noise", "beam"), np.exp(vector[:3]), strict=True))
            return amplitudes | fixed_amplitudes

        def compute_residuals(vector: np.ndarray) -> np.ndarray:
            amplitudes = get_amplitudes(vector)
            foreground_amplitude = vector[4] if "A_fg" in self._sample else 1
            signal = primary_power + vector[3] * lensing_power + foreground_amplitude * self._foreground_power
            gain = amplitudes["signal"] ** 2 * amplitudes["beam"] ** beam_exponents
            model = gain * signal + amplitudes["noise"] ** 2 * self._noise_power
            return ((log_spectra - np.log(model)) / self._relative_errors + self._relative_errors / 2).ravel()

        total_power = sum(self._cmb_powers, self._noise_power) + self._foreground_power
        log_scale = float(np.median(log_spectra - np.log(total_power))) / 2
        max_log_noise = float(np.min(log_spectra - np.log(self._noise_power))) / 2  # set by the lowest bin
        lower_bounds = [-40, -40, -3, 0, 0]
        upper_bounds = [40, 40, 3, _MAX_LENSING_AMPLITUDE, np.inf]
        initial_vectors = np.clip(
            [[0, log_scale, 0, 1, 1], [log_scale, log_scale, 0, 1, 1], [0, max_log_noise, 0, 1, 1]], -39, 39
        )
        results = [
            least_squares(compute_residuals, vector, bounds=(lower_bounds, upper_bounds))
            for vector in initial_vectors
        ]
        best = min(results, key=lambda result: result.cost)
        amplitudes = {name: float(value) for name, value in get_amplitudes(best.x).items()}
        return SpectrumFit(2 * best.cost, **amplitudes)

    def _compute_response(self, cmb_changes: np.ndarray) -> np.ndarray:
        """Return the change of the masked spectra that results from changes of the CMB spectra."""
        totals = self._sum_in_bins(self._cmb_spectra)
        relative_changes = self._sum_in_bins(cmb_changes) / np.where(totals > 0, totals, np.inf)
        return (self._cmb_powers * relative_changes[:, None]).sum(axis=0)

    def _differentiate_spectra(self, parameter_name: str) -> Iterator[np.ndarray]:
        """Yield a template for each entry of a parameter of the unlensed spectra."""
        prior = PARAMETERS[parameter_name].prior
        assert isinstance(prior, Uniform)
        value = np.asarray(self._values[parameter_name], float)
        for direction in np.eye(value.size).reshape(value.size, *value.shape):
            shifted = value + _RELATIVE_STEP * (prior.high - prior.low) / 2 * direction
            cmb_spectra = self._compute_cmb_spectra({**self._values, parameter_name: shifted.tolist()})
            yield self._compute_response(cmb_spectra - self._cmb_spectra) / _RELATIVE_STEP

    def _build_beam_templates(self, signal: np.ndarray) -> dict[str, np.ndarray]:
        multipoles = to_multipole(self._bin_wavenumbers)
        beam = self.channel.beam(multipoles)
        error_modes = self.channel.beam.error_modes[: len(self._values["beta"])]
        return {
            f"beta[{index}]": 2 * (mode(multipoles) / np.where(beam > 0, beam, np.inf)) * signal
            for index, mode in enumerate(error_modes)
        }

    @cached_property
    def linear_model(self) -> LinearModel:
        """The model with templates for the lensing amplitude and each free parameter of the CMB or beam."""
        survey = self._survey
        multipole = self.grid.multipole
        signal = self._cmb_powers.sum(axis=0) + self._foreground_power
        lensing_changes = [
            survey.lensed_spectra[name](multipole) - survey.spectra[name](multipole)
            for name in self._spectrum_names
        ]
        templates = {"lensing": self._compute_response(np.array(lensing_changes))}
        bandpower_names = [f"A_{name}" for name in self._spectrum_names]
        for name in [*COSMOLOGICAL_PARAMETERS, "r", *bandpower_names]:
            if name in self._sample:
                for index, template in enumerate(self._differentiate_spectra(name)):
                    templates[f"{name}[{index}]"] = template
        if "A_fg" in self._sample:
            templates["A_fg"] = _FOREGROUND_PRIOR_SD * self._foreground_power
        if "beta" in self._sample:
            templates |= self._build_beam_templates(signal)
        return LinearModel(
            spectra=signal + self._noise_power,
            relative_errors=self._relative_errors,
            signal=signal,
            noise=self._noise_power,
            templates=templates,
        )
