import numpy as np
import pytest
from scipy import signal, stats

import fieldlens as fl
from fieldlens.inference.postprocessing.chain_statistics import ValueWithError
from fieldlens.inference.postprocessing.diagnostics import Estimate

AUTOCORRELATION = 0.6
BURN_IN = 30


def simulate_ar1_chains(rng, *shape):
    """Return unit normal AR(1) chains along the last axis, with 0.25 effective samples per draw."""
    noise = rng.normal(size=(*shape[:-1], shape[-1] + BURN_IN))
    return signal.lfilter([np.sqrt(1 - AUTOCORRELATION**2)], [1, -AUTOCORRELATION], noise)[..., BURN_IN:]


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (0.9493, 0.0081, "0.949(8)"),
        (0.9552, 0.0139, "0.955(14)"),
        (-0.4, 0.05, "-0.40(5)"),
        (1234.2, 31, "1234(31)"),
        (0.95, 0.0098, "0.950(10)"),
        (0.12345, np.inf, "0.123"),
    ],
)
def test_value_with_error_prints_error_in_last_digits(value, error, expected):
    assert str(ValueWithError(value, error)) == expected


def test_bootstrap_error_of_mean_accounts_for_autocorrelation(rng):
    result = fl.bootstrap(np.mean, simulate_ar1_chains(rng, 4, 4000))
    assert result.error == pytest.approx(1 / np.sqrt(4000), rel=0.15)


def test_bootstrap_error_of_constant_chains_is_infinite():
    assert fl.bootstrap(np.mean, np.ones((2, 50))).error == np.inf


def test_systematic_budget_matches_equation_49_and_excludes_chance_correlations(rng):
    noise, first, second = simulate_ar1_chains(rng, 3, 4, 5000)
    budget = fl.systematic_budget(noise + 0.5 * first + 0.3 * second, {"b": first + second, "c": second})
    assert budget.value == pytest.approx(np.sqrt(1.34) - 1, abs=3 * budget.error)
    assert budget.error < 0.015
    independent_runs = simulate_ar1_chains(rng, 10, 8, 2, 100)
    null_budgets = [fl.systematic_budget(run[0], dict(enumerate(run[1:]))).value for run in independent_runs]
    assert abs(np.mean(null_budgets)) < 0.02


def test_blackwell_rao_matches_closed_form_posterior(rng):
    """The draws are from a Gibbs sampler of 40 modes with unit noise."""
    data = rng.normal(0, 2, 40)
    amplitude = 1.0
    powers = []
    for _ in range(4000):
        gain = amplitude / (1 + amplitude)
        powers.append(np.mean(rng.normal(gain * data, np.sqrt(gain)) ** 2))
        amplitude = 40 * powers[-1] / rng.chisquare(38)
    points = np.linspace(0.1, 12, 200)
    expected = np.exp(stats.norm.logpdf(data, 0, np.sqrt(1 + points)[:, None]).sum(axis=1))
    expected /= np.trapezoid(expected, points)
    np.testing.assert_allclose(fl.blackwell_rao(powers, 40, points), expected, atol=0.03 * expected.max())


def test_nested_shift_error_matches_scatter_of_simulated_subsets(rng):
    data = rng.normal(size=(20_000, 50))
    shifts = data.mean(axis=1) - data[:, :30].mean(axis=1)
    subset_estimate = Estimate(mean=0.2, sd=30**-0.5, ess=1e9, r_hat=1)
    full_estimate = Estimate(mean=0.5, sd=50**-0.5, ess=1e9, r_hat=1)
    assert fl.nested_shift(subset_estimate, full_estimate) == pytest.approx((0.3, shifts.std()), rel=0.02)
