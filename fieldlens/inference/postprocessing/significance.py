"""The threshold, probabilities and jackknife errors that every consistency test shares."""

import math

import numpy as np
from numpy.typing import ArrayLike

# A statistic is within tolerance if it is at most this many standard deviations from its expectation.
MAX_DEVIATION_SIGMAS = 3
# The two-sided probability that a normal variable exceeds that limit.
MIN_PROBABILITY = 0.0027


def compute_pte(chi_squared: float, degrees_of_freedom: float, sd: float | None = None) -> float:
    """Return the probability to exceed (PTE) of a chi-squared.

    Args:
        chi_squared: The observed value.
        degrees_of_freedom: Its expectation.
        sd: Its standard deviation, if that is not ``sqrt(2 * degrees_of_freedom)``. The distribution is then
            the scaled chi-squared distribution with these two moments.
    """
    from scipy.special import chdtrc

    scale = 1.0 if sd is None else sd**2 / (2 * degrees_of_freedom)
    return float(chdtrc(degrees_of_freedom / scale, chi_squared / scale))


def compute_jackknife_error(leave_one_out_estimates: ArrayLike) -> np.ndarray:
    """Return the standard error from estimates that each omit one group, stacked along the first axis."""
    estimates = np.asarray(leave_one_out_estimates)
    return estimates.std(axis=0) * math.sqrt(len(estimates) - 1)
