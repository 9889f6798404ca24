from unittest.mock import Mock

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.instrument.oversampling import compute_aliasing_significance
from tests.surveys import build_mask_with_hole


@pytest.mark.parametrize(("noise", "expected_side"), [(5.8, 256), (1.0, 320)])
def test_sky_grid_is_oversampled_only_for_low_noise(noise, expected_side):
    grid = fl.Grid(256, 3.0)
    mask = fl.Map(np.pad(np.ones((214, 214)), 21), grid)
    survey = fl.Survey(mask, fl.gaussian_beam(1.2), noise, 300, 3000, fl.fiducial_spectra())
    assert survey.sky_grid.shape[0] == expected_side


def test_aliasing_significance_matches_lenseflow_simulations():
    spectra = fl.fiducial_spectra()
    coarse_grid = fl.Grid(45, 5.0)
    in_band = (coarse_grid.ell > 1500) & (coarse_grid.ell < 2100)

    def simulate_b_power(side):
        grid = fl.Grid(side, 225 / side)
        f = fl.covariance(grid, EE=spectra["EE"]).sample(0, (30,))
        phi = fl.covariance(grid, PP=spectra["PP"]).sample(1, (30,))
        return fl.power_spectrum(fl.LenseFlow(phi, 1e-3) @ f, bins=[1500, 1800, 2100])["BB"].mean(axis=0)

    weights = coarse_grid.mode_weights * in_band
    mode_counts = [weights[coarse_grid.ell < 1800].sum(), weights[coarse_grid.ell >= 1800].sum()]
    expected = np.sqrt(np.dot(mode_counts, (simulate_b_power(45) - simulate_b_power(135)) ** 2) / 2)
    actual = compute_aliasing_significance(coarse_grid, 1, spectra, {"BB": 1.0 * in_band}, 1.0)
    assert actual == pytest.approx(expected, rel=0.3)


def test_simulate_survey_chooses_oversampling_once_per_survey(monkeypatch):
    choose_oversampling = Mock(return_value=1)
    monkeypatch.setattr("fieldlens.instrument.survey.choose_oversampling", choose_oversampling)
    survey = fl.Survey(build_mask_with_hole(fl.Grid(8, 6.0)), 1.2, 5.0, 300, 1500, fl.fiducial_spectra())
    for seed in range(2):
        fl.simulate_survey(survey, seed)
    assert choose_oversampling.call_count == 1
