"""The noise fill: noise that replaces what the masks remove (Eqs. 22 and 23 of Millea et al. 2021).

Masked and filled data have the noise covariance alpha² Cn, so no masked covariance has to be inverted.
``NoiseFill`` combines the functions of this module for one channel.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fieldlens.fields import Field, Map, Space, dot
from fieldlens.instrument.noise.covariance import NoiseModel, pixel_variance
from fieldlens.instrument.noise.whitening import Whitening
from fieldlens.operators import Diagonal, Identity, Operator
from fieldlens.operators.iterative.chebyshev_sqrt import apply_chebyshev_sqrt
from fieldlens.operators.iterative.lanczos import estimate_extreme_eigenvalues
from fieldlens.operators.iterative.stochastic_logdet import generate_probes

_EIGENVALUE_MARGIN = 2e-4  # Lanczos estimates approach the largest eigenvalue from below
_PROBE_COUNT = 48


class FillParameters(NamedTuple):
    """The results of a fill's eigenvalue searches, which are expensive and independent of the device."""

    whitening: Whitening | None
    alpha: float


class NoiseFloor(NamedTuple):
    """Additional fill noise, with a fraction of the observed signal's power.

    Attributes:
        fraction: The fraction of the signal power.
        instrument: The Fourier mask, the transfer function and the beam.
        signal_covariance: The covariance of the signal before the instrument.
    """

    fraction: float
    instrument: Operator
    signal_covariance: Operator


@dataclass(frozen=True, eq=False)
class NoiseFill:
    """The masking operator of one channel, its noise fill, and the covariance of masked and filled noise.

    Attributes:
        noise: The noise of the raw maps.
        space: The space of the maps.
        mask: The pixel mask.
        fourier_mask: The operator M_f.
        analysed_modes: Whether each Fourier mode is in the analysed band.
        max_inflation: The value of alpha² above which the noise is whitened before it is masked.
        floor: Additional noise in the fill, if any.
        precomputed: The ``parameters`` of the same fill on another device, if they are known.
    """

    noise: NoiseModel
    space: Space
    mask: Map
    fourier_mask: Operator
    analysed_modes: np.ndarray
    max_inflation: float
    floor: NoiseFloor | None
    precomputed: FillParameters | None

    @property
    def pixel_mask(self) -> Operator:
        """The operator M_p."""
        return Diagonal(self.mask).named("M_p")

    @cached_property
    def _unwhitened_alpha(self) -> float:
        if self.noise.uniform_level is not None:
            return 1.0  # masked white noise never exceeds white noise
        return noise_inflation(self.noise.covariance, self.fourier_mask @ self.pixel_mask, self.space)

    @cached_property
    def whitening(self) -> Whitening | None:
        """The whitening, or None if M_f M_p alone keeps alpha² within ``max_inflation``."""
        if self.precomputed is not None:
            return self.precomputed.whitening
        if self._unwhitened_alpha**2 <= self.max_inflation:
            return None
        return Whitening.build(self.noise, self.mask, self.analysed_modes, self.space)

    @cached_property
    def alpha(self) -> float:
        """The factor by which the fill raises the noise amplitude in every mode."""
        if self.precomputed is not None:
            return self.precomputed.alpha
        if self.whitening is None:
            return self._unwhitened_alpha
        return noise_inflation(self.noise.covariance, self.masks, self.space, self._target_covariance)

    @property
    def parameters(self) -> FillParameters:
        """The values from which this fill can be rebuilt on another device."""
        return FillParameters(self.whitening, self.alpha)

    @cached_property
    def masks(self) -> Operator:
        """The operator M: M_f M_p, with any whitening."""
        return self.build_masks(self.fourier_mask)

    def build_masks(self, fourier_mask: Operator) -> Operator:
        """Return ``masks`` with ``fourier_mask`` in place of M_f."""
        if self.whitening is None:
            return fourier_mask @ self.pixel_mask
        return self.whitening.build_masks(self.noise, self.mask, fourier_mask, self.space)

    @property
    def _target_factors(self) -> tuple[Operator, Operator]:
        """W and N of masked and filled noise, without ``alpha`` and the floor."""
        W, N = self.noise.factors
        if self.whitening is None:
            return W, N
        return Identity(), self.whitening.pixel_sd**2 * N

    @property
    def _target_covariance(self) -> Operator:
        W, N = self._target_factors
        return W @ N @ W.H

    @cached_property
    def _floor_power(self) -> Operator | None:
        """The Fourier-diagonal power that the floor adds to N."""
        if self.floor is None:
            return None
        W, _ = self._target_factors
        gain = self.floor.instrument @ W.fourier_approximation(self.space).inv
        return self.floor.fraction * gain @ gain @ self.floor.signal_covariance

    @property
    def data_covariance(self) -> Operator:
        """The covariance of masked and filled noise: alpha² Cn, at uniform depth if whitened, plus floor."""
        if self._floor_power is None:
            return (self.alpha**2 * self._target_covariance).named("C_n")
        W, N = self._target_factors
        return (W @ (self.alpha**2 * N + self._floor_power) @ W.H).named("C_n")

    def draw_sample(self, rng: np.random.Generator, batch_shape: tuple[int, ...]) -> Field:
        """Draw the noise that raises the covariance of masked noise to ``data_covariance``."""
        level = self.noise.uniform_level
        if level is None:
            white = self.space.white_noise(rng, batch_shape)
            fill = noise_fill(self.noise.covariance, self.masks, self.alpha, white, self._target_covariance)
        else:
            fill = fill_white_noise(
                self.space.zeros(batch_shape), self.fourier_mask, self.pixel_mask, level, rng
            )
        if self._floor_power is None:
            return fill
        W, _ = self._target_factors
        return fill + W @ self._floor_power.sample(rng, batch_shape)


def fill_white_noise(
    data: Field,
    fourier_mask: Operator,
    pixel_mask: Operator,
    uk_arcmin: float,
    rng: np.random.Generator | int | None,
) -> Field:
    """Mask data that have uniform white noise, and add the noise that makes their noise white again.

    Args:
        data: Finite maps in uK, with any batch shape.
        fourier_mask: M_f, a Fourier diagonal with entries in [0, 1].
        pixel_mask: M_p, a pixel diagonal with entries in [0, 1].
        uk_arcmin: The noise level of ``data``, in uK arcmin.
        rng: A random generator or a seed.

    Returns:
        ``M_f M_p data`` plus the fill, with the spin and batch shape of ``data``.

    Raises:
        InputError: If ``uk_arcmin`` is not positive.
    """
    rng = np.random.default_rng(rng)
    space = Space.from_field(data)
    fourier_noise = space.white_noise(rng, data.batch_shape)
    pixel_noise = space.white_noise(rng, data.batch_shape)
    fourier_fill = (1 - fourier_mask @ fourier_mask).sqrt @ fourier_noise
    pixel_fill = fourier_mask @ (1 - pixel_mask @ pixel_mask).sqrt @ pixel_noise
    pixel_sd = math.sqrt(pixel_variance(uk_arcmin, data.grid))
    return fourier_mask @ pixel_mask @ data + pixel_sd * (fourier_fill + pixel_fill)


def _whiten_masked_covariance(covariance: Operator, masks: Operator, target: Operator | None) -> Operator:
    """Return C^-1/2 M Cn M† C^-1/2†, where C is ``target``, or Cn if that is None."""
    root = (target or covariance).sqrt.inv @ masks @ covariance.sqrt
    return root @ root.H


def noise_inflation(
    covariance: Operator, masks: Operator, space: Space, target: Operator | None = None
) -> float:
    """Compute the smallest alpha >= 1 for which alpha² C - M Cn M† is positive semidefinite.

    Alpha exceeds 1 where the masks move noise from modes or pixels of high variance to those of low variance.

    Args:
        covariance: The noise covariance Cn of the raw maps.
        masks: The masking operator M.
        space: The space on which the operators act.
        target: The covariance C. By default it is Cn.

    Returns:
        The dimensionless alpha, from Lanczos iterations, with a safety margin of 2e-4 in alpha².
    """
    masked_covariance = _whiten_masked_covariance(covariance, masks, target)
    _, max_eigenvalue = estimate_extreme_eigenvalues(
        masked_covariance.__matmul__, space, _EIGENVALUE_MARGIN / 10
    )
    return math.sqrt(max(1.0, float(max_eigenvalue) * (1 + _EIGENVALUE_MARGIN)))


def noise_fill(
    covariance: Operator, masks: Operator, alpha: float, white: Field, target: Operator | None = None
) -> Field:
    """Transform unit white noise into a noise fill, whose covariance is alpha² C - M Cn M†.

    Args:
        covariance: The noise covariance Cn of the raw maps.
        masks: The masking operator M.
        alpha: At least the result of ``noise_inflation`` for the same operators.
        white: White noise of unit variance per pixel, with any batch shape.
        target: The covariance C. By default it is Cn.

    Returns:
        The fill, in the units of the maps, with the spin and batch shape of ``white``.

    Raises:
        ConvergenceError: If ``alpha`` is too small for the fill's covariance to be positive.
    """
    masked_covariance = _whiten_masked_covariance(covariance, masks, target)

    def apply_complement(field: Field) -> Field:
        return field - (masked_covariance @ field) / alpha**2

    return alpha * ((target or covariance).sqrt @ apply_chebyshev_sqrt(apply_complement, white))


def estimate_chi_squared_moments(
    covariance: Operator, masks: Operator, data_covariance: Operator, fill: Field
) -> tuple[float, float]:
    """Estimate the mean and standard deviation of the chi-squared of masked noise plus a known ``fill``.

    The scatter of the fill is excluded from the standard deviation, since it would hide a misfit of the data.

    Args:
        covariance: The noise covariance of the raw maps.
        masks: The masking operator.
        data_covariance: The covariance of the masked noise plus the fill.
        fill: The realization of the fill.
    """
    masked_covariance = _whiten_masked_covariance(covariance, masks, data_covariance)
    probe_estimates = []
    for probe in generate_probes(Space.from_field(fill), _PROBE_COUNT, 0):
        image = masked_covariance @ probe
        probe_estimates.append([dot(probe, image), dot(image, image)])
    trace, trace_of_square = np.hstack(probe_estimates).mean(axis=1)
    mean = float(dot(fill, data_covariance.inv @ fill) + trace)
    return mean, math.sqrt(4 * trace - 2 * trace_of_square)
