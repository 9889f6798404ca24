import numpy as np
import pytest
from scipy import stats

import fieldlens as fl


@pytest.mark.parametrize(
    ("bias", "width", "is_unbiased", "has_expected_scatter"),
    [(0, 1, True, True), (0.6, 1, False, True), (0, 0.5, True, False)],
)
def test_calibration_detects_bias_and_underestimated_errors(
    bias, width, is_unbiased, has_expected_scatter, rng
):
    truths = rng.normal(size=80)
    means = truths + bias + rng.normal(size=80)
    calibration = fl.Calibration(means[:, None, None] + width * rng.normal(size=(80, 1, 200)), truths)
    assert calibration.is_unbiased == is_unbiased
    assert calibration.has_expected_scatter == has_expected_scatter
    has_uniform_ranks = stats.kstest(calibration.ranks, "uniform").pvalue > 0.02
    assert has_uniform_ranks == (is_unbiased and has_expected_scatter)


def test_product_of_skewed_posteriors_matches_joint_posterior(rng):
    """An inverse-variance weighted mean would be too low by three standard deviations."""
    sums_of_squares = rng.chisquare(100, 60)
    draws = sums_of_squares[:, None, None] / rng.chisquare(98, (60, 1, 1000))
    bias, error = fl.Calibration(draws, np.ones(60)).product
    expected = stats.invgamma(3000 - 1, scale=sums_of_squares.sum() / 2)
    assert bias + 1 == pytest.approx(expected.mean(), abs=0.6 * expected.std())
    assert error == pytest.approx(expected.std(), rel=0.15)
