"""The stopping rule of the samplers, for the parameters and for the maps."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fieldlens.inference.postprocessing.diagnostics import split_into_scalars, summarize_draws
from fieldlens.inference.postprocessing.map_statistics import collect_map_series
from fieldlens.model import Posterior

MIN_DRAW_COUNT = 50  # per chain; a shorter chain cannot estimate its autocorrelation
MAX_PARAMETER_R_HAT = 1.05
# The largest R-hat of 25 series falls below this limit at about the length at which one R-hat reaches 1.05.
MAX_MAP_R_HAT = 1.1
# At the default ESS of 200, the Monte Carlo variance of the slowest mode's mean is 2% of its variance.
MAP_ESS_FRACTION = 0.25


class Diagnostics(NamedTuple):
    """The lowest ESS and the highest R-hat of a set of series, and the limits that they must meet."""

    ess: float
    r_hat: float
    min_ess: float
    max_r_hat: float

    @property
    def passed(self) -> bool:
        return self.ess >= self.min_ess and self.r_hat < self.max_r_hat

    def describe_limits(self) -> str:
        return (
            f"ESS {self.ess:.0f} (at least {self.min_ess:.0f} needed), "
            f"R-hat {self.r_hat:.3f} (below {self.max_r_hat} needed)"
        )

    def describe_progress(self) -> str:
        return f"ESS {self.ess:.0f} of {self.min_ess:.0f}, R-hat {self.r_hat:.3f}"

    def compute_ess_shortfall(self) -> float:
        """Return the factor by which the chains must grow to reach ``min_ess``."""
        return self.min_ess / max(self.ess, 1)


def _diagnose_series(series: Mapping[str, np.ndarray], min_ess: float, max_r_hat: float) -> Diagnostics:
    estimates = [summarize_draws(draws) for draws in series.values()]
    ess = np.min([estimate.ess for estimate in estimates], initial=math.inf)
    r_hat = np.max([estimate.r_hat for estimate in estimates], initial=0.0)
    return Diagnostics(float(ess), float(r_hat), min_ess, max_r_hat)


def diagnose_maps(series: Mapping[str, np.ndarray], target_ess: int) -> Diagnostics:
    """Diagnose the result of ``collect_map_series``. An empty mapping passes."""
    return _diagnose_series(series, MAP_ESS_FRACTION * target_ess, MAX_MAP_R_HAT)


def diagnose_chains(
    parameters: Mapping[str, np.ndarray],
    statistics: Mapping[str, np.ndarray],
    posterior: Posterior,
    target_ess: int,
) -> dict[str, Diagnostics]:
    """Diagnose draws of shape (chains, draws, ...): ``"parameters"`` and, if any are monitored, ``"maps"``.

    In a model without free parameters, ``"parameters"`` refers to the power of each field.
    """
    powers = {name: draws for name, draws in statistics.items() if name.startswith("power_")}
    parameter_series = split_into_scalars(parameters or powers)
    diagnostics = {"parameters": _diagnose_series(parameter_series, target_ess, MAX_PARAMETER_R_HAT)}
    if map_series := collect_map_series(statistics, posterior):
        diagnostics["maps"] = diagnose_maps(map_series, target_ess)
    return diagnostics


def describe_nonconvergence(diagnostics: Mapping[str, Diagnostics], draw_count: int) -> str:
    """Return why chains of ``draw_count`` draws have not converged, or an empty string if they have."""
    if draw_count < MIN_DRAW_COUNT:
        return f"the diagnostics need at least {MIN_DRAW_COUNT} draws per chain; got {draw_count}"
    failures = {name: result for name, result in diagnostics.items() if not result.passed}
    return "; ".join(f"the {name} have {result.describe_limits()}" for name, result in failures.items())
