"""Lensing by interpolation, with ducc0's non-uniform FFT (NUFFT)."""

import threading
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NoReturn

import numpy as np

from fieldlens.backends import record_operation
from fieldlens.errors import InputError
from fieldlens.expressions import Expression, Value
from fieldlens.fields import Field, Grid, Space
from fieldlens.lensing.base import LensingOperator, require_finite
from fieldlens.lensing.map_stack import MapStack
from fieldlens.lensing.potential_derivatives import PotentialDerivatives
from fieldlens.operators import rules
from fieldlens.operators.base import OperatorPullback

# Rounding a position to float32 changes a Nyquist mode by about this fraction times the side in pixels.
_FLOAT32_POSITION_ERROR = 2e-7
_MIN_FLOAT32_TOLERANCE = 1e-5
_MIN_TOLERANCE = 1e-12
_MAX_POSITION_PIXELS = 1e6


def _compute_deflected_positions(deflection: np.ndarray, grid: Grid, dtype: type[np.floating]) -> np.ndarray:
    """Return the deflected (row, column) of each pixel, of shape ``(ny, nx, 2)``."""
    ny, nx = grid.shape
    positions = np.empty((ny, nx, 2), dtype)
    np.add(deflection[:, 1] * (1 / grid.dy), np.arange(ny, dtype=dtype)[:, None], out=positions[..., 0])
    np.add(deflection[:, 0] * (1 / grid.dx), np.arange(nx, dtype=dtype), out=positions[..., 1])
    return positions


def _build_derivative_factor(pixel_count: int, pixel_size: float) -> np.ndarray:
    """Return i k along one axis, in FFT order, with both signs of the Nyquist mode."""
    mode_count = pixel_count | 1
    orders = np.rint(np.fft.fftfreq(mode_count, 1 / mode_count)).astype(int)
    return 2j * np.pi / (pixel_count * pixel_size) * orders


class _NufftInterpolator:
    """Evaluates the Fourier series of a complex map at the pixels that one potential deflects.

    The complex map packs one or two real planes. Each Nyquist mode is split between its two signs, which
    makes both sides odd, so that the real and imaginary parts never mix.

    Args:
        deflection: The gradient of the potential, of shape ``(ny, 2, nx)``.
        grid: The grid of the maps.
        tolerance: The relative error allowed.
    """

    def __init__(self, deflection: np.ndarray, grid: Grid, tolerance: float) -> None:
        from ducc0 import fft, nufft

        ny, nx = grid.shape
        self._fft = fft
        self._shape = grid.shape
        float32_error = max(_MIN_FLOAT32_TOLERANCE, _FLOAT32_POSITION_ERROR * max(ny, nx))
        use_float32 = grid.dtype == np.float32 and tolerance >= float32_error
        self._dtype = np.dtype(np.complex64 if use_float32 else np.complex128)
        self._d_dy = _build_derivative_factor(ny, grid.dy).astype(self._dtype)[:, None]
        self._d_dx = _build_derivative_factor(nx, grid.dx).astype(self._dtype)

        positions = _compute_deflected_positions(deflection, grid, np.float32 if use_float32 else np.float64)
        # A diverging sampler must get NaN. ducc0 does not accept NaN positions, so the maps carry it instead.
        self._has_valid_positions = bool(abs(positions).max() < _MAX_POSITION_PIXELS)
        if not self._has_valid_positions:
            positions = np.zeros_like(positions)
        self._plan_lock = threading.Lock()  # a plan has state, and threads may share an operator
        self._plan = nufft.plan(
            nu2u=False,
            coord=positions.reshape(-1, 2),
            grid_shape=(ny | 1, nx | 1),
            epsilon=tolerance / 2,
            nthreads=1,  # several threads would sum the adjoint in a nondeterministic order
            periodicity=(float(ny), float(nx)),
            fft_order=True,
        )

    def _pack_planes(self, planes: np.ndarray) -> np.ndarray:
        if not self._has_valid_positions:
            planes = planes * np.nan
        packed = np.empty(self._shape, self._dtype)
        packed.real = planes[0]
        packed.imag = planes[1] if len(planes) == 2 else 0
        return packed

    def _compute_modes(self, planes: np.ndarray) -> np.ndarray:
        modes = self._fft.c2c(self._pack_planes(planes), inorm=2)
        for axis, length in enumerate(self._shape):
            if length % 2 == 0:
                positive, nyquist, negative = np.split(modes, [length // 2, length // 2 + 1], axis)
                modes = np.concatenate([positive, nyquist / 2, nyquist / 2, negative], axis)
        return modes

    def _evaluate_modes(self, modes: np.ndarray) -> np.ndarray:
        with self._plan_lock:
            return self._plan.u2nu(forward=False, grid=modes).reshape(self._shape)

    def interpolate(self, planes: np.ndarray) -> np.ndarray:
        """Return the packed values of ``planes`` at the deflected pixels."""
        return self._evaluate_modes(self._compute_modes(planes))

    def interpolate_gradient(self, planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the packed derivatives of ``planes`` along x and y at the deflected pixels."""
        modes = self._compute_modes(planes)
        return self._evaluate_modes(modes * self._d_dx), self._evaluate_modes(modes * self._d_dy)

    def apply_transpose(self, planes: np.ndarray) -> np.ndarray:
        """Apply the transpose of ``interpolate``."""
        with self._plan_lock:
            modes = self._plan.nu2u(forward=True, points=self._pack_planes(planes).ravel())
        for axis, length in enumerate(self._shape):
            if length % 2 == 0:
                half = length // 2
                positive, nyquist_plus, nyquist_minus, negative = np.split(
                    modes, [half, half + 1, half + 2], axis
                )
                modes = np.concatenate([positive, (nyquist_plus + nyquist_minus) / 2, negative], axis)
        return self._fft.c2c(modes, forward=False, inorm=2)


def _unpack_planes(packed: np.ndarray, output_planes: np.ndarray) -> None:
    for plane, values in zip(output_planes, (packed.real, packed.imag), strict=False):
        plane[...] = values


class Remap(LensingOperator):
    """Lenses a field of any spin by evaluating its Fourier series at ``x + grad phi(x)``.

    The cost does not grow with the deflection, and the adjoint and gradients are exact. The operator has no
    inverse and no known determinant. It runs on one CPU thread, and returns Stokes maps.

    Args:
        phi: The lensing potential in rad^2: a spin-0 field, optionally batched, or an expression for one.
        tolerance: The relative error allowed, at most 0.1. Values below 1e-12 act as 1e-12.

    Raises:
        InputError: If ``phi`` is not a spin-0 field on the CPU or ``tolerance`` is out of range. ``inv``,
            ``pinv`` and ``logdet`` also raise it.
        LensError: If a concrete ``phi`` is not finite.
    """

    derivative_count = 2

    def __init__(self, phi: Field | Expression, tolerance: float = 1e-4) -> None:
        super().__init__(phi, tolerance)
        backend = self.resolve_input_space().grid.backend
        if backend != "cpu":
            raise InputError(f"Remap runs on the CPU only; got backend={backend!r}. Use LenseFlow on a GPU")
        if isinstance(self.potential_derivatives, PotentialDerivatives):
            require_finite(float(abs(self.potential_derivatives.array).max()))

    @cached_property
    def _interpolators(self) -> list[_NufftInterpolator]:
        tolerance = max(self.tolerance, _MIN_TOLERANCE)
        deflections = self.potential_derivatives.flatten_batch()
        return [_NufftInterpolator(deflection, self.phi.grid, tolerance) for deflection in deflections]

    def _iter_plane_pairs(self, stack: MapStack) -> Iterator[tuple[_NufftInterpolator, int, slice]]:
        """Yield the interpolator, the batch index and the planes of each complex map.

        Q and U share a map. T has its own, since its interpolation error would exceed the polarization.
        """
        record_operation("flow")
        for batch_index, potential_index in enumerate(stack.potential_indices):
            for stop in range(stack.plane_count, 0, -2):
                yield self._interpolators[potential_index], batch_index, slice(max(stop - 2, 0), stop)

    def apply(self, field: Field) -> Field:
        stack = MapStack(self.potential_derivatives, field)
        for interpolator, index, planes in self._iter_plane_pairs(stack):
            _unpack_planes(
                interpolator.interpolate(stack.inputs[index, planes]), stack.outputs[index, planes]
            )
        return stack.wrap_outputs()

    def apply_adjoint(self, field: Field) -> Field:
        stack = MapStack(self.potential_derivatives, field)
        for interpolator, index, planes in self._iter_plane_pairs(stack):
            packed = interpolator.apply_transpose(stack.inputs[index, planes])
            _unpack_planes(packed, stack.outputs[index, planes])
        return stack.wrap_outputs()

    def _compute_deflection_gradient(self, field: Field, gradient: Field) -> np.ndarray:
        """Differentiate ``dot(gradient, self @ field)`` with respect to ``potential_derivatives``."""
        stack = MapStack(self.potential_derivatives, field, gradient.batch_shape)
        gradient_maps = MapStack(self.potential_derivatives, gradient, stack.batch_shape).inputs
        deflection_gradient = stack.allocate_derivatives_gradient()
        for interpolator, index, planes in self._iter_plane_pairs(stack):
            for axis, packed in enumerate(interpolator.interpolate_gradient(stack.inputs[index, planes])):
                derivatives = packed.real, packed.imag
                for gradient_map, derivative in zip(gradient_maps[index, planes], derivatives, strict=False):
                    deflection_gradient[index, :, axis] += gradient_map * derivative
        return stack.unflatten_batch(deflection_gradient)

    def linearize(self, field: Field, requires_gradient: Collection[str]) -> tuple[Field, OperatorPullback]:
        field = field.remembering()

        def pull_back(gradient: Field) -> tuple[Field, dict[str, Value]]:
            deflection_gradient = self._compute_deflection_gradient(field, gradient)
            return self.apply_adjoint(gradient), {"potential_derivatives": deflection_gradient}

        return self.apply(field), pull_back


@rules.inverse.register(Remap)
@rules.pseudo_inverse.register(Remap)
@rules.log_determinant.register(Remap, Space)
def _reject_inversion(remap: Remap, space: Space | None = None) -> NoReturn:
    raise InputError(
        "Remap has no inverse or determinant, since it loses modes where it demagnifies: use LenseFlow"
    )
