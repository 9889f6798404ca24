"""The marginal MAP estimate, against a marginal density computed with dense matrices."""

import numpy as np
import pytest

import fieldlens as fl
from tests.surveys import compute_dense_matrix, flatten_pixels, with_simulated_data

NOISE = 1.5


@pytest.mark.long
def test_marginal_map_maximizes_dense_marginal_density():
    grid = fl.Grid((20, 20), 5.0, "float64")
    mask = fl.Map(np.outer(np.hanning(20), np.hanning(20)), grid)
    survey = fl.Survey(mask, fl.gaussian_beam(1.0), NOISE, 100, 2100, fl.fiducial_spectra(), oversample=1)
    space = survey.primary_channel.space
    posterior, truth = with_simulated_data(survey.posterior(space.zeros(), ()), 1)
    data = flatten_pixels(truth["d"])
    terms = posterior.terms

    def compute_log_marginal(phi):
        response = compute_dense_matrix(
            lambda white: fl.evaluate(terms["d"].mean, f=terms["f"].cov.sqrt @ white, phi=phi), space
        )
        covariance = response @ response.T + fl.pixel_variance(NOISE, grid) * np.eye(len(response))
        chi_squared = data @ np.linalg.solve(covariance, data) + fl.dot(phi, terms["phi"].cov.pinv @ phi)
        return -(chi_squared + np.linalg.slogdet(covariance)[1]) / 2

    joint = fl.joint_map(posterior)["phi"]
    marginal = fl.marginal_map(posterior, simulations=150, workers=fl.Workers())["phi"]
    # On the line from the joint estimate at 0 to the marginal estimate at 1, the density peaks at 1.
    positions = np.array([0.7, 1, 1.3])
    log_densities = [compute_log_marginal(joint + position * (marginal - joint)) for position in positions]
    quadratic, linear, _ = np.polyfit(positions, log_densities, 2)
    assert -linear / (2 * quadratic) == pytest.approx(1, abs=0.3)
