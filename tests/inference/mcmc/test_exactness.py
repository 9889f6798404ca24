"""The samplers against closed-form posteriors, and simulation-based calibration (Talts et al. 2018)."""

import numpy as np
import pytest
from scipy import stats

import fieldlens as fl
from fieldlens.inference.postprocessing.diagnostics import Estimate
from tests.surveys import build_small_posterior, with_simulated_data

pytestmark = pytest.mark.filterwarnings("ignore::fieldlens.ConvergenceWarning")

RANK_COUNT = 8
MIN_P_VALUE = 0.002
METHODS = ["auto", pytest.param("paper", marks=pytest.mark.long)]
SHORT_RUN_OPTIONS = {"auto": {"warmup": 30, "thinning": 3}, "paper": {"warmup": 60, "thinning": 10}}


def compute_uniformity_p_value(ranks):
    """Return the smaller p-value of the histogram and of the mean, which is more sensitive to a bias."""
    z_score = (ranks.mean() - (RANK_COUNT - 1) / 2) / np.sqrt((RANK_COUNT**2 - 1) / 12 / len(ranks))
    histogram_p_value = stats.chisquare(np.bincount(ranks, minlength=RANK_COUNT)).pvalue
    return min(histogram_p_value, 2 * stats.norm.sf(abs(z_score)))


def run_calibration(method, shape, simulation_count, warmup, thinning, sample=("A_phi",), **model_options):
    """Return, for each quantity, the p-value of the hypothesis that the ranks of its truth are uniform."""
    rng = np.random.default_rng(7)
    model = build_small_posterior(shape, sample, "float32", **model_options)
    values = {
        name: parameter.prior.sample(rng, (simulation_count,)) for name, parameter in model.parameters.items()
    }
    posterior, truth = with_simulated_data(model, rng, **values)
    steps = (RANK_COUNT - 1) * thinning
    with pytest.MonkeyPatch.context() as patch:
        # Ranks need no convergence diagnostics. Those import ArviZ, which a GPU node may lack.
        patch.setattr(
            "fieldlens.inference.mcmc.convergence.summarize_draws", lambda _: Estimate(0, 0, np.inf, 1)
        )
        chain = fl.sample(
            posterior, chains=1, steps=steps, warmup=warmup, method=method, seed=1, progress=False
        )
    true_values = values | {f"power_{name}": fl.dot(truth[name], truth[name]) for name in ("f", "phi")}
    true_values |= {f"chi2_{name}": posterior.chi_squared(**truth)[name] for name in posterior.observed}
    draws = {**chain["posterior"].data_vars, **chain["sample_stats"].data_vars}
    p_values = {}
    for name, true_value in true_values.items():
        ranks = (draws[name].values[0, ::thinning] < posterior.device.to_host(true_value)).sum(axis=0)
        p_values[name] = compute_uniformity_p_value(ranks)
    return p_values


def run_short_calibration(method, **model_options):
    return run_calibration(method, (8, 8), 96, **SHORT_RUN_OPTIONS[method], **model_options)


def assert_matches_density(estimate, points, log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(points, weights=weights)
    sd = np.sqrt(np.average((points - mean) ** 2, weights=weights))
    assert estimate.ess > 100
    assert estimate.mean == pytest.approx(mean, abs=4 * sd / np.sqrt(estimate.ess))
    assert estimate.sd == pytest.approx(sd, rel=4 / np.sqrt(estimate.ess))


@pytest.mark.parametrize("method", METHODS)
def test_calibration_ranks_are_uniform_on_cpu(method):
    assert min(run_short_calibration(method).values()) > MIN_P_VALUE


@pytest.mark.parametrize("method", METHODS)
def test_calibration_ranks_are_uniform_on_cuda(method, cuda):
    assert min(run_short_calibration(method, backend=cuda).values()) > MIN_P_VALUE


@pytest.mark.parametrize("method", METHODS)
def test_calibration_fails_without_log_determinant(method, monkeypatch):
    monkeypatch.setattr("fieldlens.model.normal.compute_log_normalization", lambda cov, space: 0.0)
    assert run_short_calibration(method)["A_phi"] < MIN_P_VALUE


@pytest.mark.long
@pytest.mark.parametrize(("method", "warmup", "thinning"), [("auto", 60, 8), ("paper", 300, 60)])
def test_calibration_ranks_are_uniform_with_instrument_parameters(method, warmup, thinning):
    p_values = run_calibration(method, (16, 14), 300, warmup, thinning, ("A_phi", "P_cal", "psi_pol_deg"))
    assert min(p_values.values()) > MIN_P_VALUE


@pytest.mark.long
def test_calibration_ranks_are_uniform_with_temperature():
    p_values = run_calibration("auto", (10, 10), 120, warmup=40, thinning=5, temperature=6.0)
    assert min(p_values.values()) > MIN_P_VALUE, p_values


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_amplitude_without_lensing_matches_closed_form_marginal(method, rng):
    grid = fl.Grid((6, 7), 3.0, "float64")
    data = 1.5 * fl.Space(grid).white_noise(rng)
    field = fl.Latent("f", grid)
    amplitude = fl.Parameter("A", 1.0, fl.Uniform(0, 5))
    posterior = fl.Posterior(
        fl.Normal(field, cov=amplitude), fl.Normal(fl.Observed("d", data), mean=field, cov=1.0)
    )
    chain = fl.sample(posterior, chains=1, ess=300, method=method, seed=2, progress=False)
    points = np.linspace(0, 5, 1000)
    log_density = -(fl.dot(data, data) / (1 + points) + grid.size * np.log(1 + points)) / 2
    assert_matches_density(fl.summarize(chain)["A"], points, log_density)


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_template_amplitudes_match_least_squares_posterior(method, rng):
    grid = fl.Grid((6, 7), 3.0, "float64")
    first_template, second_template, noise = fl.Space(grid).white_noise(rng, (3,))
    data = 0.5 * first_template - second_template + noise
    beta = fl.Parameter("beta", 0.0, fl.Gaussian(0, 0.3), shape=(2,))
    mean = beta[0] * first_template + beta[1] * second_template
    posterior = fl.Posterior(fl.Normal(fl.Observed("d", data), mean=mean, cov=1.0))
    estimates = fl.summarize(fl.sample(posterior, chains=1, ess=300, method=method, seed=2, progress=False))
    design = np.stack([first_template.array.ravel(), second_template.array.ravel()], axis=1)
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 0.3**2)
    expected_means = covariance @ design.T @ data.array.ravel()
    points = np.linspace(-3, 3, 2000)
    for index in range(2):
        log_density = -((points - expected_means[index]) ** 2) / (2 * covariance[index, index])
        assert_matches_density(estimates[f"beta[{index}]"], points, log_density)


def test_mean_of_nonlinear_field_matches_quadrature():
    grid = fl.Grid(2, 3.0, "float64")
    field = fl.Latent("x", grid)
    data = fl.Observed("d", fl.Map(np.full((2, 2), 1.0), grid))
    posterior = fl.Posterior(
        fl.Normal(field, cov=1.0), fl.Normal(data, mean=field + 0.3 * field * field, cov=0.5)
    )
    chain = fl.sample(posterior, chains=1, steps=600, seed=3, progress=False)
    points = np.linspace(-8, 8, 4001)
    weights = np.exp(-(points**2) / 2 - (1 - points - 0.3 * points**2) ** 2)
    expected = np.average(points, weights=weights)
    assert float(chain["posterior_mean"]["x"].mean()) == pytest.approx(expected, abs=0.07)
