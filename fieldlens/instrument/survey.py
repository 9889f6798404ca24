"""``Survey``: the channels of a survey and the settings of its signal model."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, Grid, Map, Space, Spin, validate_bin_edges
from fieldlens.instrument.channel import DEFAULT_MIN_TRANSFER, DEFAULT_NOISE_FLOOR, PRIMARY_CHANNEL, Channel
from fieldlens.instrument.derived_quantities import DerivedQuantities
from fieldlens.instrument.leakage_bias import predict_leakage_bias
from fieldlens.instrument.lensing_like_power import LensingLikePower
from fieldlens.instrument.noise.covariance import Noise, to_noise_model
from fieldlens.instrument.observables import POLARIZATION, TEMPERATURE, FieldOrExpression, get_observable
from fieldlens.instrument.oversampling import (
    build_oversampled_grid,
    choose_oversampling,
    resample_to_grid,
    validate_oversampling,
)
from fieldlens.instrument.parameters import VectorParameter, resolve_parameter_values
from fieldlens.instrument.signal_prior import SignalPrior, build_foreground_covariance
from fieldlens.instrument.survey_posterior import build_parameters, build_posterior
from fieldlens.instrument.working_grid import Frame, build_padded_frame
from fieldlens.model import Posterior
from fieldlens.operators import Operator, fourier_filter
from fieldlens.operators.fourier_approximation import compute_fourier_entries
from fieldlens.theory import Beam, Response, Spectra, fiducial_spectra, gaussian_beam, lensed_spectra
from fieldlens.theory.tabulated import Immutable

A_PHI_WINDOW = (100.0, 2000.0)
MAX_BANDPOWER_COUNT = 500
# Above this multipole, the power that a mask scatters from the mean of Q and U is below the lensing B modes.
_MAX_MEAN_SCATTERING_ELL = 100
_MODEL_SETTINGS = ("a_phi_window", "lensing_like", "bandpowers", "foreground", "oversample")

# One field from which each channel selects its observable, or a field for each channel by name.
type SurveyMaps = Field | Mapping[str, Field]


class _Theory:
    """Unlensed spectra and their lensed version, which takes seconds, so copies of a survey share it."""

    def __init__(self, unlensed: Spectra) -> None:
        self.unlensed = unlensed

    @cached_property
    def lensed(self) -> Spectra:
        return lensed_spectra(self.unlensed)


def _replace_arguments(channel: Channel, changes: Mapping[str, Any]) -> Channel:
    """Return a copy of ``channel`` with other values of the arguments of ``Survey`` that describe it."""
    changes = dict(changes)
    if "sees" in changes:
        changes["observable"] = get_observable(changes.pop("sees"))
    return replace(channel, **changes)


class Survey(Immutable):
    """An immutable description of a survey, apart from its maps: its channels and its signal model.

    The constructor creates the primary channel, named ``"d"``, and ``adding`` adds others.

    Args:
        mask: The weight of each pixel, in [0, 1]. The model treats its grid as periodic, so it needs a masked
            border, which ``Frame`` provides.
        beam: B_l with its error modes, or the FWHM of a Gaussian beam in arcmin.
        noise: The white noise level of each Stokes parameter in uK arcmin, or a ``Noise`` on the mask's grid.
        ell_min, ell_max: The band of multipoles that is analysed.
        spectra: Unlensed theory spectra, including PP, that cover the band. The scaled fiducial spectra
            continue them beyond their last multipole.
        transfer: The transfer function.
        least_transfer: Modes whose transfer function is below this value are masked.
        pixel_window: The side in arcmin, or ``(dy, dx)``, of pixels whose window the beam does not include.
        a_phi_window: The multipoles between which A_phi scales the potential's spectrum.
        lensing_like: ``"safe"`` or ``"paper"``, the form of delta_A_L; see ``LensingLikePower``.
        sees: The observable, ``"P"`` for Q and U or ``"T"`` for temperature.
        b_ell_min: B modes below this multipole are masked too, so that they can be delensed without bias.
        foreground_weight: The amplitude of the foreground in this channel, relative to its spectra.
        noise_floor: For temperature, the noise fill also adds noise with this fraction of the signal power.
            That loses a similar fraction of the information, and makes the solves behind a mask converge.
        bandpowers: Band edges by spectrum name. The edges of ``"PP"`` define the parameter ``A_PP``, and
            likewise for the other spectra. There can be at most 500 bands in total.
        foreground: The spectra of a Gaussian field that is added to the lensed CMB.
        oversample: The ratio of the data's pixel side to that of ``sky_grid``, from 1 to 4. By default it is
            the smallest ratio at which aliasing is undetectable.

    Attributes:
        channels: Each ``Channel`` by name, starting with the primary channel.

    Raises:
        InputError: If an argument is out of range, the band or the A_phi window contains no mode, the spectra
            are lensed, a table ends inside the band, or the projection is too distorted for a flat sky.
    """

    channels: dict[str, Channel]
    a_phi_window: tuple[float, float]
    lensing_like: str
    bandpowers: Mapping[str, ArrayLike]
    foreground: Spectra | None
    oversample: float | None
    _theory: _Theory

    def __init__(
        self,
        mask: Map,
        beam: Beam,
        noise: float | Noise,
        ell_min: float,
        ell_max: float,
        spectra: Spectra,
        transfer: Response | None = None,
        least_transfer: float = DEFAULT_MIN_TRANSFER,
        pixel_window: float | tuple[float, float] = 0.0,
        a_phi_window: tuple[float, float] = A_PHI_WINDOW,
        lensing_like: str = "safe",
        *,
        sees: str = "P",
        b_ell_min: float = 0.0,
        foreground_weight: float = 1.0,
        noise_floor: float = DEFAULT_NOISE_FLOOR,
        bandpowers: Mapping[str, ArrayLike] | None = None,
        foreground: Spectra | None = None,
        oversample: float | None = None,
    ) -> None:
        primary_channel = Channel(
            mask=mask,
            beam=beam,
            noise=to_noise_model(noise, mask),
            ell_min=ell_min,
            ell_max=ell_max,
            spectra=spectra,
            transfer=transfer,
            least_transfer=least_transfer,
            pixel_window=pixel_window,
            observable=get_observable(sees),
            b_ell_min=b_ell_min,
            foreground_weight=foreground_weight,
            noise_floor=noise_floor,
        )
        self._set_attributes(
            channels={PRIMARY_CHANNEL: primary_channel},
            a_phi_window=a_phi_window,
            lensing_like=lensing_like,
            bandpowers=bandpowers or {},
            foreground=foreground,
            oversample=oversample,
            _theory=_Theory(primary_channel.spectra),
        )
        self._validate_settings()

    def __repr__(self) -> str:
        channels = ", ".join(f"{name} ({channel.observable.name})" for name, channel in self.channels.items())
        return f"<Survey: {channels}, on {self.grid.describe()}>"

    def _validate_settings(self) -> None:
        if not self.primary_channel.observable.is_cmb:
            raise InputError(
                f"sees must be 'P' or 'T' for the primary channel; "
                f"got {self.primary_channel.observable.name!r}: add a tracer with survey.adding"
            )
        for channel in self.channels.values():
            self.grid.require_same(channel.mask.grid, "combine maps")
        low, high = self.a_phi_window
        if not ((self.grid.multipole > low) & (self.grid.multipole < high)).any():
            raise InputError(
                f"the grid has no mode in the window of A_phi, a_phi_window = ({low:g}, {high:g})"
            )
        band_count = sum(len(edges) - 1 for edges in self._band_edges.values())
        if band_count > MAX_BANDPOWER_COUNT:
            raise InputError(f"a survey can have at most {MAX_BANDPOWER_COUNT} bandpowers; got {band_count}")
        if self.oversample is not None:
            validate_oversampling(self.oversample)

    # Modified copies

    def _copy_with(self, **changes: Any) -> Self:
        """Return a survey with other values of some attributes, and with empty caches."""
        attributes = {name: getattr(self, name) for name in ("channels", *_MODEL_SETTINGS, "_theory")}
        survey = object.__new__(type(self))
        survey._set_attributes(**attributes | changes)
        survey._validate_settings()
        return survey

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other values of the constructor's arguments.

        Args:
            **changes: Arguments of ``Survey``. Those that describe a channel, such as ``noise``, change only
                the primary channel, except for ``spectra``, which all channels share.

        Raises:
            InputError: As for the constructor.
        """
        settings = {name: changes.pop(name) for name in _MODEL_SETTINGS if name in changes}
        channels = dict(self.channels)
        if changes:
            channels[PRIMARY_CHANNEL] = _replace_arguments(self.primary_channel, changes)
        if "spectra" in changes:
            spectra = channels[PRIMARY_CHANNEL].spectra
            channels = {name: replace(channel, spectra=spectra) for name, channel in channels.items()}
            settings["_theory"] = _Theory(spectra)
        return self._copy_with(channels=channels, **settings)

    def adding(self, name: str, **changes: Any) -> Self:
        """Return a copy with one more channel, which equals the primary channel except for ``changes``.

        Args:
            name: A new name that starts with ``d_``, such as ``"d_T"`` or ``"d_90"``.
            **changes: Arguments of ``Survey`` that describe a channel, other than ``spectra``. ``sees`` may
                also be ``"kappa"``, for a tracer of the convergence, which by default has no beam, transfer
                function or pixel window. Changing ``sees`` requires ``noise``.

        Raises:
            InputError: If ``name`` or one of ``changes`` is invalid, or the mask has another grid.
        """
        if not re.fullmatch(r"d_\w+", name, re.ASCII) or name in self.channels:
            raise InputError(f"an additional channel needs a new name that starts with d_; got {name!r}")
        primary = self.primary_channel
        allowed = {field.name for field in fields(Channel) if field.init} - {"spectra", "observable"}
        if unknown := changes.keys() - allowed - {"sees"}:
            raise InputError(f"{', '.join(sorted(unknown))} cannot be set for the single channel {name}")
        observable = get_observable(changes.get("sees", primary.observable.name))
        if observable != primary.observable and "noise" not in changes:
            raise InputError(
                f"{name} needs the argument noise, since it has sees={observable.name!r} and the primary "
                f"channel has sees={primary.observable.name!r}"
            )
        if not observable.is_cmb:  # a tracer is not observed through the primary channel's telescope
            changes = {"beam": gaussian_beam(0.0), "transfer": None, "pixel_window": 0.0} | changes
        return self._copy_with(channels=self.channels | {name: _replace_arguments(primary, changes)})

    def framed(self, frame: Frame) -> Self:
        """Return a copy on the working grid ``frame.grid``. The survey's grid must be ``frame.original``.

        Args:
            frame: The working grid and its position, as from ``Frame.around``.
        """
        channels = {name: channel.to_working_grid(frame) for name, channel in self.channels.items()}
        return self._copy_with(channels=channels)

    def to_backend(self, backend: str) -> Self:
        """Return a copy on the device ``backend``, with the same noise fill and ``oversampling``.

        Args:
            backend: ``"cpu"`` or ``"cuda"``.
        """
        channels = {name: channel.to_backend(backend) for name, channel in self.channels.items()}
        return self._copy_with(channels=channels, oversample=self.oversampling)

    # Channels and grids

    @property
    def primary_channel(self) -> Channel:
        """The channel that the constructor describes, named ``"d"``."""
        return self.channels[PRIMARY_CHANNEL]

    @property
    def cmb_channels(self) -> dict[str, Channel]:
        """The channels of temperature and polarization by name, without tracers of the convergence."""
        return {name: channel for name, channel in self.channels.items() if channel.observable.is_cmb}

    @property
    def spin(self) -> Spin:
        """The spin of the CMB field ``f``, which is 0 for T, 2 for Q and U, and (0, 2) for all three."""
        observables = {channel.observable for channel in self.channels.values()}
        return (0, 2) if {TEMPERATURE, POLARIZATION} <= observables else self.primary_channel.observable.spin

    @property
    def grid(self) -> Grid:
        """The grid of the data, which all channels share."""
        return self.primary_channel.mask.grid

    @cached_property
    def oversampling(self) -> float:
        """The value of ``oversample``, or the automatic choice if that is None."""
        if self.oversample is not None:
            return self.oversample
        f_sky = max(float((channel.mask.array**2).mean()) for channel in self.channels.values())
        return choose_oversampling(self.grid, self.spectra, self.compute_inverse_noise(), f_sky)

    @cached_property
    def padded_oversampling(self) -> float:
        """The ``oversampling`` on the padded grid of ``simulate_survey``, cached for repeated simulations."""
        return self.oversample or self.framed(build_padded_frame(self.grid)).oversampling

    @cached_property
    def sky_grid(self) -> Grid:
        """The grid of ``f`` and ``phi``, which covers the data's patch with possibly finer pixels."""
        return build_oversampled_grid(self.grid, self.oversampling)

    def on_data_pixels(self, field: FieldOrExpression) -> Any:
        """Resample a field on ``sky_grid``, or an expression for one, to the data's ``grid``.

        Args:
            field: A field on ``sky_grid`` with any batch shape, or an expression for one.

        Returns:
            A field on ``grid`` in the same units, or an expression if ``field`` is symbolic.
        """
        return resample_to_grid(field, self.grid)

    # Data

    def split_by_channel(self, maps: SurveyMaps) -> dict[str, Field]:
        """Return the maps of each channel by name, in the order of ``channels``.

        Args:
            maps: A mapping from channel names to fields. One field is enough for a survey of one channel, or
                of one T and one polarization channel, and is then returned for every channel.

        Raises:
            InputError: If the maps of a channel are missing.
        """
        if not isinstance(maps, Field):
            if missing := [name for name in self.channels if name not in maps]:
                raise InputError(f"there are no maps for the channel {missing[0]}")
            return {name: maps[name] for name in self.channels}
        is_t_and_p_pair = len(self.channels) == 2 and self.spin == (0, 2)
        if len(self.channels) > 1 and not is_t_and_p_pair:
            raise InputError(
                f"the channels {', '.join(self.channels)} need a mapping of maps by name; got one field"
            )
        return dict.fromkeys(self.channels, maps)

    def mask_channels(self, maps: SurveyMaps) -> dict[str, Field]:
        """Return the result of ``Channel.apply_masks`` by channel name.

        Args:
            maps: Raw maps in uK on ``grid``, as for ``split_by_channel``.

        Raises:
            InputError: As for ``prepare``.
        """
        raw_maps = self.split_by_channel(maps)
        return {name: channel.apply_masks(raw_maps[name]) for name, channel in self.channels.items()}

    def prepare_channels(self, maps: SurveyMaps, rng: np.random.Generator | int | None) -> dict[str, Field]:
        """Return the same data as ``prepare``, as a dict by channel name for any number of channels.

        Args:
            maps: Raw maps in uK on ``grid``, as for ``split_by_channel``.
            rng: A random generator or a seed, for the noise fill.

        Raises:
            InputError: As for ``prepare``.
        """
        rng = np.random.default_rng(rng)
        return {
            name: masked + self.channels[name].draw_noise_fill(rng, masked.batch_shape)
            for name, masked in self.mask_channels(maps).items()
        }

    def prepare(self, maps: SurveyMaps, rng: np.random.Generator | int | None) -> SurveyMaps:
        """Convert raw maps to the model's data, by applying the masks and adding the noise fill.

        Args:
            maps: Unmasked maps in uK on ``grid``, as for ``split_by_channel``, with any batch shape. Masked
                pixels may be NaN.
            rng: A random generator or a seed, for the noise fill.

        Returns:
            One field for a survey of one channel, and otherwise a dict of fields by channel name.

        Raises:
            InputError: If the maps lack an observable, cover other pixels, or are not finite inside the mask.
        """
        data = self.prepare_channels(maps, rng)
        return data if len(data) > 1 else data[PRIMARY_CHANNEL]

    def get_leakage_source(self, name: str, maps: SurveyMaps) -> Field | None:
        """Return the observed T map that can leak into a channel.

        Args:
            name: The channel. Its T map comes from the channel ``name + "_T"``, or else from its own maps.
            maps: The raw maps, as for ``split_by_channel``.

        Returns:
            The T map in uK, or None if there is none or the channel is not of polarization.
        """
        raw_maps = self.split_by_channel(maps)
        source = raw_maps.get(f"{name}_T", raw_maps[name])
        if not self.channels[name].observable.is_polarization or source.spin == 2:
            return None
        return source["T"]

    def get_leakage_template(self, name: str, maps: SurveyMaps) -> Field | None:
        """Return the result of ``get_leakage_source`` in pixel space, with zeros for non-finite pixels.

        Args:
            name: The channel that T leaks into.
            maps: Raw maps in uK on ``grid``, as for ``split_by_channel``.
        """
        source = self.get_leakage_source(name, maps)
        if source is None:
            return None
        source = source.to(Basis.STOKES_MAP)
        return source.wrap(np.where(np.isfinite(source.array), source.array, 0), self.grid)

    # Theory and priors

    @property
    def spectra(self) -> Spectra:
        """The unlensed theory spectra, which all channels share."""
        return self._theory.unlensed

    @property
    def lensed_spectra(self) -> Spectra:
        """The theory spectra after lensing by their own PP."""
        return self._theory.lensed

    def evaluate_temperature_spectra(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return raw TT and TE in uK^2 on the modes of ``grid``, both fiducial if the theory lacks either.

        Args:
            grid: The grid at whose modes the spectra are evaluated.
        """
        spectra = self.spectra if "TT" in self.spectra and "TE" in self.spectra else fiducial_spectra()
        return spectra["TT"](grid.multipole), spectra["TE"](grid.multipole)

    def resolve_values(self, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return a float, or a list for a vector, for every parameter of the model.

        Args:
            overrides: Values by parameter name, which replace the defaults.

        Raises:
            InputError: If a name is unknown, or a value has the wrong shape or is outside its prior.
        """
        lengths = {f"A_{name}": len(edges) - 1 for name, edges in self._band_edges.items()}
        lengths["beta"] = len(self.primary_channel.beam.error_modes)
        return resolve_parameter_values(overrides or {}, lengths)

    @cached_property
    def _band_edges(self) -> dict[str, np.ndarray]:
        return {name: validate_bin_edges(edges, "bandpowers") for name, edges in self.bandpowers.items()}

    @cached_property
    def signal_prior(self) -> SignalPrior:
        """The spectra of the unlensed CMB and of the potential, as functions of the parameters."""
        prior = SignalPrior(
            space=Space(self.sky_grid, self.spin),
            spectra=self.spectra,
            a_phi_window=self.a_phi_window,
            bandpowers=self._band_edges,
            has_polarization_mean=any(
                channel.observable.is_polarization and channel.ell_min < _MAX_MEAN_SCATTERING_ELL
                for channel in self.channels.values()
            ),
        )
        if unknown := [name for name in self.bandpowers if name not in prior.spectrum_names]:
            raise InputError(
                f"these maps can have bandpowers of {', '.join(prior.spectrum_names)}; got {unknown[0]}"
            )
        return prior

    def priors(self, parameters: Mapping[str, Any]) -> tuple[Operator, Operator]:
        """Build the covariances of the unlensed CMB and of the lensing potential (Eqs. 5 and 6).

        Args:
            parameters: Numbers or ``Parameter`` objects by name. Other parameters have their defaults.

        Returns:
            C_f in uK^2 and C_phi in rad^4, as operators on ``sky_grid``.
        """
        return self.signal_prior.build_covariances(self.resolve_values() | dict(parameters))

    def build_foreground_covariance(self, parameters: Mapping[str, Any]) -> Operator | None:
        """Build the foreground's covariance on ``grid``, times ``parameters["A_fg"]``.

        Args:
            parameters: Numbers or ``Parameter`` objects by name, of which only ``A_fg`` is read.

        Returns:
            The covariance in uK^2, or None if the survey has no foreground.

        Raises:
            InputError: If the foreground has no nonzero spectrum for the survey's observables.
        """
        if self.foreground is None:
            return None
        return parameters["A_fg"] * build_foreground_covariance(self.foreground, Space(self.grid, self.spin))

    @cached_property
    def lensing_like_power(self) -> LensingLikePower:
        """The model of delta_A_L, which requires a survey of exactly one polarization channel."""
        channel = self.primary_channel
        if len(self.channels) > 1 or not channel.observable.is_polarization:
            raise InputError(f"delta_A_L requires a survey of one polarization channel; got {self!r}")
        return LensingLikePower(
            space=channel.space,
            spectra=self.spectra,
            ell_max=channel.ell_max,
            noise=channel.data_covariance,
            instrument=channel.masks @ channel.observation_rotation @ channel.build_beam_transfer_operator(),
            form=self.lensing_like,
            sky_grid=self.sky_grid,
        )

    # The instrument, for all channels

    def select_beam_errors(self, channel: Channel, beta: VectorParameter) -> VectorParameter:
        """Return ``beta`` if ``channel`` shares the primary channel's beam, and otherwise no errors.

        Args:
            channel: One of ``channels``.
            beta: The amplitude of each error mode of the primary channel's beam.
        """
        return beta if channel.beam is self.primary_channel.beam else ()

    def compute_inverse_noise(
        self, beta: VectorParameter = (), calibration: float = 1.0
    ) -> dict[str, np.ndarray]:
        """Compute the inverse of the beam-deconvolved noise spectra, summed over the CMB channels.

        Args:
            beta: The amplitude of each error mode of the primary channel's beam.
            calibration: The value of ``P_cal``.

        Returns:
            1 / N_l in uK^-2 sr^-1 for TT, EE and BB as observed, each of shape ``grid.fourier_shape``.
        """
        total: dict[str, np.ndarray] = {}
        for channel in self.cmb_channels.values():
            inverse_noise = channel.build_inverse_noise(self.select_beam_errors(channel, beta), calibration)
            for name, entries in compute_fourier_entries(inverse_noise, channel.space).items():
                total[name] = total.get(name, 0.0) + entries / self.grid.spectrum_normalization
        return total

    def compute_signals(
        self,
        lensed: FieldOrExpression,
        phi: FieldOrExpression | None,
        parameters: Mapping[str, Any],
        foreground: FieldOrExpression | None = None,
        temperature: Field | None = None,
    ) -> dict[str, Any]:
        """Compute the signal of each channel before its masks and noise.

        Args:
            lensed: The lensed CMB in uK, on ``sky_grid`` or ``grid``.
            phi: The lensing potential. If it is None, tracers of the convergence are omitted.
            parameters: A number or an expression for each parameter, as from ``resolve_values``.
            foreground: The foreground in uK on ``grid``, if any.
            temperature: The observed T map, which is the leakage template if ``lensed`` has no T.

        Returns:
            A field on ``grid`` by channel name, or an expression if any argument is symbolic.
        """
        lensed_cmb = self.on_data_pixels(lensed)
        signals = {}
        for name, channel in self.channels.items():
            if channel.observable.is_cmb:
                source = lensed_cmb
                if foreground is not None:
                    source = source + channel.foreground_weight * foreground
            elif phi is not None:
                source = fourier_filter(self.grid, self.grid.ell**2 / 2, "K") @ self.on_data_pixels(phi)
            else:
                continue
            channel_parameters = {**parameters, "beta": self.select_beam_errors(channel, parameters["beta"])}
            signals[name] = channel.compute_signal(source, channel_parameters, temperature)
        return signals

    def compute_leakage_bias(self, channel: Channel) -> dict[str, float]:
        """Return the bias that the TE correlation adds to a fit of ``eps_Q`` and ``eps_U`` in ``channel``.

        Args:
            channel: A polarization channel of this survey.

        Returns:
            The dimensionless biases, by the names ``"eps_Q"`` and ``"eps_U"``.
        """
        prior = SignalPrior(channel.space, self.spectra, self.a_phi_window, bandpowers={})
        C_f, C_phi = prior.build_covariances(self.resolve_values())
        tt, te = self.evaluate_temperature_spectra(self.grid)
        return predict_leakage_bias(C_f, C_phi, channel.inverse_noise, channel.mask, tt, te)

    # The instrument of the primary channel

    @property
    def masks(self) -> Operator:
        """The masking operator M of the primary channel; see ``Channel.masks``."""
        return self.primary_channel.masks

    @property
    def data_covariance(self) -> Operator:
        """The noise covariance of the primary channel's prepared data; see ``Channel.data_covariance``."""
        return self.primary_channel.data_covariance

    @cached_property
    def mimicked_leakage(self) -> dict[str, float]:
        """The result of ``compute_leakage_bias`` for the primary channel. The posterior corrects for it."""
        return self.compute_leakage_bias(self.primary_channel)

    def masked(self, maps: Field) -> Field:
        """Apply the primary channel's masks to raw ``maps``; see ``Channel.apply_masks``.

        Args:
            maps: Raw maps in uK on ``grid``, with any batch shape. Masked pixels may be NaN.

        Returns:
            The masked observable in uK, without the noise fill.

        Raises:
            InputError: If ``maps`` lack the observable, cover other pixels, or are not finite inside the
                mask.
        """
        return self.primary_channel.apply_masks(maps)

    def smoothing(self, beta: VectorParameter = ()) -> Operator:
        """Build the primary channel's beam and transfer; see ``Channel.build_beam_transfer_operator``.

        Args:
            beta: The amplitude of each error mode of the beam, as numbers or a ``Parameter``. By default 0.

        Returns:
            A dimensionless Fourier-diagonal operator on ``grid``.

        Raises:
            InputError: If ``beta`` is nonzero, and an error mode ends inside the band.
        """
        return self.primary_channel.build_beam_transfer_operator(beta)

    def signal(
        self, lensed: FieldOrExpression, parameters: Mapping[str, Any], temperature: Field | None = None
    ) -> Any:
        """Compute the primary channel's signal from the lensed CMB; see ``Channel.compute_signal``.

        Args:
            lensed: The lensed CMB in uK on ``sky_grid`` or ``grid``, or an expression for it.
            parameters: A number or an expression for each parameter, as from ``resolve_values``.
            temperature: The observed T map, which is the leakage template if ``lensed`` has no T.

        Returns:
            A field in uK on ``grid``, or an expression if any argument is symbolic.

        Raises:
            InputError: If ``eps_Q`` or ``eps_U`` is active and there is no leakage template.
        """
        return self.primary_channel.compute_signal(self.on_data_pixels(lensed), parameters, temperature)

    # Inference

    def posterior(
        self,
        data: SurveyMaps,
        sample: Collection[str] = ("A_phi",),
        temperature: Field | None = None,
        *,
        windows: bool = False,
        **values: Any,
    ) -> Posterior:
        """Build the posterior of the unlensed CMB ``f``, the potential ``phi`` and parameters (Eq. 8).

        Args:
            data: The result of ``prepare``.
            sample: The names of the parameters to infer.
            temperature: The observed T map in uK, which the leakage needs if no channel observes T.
            windows: Whether to add fixed parameters for narrow bins of each spectrum. The response of
                ``muse`` to them gives window functions.
            **values: Values of parameters, which replace their defaults.

        Returns:
            A posterior with the latent fields ``f`` and ``phi`` on ``sky_grid``, a latent ``foreground`` on
            ``grid`` if the survey has one, and one observed field for each channel.

        Raises:
            InputError: If a parameter is unknown, outside its prior, degenerate with another or without
                effect, or if the leakage lacks its T map.
        """
        parameters = build_parameters(self, self.resolve_values(values), sample, windows)
        return build_posterior(self, self.split_by_channel(data), parameters, temperature)

    @cached_property
    def _derived_quantities(self) -> DerivedQuantities:
        return DerivedQuantities(self.signal_prior, self.grid)

    def products(self, draw: Mapping[str, Any]) -> dict[str, Any]:
        """Compute derived quantities of one draw, for ``sample(..., derived=survey.products)``.

        Args:
            draw: The fields ``f`` and ``phi`` on ``sky_grid``, and any parameters, by name.

        Returns:
            On the data's grid, ``phi``, ``kappa``, and the CMB's components among ``T``, ``E`` and ``B`` in
            uK, unlensed and with the prefix ``lensed_``. Also ``phi_power``, the power of ``phi`` in the
            A_phi window relative to the theory, and ``A_L = A_phi + delta_A_L`` if the draw has both.
        """
        return self._derived_quantities.compute_from_draw(draw)

    @property
    def window_modes(self) -> int:
        """The number of real degrees of freedom of the potential that A_phi scales."""
        return self._derived_quantities.window_mode_count
