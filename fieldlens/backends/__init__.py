"""Arrays, planned FFTs, compiled kernels and random numbers. Only this layer depends on the device."""

from functools import cache

from fieldlens.argument_checks import require_choice
from fieldlens.backends.base import AnyArray, Backend, forbid_transfers
from fieldlens.backends.counting import count_operations, record_operation
from fieldlens.backends.cpu import CpuBackend
from fieldlens.backends.cuda import CudaBackend
from fieldlens.backends.fft import find_fast_fft_length
from fieldlens.backends.kernels import Span, iter_columns, iter_rows, kernel, register_device_function
from fieldlens.backends.memory import Array, Scratch, as_real_view, freeze_array
from fieldlens.backends.threads import count_available_cores, set_threads, thread_count, using_threads
from fieldlens.backends.wisdom import NO_PLANS, FftPlans, export_plans, use_plans

BACKENDS: dict[str, type[CpuBackend | CudaBackend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


@cache
def _initialize_backend(name: str) -> Backend:
    return BACKENDS[name]()


def get_backend(name: str) -> Backend:
    """Return the process-wide instance of the backend ``name``.

    Raises:
        InputError: If ``name`` is unknown or its device is unavailable. There is no fallback to the CPU.
    """
    require_choice("backend", name, BACKENDS)
    return _initialize_backend(name)


__all__ = [
    "BACKENDS",
    "NO_PLANS",
    "AnyArray",
    "Array",
    "Backend",
    "FftPlans",
    "Scratch",
    "Span",
    "as_real_view",
    "count_available_cores",
    "count_operations",
    "export_plans",
    "find_fast_fft_length",
    "forbid_transfers",
    "freeze_array",
    "get_backend",
    "iter_columns",
    "iter_rows",
    "kernel",
    "record_operation",
    "register_device_function",
    "set_threads",
    "thread_count",
    "use_plans",
    "using_threads",
]
