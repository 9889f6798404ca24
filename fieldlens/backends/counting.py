"""Counters of expensive operations, which measure work without timing it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_active_counters: ContextVar[tuple[Counter[str], ...]] = ContextVar("active_counters", default=())


@contextmanager
def count_operations() -> Iterator[Counter[str]]:
    """Count the expensive operations in a ``with`` block. Blocks can be nested.

    Yields:
        A ``collections.Counter`` that is updated during the block. Its keys are ``"fft"`` (2-D transforms
        of a field, regardless of its components and batch size), ``"flow"`` (lensing operations in any
        direction), ``"term"`` (series terms within those flows) and ``"transfer"`` (copies to or from a GPU).

    Example:
        >>> with fl.count_operations() as counts:
        ...     modes = qu_map.to(fl.EBFourier)
        >>> counts["fft"]
        1
    """
    counter: Counter[str] = Counter()
    token = _active_counters.set((*_active_counters.get(), counter))
    try:
        yield counter
    finally:
        _active_counters.reset(token)


def record_operation(operation: str, count: int = 1) -> None:
    """Add ``count`` to the entry ``operation`` of every enclosing ``count_operations`` block."""
    for counter in _active_counters.get():
        counter[operation] += count
