"""The statistics that decide whether an analysis recovers the true parameters of many simulations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fieldlens.inference.postprocessing.coverage import Calibration
from fieldlens.inference.postprocessing.significance import MAX_DEVIATION_SIGMAS

# A chain with a lower ESS does not determine a pull.
MIN_ESS = 5


def compute_mean_pull_pte(mean_pull: float, simulation_count: int) -> float:
    """Return the probability that the mean of ``simulation_count`` unit normals exceeds ``mean_pull``."""
    return math.erfc(mean_pull * math.sqrt(simulation_count / 2)) / 2


@dataclass(frozen=True)
class ValidationStatistics:
    """The tests of bias, coverage and goodness of fit over a set of simulations.

    Attributes:
        coverage_tests: The comparison of the posteriors with the true values, by parameter name.
        chi_squared_pulls: For each simulation, chi-squared minus its expectation, in standard deviations.
    """

    coverage_tests: Mapping[str, Calibration]
    chi_squared_pulls: Sequence[float]

    @property
    def simulation_count(self) -> int:
        """The number of simulations."""
        return len(self.chi_squared_pulls)

    @property
    def short_chain_count(self) -> int:
        """The number of simulations in which a parameter has an ESS below ``MIN_ESS``."""
        min_ess = np.min([test.ess for test in self.coverage_tests.values()], axis=0)
        return int(np.sum(min_ess < MIN_ESS))

    @property
    def mean_chi_squared_pull(self) -> float:
        """The mean of ``chi_squared_pulls``."""
        return float(np.mean(self.chi_squared_pulls))

    @property
    def is_chi_squared_within_tolerance(self) -> bool:
        """Whether ``mean_chi_squared_pull`` is within ``MAX_DEVIATION_SIGMAS`` standard errors of zero."""
        return abs(self.mean_chi_squared_pull) * math.sqrt(self.simulation_count) <= MAX_DEVIATION_SIGMAS

    @property
    def passed(self) -> bool:
        """Whether every chain is long enough and every test passes."""
        return (
            self.short_chain_count == 0
            and self.is_chi_squared_within_tolerance
            and all(test.is_unbiased and test.has_expected_scatter for test in self.coverage_tests.values())
        )
