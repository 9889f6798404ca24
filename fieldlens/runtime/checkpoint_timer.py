"""Schedules checkpoints so that saving takes a small fraction of a run's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

MIN_INTERVAL_SECONDS = 10.0
MAX_TIME_FRACTION = 0.01


class CheckpointTimer:
    """The first checkpoint is due immediately if ``is_initially_due``, or else after the minimum interval."""

    def __init__(self, *, is_initially_due: bool) -> None:
        self._deadline = 0.0 if is_initially_due else time.monotonic() + MIN_INTERVAL_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self._deadline

    @contextmanager
    def measure_save(self) -> Iterator[None]:
        """Time a block that writes a checkpoint. Its duration sets the interval until the next checkpoint."""
        start_time = time.monotonic()
        yield
        end_time = time.monotonic()
        self._deadline = end_time + max(MIN_INTERVAL_SECONDS, (end_time - start_time) / MAX_TIME_FRACTION)
