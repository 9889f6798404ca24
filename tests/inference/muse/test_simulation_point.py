"""The choice of MUSE's simulation point, and the error that it causes."""

import numpy as np

import fieldlens as fl
from tests.inference.linear_models import COVARIANCE, build_linear_posterior
from tests.inference.muse.bandpower_model import SERIAL


def test_point_converges_to_estimate_of_scalar_parameter_among_several():
    truth = 2.0 * COVARIANCE[0] / np.sqrt(COVARIANCE[0, 0])  # 2 standard deviations from the default of a
    result = fl.muse(build_linear_posterior(truth), simulations=32, **SERIAL)
    assert abs(result.point["a"] - result.mean["a"]) < 0.5 * result.sd["a"]


def test_point_error_matches_closed_form_for_spectral_amplitude():
    grid = fl.Grid(16, 4.0, "float64")
    spectrum = 30 / (1 + (grid.ell / 500) ** 4)
    amplitude = fl.Parameter("A", 1.0, fl.Uniform(0, 9))
    covariance = 1.0 + amplitude * fl.Diagonal(fl.Fourier(spectrum + 0j, grid))
    model = fl.Posterior(fl.Normal(fl.Observed("d", fl.Space(grid).zeros()), cov=covariance))
    data, *more_fields = (model.simulate(seed, A=1.0)["d"] for seed in range(20))
    more_data = [{"d": field} for field in more_fields]
    estimates = fl.muse(model.with_data(d=data), more_data=more_data, **SERIAL).more_data_estimates

    def estimate_amplitude(field, point):
        weights = grid.mode_weights * spectrum / (1 + point * spectrum) ** 2
        excess_power = abs(field.to(fl.Fourier).array) ** 2 / grid.size - 1
        return (weights * excess_power).sum() / (weights * spectrum).sum()

    expected = [
        abs(estimate_amplitude(field, estimate.mean["A"]) - estimate_amplitude(field, estimate.point["A"]))
        for field, estimate in zip(more_fields, estimates, strict=True)
    ]
    actual = np.array([estimate.point_error["A"] for estimate in estimates])
    assert np.linalg.norm(actual - expected) < 0.5 * np.linalg.norm(expected)
    assert all(estimate.mean_error["A"] > estimate.point_error["A"] for estimate in estimates)
