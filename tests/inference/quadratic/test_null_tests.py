"""The PTE and the tolerance of each null test."""

import math
from types import SimpleNamespace

import pytest

from fieldlens.inference.quadratic.null_tests import run_null_tests


def build_spectrum(bin_count=2, lensing_chi_squared=0.0, curl_chi_squared=0.0, **power_ratios):
    return SimpleNamespace(
        lensing=SimpleNamespace(ell=range(bin_count), chi_squared=lensing_chi_squared),
        curl=SimpleNamespace(chi_squared=curl_chi_squared),
        power_ratios=power_ratios,
    )


@pytest.mark.parametrize(("sigmas", "is_within_tolerance"), [(2.99, True), (3.01, False)])
def test_lensing_test_with_one_degree_of_freedom_fails_beyond_three_sigma(sigmas, is_within_tolerance):
    result = run_null_tests(build_spectrum(lensing_chi_squared=sigmas**2)).lensing
    assert result.degrees_of_freedom == 1
    assert result.pte == pytest.approx(math.erfc(sigmas / math.sqrt(2)))
    assert result.is_within_tolerance is is_within_tolerance


def test_curl_test_has_one_degree_of_freedom_per_bin():
    result = run_null_tests(build_spectrum(curl_chi_squared=5.0)).curl
    assert result.degrees_of_freedom == 2
    assert result.pte == pytest.approx(math.exp(-5.0 / 2))


def test_lensing_test_with_single_bin_passes():
    result = run_null_tests(build_spectrum(bin_count=1, lensing_chi_squared=1e-20)).lensing
    assert result.pte == 1
    assert result.is_within_tolerance


def test_power_ratio_tolerance_is_wider_for_b_than_for_e():
    results = run_null_tests(build_spectrum(T=(0.965, 0.01), E=(1.1, 0.01), B=(1.1, 0.01))).power_ratios
    assert results["T"].is_within_tolerance
    assert not results["E"].is_within_tolerance
    assert results["B"].is_within_tolerance
