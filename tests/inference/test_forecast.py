"""Analytic and simulated forecasts, and the gain of the joint MAP over the quadratic estimator."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.forecast import PRESETS, compute_gain


def compute_analytic_gain(experiment):
    return compute_gain(experiment.quadratic(), experiment.iterated())


def test_measured_forecasts_match_analytic_forecasts():
    experiment = fl.Experiment(2.0, ell_max=1500)
    quadratic, joint_map = experiment.measured(sum(experiment.simulate(seed) for seed in range(3)))
    assert 1 < quadratic.sd / experiment.quadratic().sd < 1.2  # N0 omits N1
    assert joint_map.sd == pytest.approx(experiment.iterated().sd, rel=0.1)
    assert joint_map.noise_200 < 0.85 * quadratic.noise_200


def test_forecast_with_perfect_correlation_equals_sample_variance():
    forecast = fl.Experiment(1.0, area=412.53).forecast_from_correlation(np.ones(10))
    mode_count = 0.01 * (2000**2 - 100**2)  # 100 < L < 2000 at f_sky = 0.01
    assert forecast.sd == pytest.approx(np.sqrt(2 / mode_count), rel=1e-3)
    assert not forecast.noise.any()


def test_iterated_forecast_gains_only_at_low_noise():
    assert compute_analytic_gain(fl.Experiment(30.0)).noise_200 == pytest.approx(1, abs=0.15)
    assert compute_analytic_gain(fl.Experiment(0.5)).noise_200 > 4


def test_gain_error_of_two_simulations_is_half_their_difference():
    # With unit auto-spectra, the cross-spectrum is the correlation: 0.5 for QE, and 0.6 or 0.8 for MAP.
    spectra = np.ones((2, 2, 3, 10))
    spectra[:, 0, 2] = 0.5
    spectra[:, 1, 2] = [[0.6], [0.8]]
    error = PRESETS["SPT-3G"].compute_gain_error(spectra)
    assert error.sd == pytest.approx((0.8**2 - 0.6**2) / 0.5**2 / 2)
    assert error.noise_200 == pytest.approx((3 / (0.8**-2 - 1) - 3 / (0.6**-2 - 1)) / 2)


def test_gain_error_rejects_single_simulation():
    with pytest.raises(fl.InputError, match="at least 2 simulations; got 1"):
        PRESETS["SO"].compute_gain_error(np.ones((1, 2, 3, 10)))
