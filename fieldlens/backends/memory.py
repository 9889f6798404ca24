"""Aligned arrays, and a pool of scratch arrays that avoids page faults in inner loops."""

import math
import os
import threading
from collections import OrderedDict
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from fieldlens.backends.limits import read_cgroup_memory_limit

# A NumPy or CuPy array. The two libraries have no common static type.
type Array = Any

ALIGNMENT = 64  # bytes in a cache line
_POOL_HEADROOM_BYTES = 128 * 2**20


def read_machine_memory_limit() -> int:
    """Return the bytes of physical memory, or the limit of this process's cgroup if that is lower."""
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), read_cgroup_memory_limit()))


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Allocate an uninitialized array that starts on a cache line, as FFTW's SIMD code requires."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % ALIGNMENT
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def is_aligned(array: Array) -> bool:
    """Return whether ``array`` is contiguous and starts on a cache line."""
    return array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0


def freeze_array(array: Array) -> Array:
    """Make a NumPy array read-only, in place, and return it. CuPy arrays have no such flag."""
    if isinstance(array, np.ndarray):
        array.setflags(write=False)
    return array


def as_real_view(array: Array) -> Array:
    """View a complex array as interleaved real and imaginary parts. A real array is returned unchanged."""
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array


class Scratch(Protocol):
    """An allocator of temporary arrays of one dtype. They are valid while the allocator is referenced."""

    def empty(self, *shape: int) -> Array: ...

    def zeros(self, *shape: int) -> Array: ...


class _ArrayPool:
    """Idle arrays by shape and dtype.

    The total size is limited to the peak usage plus ``_POOL_HEADROOM_BYTES``. Arrays of the least recently
    used shape and dtype are evicted first.
    """

    def __init__(self) -> None:
        self._idle_arrays: OrderedDict[tuple[tuple[int, ...], np.dtype], list[Array]] = OrderedDict()
        self._idle_bytes = 0
        self._used_bytes = 0
        self._peak_used_bytes = 0
        # Re-entrant, since the garbage collector can release arrays at any time.
        self._lock = threading.RLock()

    def acquire_array(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        byte_count = math.prod(shape) * dtype.itemsize
        with self._lock:
            self._used_bytes += byte_count
            self._peak_used_bytes = max(self._peak_used_bytes, self._used_bytes)
            if matching_arrays := self._idle_arrays.get((shape, dtype)):
                self._idle_bytes -= byte_count
                return matching_arrays.pop()
            self._evict_idle_arrays()
        return allocate_aligned(shape, dtype)

    def _evict_idle_arrays(self) -> None:
        max_bytes = self._peak_used_bytes + _POOL_HEADROOM_BYTES
        while self._idle_bytes and self._idle_bytes + self._used_bytes > max_bytes:
            key, arrays = next(iter(self._idle_arrays.items()))
            if arrays:
                self._idle_bytes -= arrays.pop().nbytes
            else:
                del self._idle_arrays[key]

    def release_arrays(self, arrays: list[Array]) -> None:
        with self._lock:
            for array in arrays:
                key = (array.shape, array.dtype)
                self._idle_arrays.setdefault(key, []).append(array)
                self._idle_arrays.move_to_end(key)
                self._idle_bytes += array.nbytes
                self._used_bytes -= array.nbytes


_pool = _ArrayPool()


class PooledScratch:
    """The CPU's ``Scratch``. Its aligned arrays return to the pool when it is garbage-collected."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._pool = _pool
        self._arrays: list[Array] = []

    def empty(self, *shape: int) -> Array:
        array = self._pool.acquire_array(shape, self._dtype)
        self._arrays.append(array)
        return array

    def zeros(self, *shape: int) -> Array:
        array = self.empty(*shape)
        array.fill(0)
        return array

    def __del__(self) -> None:
        self._pool.release_arrays(self._arrays)
