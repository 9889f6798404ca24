"""Compilation of kernels for CUDA, with loops that distribute rows and columns over GPU threads."""

from collections.abc import Callable
from functools import cache, lru_cache
from types import FunctionType, ModuleType
from typing import Any

from fieldlens.backends.kernels import DEVICE_FUNCTIONS, Span, compile_with_cache, kernel
from fieldlens.backends.memory import Array
from fieldlens.errors import InputError

THREADS_PER_BLOCK = 128
THREADS_PER_ROW = 32
MIN_BLOCK_COUNT = 128  # numba warns about smaller launches; blocks without a row do nothing

cuda: Any = None  # numba.cuda, which its compiler must find among the globals of the two loops below


def _iter_thread_rows(span: Span) -> range:
    first_row = span[0] + cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y
    return range(first_row, span[1], cuda.gridDim.x * cuda.blockDim.y)


def _iter_thread_columns(column_count: int) -> range:
    return range(cuda.threadIdx.x, column_count, cuda.blockDim.x)


def _import_numba_cuda() -> ModuleType:
    global cuda
    from numba import cuda

    return cuda


def require_compiler() -> None:
    """Raise ``InputError`` unless numba can compile for the current GPU."""
    if not _import_numba_cuda().is_available():
        raise InputError(
            "numba cannot compile for this GPU: install fieldlens[cuda13] or [cuda12], to match its driver"
        )


def build_cuda_function(function: kernel) -> Callable[..., None]:
    """Copy the kernel's Python function, with its loops and device functions bound to CUDA versions."""
    source = function.source
    callees: dict[str, Callable[..., Any]] = {
        "iter_rows": _iter_thread_rows,
        "iter_columns": _iter_thread_columns,
    }
    for name, value in source.__globals__.items():
        if any(value is device_function for device_function in DEVICE_FUNCTIONS):
            callees[name] = value
    cuda_callees = {name: _import_numba_cuda().jit(device=True)(callee) for name, callee in callees.items()}
    cuda_function = FunctionType(source.__code__, source.__globals__ | cuda_callees, source.__name__)
    cuda_function.__qualname__ += "_cuda"  # separates its disk cache from the CPU function's
    return cuda_function


@cache
def _compile_kernel(function: kernel) -> Any:
    return compile_with_cache(_import_numba_cuda().jit, build_cuda_function(function))


@lru_cache(maxsize=256)
def _configure_launch(function: kernel, row_count: int, stream: int) -> Callable[..., None]:
    # A kernel without iter_columns loops over a complete row, so each row gets one thread.
    threads_per_row = THREADS_PER_ROW if "iter_columns" in function.source.__code__.co_names else 1
    rows_per_block = THREADS_PER_BLOCK // threads_per_row
    block_count = max(MIN_BLOCK_COUNT, -(-row_count // rows_per_block))
    compiled = _compile_kernel(function)
    numba_stream = cuda.external_stream(stream) if stream else 0
    return compiled[block_count, (threads_per_row, rows_per_block), numba_stream]


@lru_cache(maxsize=4096)
def _get_numba_view(address: int, shape: tuple[int, ...], strides: tuple[int, ...], typestr: str) -> Array:
    """Return a numba device array that owns no memory and synchronizes with no stream.

    It is cached because creating one takes longer than most kernels run.
    """
    interface = {
        "data": (address, False),
        "shape": shape,
        "strides": strides,
        "typestr": typestr,
        "version": 3,
    }
    return cuda.from_cuda_array_interface(interface, sync=False)


def _to_numba_argument(argument: Any) -> object:
    if hasattr(type(argument), "__cuda_array_interface__"):
        return _get_numba_view(argument.data.ptr, argument.shape, argument.strides, argument.dtype.str)
    return argument


def launch_kernel(function: kernel, first_array: Array, *arguments: object, stream: int = 0) -> None:
    """Run a kernel over the rows of ``first_array``, on the CUDA stream with the handle ``stream``."""
    row_count = len(first_array)
    launcher = _configure_launch(function, row_count, stream)
    launcher((0, row_count), *map(_to_numba_argument, (first_array, *arguments)))
