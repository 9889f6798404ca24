"""Planned, unnormalized FFTs on the CPU: by FFTW, or by SciPy where pyFFTW is not installed."""

import math
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Protocol

import numpy as np

from fieldlens.backends import wisdom
from fieldlens.backends.memory import Array, allocate_aligned, as_real_view, is_aligned

# FFTW is fastest at lengths that are one of these times a power of two.
_FAST_ODD_FACTORS = (1, 3, 5, 7, 9)
_PLAN_CACHE_SIZE = 32

_thread_state = threading.local()


def find_fast_fft_length(min_length: int) -> int:
    """Return the smallest even length of at least ``min_length`` that FFTW transforms quickly."""
    return min(
        factor * 2 ** max(1, math.ceil(math.log2(min_length / factor))) for factor in _FAST_ODD_FACTORS
    )


class FftPlan(Protocol):
    """The subset of the interface of ``pyfftw.FFTW`` that this package uses."""

    def update_arrays(self, source: Array, target: Array, /) -> None: ...

    def execute(self) -> None: ...


class _ScipyPlan:
    """An ``FftPlan`` that calls ``scipy.fft``."""

    def __init__(self, source: Array, target: Array, axes: tuple[int, ...], is_forward: bool) -> None:
        import scipy.fft

        self.update_arrays(source, target)
        if is_forward:
            transform = scipy.fft.fftn if source.dtype.kind == "c" else scipy.fft.rfftn
            self._transform = partial(transform, axes=axes)
        else:
            transform = scipy.fft.ifftn if target.dtype.kind == "c" else scipy.fft.irfftn
            lengths = [target.shape[axis] for axis in axes]
            self._transform = partial(transform, axes=axes, s=lengths, norm="forward")

    def update_arrays(self, source: Array, target: Array) -> None:
        self._source = source
        self._target = target

    def execute(self) -> None:
        self._target[...] = self._transform(self._source)


def create_plan(source: Array, target: Array, axes: tuple[int, ...], is_forward: bool) -> FftPlan:
    """Plan a transform from ``source`` to ``target``. Planning overwrites both arrays."""
    if wisdom.import_pyfftw() is None or wisdom.active_plans.get() == wisdom.NO_PLANS:
        return _ScipyPlan(source, target, axes, is_forward)
    direction = "FFTW_FORWARD" if is_forward else "FFTW_BACKWARD"
    return wisdom.create_fftw_plan(source, target, axes, direction)


def _build_plan[Plan](cache_key: Hashable, plan_class: Callable[..., Plan], *arguments: Hashable) -> Plan:
    return plan_class(*arguments)


def get_cached_plan[Plan](plan_class: Callable[..., Plan], *arguments: Hashable) -> Plan:
    """Return ``plan_class(*arguments)``, cached per set of active plans, and per thread as it has buffers."""
    if not hasattr(_thread_state, "get_plan"):
        _thread_state.get_plan = lru_cache(maxsize=_PLAN_CACHE_SIZE)(_build_plan)
    return _thread_state.get_plan(wisdom.active_plans.get(), plan_class, *arguments)


class PlaneTransform:
    """Real 2-D transforms of a stack of planes, in the convention of ``numpy.fft.rfft2``.

    A plan runs directly on any array with the layout and alignment of its buffers. Other arrays are copied.
    """

    def __init__(self, plane_count: int, shape: tuple[int, int], dtype: np.dtype) -> None:
        ny, nx = shape
        self._pixel_buffer = allocate_aligned((plane_count, ny, nx), dtype)
        self._mode_buffer = allocate_aligned((plane_count, ny, nx // 2 + 1), np.result_type(dtype, 1j))
        self._forward_plan = create_plan(self._pixel_buffer, self._mode_buffer, (1, 2), is_forward=True)
        self._backward_plan = create_plan(self._mode_buffer, self._pixel_buffer, (1, 2), is_forward=False)
        self._normalization = 1 / (ny * nx)

    def execute_forward(self, pixels: Array, modes: Array) -> None:
        """Write the transform of ``pixels`` to ``modes``."""
        source = pixels if is_aligned(pixels) else self._pixel_buffer
        target = modes if is_aligned(modes) else self._mode_buffer
        if source is not pixels:
            source[...] = pixels
        self._forward_plan.update_arrays(source, target)
        self._forward_plan.execute()
        if target is not modes:
            modes[...] = target

    def execute_backward(self, modes: Array, pixels: Array) -> None:
        """Write the normalized inverse transform of ``modes`` to ``pixels``."""
        target = pixels if is_aligned(pixels) else self._pixel_buffer
        # The complex-to-real transform overwrites its input, so it always runs on a copy.
        np.multiply(as_real_view(modes), self._normalization, out=as_real_view(self._mode_buffer))
        self._backward_plan.update_arrays(self._mode_buffer, target)
        self._backward_plan.execute()
        if target is not pixels:
            pixels[...] = target
