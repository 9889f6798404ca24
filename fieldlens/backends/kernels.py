"""Kernels: arithmetic that is written once for all devices, in loops that each backend supplies."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

# The range (start, stop) of rows that one kernel call processes.
type Span = tuple[int, int]

# Reassociation lets loops vectorize. The "nnan" flag is omitted because NaN marks an invalid potential.
_NUMBA_OPTIONS: dict[str, object] = {
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
    "error_model": "numpy",
}

DEVICE_FUNCTIONS: list[Callable[..., Any]] = []


def iter_rows(span: Span) -> range:
    """Inside a kernel, iterate over the rows that the current thread processes."""
    return range(span[0], span[1])


def iter_columns(column_count: int) -> range:
    """Inside a kernel, iterate over the columns that the current thread processes in each of its rows."""
    return range(column_count)


def register_device_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function that kernels call. It is inlined on every device."""
    DEVICE_FUNCTIONS.append(function)
    return function


@cache
def _register_with_numba(function: Callable[..., Any]) -> None:
    from numba.extending import register_jitable

    if function in (iter_rows, iter_columns):
        # Inlined by numba itself, so that it sees a plain range. LLVM inlines the other functions.
        register_jitable(inline="always")(function)
    else:
        register_jitable(forceinline=True, **_NUMBA_OPTIONS)(function)


def compile_with_cache(
    jit: Callable[..., Any], function: Callable[..., None], **options: object
) -> Callable[..., None]:
    """Apply the numba decorator ``jit`` to ``function``, with a disk cache if one can be written."""
    try:
        return jit(cache=True, **options)(function)
    except RuntimeError:  # no cache directory: a read-only installation, or a function without a source file
        return jit(**options)(function)


class kernel:
    """A decorator that compiles a function with numba on first use, with a disk cache.

    A function that takes a ``Span`` first and loops with ``iter_rows`` and ``iter_columns`` can be passed to
    ``Backend.launch_kernel`` on any device. Its rows, and on a GPU also its columns, are distributed over
    threads. A sum along a row therefore needs a plain ``range``, and such a kernel must not use
    ``iter_columns`` at all.

    Numba compiles a separate version for read-only arrays, so each argument should be either always or
    never read-only.

    Attributes:
        source: The uncompiled Python function.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.source = function

    @cached_property
    def cpu_function(self) -> Callable[..., None]:
        """The function compiled for the CPU. It releases the GIL."""
        import numba

        for function in (iter_rows, iter_columns, *DEVICE_FUNCTIONS):
            _register_with_numba(function)
        return compile_with_cache(numba.njit, self.source, nogil=True, **_NUMBA_OPTIONS)
