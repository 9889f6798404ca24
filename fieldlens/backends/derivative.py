"""Spectral first derivatives of real maps on the CPU.

A derivative needs FFTs along its own axis only. FFTW is fastest for rows whose length is a power of two, if
it transforms them as complex rows of half the length. Otherwise ducc0's fused convolution is up to twice
as fast.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np

from fieldlens.backends.base import compute_derivative_wavenumbers
from fieldlens.backends.fft import create_plan, get_cached_plan
from fieldlens.backends.kernels import kernel
from fieldlens.backends.memory import ALIGNMENT, Array, allocate_aligned, as_real_view
from fieldlens.backends.threads import choose_thread_count, parallel_for

# Called with (source, target). It differentiates along axis 1.
type _DerivativeFunction = Callable[[Array, Array], object]

_FFTW_STRIP_BYTES = 2**18  # stays in the CPU cache between the forward and backward transforms
_CONVOLUTION_STRIP_SIZE = 2**17  # array elements
_MIN_STRIP_WIDTH = 128
_SIMD_WIDTH = 16


@kernel
def _multiply_by_ik(modes: Array, derivative_modes: Array, direct: Array, mirrored: Array) -> None:
    """Set mode k of the derivative to i direct[k] Z[k] - mirrored[k] conj(Z[-k]), and mode 0 to zero."""
    # Unsigned indices avoid numba's check for negative indices inside the loop.
    one = np.uint64(1)
    two = np.uint64(2)
    mode_count = np.uint64(direct.shape[0])
    for row in range(modes.shape[0]):
        source = modes[row]
        target = derivative_modes[row]
        target[0] = target[1] = 0
        for k in range(one, mode_count):
            index = two * np.uint64(k)
            mirror_index = two * (mode_count - np.uint64(k))
            target[index] = -direct[k] * source[index + one] - mirrored[k] * source[mirror_index]
            target[index + one] = direct[k] * source[index] + mirrored[k] * source[mirror_index + one]


class _FftwRowDerivative:
    """Plans and buffers that differentiate real rows, packed with odd pixels as the imaginary parts."""

    def __init__(self, row_count: int, length: int, dtype: np.dtype) -> None:
        half_length = length // 2
        self._complex_dtype = np.result_type(dtype, 1j)
        self._modes = allocate_aligned((row_count, half_length), self._complex_dtype)
        self._derivative_modes = allocate_aligned((row_count, half_length), self._complex_dtype)
        self._forward_plan = create_plan(self._derivative_modes, self._modes, (1,), is_forward=True)
        self._backward_plan = create_plan(self._derivative_modes, self._modes, (1,), is_forward=False)
        # The factors combine three steps: the butterfly that gives modes k and k + half_length of the real
        # row, the multiplication by their wavenumbers, and the inverse butterfly.
        low, high = compute_derivative_wavenumbers(length).reshape(2, half_length)
        angles = np.pi * np.arange(half_length) / half_length
        direct_factors = low + high - (low - high) * np.sin(angles)
        mirrored_factors = (low - high) * np.cos(angles)
        self._kernel_arguments = (
            as_real_view(self._modes),
            as_real_view(self._derivative_modes),
            direct_factors.astype(dtype),
            mirrored_factors.astype(dtype),
        )

    def __call__(self, source: Array, target: Array) -> None:
        self._forward_plan.update_arrays(source.view(self._complex_dtype), self._modes)
        self._backward_plan.update_arrays(self._derivative_modes, target.view(self._complex_dtype))
        self._forward_plan.execute()
        _multiply_by_ik.cpu_function(*self._kernel_arguments)
        self._backward_plan.execute()


def _differentiate_with_fftw(source: Array, target: Array) -> None:
    row_count, length = source.shape
    get_cached_plan(_FftwRowDerivative, row_count, length, source.dtype)(source, target)


def _differentiate_with_scipy(factors: Array, source: Array, target: Array) -> None:
    from scipy import fft

    modes = fft.rfft(source, axis=1) * (factors[:, None] if source.ndim == 3 else factors)
    target[...] = fft.irfft(modes, source.shape[1], axis=1, norm="forward", overwrite_x=True)


def _build_convolution(length: int, dtype: np.dtype) -> _DerivativeFunction:
    """Build the derivative as a convolution by ducc0, or by SciPy where ducc0 is not installed."""
    factors = 1j * compute_derivative_wavenumbers(length)[: length // 2 + 1]
    if find_spec("ducc0") is None:  # as on a GPU node with few packages
        return partial(_differentiate_with_scipy, factors.astype(np.result_type(dtype, 1j)))
    from ducc0.fft import convolve_axis

    return partial(convolve_axis, axis=1, kernel=np.fft.irfft(length * factors, length).astype(dtype))


def _round_to_simd_width(line_count: int) -> int:
    return max(1, line_count // _SIMD_WIDTH) * _SIMD_WIDTH


@dataclass(frozen=True)
class _AxisDerivative:
    """The derivative along axis 1 of arrays viewed as ``shape``, computed in independent ``strips``."""

    differentiate: _DerivativeFunction
    shape: tuple[int, ...]
    strips: Sequence[slice | tuple[slice, ...]]

    def apply(self, source: Array, target: Array, threads: int) -> None:
        source = source.reshape(self.shape)
        target = target.reshape(self.shape)

        def differentiate_strips(start: int, stop: int) -> None:
            for strip in self.strips[start:stop]:
                self.differentiate(source[strip], target[strip])

        parallel_for(differentiate_strips, len(self.strips), threads)


class SpectralDerivative:
    """Derivatives in pixel units of scratch arrays with the layout ``(batch_size, ny, plane_count, nx)``.

    The strips do not depend on the thread count, so neither do the results.
    """

    def __init__(self, shape: tuple[int, int, int, int], dtype: np.dtype) -> None:
        batch_size, ny, plane_count, nx = shape

        width = _round_to_simd_width(max(_CONVOLUTION_STRIP_SIZE // (batch_size * ny), _MIN_STRIP_WIDTH))
        column_strips = [np.s_[:, :, x : x + width] for x in range(0, plane_count * nx, width)]
        self._along_y = _AxisDerivative(_build_convolution(ny, dtype), (batch_size, ny, -1), column_strips)

        row_bytes = nx * dtype.itemsize
        differentiate_rows: _DerivativeFunction
        if nx.bit_count() == 1 and row_bytes >= ALIGNMENT:  # shorter rows would not all be aligned
            differentiate_rows = _differentiate_with_fftw
            height = _round_to_simd_width(_FFTW_STRIP_BYTES // row_bytes)
        else:
            differentiate_rows = _build_convolution(nx, dtype)
            height = _round_to_simd_width(_CONVOLUTION_STRIP_SIZE // nx)
        row_strips = [np.s_[y : y + height] for y in range(0, batch_size * ny * plane_count, height)]
        self._along_x = _AxisDerivative(differentiate_rows, (-1, nx), row_strips)

    def __call__(self, source_x: Array, target_x: Array, source_y: Array, target_y: Array) -> None:
        """Write d(source_x)/dx to ``target_x`` and d(source_y)/dy to ``target_y``."""
        threads = choose_thread_count(source_x.size)
        self._along_y.apply(source_y, target_y, threads)
        self._along_x.apply(source_x, target_x, threads)
