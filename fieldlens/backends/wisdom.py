"""FFTW's wisdom (its measured plans), which is cached on disk and passed to workers.

Measurement selects different algorithms from run to run, and they round differently. Reusing the first
selection makes seeded runs bitwise reproducible, and saves the measurement time.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from fieldlens.backends.memory import Array

if TYPE_CHECKING:
    from pyfftw import FFTW

# Wisdom as text, with one entry for each of _PRECISIONS.
type FftPlans = tuple[str, ...]

# Selects SciPy's transforms, which round identically in every process.
NO_PLANS: FftPlans = ()

_PRECISIONS = ("float64", "float32")
_PLANNING_TIMEOUT_SECONDS = 2.0
_TIMEOUT_RECORD = "(TIMEOUT "

_planner_lock = threading.Lock()
active_plans: ContextVar[FftPlans | None] = ContextVar("active_plans", default=None)


@cache
def import_pyfftw() -> ModuleType | None:
    """Return the pyFFTW module, or None if it is not installed."""
    try:
        import pyfftw
    except ImportError:
        return None
    return pyfftw


def export_plans() -> FftPlans:
    """Return the wisdom of this process, or ``NO_PLANS`` without pyFFTW."""
    pyfftw = import_pyfftw()
    if pyfftw is None:
        return NO_PLANS
    return tuple(text.decode() for text in pyfftw.export_wisdom()[: len(_PRECISIONS)])


def import_plans(plans: Sequence[str]) -> None:
    """Add a result of ``export_plans`` to the wisdom. FFTW ignores text that is corrupt or incompatible."""
    pyfftw = import_pyfftw()
    if pyfftw is not None and plans:
        pyfftw.import_wisdom((*(text.encode() for text in plans), b""))


@contextlib.contextmanager
def use_plans(plans: FftPlans | None) -> Iterator[None]:
    """In this block, ``plans`` take precedence over the wisdom of this process. None overrides nothing."""
    token = active_plans.set(plans)
    try:
        yield
    finally:
        active_plans.reset(token)


def _get_cache_paths() -> list[Path]:
    from platformdirs import user_cache_path

    return [user_cache_path("fieldlens") / f"fftw-{precision}.wisdom" for precision in _PRECISIONS]


def _remove_timeouts(wisdom: str) -> str:
    """Drop the records of timed-out measurements, with which FFTW would never measure those shapes again."""
    return "".join(line for line in wisdom.splitlines(keepends=True) if _TIMEOUT_RECORD not in line)


def _load_cache() -> None:
    with contextlib.suppress(OSError):  # the cache only saves time, so it may be absent
        import_plans([_remove_timeouts(path.read_text(errors="replace")) for path in _get_cache_paths()])


def _save_cache() -> None:
    with contextlib.suppress(OSError):  # the cache only saves time, so it may be read-only
        for path, text in zip(_get_cache_paths(), export_plans(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(f".{os.getpid()}")
            temporary_path.write_text(_remove_timeouts(text))
            temporary_path.replace(path)


def create_fftw_plan(source: Array, target: Array, axes: tuple[int, ...], direction: str) -> "FFTW":
    """Create a pyFFTW plan from existing wisdom, or else measure one and save it to the cache.

    If measurement times out, FFTW estimates a plan. This process and its workers use that plan, but later
    processes measure again.
    """
    import pyfftw

    construct_plan = partial(pyfftw.FFTW, source, target, axes=axes, direction=direction)

    def find_plan_in_wisdom() -> "FFTW | None":
        with contextlib.suppress(RuntimeError):
            return construct_plan(flags=("FFTW_MEASURE", "FFTW_WISDOM_ONLY"))
        return None

    def measure_plan() -> "FFTW":
        return construct_plan(flags=("FFTW_MEASURE",), planning_timelimit=_PLANNING_TIMEOUT_SECONDS)

    with _planner_lock:
        if overriding_plans := active_plans.get():
            process_plans = export_plans()
            pyfftw.forget_wisdom()
            import_plans(overriding_plans)
            # A run keeps its estimated plan even if a measured one exists: FFTW skips the measurement when
            # it finds the timeout record.
            has_timeouts = any(_TIMEOUT_RECORD in text for text in overriding_plans)
            plan = measure_plan() if has_timeouts else None
            import_plans(process_plans)  # of two plans for one problem, FFTW keeps the first
            if plan:
                return plan
        if plan := find_plan_in_wisdom():
            return plan
        _load_cache()
        if plan := find_plan_in_wisdom():
            return plan
        plan = measure_plan()
        _save_cache()
        return plan
