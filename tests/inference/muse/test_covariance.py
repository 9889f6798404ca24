"""MUSE's covariance against a closed form."""

import numpy as np

import fieldlens as fl
from tests.inference.linear_models import COVARIANCE, NAMES, build_linear_posterior
from tests.inference.muse.bandpower_model import SERIAL


def test_covariance_preserves_correlations_between_parameters_of_very_different_scales():
    scales = np.array([1e-4, 1.0, 300.0])
    result = fl.muse(build_linear_posterior(np.zeros(3), scales), simulations=200, **SERIAL)
    order = [result.names.index(name) for name in NAMES]
    covariance = result.covariance[np.ix_(order, order)] / np.outer(scales, scales)
    # Eigenvalues relative to the exact covariance also test its narrowest direction.
    np.testing.assert_allclose(np.linalg.eigvals(np.linalg.solve(COVARIANCE, covariance)).real, 1, atol=0.3)
