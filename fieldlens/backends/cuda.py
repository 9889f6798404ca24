"""The CUDA backend: CuPy arrays, cuFFT, and kernels compiled by numba. All work is on one stream."""

from functools import cache
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fieldlens.backends import cuda_graphs, cuda_kernels
from fieldlens.backends.base import (
    AnyArray,
    ArrayFunction,
    Backend,
    DerivativePlan,
    compute_derivative_wavenumbers,
    record_transfer,
)
from fieldlens.backends.counting import record_operation
from fieldlens.backends.kernels import kernel
from fieldlens.backends.memory import Array, Scratch, as_real_view
from fieldlens.errors import InputError


class _CudaScratch:
    """Allocates directly from CuPy, which has its own memory pool."""

    def __init__(self, cupy: ModuleType, dtype: DTypeLike) -> None:
        self._cupy = cupy
        self._dtype = dtype

    def empty(self, *shape: int) -> Array:
        return self._cupy.empty(shape, self._dtype)

    def zeros(self, *shape: int) -> Array:
        return self._cupy.zeros(shape, self._dtype)


class CudaBackend(Backend):
    """CuPy arrays on the current GPU. The constructor raises ``InputError`` if no GPU is usable."""

    name = "cuda"
    batches_chains = True
    chunk_pixels = 2**22

    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"the cuda backend needs CuPy ({cause}): install fieldlens[cuda13] or [cuda12]"
            ) from error
        try:
            _, total_bytes = cupy.cuda.runtime.memGetInfo()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise InputError(f"the cuda backend found no GPU: {error}") from error
        cuda_kernels.require_compiler()
        AnyArray.register(cupy.ndarray)
        self.xp = cupy
        self.max_tape_bytes = total_bytes // 8
        self._get_derivative_factors = cache(self._compute_derivative_factors)
        self._get_row_plan = cache(cupy.cuda.cufft.Plan1d)  # never evicted: a CUDA graph may use a plan

    def _compute_derivative_factors(self, length: int, dtype: np.dtype) -> Array:
        """Return ik for each mode of a real FFT of ``length``."""
        return self.asarray(1j * compute_derivative_wavenumbers(length)[: length // 2 + 1], dtype)

    def optimize_repeated_calls(self, function: ArrayFunction) -> ArrayFunction:
        return cuda_graphs.GraphedFunction(self.xp, function)

    def count_devices(self) -> int:
        return self.xp.cuda.runtime.getDeviceCount()

    def asarray(self, values: ArrayLike | Array, dtype: DTypeLike | None = None) -> Array:
        if np.isscalar(values):  # a scalar is passed as a kernel argument, which needs no transfer
            return self.xp.full((), values, dtype)
        if not isinstance(values, self.xp.ndarray):
            record_transfer("an array was copied to the GPU")
            values = np.asarray(values)
            values = values.astype(values.dtype.newbyteorder("=") if dtype is None else dtype, copy=False)
        return self.xp.asarray(values, dtype, order="C")

    def to_host(self, array: Array) -> np.ndarray:
        if isinstance(array, self.xp.ndarray):
            record_transfer("an array was copied from the GPU")
        return self.xp.asnumpy(array)

    def standard_normal(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        generator = self.xp.random.RandomState(int(rng.integers(2**63)))
        return generator.standard_normal(shape, dtype=np.dtype(dtype).type)

    def create_scratch(self, dtype: DTypeLike) -> Scratch:
        return _CudaScratch(self.xp, dtype)

    def launch_kernel(self, function: kernel, first_array: Array, *arguments: object) -> None:
        stream = self.xp.cuda.get_current_stream().ptr
        cuda_kernels.launch_kernel(function, first_array, *arguments, stream=stream)

    def rfft2(self, pixels: Array) -> Array:
        record_operation("fft")
        return self.asarray(self.xp.fft.rfft2(self.asarray(pixels)))

    def irfft2(self, modes: Array, shape: tuple[int, int]) -> Array:
        record_operation("fft")
        return self.asarray(self.xp.fft.irfft2(self.asarray(modes), s=shape))

    def plan_derivative(self, shape: tuple[int, int, int, int], dtype: np.dtype) -> DerivativePlan:
        batch_size, ny, plane_count, nx = shape
        cufft = self.xp.cuda.cufft
        complex_dtype = np.result_type(dtype, 1j)
        forward_type = cufft.CUFFT_R2C if dtype == np.float32 else cufft.CUFFT_D2Z
        backward_type = cufft.CUFFT_C2R if dtype == np.float32 else cufft.CUFFT_Z2D

        def differentiate_rows(source: Array, target: Array, length: int) -> None:
            # The plans are called directly, since cupy.fft would copy the modes and scale the result.
            row_count = source.size // length
            forward_plan = self._get_row_plan(length, forward_type, row_count)
            backward_plan = self._get_row_plan(length, backward_type, row_count)
            modes = self.xp.empty((row_count, length // 2 + 1), complex_dtype)
            forward_plan.fft(source, modes, cufft.CUFFT_FORWARD)
            modes *= self._get_derivative_factors(length, complex_dtype)
            backward_plan.fft(modes, target, cufft.CUFFT_INVERSE)

        def differentiate(source_x: Array, target_x: Array, source_y: Array, target_y: Array) -> None:
            transposed = source_y.reshape(batch_size, ny, plane_count * nx).swapaxes(1, 2).copy()
            differentiate_rows(transposed, transposed, ny)
            target_y.reshape(batch_size, ny, plane_count * nx)[...] = transposed.swapaxes(1, 2)
            # cuFFT needs the alignment of a complex number, which an odd-sized slice of a stack may lack.
            if source_x.size % 2:
                aligned = source_x.copy()
                differentiate_rows(aligned, aligned, nx)
                target_x[...] = aligned
            else:
                differentiate_rows(source_x, target_x, nx)

        return differentiate

    def dot(self, left: Array, right: Array, column_weights: Array) -> Array:
        products = self.xp.multiply(as_real_view(left), as_real_view(right), dtype=np.float64)
        return (products.sum(axis=(-3, -2)) * column_weights).sum(axis=-1)
