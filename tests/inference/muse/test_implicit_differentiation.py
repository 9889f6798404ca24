"""The response of a simulation's score to its true parameters."""

from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.errors import NotPositiveError
from fieldlens.inference.muse import score
from fieldlens.inference.muse.score import ScoreEvaluator
from tests.inference.muse.bandpower_model import build_bandpower_problem
from tests.surveys import build_small_posterior


@pytest.mark.parametrize("probe", [[1.0, 0, 0], [0, 0.4, 0]])
def test_score_response_matches_finite_differences(probe, backend):
    posterior = build_small_posterior((12, 12), ("A_phi", "P_cal", "psi_pol_deg"), backend=backend)
    evaluator = ScoreEvaluator(posterior, fl.Mixing(), tolerance=1e-5, seed=0)
    point = np.array([parameter.default for parameter in posterior.parameters.values()]) + 0.1
    response = evaluator(point, 0, probe=np.array(probe))["response"]

    def compute_probed_score(truth):
        return evaluator(point, evaluator.simulate(0, truth))["score"] @ probe

    differences = [
        (compute_probed_score(point + step) - compute_probed_score(point - step)) / 0.04
        for step in 0.02 * np.eye(3)
    ]
    parameter_sds = np.array([1, 0.1, 0.3])
    expected = differences * parameter_sds
    np.testing.assert_allclose(response * parameter_sds, expected, atol=0.03 * np.abs(expected).max())


def test_response_is_retried_twice_at_saddle_point(monkeypatch):
    posterior = build_bandpower_problem([1.0, 1.0, 1.0]).posterior
    evaluator = ScoreEvaluator(posterior, fl.Mixing(), tolerance=3e-3, seed=0)

    def compute_response():
        return evaluator(np.ones(3), 0, probe=np.ones(3))["response"]

    expected = compute_response()
    differentiate = Mock(wraps=score.differentiate_score_in_data, side_effect=[NotPositiveError, DEFAULT])
    monkeypatch.setattr(score, "differentiate_score_in_data", differentiate)
    np.testing.assert_allclose(compute_response(), expected, rtol=1e-4)
    differentiate.side_effect = [NotPositiveError] * 3
    with pytest.raises(fl.ConvergenceError, match="is not negative definite"):
        compute_response()
