"""Progress bars for terminals, notebooks and log files."""

import sys
import threading
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

_INTERACTIVE_REFRESH_SECONDS = 0.2
_LOG_REFRESH_SECONDS = 30.0  # a log file stores every refresh


@cache
def _get_progress_bar_class() -> "type[tqdm]":
    from tqdm import tqdm

    class ProgressBar(tqdm):
        """Uses a thread lock. tqdm's default lock is a system semaphore, which a killed job would leak."""

    ProgressBar.set_lock(threading.RLock())
    return ProgressBar


def create_progress_bar(description: str, total: int | None, show_progress: bool, initial: int = 0) -> "tqdm":
    """Create a tqdm bar on stderr that counts from ``initial``. It is hidden unless ``show_progress``."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return _get_progress_bar_class()(
        desc=description,
        total=total,
        disable=not show_progress,
        initial=initial,
        unit="step",
        mininterval=_INTERACTIVE_REFRESH_SECONDS if is_interactive else _LOG_REFRESH_SECONDS,
        smoothing=0.05,
    )
