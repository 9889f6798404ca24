"""Stored MUSE runs resume and extend, and reject other inputs."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.muse.score import ScoreEvaluator
from fieldlens.runtime.array_store import ArrayStore
from tests.inference.linear_models import build_variance_posterior
from tests.inference.muse.bandpower_model import SERIAL, build_bandpower_problem


def test_stored_run_extends_resumes_and_rejects_other_inputs(tmp_path, monkeypatch):
    posterior = build_bandpower_problem([2.0, 1.0, 1.0]).posterior
    other_problem = build_bandpower_problem([2.0, 1.0, 1.0], seed=1)
    expected = fl.muse(posterior, simulations=50, **SERIAL)

    fl.muse(posterior, simulations=20, out=tmp_path, **SERIAL)
    more_data = [other_problem.posterior.known_values]
    extended = fl.muse(posterior, simulations=50, out=tmp_path, more_data=more_data, **SERIAL)
    np.testing.assert_array_equal(extended.mean["A"], expected.mean["A"])
    (other_estimate,) = extended.more_data_estimates
    other_error = other_estimate.mean["A"] - other_problem.maximum_likelihood
    assert np.all(abs(other_error) < 3 * other_estimate.mean_error["A"])

    monkeypatch.setattr(ScoreEvaluator, "__call__", None)
    resumed = fl.muse(posterior, simulations=50, out=tmp_path, **SERIAL)
    np.testing.assert_array_equal(resumed.covariance, expected.covariance)
    with pytest.raises(fl.InputError, match="differs in the model or the data"):
        fl.muse(other_problem.posterior, simulations=50, out=tmp_path, **SERIAL)
    with pytest.raises(fl.InputError, match=r"seed \(stored 0, requested 1\)"):
        fl.muse(posterior, simulations=50, seed=1, out=tmp_path, **SERIAL)


def test_simulations_are_recomputed_when_their_point_is_missing(tmp_path):
    expected = fl.muse(build_variance_posterior(), simulations=20, out=tmp_path, **SERIAL)
    store = ArrayStore(tmp_path)
    del store["point-of-round1-values"]
    key = f"round{expected.iterations - 1}-cold-0"
    store[key] = store[key] | {"score": np.full(3, 1e3)}
    resumed = fl.muse(build_variance_posterior(), simulations=20, out=tmp_path, **SERIAL)
    assert resumed.mean == pytest.approx(expected.mean)
