"""Noise models, with the covariance W N W† (Eq. 13 of Millea et al. 2021)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, Grid, Map, convert_quantity
from fieldlens.fields.grid import ARCMIN
from fieldlens.instrument.transfer_function import response_filter
from fieldlens.operators import Diagonal, Identity, Operator, as_operator
from fieldlens.theory import Response


def pixel_variance(uk_arcmin: float, grid: Grid) -> float:
    """Convert a white noise level to a variance per pixel.

    Args:
        uk_arcmin: The noise level of one Stokes parameter, in uK arcmin or as a quantity.
        grid: The grid that defines the pixel area.

    Returns:
        The variance in uK^2.

    Raises:
        InputError: If the level is not finite and positive.
    """
    uk_arcmin = convert_quantity(uk_arcmin, "the noise level", "uK arcmin")
    if not (math.isfinite(uk_arcmin) and uk_arcmin > 0):
        raise InputError(f"the noise level must be a positive number of uK arcmin; got {uk_arcmin}")
    return (uk_arcmin * ARCMIN) ** 2 / grid.pixel_area


@dataclass(frozen=True, eq=False)
class Noise:
    """Inhomogeneous, correlated noise: its depth varies over pixels, and its power over Fourier modes.

    Args:
        depth: The noise level of each pixel in uK arcmin, as a ``Map`` or a ``QUMap`` without batch axes.
            Zero or NaN marks an unobserved pixel.
        relative_power: The power of each Fourier mode relative to white noise of that depth. None is white.

    Raises:
        InputError: If ``depth`` has another type, is negative or has no observed pixel, or if
            ``relative_power`` is not positive.
    """

    depth: Field
    relative_power: Response | None = None

    def __post_init__(self) -> None:
        depth = self.depth
        if not isinstance(depth, Field) or depth.spin not in (0, 2) or depth.batch_shape:
            raise InputError(f"depth must be a Map or a QUMap without batch axes; got {depth!r}")
        if negative_count := np.count_nonzero(self._depth_planes < 0):
            raise InputError(f"depth must be positive, in uK arcmin; got {negative_count} negative values")
        if not self.is_observed.any():
            raise InputError(f"depth must be positive in some pixel; all {depth.grid.size} are 0 or NaN")
        if self.relative_power is not None and not (minimum := self.relative_power.values.min()) > 0:
            raise InputError(
                f"the noise power must be positive in every Fourier mode; got a relative_power of {minimum:g}"
            )

    @classmethod
    def with_knee(cls, depth: Field, ell_knee: float, slope: float = 2.0) -> "Noise":
        """Create 1/f noise, whose relative power is 1 + (ell_knee / l)^slope.

        Args:
            depth: The noise level at small scales, as for ``Noise``.
            ell_knee: The multipole at which the power is twice the white noise power.
            slope: The exponent of the power law.

        Returns:
            The noise model, on the grid of ``depth``.

        Raises:
            InputError: If ``ell_knee`` is negative, ``slope`` is not positive, or either is not finite.
        """
        if not (0 <= ell_knee < math.inf and 0 < slope < math.inf):
            raise InputError(
                f"ell_knee must be non-negative and slope positive; got ell_knee={ell_knee} and slope={slope}"
            )
        ell = depth.grid.ell
        relative_power = 1 + (ell_knee / np.maximum(ell, ell[ell > 0].min())) ** slope
        return cls(depth, Response(relative_power, depth.grid))

    @property
    def _depth_planes(self) -> np.ndarray:
        return self.depth.grid.device.to_host(self.depth.to(Basis.STOKES_MAP).planes)

    @property
    def is_observed(self) -> np.ndarray:
        """Whether each pixel has a finite, positive depth, of shape ``(ny, nx)``."""
        return (np.isfinite(self._depth_planes) & (self._depth_planes > 0)).all(axis=0)

    @property
    def pixel_sd(self) -> np.ndarray:
        """The noise standard deviation of each pixel (the diagonal of W) in uK.

        Its shape is ``(planes, ny, nx)``. An unobserved pixel copies the nearest observed pixel.
        """
        from scipy.ndimage import distance_transform_edt

        nearest = distance_transform_edt(~self.is_observed, return_distances=False, return_indices=True)
        return self._depth_planes[:, *nearest] * math.sqrt(pixel_variance(1.0, self.depth.grid))

    @cached_property
    def factors(self) -> tuple[Operator, Operator]:
        """The operators W, which is diagonal in pixels, and N, which is diagonal in Fourier modes."""
        grid = self.depth.grid
        field_class = type(self.depth.to(Basis.STOKES_MAP))
        W = Diagonal(field_class(self.pixel_sd.reshape(field_class.get_core_shape(grid)), grid)).named("W")
        N = Identity() if self.relative_power is None else response_filter(grid, self.relative_power, "N")
        return W, N

    @property
    def covariance(self) -> Operator:
        """The covariance W N W† between pixels, in uK^2."""
        W, N = self.factors
        return W @ N @ W.H

    @property
    def uniform_level(self) -> float | None:
        """None. A channel whose noise was given as a number has that level here, in uK arcmin."""
        return None

    def bind_to_mask(self, mask: Map) -> "Noise":
        """Return this noise, after checking that it describes every pixel where ``mask`` is nonzero.

        Args:
            mask: The pixel mask, on the grid of ``depth``.

        Raises:
            InputError: If ``mask`` has another grid, or is nonzero at an unobserved pixel.
        """
        mask.grid.require_same(self.depth.grid, "use a mask and a depth")
        if missing_count := np.count_nonzero(mask.grid.device.to_host(mask.array)[~self.is_observed]):
            raise InputError(f"the noise has no depth at {missing_count} pixels where the mask is not zero")
        return self

    def transform_depth(self, transform: Callable[[Field], Field]) -> "Noise":
        """Return a copy whose depth is ``transform(depth)``, such as the depth on another grid or device.

        Args:
            transform: A function that maps a depth in uK arcmin to the new depth.
        """
        return replace(self, depth=transform(self.depth))


@dataclass(frozen=True)
class WhiteNoise:
    """Uniform white noise, with the interface of ``Noise``. Its covariance is a multiple of the identity.

    Attributes:
        uniform_level: The noise level in uK arcmin.
        grid: The grid of the maps.
    """

    uniform_level: float
    grid: Grid

    def __post_init__(self) -> None:
        pixel_variance(self.uniform_level, self.grid)  # validates the level

    @property
    def relative_power(self) -> None:
        return None

    @property
    def depth(self) -> Field:
        return Map(np.full(self.grid.shape, self.uniform_level), self.grid)

    @property
    def pixel_sd(self) -> np.ndarray:
        return np.full((1, *self.grid.shape), math.sqrt(pixel_variance(self.uniform_level, self.grid)))

    @property
    def factors(self) -> tuple[Operator, Operator]:
        return Identity(), self.covariance

    @property
    def covariance(self) -> Operator:
        return as_operator(pixel_variance(self.uniform_level, self.grid))

    def bind_to_mask(self, mask: Map) -> "WhiteNoise":
        return replace(self, grid=mask.grid)

    def transform_depth(self, transform: Callable[[Field], Field]) -> "WhiteNoise":
        return replace(self, grid=transform(self.depth).grid)


type NoiseModel = Noise | WhiteNoise


def to_noise_model(noise: float | NoiseModel, mask: Map) -> NoiseModel:
    """Convert a white noise level to a ``WhiteNoise``, and check any other noise against ``mask``."""
    if isinstance(noise, Noise | WhiteNoise):
        return noise.bind_to_mask(mask)
    return WhiteNoise(convert_quantity(noise, "noise", "uK arcmin"), mask.grid)
