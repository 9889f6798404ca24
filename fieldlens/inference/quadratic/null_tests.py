"""Null tests of a quadratic estimate: the fit of A_phi, the curl, and the power of the filtered maps."""

import math
from typing import NamedTuple

from fieldlens.inference.postprocessing.significance import MAX_DEVIATION_SIGMAS, compute_pte
from fieldlens.inference.quadratic.result import QuadraticSpectrum

# The two-sided Gaussian tail probability of the threshold, as it is usually quoted: 0.27% for 3 sigma.
MIN_PTE = round(math.erfc(MAX_DEVIATION_SIGMAS / math.sqrt(2)), 4)
# The relative mismatch of power that is accepted in addition to the scatter. RDN0 leaves an error of second
# order in a mismatch. The power of B also increases with lensing, while E power reveals a miscalibration.
_POWER_RATIO_MARGINS = {"T": 0.01, "E": 0.01, "B": 0.2}


class ChiSquaredTest(NamedTuple):
    """A chi-squared with its probability to exceed (PTE), which is within tolerance from ``MIN_PTE`` up."""

    value: float
    degrees_of_freedom: int
    pte: float
    is_within_tolerance: bool


class PowerRatioTest(NamedTuple):
    """The ratio of the filtered maps' power to the simulations' power, with its standard deviation."""

    ratio: float
    sd: float
    is_within_tolerance: bool


class NullTests(NamedTuple):
    """The results of ``run_null_tests``.

    Attributes:
        lensing: The test of the lensing bandpowers against the fitted multiple of the theory.
        curl: The test of the curl bandpowers against zero.
        power_ratios: The test of the ratio against 1, for each of T, E and B in the maps.
    """

    lensing: ChiSquaredTest
    curl: ChiSquaredTest
    power_ratios: dict[str, PowerRatioTest]


def _evaluate_chi_squared(value: float, degrees_of_freedom: int) -> ChiSquaredTest:
    pte = compute_pte(value, degrees_of_freedom) if degrees_of_freedom else 1.0
    return ChiSquaredTest(value, degrees_of_freedom, pte, is_within_tolerance=pte >= MIN_PTE)


def run_null_tests(spectrum: QuadraticSpectrum) -> NullTests:
    """Test a quadratic estimate for consistency with its simulations, at 3 sigma.

    Args:
        spectrum: One result of ``quadratic_spectra``.

    Returns:
        Each statistic, and whether it is within tolerance. A power ratio may differ from 1 by 3 standard
        deviations plus 1% for T and E, or plus 20% for B. With one bin, the lensing test has a PTE of 1.
    """
    bin_count = len(spectrum.lensing.ell)
    power_ratios = {}
    for component, (ratio, sd) in spectrum.power_ratios.items():
        tolerance = MAX_DEVIATION_SIGMAS * sd + _POWER_RATIO_MARGINS[component]
        power_ratios[component] = PowerRatioTest(ratio, sd, is_within_tolerance=abs(ratio - 1) <= tolerance)
    return NullTests(
        lensing=_evaluate_chi_squared(spectrum.lensing.chi_squared, bin_count - 1),
        curl=_evaluate_chi_squared(spectrum.curl.chi_squared, bin_count),
        power_ratios=power_ratios,
    )
