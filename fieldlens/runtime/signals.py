"""Signal handling. A scheduler's SIGTERM raises an exception as SIGINT does, so a run can save its state."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Terminated(KeyboardInterrupt):
    """The process received SIGTERM."""


@contextmanager
def _handle_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
        previous_handlers = {
            signal_number: signal.signal(signal_number, handler) for signal_number in STOP_SIGNALS
        }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


@contextmanager
def handle_interrupts() -> Iterator[Callable[[], None]]:
    """Raise on the first SIGINT or SIGTERM, and ignore later ones so that the block can save its state.

    Yields:
        A function that raises the first signal's exception again. A loop should call it, because Python
        discards an exception that is raised inside a finalizer.
    """
    exception_types: list[type[KeyboardInterrupt]] = []

    def raise_if_interrupted() -> None:
        if exception_types:
            raise exception_types[0]

    def handle_signal(signal_number: int, frame: object) -> None:
        exception_types.append(Terminated if signal_number == signal.SIGTERM else KeyboardInterrupt)
        if len(exception_types) == 1:
            raise_if_interrupted()

    with _handle_stop_signals(handle_signal):
        yield raise_if_interrupted


@contextmanager
def defer_stop_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM to the end of the block.

    Processes that start in the block inherit the signal mask, so Ctrl-C cannot interrupt their imports.
    """
    pending_signals: list[int] = []
    # The mask covers this thread only. A signal delivered to another, such as BLAS's, still runs the handler.
    with _handle_stop_signals(lambda signal_number, _: pending_signals.append(signal_number)):
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    if pending_signals:
        signal.raise_signal(pending_signals[0])


def ignore_stop_signals() -> None:
    """Ignore SIGINT and SIGTERM in a worker. The parent receives them too, and saves before it stops it."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
