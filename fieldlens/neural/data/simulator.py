"""Simulates the maps that the networks are trained and tested on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from fieldlens.argument_checks import require_choice, require_number_or_none
from fieldlens.errors import InputError
from fieldlens.fields import Field, Grid, Map, QUMap, Space
from fieldlens.instrument import Survey, observation_rotation, pixel_variance
from fieldlens.lensing import Remap, kappa
from fieldlens.neural.data.reference_spectra import compute_optical_depth_spectrum, load_published_spectra
from fieldlens.operators import Operator, covariance
from fieldlens.theory import Spectra, gaussian_beam, to_wavenumber_function

PUBLISHED_NOISE_LEVELS = (0.0, 1.0, 2.0, 5.0)
PUBLISHED_SIDE = 128
AMPLITUDE_RANGE = (0.75, 1.25)
# The position of a name is part of the entropy of its simulations, so this order must never change.
STREAMS = ("training", "validation", "test", "robustness", "mean field", "inference")

_PIXEL_ARCMIN = 2.34375
_BEAM_FWHM_ARCMIN = 1.0
_TAPER_PIXELS = 38
_NARROW_TAPER_PIXELS = 10
_MIN_SIDE = 32  # below it the second discriminator has no pixels left
_MAX_SIDE = 1024  # above it a batch exceeds the memory of a GPU
# In uK arcmin, for noiseless maps: the weights of a quadratic estimator need some noise. Lensed B modes are
# far above this level.
_NOISELESS_MODEL_DEPTH = 0.05
_LENSING_TOLERANCE = 1e-3
_DESCRIPTION_TOLERANCE = 2e-3
# One amplitude scales the whole potential, and the CMB is lensed on the pixels of the data.
_SURVEY_OPTIONS: dict[str, Any] = {"a_phi_window": (0, math.inf), "bandpowers": {}, "oversample": 1}


class PolarizationSimulation(NamedTuple):
    """The result of ``Recipe.simulate``, which documents the fields."""

    observed: QUMap
    kappa: Map
    unlensed: QUMap
    optical_depth: Map
    amplitude: float


class _SimulationOperators(NamedTuple):
    """The square roots of three covariances, and the instrument's response to the lensed CMB."""

    cmb_root: Operator
    potential_root: Operator
    optical_depth_root: Operator
    instrument: Operator


def make_simulation_rng(stream: str, index: int, seed: int) -> np.random.Generator:
    """Return the generator of one simulation. Stored data sets and checkpoints rely on its entropy."""
    require_choice("stream", stream, STREAMS)
    return np.random.default_rng([STREAMS.index(stream), index, seed])


def _build_cosine_taper(grid: Grid, width_pixels: float) -> Map:
    """Build a window that rises as half a cosine from 0 at the outermost pixels to 1 at ``width_pixels``."""
    profiles = []
    for side in grid.shape:
        edge_distance = np.minimum(np.arange(side), np.arange(side)[::-1])
        profiles.append(np.sin(np.pi / 2 * np.minimum(edge_distance / width_pixels, 1)) ** 2)
    return Map(np.outer(profiles[0], profiles[1]), grid)


def _require_supported_sides(*sides: object) -> None:
    for side in sides:
        if not (isinstance(side, Integral) and _MIN_SIDE <= int(side) <= _MAX_SIDE and side % 4 == 0):
            raise InputError(
                f"each side of the grid must have {_MIN_SIDE} to {_MAX_SIDE} pixels, in multiples of 4; "
                f"got {' x '.join(map(str, sides))}"
            )


@dataclass(frozen=True, eq=False)
class Recipe:
    """The configuration of the simulations. Create one with ``Recipe.paper`` or ``Recipe.of_survey``.

    Attributes:
        survey: The instrument and the theory.
        window: The apodization or mask that multiplies a network's inputs and its target.
        noise_level: For the instrument of Li et al. 2022, the noise in T, in uK arcmin. None for a survey.
        null_fraction: The fraction of simulations that have neither lensing nor patchy reionization.
    """

    survey: Survey
    window: Map
    noise_level: float | None = None
    null_fraction: float = 0.0

    @classmethod
    def paper(cls, noise: float = 2.0, side: int = PUBLISHED_SIDE, null_fraction: float = 0.0) -> "Recipe":
        """Create the recipe of Li et al. 2022: periodic maps with 2.34 arcmin pixels and a 1 arcmin beam.

        Args:
            noise: The white-noise level in T, in uK arcmin, from 0 to 1000. Q and U have sqrt(2) times more.
            side: The number of pixels per side, a multiple of 4 from 32 to 1024. The taper scales with it.
            null_fraction: The fraction of simulations that have neither lensing nor patchy reionization.

        Returns:
            The recipe, with a cosine taper as its window.

        Raises:
            InputError: If an argument is out of range.
        """
        require_number_or_none("noise", noise, 0, 1000, Real)
        require_number_or_none("null_fraction", null_fraction, 0, 1, Real)
        _require_supported_sides(side)
        grid = Grid(side, _PIXEL_ARCMIN)
        survey = Survey(
            mask=Map(np.ones(grid.shape), grid),
            beam=gaussian_beam(_BEAM_FWHM_ARCMIN),
            noise=math.sqrt(2) * noise if noise else _NOISELESS_MODEL_DEPTH,
            ell_min=0,
            ell_max=grid.nyquist,
            spectra=load_published_spectra(),
            **_SURVEY_OPTIONS,
        )
        window = _build_cosine_taper(grid, _TAPER_PIXELS * side / PUBLISHED_SIDE)
        return cls(survey, window, float(noise), null_fraction)

    @classmethod
    def of_survey(cls, survey: Survey) -> "Recipe":
        """Create a recipe with a survey's grid, mask, band, beam, transfer function, noise and theory.

        Args:
            survey: One channel of Q and U without a foreground. Each side of its grid must be a multiple of
                4 from 32 to 1024 pixels. Its ``a_phi_window``, ``bandpowers`` and ``oversample`` are ignored.

        Returns:
            The recipe, with the survey's mask as its window.

        Raises:
            InputError: If the survey does not meet these requirements.
        """
        channel = survey.primary_channel
        if not channel.observable.is_polarization or len(survey.channels) > 1:
            observables = ", ".join(channel.observable.name for channel in survey.channels.values())
            raise InputError(f"the networks need one channel of Q and U; got channels of {observables}")
        if survey.foreground:
            raise InputError(
                "the networks need one channel of Q and U without a foreground; got a foreground"
            )
        _require_supported_sides(*survey.grid.shape)
        return cls(survey.replace(**_SURVEY_OPTIONS), channel.mask)

    @classmethod
    def from_description(
        cls, description: Mapping[str, Any], source: object, recipe: "Recipe | None"
    ) -> "Recipe":
        """Return the recipe for which a model or a stored data set was made.

        Args:
            description: The stored ``description`` of that recipe.
            source: The name of the model or data set, with which error messages start.
            recipe: The recipe to verify and return. If None, a recipe of Li et al. 2022 is rebuilt from
                ``description``. A survey's recipe cannot be rebuilt.

        Returns:
            A recipe whose description agrees with ``description`` to 0.2%.

        Raises:
            InputError: If ``recipe`` disagrees with ``description``, or is required and is None.
        """
        describes_survey = "noise" not in description
        if describes_survey and (recipe is None or recipe.is_paper):
            raise InputError(f"{source}: was made for a survey, so it needs that survey's analysis.toml")
        if recipe is None:
            return cls.paper(description["noise"], description["shape"][0], description["null_fraction"])
        if not describes_survey and not recipe.is_paper:
            raise InputError(f"{source}: was made for the maps of Li et al., not for a survey")
        for key, value in recipe.description.items():
            if not np.allclose(description[key], value, rtol=_DESCRIPTION_TOLERANCE, atol=0):
                raise InputError(f"{source}: was made for another {key}: {description[key]}, not {value}")
        return recipe

    @property
    def grid(self) -> Grid:
        """The grid of the simulations."""
        return self.window.grid

    @property
    def is_paper(self) -> bool:
        """Whether ``Recipe.paper`` created this recipe."""
        return self.noise_level is not None

    @cached_property
    def narrow_window(self) -> Map:
        """The window to apply before a filter, which for a survey is ``window``.

        The gradient of a taper leaks E into B. This one is narrow, so ``window`` suppresses that leakage.
        """
        if not self.is_paper:
            return self.window
        width_pixels = _NARROW_TAPER_PIXELS * min(1, self.grid.shape[0] / PUBLISHED_SIDE)
        return _build_cosine_taper(self.grid, width_pixels)

    @property
    def lensed_spectra(self) -> Spectra:
        """The lensed theory spectra."""
        return load_published_spectra(lensed=True) if self.is_paper else self.survey.lensed_spectra

    @cached_property
    def description(self) -> dict[str, Any]:
        """The numbers that identify the recipe, which models and stored data sets record as JSON."""
        grid = self.grid
        geometry = {"shape": list(grid.shape), "pixel_arcmin": [round(side, 5) for side in grid.pixel_arcmin]}
        if self.is_paper:
            return geometry | {"noise": self.noise_level, "null_fraction": self.null_fraction}
        return geometry | {key: float(f"{value:.4g}") for key, value in self._summarize_survey().items()}

    def _summarize_survey(self) -> dict[str, Any]:
        """Summarize each operator by its gain on a fixed map, regardless of how it was specified."""
        channel = self.survey.primary_channel
        probe = Space(self.grid, 2).white_noise(0)

        def measure_gain(operator: Operator) -> float:
            return float((operator @ probe).to(QUMap).array.std(dtype=float))

        mask_gain = measure_gain(channel.pixel_mask)
        noise_variance = measure_gain(channel.pixel_mask @ channel.noise_covariance) / mask_gain
        central_ell = (channel.ell_min + channel.ell_max) / 2
        return {
            "mask": mask_gain,
            "depth": math.sqrt(noise_variance / pixel_variance(1.0, self.grid)),
            "ell_min": channel.ell_min,
            "ell_max": channel.ell_max,
            "beam and filter": measure_gain(channel.fourier_mask @ channel.build_beam_transfer_operator()),
            "EE": self.survey.spectra["EE"](central_ell),
            "PP": self.survey.spectra["PP"](central_ell),
        }

    def require_symmetric(self) -> None:
        """Require that the simulations are statistically invariant under the symmetries of the square.

        Raises:
            InputError: If this is the recipe of a survey.
        """
        if not self.is_paper:
            raise InputError(
                "symmetries and average cannot be used with a survey, "
                "whose mask and noise lack the symmetries of the square"
            )

    @cached_property
    def _operators(self) -> _SimulationOperators:
        survey = self.survey
        optical_depth_spectrum = to_wavenumber_function(compute_optical_depth_spectrum())
        cmb_covariance, potential_covariance = survey.priors(survey.resolve_values())
        beam_transfer = survey.primary_channel.build_beam_transfer_operator()
        return _SimulationOperators(
            cmb_root=cmb_covariance.sqrt,
            potential_root=potential_covariance.sqrt,
            optical_depth_root=covariance(self.grid, TT=optical_depth_spectrum).sqrt,
            instrument=observation_rotation(self.grid) @ beam_transfer,
        )

    def simulate(
        self, stream: str, index: int, seed: int = 0, amplitude: float | None = None
    ) -> PolarizationSimulation:
        """Simulate one observation: the CMB, screened by patchy reionization, lensed, and then observed.

        The result depends only on the recipe and the arguments.

        Args:
            stream: ``"training"``, ``"validation"``, ``"test"`` or ``"robustness"``. Different streams are
                independent.
            index: The non-negative index of the simulation in its stream.
            seed: The non-negative seed of all streams.
            amplitude: The factor on the lensing spectrum. By default it is uniform from 0.75 to 1.25.

        Returns:
            A named tuple of maps without the window. ``observed`` and ``unlensed`` are Q and U in uK, of
            shape ``(2, ny, nx)``. ``kappa`` and ``optical_depth`` are dimensionless, of shape ``(ny, nx)``.
            ``amplitude`` is the factor that was used, which is 0 for the ``null_fraction``.

        Raises:
            InputError: If ``stream`` is unknown.
        """
        rng = make_simulation_rng(stream, index, seed)
        # Every number is drawn in every case, so that a fixed amplitude changes no other field.
        random_amplitude = rng.uniform(*AMPLITUDE_RANGE)
        is_null = rng.uniform() < self.null_fraction
        if is_null:
            amplitude = 0.0
        elif amplitude is None:
            amplitude = random_amplitude
        optical_depth_scale = 0.0 if is_null else 1.0
        operators = self._operators
        polarization_space = Space(self.grid, 2)
        scalar_space = Space(self.grid, 0)
        unlensed = (operators.cmb_root @ polarization_space.white_noise(rng)).to(QUMap)
        phi = math.sqrt(amplitude) * (operators.potential_root @ scalar_space.white_noise(rng))
        optical_depth_modes = operators.optical_depth_root @ scalar_space.white_noise(rng)
        optical_depth = (optical_depth_scale * optical_depth_modes).to(Map)
        screened = QUMap.wrap(unlensed.array * np.exp(-optical_depth.array), self.grid)
        observed = (operators.instrument @ (Remap(phi, _LENSING_TOLERANCE) @ screened)).to(QUMap)
        if self.noise_level != 0:
            noise = self.survey.primary_channel.noise_covariance.sample(rng, space=polarization_space)
            observed = (observed + noise).to(QUMap)
        return PolarizationSimulation(observed, kappa(phi), unlensed, optical_depth, amplitude)

    @cached_property
    def _rotation_to_array_axes(self) -> Operator:
        return observation_rotation(self.grid).H

    def apply_window(self, observed: Field, window: Map | None = None) -> QUMap:
        """Rotate Q and U to the axes of the array, and apply a window and any Fourier mask of a survey.

        Args:
            observed: Q and U on ``grid``, with or without batch axes.
            window: The window to use in place of ``self.window``.

        Returns:
            Q and U, in the unit and with the batch shape of ``observed``.
        """
        window = self.window if window is None else window
        maps = window * (self._rotation_to_array_axes @ observed)
        if not self.is_paper:
            maps = self.survey.primary_channel.fourier_mask @ maps
        return maps.to(QUMap)
