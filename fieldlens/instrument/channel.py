"""``Channel``: the instrument model of one set of maps, with its masks, beam, transfer function and noise."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, Map, Space, convert_quantity
from fieldlens.instrument.channel_validation import validate_channel
from fieldlens.instrument.noise.covariance import NoiseModel, to_noise_model
from fieldlens.instrument.noise.fill import FillParameters, NoiseFill, NoiseFloor
from fieldlens.instrument.noise.whitening import MAX_NOISE_INFLATION, Whitening
from fieldlens.instrument.observables import POLARIZATION, FieldOrExpression, Observable
from fieldlens.instrument.parameters import VectorParameter
from fieldlens.instrument.transfer_function import build_beam_operator, pixel_window, response_filter
from fieldlens.instrument.working_grid import Frame
from fieldlens.io import require_same_sky
from fieldlens.operators import Identity, Operator, covariance, fourier_filter
from fieldlens.operators.spectral import build_component_filter
from fieldlens.theory import Beam, Response, Spectra, extend_spectra, gaussian_beam

PRIMARY_CHANNEL = "d"
DEFAULT_MIN_TRANSFER = 0.9
DEFAULT_NOISE_FLOOR = 0.01


@dataclass(frozen=True)
class Channel:
    """The instrument model of one set of maps. ``Survey`` and ``Survey.adding`` create channels.

    Attributes:
        mask: The weight of each pixel, in [0, 1].
        beam: B_l, with its error modes.
        noise: The noise of the raw maps: a ``Noise``, or an object with the same members for white noise.
        ell_min, ell_max: The band of multipoles that is analysed.
        spectra: The unlensed theory spectra, extended beyond the end of their table.
        transfer: The transfer function, or None.
        least_transfer: Modes whose transfer function is below this value are masked.
        pixel_window: The side in arcmin, or ``(dy, dx)``, of pixels whose window the beam does not include.
        observable: The quantity in the maps. Its ``name`` is ``"P"``, ``"T"`` or ``"kappa"``.
        b_ell_min: B modes below this multipole are masked too.
        foreground_weight: The amplitude of the survey's foreground in this channel.
        noise_floor: For temperature, the fraction of the signal power that the noise fill adds.
    """

    mask: Map
    beam: Beam
    noise: NoiseModel
    ell_min: float
    ell_max: float
    spectra: Spectra
    transfer: Response | None = None
    least_transfer: float = DEFAULT_MIN_TRANSFER
    pixel_window: float | tuple[float, float] = 0.0
    _: KW_ONLY
    observable: Observable = POLARIZATION
    b_ell_min: float = 0.0
    foreground_weight: float = 1.0
    noise_floor: float = DEFAULT_NOISE_FLOOR
    # An InitVar, so a copy from dataclasses.replace, whose mask or noise may differ, does not inherit it.
    fill_parameters: InitVar[FillParameters | None] = None
    _fill_parameters: FillParameters | None = field(init=False, repr=False, compare=False)

    def __post_init__(self, fill_parameters: FillParameters | None) -> None:
        converted = {
            "noise": to_noise_model(self.noise, self.mask),
            "pixel_window": convert_quantity(self.pixel_window, "pixel_window", "arcmin"),
            "beam": self.beam if isinstance(self.beam, Beam) else gaussian_beam(self.beam),
            "spectra": extend_spectra(self.spectra),
            "_fill_parameters": fill_parameters,
        }
        for name, value in converted.items():
            object.__setattr__(self, name, value)
        validate_channel(self)

    def _transform_maps(
        self, transform: Callable[[Field], Field], fill_parameters: FillParameters | None = None
    ) -> Self:
        return replace(
            self,
            mask=transform(self.mask).to(Map),
            noise=self.noise.transform_depth(transform),
            fill_parameters=fill_parameters,
        )

    def to_working_grid(self, frame: Frame) -> Self:
        """Return a copy on ``frame.grid``, onto which the transfer and the noise power are interpolated.

        Args:
            frame: A frame whose ``original`` is the mask's grid.
        """
        return self._transform_maps(frame.enter)

    def to_backend(self, backend: str) -> Self:
        """Return a copy on the device ``backend``, with the same ``whitening`` and ``alpha``.

        Args:
            backend: ``"cpu"`` or ``"cuda"``.
        """
        return self._transform_maps(lambda field: field.to_backend(backend), self._noise_fill.parameters)

    @property
    def space(self) -> Space:
        """The grid and the spin of the maps."""
        return Space(self.mask.grid, self.observable.spin)

    @property
    def band_modes(self) -> np.ndarray:
        """Whether each Fourier mode is between ``ell_min`` and ``ell_max``, in the grid's Fourier shape."""
        multipole = self.mask.grid.multipole
        return (multipole > self.ell_min) & (multipole < self.ell_max)

    @property
    def analysed_modes(self) -> np.ndarray:
        """The ``band_modes`` whose transfer function is at least ``least_transfer``."""
        if self.transfer is None:
            return self.band_modes
        min_transfer = self.transfer.interpolate_to_grid(self.mask.grid).min(axis=0)
        return self.band_modes & (min_transfer >= self.least_transfer)

    @property
    def fourier_mask(self) -> Operator:
        """The operator M_f, which selects ``analysed_modes`` and removes B modes below ``b_ell_min``."""
        grid = self.mask.grid
        modes = self.analysed_modes
        if self.observable.is_polarization and self.b_ell_min > self.ell_min:
            b_modes = modes & (grid.multipole > self.b_ell_min)
            return build_component_filter(self.space, [modes, b_modes], "M_f")
        return fourier_filter(grid, modes, "M_f")

    @cached_property
    def _noise_fill(self) -> NoiseFill:
        return NoiseFill(
            noise=self.noise,
            space=self.space,
            mask=self.mask,
            fourier_mask=self.fourier_mask,
            analysed_modes=self.analysed_modes,
            max_inflation=MAX_NOISE_INFLATION,
            floor=self._build_noise_floor(),
            precomputed=self._fill_parameters,
        )

    def _build_noise_floor(self) -> NoiseFloor | None:
        if not (self.observable.uses_noise_floor and self.noise_floor):
            return None
        grid = self.mask.grid
        return NoiseFloor(
            fraction=self.noise_floor,
            instrument=self.fourier_mask @ self.build_beam_transfer_operator(),
            signal_covariance=covariance(grid, TT=self.spectra["TT"](grid.multipole)),
        )

    @property
    def pixel_mask(self) -> Operator:
        """The operator M_p, which multiplies by ``mask``."""
        return self._noise_fill.pixel_mask

    @property
    def masks(self) -> Operator:
        """The operator M that acts on the raw maps and the model's signal. Without whitening, M_f M_p."""
        return self._noise_fill.masks

    def build_masks(self, fourier_mask: Operator) -> Operator:
        """Return ``masks`` with the operator ``fourier_mask`` in place of M_f.

        Args:
            fourier_mask: A Fourier diagonal on the mask's grid, with entries in [0, 1].
        """
        return self._noise_fill.build_masks(fourier_mask)

    @property
    def whitening(self) -> Whitening | None:
        """The whitening in ``masks``, or None if M_f M_p inflates the noise power by at most 2%."""
        return self._noise_fill.whitening

    @property
    def alpha(self) -> float:
        """The factor by which the noise fill raises the noise amplitude in every mode."""
        return self._noise_fill.alpha

    @property
    def noise_covariance(self) -> Operator:
        """The noise covariance Cn of the raw maps, in uK^2 per pixel."""
        return self.noise.covariance

    @property
    def data_covariance(self) -> Operator:
        """The noise covariance of prepared data. It is alpha² Cn, apart from whitening and a noise floor."""
        return self._noise_fill.data_covariance

    def draw_noise_fill(self, rng: np.random.Generator | int | None, batch: tuple[int, ...] = ()) -> Field:
        """Draw the noise that raises the covariance of masked noise to ``data_covariance``.

        Args:
            rng: A random generator or a seed.
            batch: The batch shape of the result.

        Returns:
            A field of ``space``, in the units of the maps.
        """
        return self._noise_fill.draw_sample(np.random.default_rng(rng), batch)

    def select_component(self, maps: FieldOrExpression) -> Any:
        """Return this channel's observable from a field or an expression, such as Q and U from T, Q and U.

        Args:
            maps: A field with any batch shape, or an expression for one.

        Raises:
            InputError: If ``maps`` does not contain the observable.
        """
        return self.observable.select_component(maps)

    def zero_masked_pixels(self, maps: Field) -> Field:
        """Return ``maps`` in pixel space, with zeros wherever the mask is zero.

        Args:
            maps: A field on the mask's grid, with any batch shape. Masked pixels may be NaN.

        Raises:
            InputError: If ``maps`` has another grid or sky position, or an unmasked pixel is not finite.
        """
        self.mask.grid.require_same(maps.grid, "use a mask and maps")
        require_same_sky(self.mask, maps, "the mask", "the maps")
        maps = maps.to(Basis.STOKES_MAP)
        planes = np.where(self.mask.array > 0, maps.planes, 0)
        if invalid_count := int(np.count_nonzero(~np.isfinite(planes).all(axis=-3))):
            raise InputError(
                f"the maps are NaN or infinite at {invalid_count} pixels where the mask is not zero"
            )
        return maps.from_planes(planes, maps.grid)

    def apply_masks(self, maps: Field) -> Field:
        """Apply ``masks`` to this channel's observable in ``maps``, whose masked pixels may be NaN.

        Args:
            maps: Raw maps on the mask's grid, with any batch shape.

        Returns:
            A field of ``space`` in the units of ``maps``, without the noise fill.

        Raises:
            InputError: As for ``select_component`` and ``zero_masked_pixels``.
        """
        return self.masks @ self.zero_masked_pixels(self.select_component(maps))

    def build_beam_transfer_operator(self, beta: VectorParameter = ()) -> Operator:
        """Build T B(beta): the transfer function, any pixel window, and the beam with its errors (Eq. 11).

        Args:
            beta: The amplitude of each error mode of the beam, as numbers or a ``Parameter``. By default 0.

        Returns:
            A dimensionless Fourier-diagonal operator on the mask's grid.

        Raises:
            InputError: If ``beta`` is nonzero, and an error mode ends inside the band.
        """
        grid = self.mask.grid
        beam = build_beam_operator(grid, self.beam, beta, self.ell_max)
        response = self.transfer
        if response is not None and not self.observable.is_polarization:
            response = Response(response.values.mean(axis=0), response.grid)
        transfer = Identity() if response is None else response_filter(grid, response)
        window = pixel_window(grid, self.pixel_window) if np.any(self.pixel_window) else Identity()
        return transfer @ window @ beam

    @cached_property
    def observation_rotation(self) -> Operator:
        """The rotation R_obs of Q and U from the array's axes to local north. For a scalar, the identity."""
        return self.observable.build_observation_rotation(self.mask.grid)

    def compute_signal(
        self, lensed: FieldOrExpression, parameters: Mapping[str, Any], temperature: Field | None = None
    ) -> Any:
        """Apply the instrument to the lensed CMB: Eq. 1 without its masks and noise.

        Args:
            lensed: The lensed CMB in uK on the mask's grid, or an expression for it.
            parameters: A number or an expression for each parameter, as from ``Survey.resolve_values``.
            temperature: The observed T map, which is the leakage template if ``lensed`` has no T.

        Returns:
            A field of ``space``, or an expression if any argument is symbolic.

        Raises:
            InputError: If ``eps_Q`` or ``eps_U`` is active and there is no leakage template.
        """
        beam_transfer = self.build_beam_transfer_operator(parameters["beta"])
        signal = self.observable.apply_instrument(beam_transfer, lensed, parameters, temperature)
        return self.observation_rotation @ signal if self.observable.is_polarization else signal

    def build_inverse_noise(self, beta: VectorParameter = (), calibration: float = 1.0) -> Operator:
        """Approximate the inverse of the beam-deconvolved noise covariance, far from the pixel mask.

        Args:
            beta: The amplitude of each of the beam's error modes.
            calibration: The value of ``P_cal``, which affects only polarization.

        Returns:
            A Fourier-diagonal operator in uK^-2, which is zero on masked modes.
        """
        scale = calibration if self.observable.is_polarization else 1.0
        instrument = scale * self.fourier_mask @ self.build_beam_transfer_operator(beta)
        gain = instrument.fourier_approximation(self.space)
        return gain @ self.data_covariance.fourier_approximation(self.space).inv @ gain

    @cached_property
    def inverse_noise(self) -> Operator:
        """The result of ``build_inverse_noise`` with its default arguments."""
        return self.build_inverse_noise()
