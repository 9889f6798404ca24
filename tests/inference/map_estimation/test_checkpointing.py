"""An interrupted MAP estimate resumes to the uninterrupted result, without repeating its work."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.map_estimation.lbfgs import LbfgsOptimizer
from fieldlens.inference.map_estimation.mean_field import MeanFieldSimulator
from tests.surveys import build_small_posterior, flatten_pixels, with_simulated_data

MARGINAL_OPTIONS = {"simulations": 4, "workers": fl.Workers(), "tolerance": 0.02}


class CallCounter:
    """Counts the calls of a method, and raises ``KeyboardInterrupt`` in place of those with these indices."""

    def __init__(self, monkeypatch, owner, name, interrupt_indices=()):
        self.count = 0
        method = getattr(owner, name)

        def count_call(*arguments):
            self.count += 1
            if self.count - 1 in interrupt_indices:
                raise KeyboardInterrupt
            return method(*arguments)

        monkeypatch.setattr(owner, name, count_call)


def make_posterior(seed=1, **options):
    return with_simulated_data(build_small_posterior((12, 12), **options), seed)[0]


def assert_same_estimate(actual, expected):
    for name in ("f", "phi"):
        np.testing.assert_array_equal(flatten_pixels(actual[name]), flatten_pixels(expected[name]))
    np.testing.assert_array_equal(actual.log_densities, expected.log_densities)


def test_joint_map_interrupted_during_lbfgs_resumes_without_repeating_steps(tmp_path, monkeypatch, backend):
    posterior = make_posterior(backend=backend, dtype="float32")
    expected = fl.joint_map(posterior)
    line_searches = CallCounter(monkeypatch, LbfgsOptimizer, "_run_line_search", [0, 5])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fl.joint_map(posterior, out=tmp_path)
    for _ in range(2):
        assert_same_estimate(fl.joint_map(posterior, out=tmp_path), expected)
        # The log densities include the start and the last Wiener filter, and two steps were interrupted.
        assert line_searches.count == len(expected.log_densities)


def test_marginal_map_interrupted_during_simulations_resumes_without_repeating_them(tmp_path, monkeypatch):
    posterior = make_posterior()
    uninterrupted_simulations = CallCounter(monkeypatch, MeanFieldSimulator, "__call__")
    expected = fl.marginal_map(posterior, **MARGINAL_OPTIONS)
    expected_count = uninterrupted_simulations.count
    simulations = CallCounter(monkeypatch, MeanFieldSimulator, "__call__", [2, 6])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fl.marginal_map(posterior, out=tmp_path, **MARGINAL_OPTIONS)
    assert_same_estimate(fl.marginal_map(posterior, out=tmp_path, **MARGINAL_OPTIONS), expected)
    assert simulations.count == expected_count + 2
    reseeded = fl.marginal_map(posterior, out=tmp_path, seed=1, **MARGINAL_OPTIONS)
    assert not np.allclose(flatten_pixels(reseeded["phi"]), flatten_pixels(expected["phi"]), atol=0)


@pytest.mark.parametrize(
    ("data_seed", "options", "expected_message"),
    [
        (2, {}, "differs in the model, data or mixing;"),
        (1, {"A_phi": 1.05}, "differs in the model, data or mixing;"),
        (1, {"mixing": fl.Mixing(lensed=False)}, "differs in the model, data or mixing;"),
        (1, {"tolerance": 0.05}, r"tolerance \(stored 0.1, requested 0.05\)"),
    ],
)
def test_joint_map_rejects_store_with_different_inputs(tmp_path, data_seed, options, expected_message):
    fl.joint_map(make_posterior(), out=tmp_path, tolerance=0.1)
    with pytest.raises(fl.InputError, match=expected_message):
        fl.joint_map(make_posterior(data_seed), out=tmp_path, **{"tolerance": 0.1} | options)
