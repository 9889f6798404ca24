"""The inverse-variance filter of masked maps, against dense matrices."""

import numpy as np

import fieldlens as fl
from fieldlens.inference.quadratic.masked_estimator import MaskedEstimator
from tests.instrument.test_systematics import build_survey
from tests.surveys import compute_dense_matrix, flatten_pixels


def test_filter_matches_dense_inverse_variance_filter(rng, monkeypatch):
    monkeypatch.setattr("fieldlens.inference.quadratic.masked_estimator._FILTER_TOLERANCE", 1e-9)
    survey = build_survey((14, 16))
    grid = survey.grid
    space = fl.Space(grid, 2)
    values = survey.resolve_values({"P_cal": 1.1, "psi_pol_deg": 2.0})
    lensed = fl.fiducial_spectra(lensed=True)
    cmb_covariance = fl.covariance(grid, **{name: lensed[name](grid.ell - 0.5) for name in ("EE", "BB")})

    response = compute_dense_matrix(lambda field: survey.masked(survey.signal(field, values)), space)
    signal = response @ compute_dense_matrix(cmb_covariance.__matmul__, space) @ response.T
    noise = compute_dense_matrix(survey.data_covariance.__matmul__, space)
    fourier_mask = compute_dense_matrix(survey.primary_channel.fourier_mask.__matmul__, space)
    data = survey.masked(space.white_noise(rng))
    expected = fourier_mask @ response.T @ np.linalg.solve(signal + noise, flatten_pixels(data))

    actual = flatten_pixels(MaskedEstimator(survey, values, "pol", None).filter_maps(data))
    np.testing.assert_allclose(actual, expected, atol=1e-5 * expected.std())
