"""The interface of a device, and the guard against transfers between host and device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fieldlens.backends.counting import record_operation
from fieldlens.backends.kernels import kernel
from fieldlens.backends.memory import Array, Scratch
from fieldlens.errors import TransferError

type ArrayFunction = Callable[[list[Array]], list[Array]]
# Called with (source_x, target_x, source_y, target_y).
type DerivativePlan = Callable[[Array, Array, Array, Array], None]

_are_transfers_forbidden = ContextVar("are_transfers_forbidden", default=False)


@contextmanager
def forbid_transfers() -> Iterator[None]:
    """Forbid copies between the host and a GPU for the duration of a ``with`` block.

    Use it to verify that an inner loop stays on the device. It has no effect on the CPU backend.

    Raises:
        TransferError: From any fieldlens call in the block that would copy an array to or from a GPU.
    """
    token = _are_transfers_forbidden.set(True)
    try:
        yield
    finally:
        _are_transfers_forbidden.reset(token)


def record_transfer(description: str) -> None:
    """Count one transfer, or raise ``TransferError`` inside ``forbid_transfers``."""
    if _are_transfers_forbidden.get():
        raise TransferError(f"{description} inside forbid_transfers()")
    record_operation("transfer")


class AnyArray(ABC):  # noqa: B024 (a virtual base class for dispatch; each backend registers its array type)
    """An array on any device."""


class Backend(ABC):
    """The operations that differ between devices.

    Attributes:
        name: ``"cpu"`` or ``"cuda"``.
        xp: The array module: NumPy or CuPy.
        batches_chains: Whether MCMC chains run faster as one batch than sequentially.
        chunk_pixels: The approximate number of pixels in each chunk of a batch.
        max_tape_bytes: The memory for the stored series terms of a flow. Above it, a gradient
            recomputes the terms.
    """

    name: str
    xp: Any
    batches_chains: bool
    chunk_pixels: int
    max_tape_bytes: int

    def iter_chunks(self, plane_count: int, shape: tuple[int, int]) -> Iterator[slice]:
        """Yield slices that split a stack of planes of ``shape`` into chunks of about ``chunk_pixels``."""
        chunk_size = max(1, self.chunk_pixels // (shape[0] * shape[1]))
        starts = range(0, plane_count, chunk_size)
        return (slice(start, min(start + chunk_size, plane_count)) for start in starts)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocate an uninitialized array, aligned so that an FFT can read it without a copy."""
        return self.xp.empty(shape, dtype)

    def optimize_repeated_calls(self, function: ArrayFunction) -> ArrayFunction:
        """Return an equivalent of ``function`` for many calls from one thread with fixed array shapes."""
        return function

    @abstractmethod
    def count_devices(self) -> int:
        """Return the number of CPU cores or GPUs that this process may use."""

    @abstractmethod
    def asarray(self, values: ArrayLike | Array, dtype: DTypeLike | None = None) -> Array:
        """Return ``values`` as a contiguous array on this device. It is copied only if necessary."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """Return ``array`` as a NumPy array."""

    @abstractmethod
    def standard_normal(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Draw normal deviates that depend only on the state of ``rng``, which is what checkpoints store."""

    @abstractmethod
    def create_scratch(self, dtype: DTypeLike) -> Scratch:
        """Create an allocator of temporary arrays, which are valid while the allocator is referenced."""

    @abstractmethod
    def launch_kernel(self, function: kernel, first_array: Array, *arguments: object) -> None:
        """Run a kernel over the rows of ``first_array``."""

    @abstractmethod
    def rfft2(self, pixels: Array) -> Array:
        """Transform the last two axes, as ``numpy.fft.rfft2`` does."""

    @abstractmethod
    def irfft2(self, modes: Array, shape: tuple[int, int]) -> Array:
        """Transform the last two axes to maps of ``shape``, as ``numpy.fft.irfft2`` does."""

    @abstractmethod
    def plan_derivative(self, shape: tuple[int, int, int, int], dtype: np.dtype) -> DerivativePlan:
        """Return a function that writes spectral derivatives along x and y, in units of one pixel.

        Its arguments are real scratch arrays with the memory layout ``shape``, which is
        ``(batch_size, ny, plane_count, nx)``.
        """

    @abstractmethod
    def dot(self, left: Array, right: Array, column_weights: Array) -> Array:
        """Sum ``Re(conj(left) * right) * column_weights`` over the last three axes, in float64.

        ``column_weights`` has one entry per real number in a row, so two per complex column.
        """


def compute_derivative_wavenumbers(length: int) -> np.ndarray:
    """Return wavenumbers in radians per pixel, divided by ``length`` so that neither FFT needs scaling."""
    wavenumbers = 2 * np.pi * np.fft.fftfreq(length) / length
    if length % 2 == 0:
        wavenumbers[length // 2] = 0  # a zero Nyquist mode keeps the derivative real and antisymmetric
    return wavenumbers
