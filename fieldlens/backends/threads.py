"""The thread count, and parallel loops on a thread pool."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import pairwise

from fieldlens.backends.limits import read_cgroup_core_limit
from fieldlens.errors import InputError

# Waking a thread costs about as much as one pass over this many array elements.
_WORK_PER_THREAD = 150_000

_global_thread_count: int | None = None
_scoped_thread_count: ContextVar[int | None] = ContextVar("scoped_thread_count", default=None)


def count_available_cores() -> int:
    """Return the cores allowed by this process's CPU affinity, cgroup quota and ``OMP_NUM_THREADS``."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    core_count = int(min(core_count, read_cgroup_core_limit()))
    omp_setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if omp_setting.isdigit() and int(omp_setting) > 0:
        return min(core_count, int(omp_setting))
    return core_count


def thread_count() -> int:
    """Return the maximum number of CPU threads that FFTs and kernels use.

    Returns:
        The count of the innermost ``using_threads`` block, or else from ``set_threads``. The default is
        the number of cores that the CPU affinity, the cgroup quota and ``OMP_NUM_THREADS`` allow.
    """
    return _scoped_thread_count.get() or _global_thread_count or count_available_cores()


def _validate_thread_count(count: int | None) -> int | None:
    if count is not None and not (hasattr(count, "__index__") and count >= 1):
        raise InputError(f"the thread count must be an integer of at least 1; got {count!r}")
    return count


def set_threads(count: int | None) -> None:
    """Set the maximum number of CPU threads for FFTs and kernels in this process.

    Args:
        count: The number of threads, or None for the default of ``thread_count``.

    Raises:
        InputError: If ``count`` is neither None nor a positive integer.
    """
    global _global_thread_count
    _global_thread_count = _validate_thread_count(count)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Override the maximum number of CPU threads for the duration of a ``with`` block.

    Args:
        count: The number of threads. It takes precedence over ``set_threads``.

    Raises:
        InputError: If ``count`` is not a positive integer.
    """
    token = _scoped_thread_count.set(_validate_thread_count(count))
    try:
        yield
    finally:
        _scoped_thread_count.reset(token)


def choose_thread_count(element_count: int) -> int:
    """Return the number of threads that speed up one pass over ``element_count`` array elements."""
    if element_count < 2 * _WORK_PER_THREAD:
        return 1
    return min(thread_count(), element_count // _WORK_PER_THREAD)


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fieldlens")


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def parallel_for(task: Callable[[int, int], None], count: int, threads: int) -> None:
    """Split ``range(count)`` into one interval per thread, and call ``task(start, stop)`` for each."""
    threads = min(threads, count)
    if threads <= 1:
        task(0, count)
        return
    edges = [count * index // threads for index in range(threads + 1)]
    # The copied context passes the active FFT plans to the other threads.
    futures = [
        _get_thread_pool().submit(copy_context().run, task, start, stop)
        for start, stop in pairwise(edges[1:])
    ]
    try:
        task(0, edges[1])
    finally:
        wait(futures)
    for future in futures:
        future.result()
