"""The CPU backend: NumPy arrays, FFTW and numba."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fieldlens.backends.base import AnyArray, Backend, DerivativePlan
from fieldlens.backends.counting import record_operation
from fieldlens.backends.derivative import SpectralDerivative
from fieldlens.backends.fft import PlaneTransform, get_cached_plan
from fieldlens.backends.kernels import Span, iter_rows, kernel
from fieldlens.backends.memory import Array, PooledScratch, allocate_aligned, as_real_view, freeze_array
from fieldlens.backends.threads import choose_thread_count, parallel_for, thread_count


@kernel
def _compute_row_dots(span: Span, left: Array, right: Array, weights: Array, sums: Array) -> None:
    for row in iter_rows(span):
        total = 0.0
        for x in range(weights.shape[0]):
            total += weights[x] * np.float64(left[row, x]) * np.float64(right[row, x])
        sums[row] = total


AnyArray.register(np.ndarray)


class CpuBackend(Backend):
    """NumPy arrays, with FFTs and kernels parallelized over threads."""

    name = "cpu"
    xp = np
    batches_chains = False
    chunk_pixels = 2**15  # fits in the CPU cache
    max_tape_bytes = 3 * 2**28

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return allocate_aligned(shape, dtype)

    def count_devices(self) -> int:
        return thread_count()

    def asarray(self, values: ArrayLike | Array, dtype: DTypeLike | None = None) -> Array:
        return np.asarray(values, dtype, order="C")

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def standard_normal(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        # Drawn in float64, so that a seed gives the same realization at either precision.
        return rng.standard_normal(shape).astype(dtype, copy=False)

    def create_scratch(self, dtype: DTypeLike) -> PooledScratch:
        return PooledScratch(dtype)

    def launch_kernel(self, function: kernel, first_array: Array, *arguments: object) -> None:
        compiled = function.cpu_function
        row_count = len(first_array)
        threads = choose_thread_count(first_array.size)
        if threads == 1:  # on small grids, parallel_for would cost as much as the kernel
            compiled((0, row_count), first_array, *arguments)
        else:
            parallel_for(lambda *span: compiled(span, first_array, *arguments), row_count, threads)

    def rfft2(self, pixels: Array) -> Array:
        *leading_shape, ny, nx = pixels.shape
        modes = allocate_aligned((*leading_shape, ny, nx // 2 + 1), np.result_type(pixels.dtype, 1j))
        self._transform_planes(pixels, modes, is_forward=True)
        return modes

    def irfft2(self, modes: Array, shape: tuple[int, int]) -> Array:
        modes = np.ascontiguousarray(modes)
        pixels = allocate_aligned((*modes.shape[:-2], *shape), modes.real.dtype)
        self._transform_planes(pixels, modes, is_forward=False)
        return pixels

    def _transform_planes(self, pixels: Array, modes: Array, is_forward: bool) -> None:
        record_operation("fft")
        shape = pixels.shape[-2:]
        pixels = pixels.reshape(-1, *shape)
        modes = modes.reshape(-1, *modes.shape[-2:])
        chunks = list(self.iter_chunks(len(pixels), shape))

        def transform_chunks(start: int, stop: int) -> None:
            for chunk in chunks[start:stop]:
                transform = get_cached_plan(PlaneTransform, chunk.stop - chunk.start, shape, pixels.dtype)
                if is_forward:
                    transform.execute_forward(pixels[chunk], modes[chunk])
                else:
                    transform.execute_backward(modes[chunk], pixels[chunk])

        # Each thread transforms complete planes. FFTW's internal threads would round differently for each
        # thread count, and they stall for milliseconds when the cores are busy.
        parallel_for(transform_chunks, len(chunks), choose_thread_count(2 * pixels.size))

    def plan_derivative(self, shape: tuple[int, int, int, int], dtype: np.dtype) -> DerivativePlan:
        return get_cached_plan(SpectralDerivative, shape, dtype)

    def dot(self, left: Array, right: Array, column_weights: Array) -> Array:
        if left.shape != right.shape:
            left, right = (np.array(operand, order="C") for operand in np.broadcast_arrays(left, right))
        *batch_shape, component_count, ny, _ = left.shape
        # The views are always read-only, or numba would compile once for each combination of flags.
        left_rows = freeze_array(as_real_view(left).reshape(-1, len(column_weights)))
        right_rows = freeze_array(as_real_view(right).reshape(-1, len(column_weights)))
        row_sums = np.empty(len(left_rows))
        self.launch_kernel(_compute_row_dots, left_rows, right_rows, column_weights, row_sums)
        return row_sums.reshape(*batch_shape, component_count * ny).sum(axis=-1)
