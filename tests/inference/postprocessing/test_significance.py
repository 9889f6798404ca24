import numpy as np
import pytest
from scipy import stats

from fieldlens.inference.postprocessing.significance import compute_jackknife_error, compute_pte


def test_pte_matches_chi_squared_and_gamma_distributions():
    assert compute_pte(14.0, 10) == pytest.approx(stats.chi2.sf(14.0, 10))
    assert compute_pte(14.0, 10, sd=2.0) == pytest.approx(stats.gamma.sf(14.0, 25, scale=0.4))


def test_jackknife_error_of_mean_equals_standard_error():
    values = np.random.default_rng(0).standard_normal(12)
    estimates = [np.delete(values, index).mean() for index in range(len(values))]
    assert compute_jackknife_error(estimates) == pytest.approx(stats.sem(values))
