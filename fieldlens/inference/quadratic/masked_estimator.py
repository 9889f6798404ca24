"""The quadratic estimator of a masked survey: its filter (Eq. 34 of Millea et al. 2021) and its bins."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.expressions import Expression
from fieldlens.fields import Basis, Field, Map, Space, dot, to_wavenumber
from fieldlens.inference.linear.wiener import GaussianConditional
from fieldlens.inference.quadratic.binning import LensingBins, build_default_edges, validate_lensing_edges
from fieldlens.inference.quadratic.estimator import Legs, QuadraticEstimator, parse_pairs
from fieldlens.inference.quadratic.scattering import ScatteringModel, build_scattering_model
from fieldlens.instrument import PRIMARY_CHANNEL, Survey
from fieldlens.instrument.signal_prior import SPECTRA_BY_SPIN
from fieldlens.instrument.survey import SurveyMaps
from fieldlens.model import Latent, Normal, Observed, Posterior
from fieldlens.operators import Identity, Operator, covariance
from fieldlens.operators.spectral import build_component_filter
from fieldlens.theory import Spectra, to_wavenumber_function
from fieldlens.theory.spectrum import Spectrum

# The data and the simulations share the filter, so its error adds a little variance and no bias.
_FILTER_TOLERANCE = 1e-3
_PAIRS_BY_SPIN = {0: "TT", 2: "pol", (0, 2): "MV"}


def select_pairs(survey: Survey, pairs: str | Collection[str] | None) -> tuple[str, ...]:
    """Validate ``pairs`` for the maps of ``survey``. The default is every pair that these maps have."""
    available = parse_pairs(_PAIRS_BY_SPIN[survey.spin])
    selected = parse_pairs(pairs or available)
    if not set(selected) <= set(available):
        raise InputError(
            f"pairs must be some of {', '.join(available)} for these maps; got {', '.join(selected)}"
        )
    if selected == ("BB",):
        raise InputError(
            "pairs must include another pair: bandpowers can be estimated with EB, but not with BB alone"
        )
    return selected


def _tabulate_at_wavenumbers(survey: Survey) -> dict[str, Spectrum]:
    """Return the lensed spectra of the survey's maps as functions of the flat-sky wavenumber."""
    lensed = survey.lensed_spectra
    return {
        name: Spectrum(to_wavenumber(lensed[name].ell), lensed[name].values)
        for name in SPECTRA_BY_SPIN[survey.spin]
    }


class MaskedEstimator:
    """Reconstructs the convergence and the curl from masked maps, for the data and the simulations alike.

    Args:
        survey: The instrument and the theory. The filter omits any foreground, and tracers are ignored.
        values: A value for every parameter of the survey.
        pairs: The pairs to combine, or None for all.
        edges: The bin edges in L, or None for the default.

    Attributes:
        components: The components of the maps, out of T, E and B.
        periodic_estimator: The estimator that is applied to the filtered maps.
        bins: The bins of the bandpowers.
        squared_mask: The square of the mask, averaged over the channels, on the host.
        window_normalization: The mean of ``squared_mask ** 2``, by which the mask reduces a spectrum.
    """

    def __init__(
        self,
        survey: Survey,
        values: Mapping[str, Any],
        pairs: str | Collection[str] | None,
        edges: ArrayLike | None,
    ) -> None:
        grid = survey.grid
        self.survey = survey
        self.grid = grid
        self.values = {**values, "eps_Q": 0.0, "eps_U": 0.0}  # the leakage is subtracted from the data
        self._space = Space(grid, survey.spin)
        self._cmb_amplitude = values["A_f"] ** 0.5
        self.components = self._space.zeros(basis=Basis.EB_MAP).components

        pairs = select_pairs(survey, pairs)
        edges = build_default_edges(survey) if edges is None else validate_lensing_edges(edges, grid)
        spectra = _tabulate_at_wavenumbers(survey)
        self.periodic_estimator = self._build_periodic_estimator(pairs, spectra, edges[-1])

        masks = [grid.device.to_host(channel.mask.array) for channel in survey.cmb_channels.values()]
        self.squared_mask = np.mean([mask**2 for mask in masks], axis=0)
        self.window_normalization = float((self.squared_mask**2).mean())
        phi_spectrum = to_wavenumber_function(survey.spectra["PP"])(grid.ell)
        self.bins = LensingBins(self.periodic_estimator, edges, phi_spectrum, self.squared_mask)

        auto_spectra = {name: spectrum for name, spectrum in spectra.items() if name != "TE"}
        filter_spectra = spectra if self.periodic_estimator.has_joint_filter else auto_spectra
        cmb_covariance = covariance(grid, "C_f", **filter_spectra)
        self._conditional = self._build_conditional(cmb_covariance)
        # Temperature has such a high signal-to-noise ratio that only the default preconditioner, a nested
        # solve, converges quickly behind a mask.
        self._preconditioner = None
        if survey.spin == 2:
            self._preconditioner = self._conditional.build_diagonal_preconditioner({})
        precision = self._build_precision(survey.compute_inverse_noise())
        self._whitening = (precision.pinv @ (1 + precision @ covariance(grid, "C_f", **auto_spectra))).sqrt
        self._white_to_filtered = precision.pinv @ precision @ cmb_covariance.sqrt.pinv.H

    def _build_precision(self, inverse_noise: Mapping[str, np.ndarray]) -> Operator:
        """Convert inverse noise spectra, by names such as ``"EE"``, to an operator."""
        eigenvalues = (
            inverse_noise[name + name] * self.grid.spectrum_normalization for name in self.components
        )
        return build_component_filter(self._space, eigenvalues)

    def _build_periodic_estimator(
        self, pairs: tuple[str, ...], spectra: dict[str, Spectrum], L_max: float
    ) -> QuadraticEstimator:
        """Represent the channels' combined noise as unit noise with an effective beam."""
        channels = self.survey.cmb_channels.values()
        inverse_noise = self.survey.compute_inverse_noise(self.values["beta"], self.values["P_cal"])
        max_wavenumber = float(to_wavenumber(max(channel.ell_max for channel in channels)))
        return QuadraticEstimator(
            self.grid,
            noise=Identity(),
            ell_min=min(channel.ell_min for channel in channels),
            ell_max=min(max_wavenumber, self.grid.nyquist),
            pairs=pairs,
            beam=self._cmb_amplitude * self._build_precision(inverse_noise).sqrt,
            spectra=Spectra(spectra, True),
            L_max=L_max,
        )

    def _build_conditional(self, cmb_covariance: Operator) -> GaussianConditional:
        """Return the posterior of the lensed CMB, taken as Gaussian, given the masked maps."""
        cmb_field = Latent("f", self.grid, self.survey.spin)
        signals = self.compute_signals(cmb_field)
        data_terms = [
            Normal(
                Observed(name, channel.space.zeros()),
                mean=channel.masks @ signals[name],
                cov=channel.data_covariance,
            )
            for name, channel in self.survey.cmb_channels.items()
        ]
        return GaussianConditional(Posterior(Normal(cmb_field, cov=cmb_covariance), *data_terms), "f")

    def compute_signals(self, lensed: Field | Expression, foreground: Field | None = None) -> dict[str, Any]:
        """Return each CMB channel's signal, before masks and noise, for a lensed CMB drawn with A_f = 1."""
        return self.survey.compute_signals(self._cmb_amplitude * lensed, None, self.values, foreground)

    def build_scattering_model(self) -> ScatteringModel:
        """Model the power that the mask scatters into ``bins`` from below the window of A_phi."""
        window = Map(self.squared_mask, self.grid.replace(backend="cpu", dtype="float64"))
        phi_spectrum = to_wavenumber_function(self.survey.spectra["PP"])
        return build_scattering_model(self.bins, window, phi_spectrum, self.survey.a_phi_window[0])

    def filter_maps(self, masked_maps: SurveyMaps) -> Field:
        """Solve Eq. 34, the inverse-variance filter, with the survey's noise covariance and Fourier mask."""
        if isinstance(masked_maps, Field):
            if len(self.survey.cmb_channels) > 1:
                raise InputError(
                    f"a survey with the channels {', '.join(self.survey.cmb_channels)} needs masked maps for "
                    "each, from survey.mask_channels(maps); got a single field"
                )
            masked_maps = {PRIMARY_CHANNEL: masked_maps}
        _, white = self._conditional.solve(
            masked_maps,
            None,
            masked_maps[PRIMARY_CHANNEL].batch_shape,
            preconditioner=self._preconditioner,
            tolerance=_FILTER_TOLERANCE,
        )
        return self._white_to_filtered @ white

    def compute_legs(self, filtered: Field) -> Legs:
        """Transform a result of ``filter_maps`` to an argument of ``reconstruct_modes``."""
        return self.periodic_estimator.compute_legs(filtered)

    def reconstruct_modes(self, first: Legs, second: Legs | None = None) -> np.ndarray:
        """Return the analytically normalized convergence and curl, of shape ``(..., 2, mode_count)``."""
        unnormalized = self.periodic_estimator.compute_unnormalized(first, second)
        return self.bins.extract_modes(unnormalized) * self.bins.normalization

    def compute_total_powers(self, filtered: Field) -> np.ndarray:
        """Return the power of each of ``components`` on a last axis, with modes weighted about equally."""
        whitened = self._whitening @ filtered
        powers = [self.grid.device.to_host(dot(whitened[name], whitened[name])) for name in self.components]
        return np.stack(powers, -1)

    def compute_realized_n0(self, filtered: Field) -> np.ndarray:
        """Return bandpowers that are proportional to the RDN0 of one set of maps, and cost far less."""
        phi_n0 = self.periodic_estimator.compute_realized_n0(filtered)
        return self.bins.bin_spectrum(self.bins.convert_to_kappa_spectrum(phi_n0))
