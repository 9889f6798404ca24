"""The formatting of estimates for the terminal and the report."""

import math
from collections.abc import Mapping
from typing import Any

from fieldlens.inference.postprocessing.chain_statistics import ValueWithError
from fieldlens.pipeline.reporting.fit_statistics import UPPER_LIMIT_CONFIDENCE

_MIN_PRINTED_PTE = 1e-4


def format_with_error(value: float, error: float | None) -> str:
    """Format a value with its Monte Carlo error in the last digits, as in ``0.949(8)``."""
    return str(ValueWithError(value, math.inf if error is None else error))


def format_pte(pte: float) -> str:
    """Format a probability to exceed, as in ``PTE 0.27``. Extreme values are printed as bounds."""
    if pte < _MIN_PRINTED_PTE:
        return f"PTE < {_MIN_PRINTED_PTE:g}"
    if pte > 1 - _MIN_PRINTED_PTE:
        return f"PTE > {1 - _MIN_PRINTED_PTE:g}"
    decimal_count = 2 if 0.01 <= pte <= 0.99 else 4
    return f"PTE {pte:.{decimal_count}f}"


def format_parameter_estimate(name: str, estimate: Mapping[str, Any]) -> str:
    """Format one entry of a summary's ``parameters`` as its mean and standard deviation."""
    mean = format_with_error(estimate["mean"], estimate.get("mean_error"))
    sd = format_with_error(estimate["sd"], estimate.get("sd_error"))
    return f"{name} = {mean} +- {sd}"


def format_upper_limits(summary: Mapping[str, Any]) -> list[str]:
    """Return one line for each of a summary's ``upper_limits``."""
    limits = summary.get("upper_limits", {})
    return [f"{name} < {limit:.2g} at {UPPER_LIMIT_CONFIDENCE:.0%}" for name, limit in limits.items()]
