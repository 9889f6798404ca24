"""Bandpowers at A_phi = 0, where the CMB is still lensed below the window of A_phi."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.quadratic.masked_estimator import MaskedEstimator


def build_survey():
    grid = fl.Grid((80, 80), (5.0, -5.0))
    weights = np.pad(np.pad(np.ones((62, 62)), 2, constant_values=0.5), 7)
    weights[30:33, 40:43] = 0
    weights[50:53, 20:23] = 0
    return fl.Survey(fl.Map(weights, grid), fl.gaussian_beam(1.0), 3.0, 200, 1900, fl.fiducial_spectra())


def test_scattering_model_matches_full_resolution_gaussian_reconstructions():
    survey = build_survey()
    estimator = MaskedEstimator(survey, survey.resolve_values(), "pol", [100, 180, 300, 600])
    bins = estimator.bins
    wide_grid = estimator.grid.replace(shape=(240, 240))
    ell = wide_grid.ell
    noise_spectrum = np.interp(ell, bins.mode_ell, bins.mode_noise[0]) * (ell < 800)
    below_window = fl.theory.to_wavenumber_function(survey.spectra["PP"])(ell) * ell**4 / 4 * (ell <= 100)

    def simulate_bandpowers(spectrum):
        pixels = (
            fl.fourier_filter(wide_grid, spectrum / wide_grid.pixel_area).sample(0, (400,)).to(fl.Map).array
        )
        masked = fl.Map(pixels[:, :80, :80] * survey.primary_channel.mask.array**2, estimator.grid)
        return (
            bins.compute_spectrum(bins.extract_modes(masked)[:, None])[:, 0] / estimator.window_normalization
        )

    noise = simulate_bandpowers(noise_spectrum)
    total = simulate_bandpowers(noise_spectrum + below_window)
    model = estimator.build_scattering_model()
    correction = model.compute_sd_correction(0.0, model.noise)
    assert correction[0] > 1.3
    np.testing.assert_allclose(correction, total.std(axis=0) / noise.std(axis=0), rtol=0.15)
    assert model.scattered_power[0] == pytest.approx((total - noise)[:, 0].mean(), rel=0.2)
    np.testing.assert_array_equal(model.compute_sd_correction(1.0, model.noise), 1)


@pytest.mark.long
def test_estimate_of_zero_amplitude_is_unbiased_and_errors_match_scatter():
    survey = build_survey()
    rng = np.random.default_rng(1)
    maps = [survey.masked(fl.simulate_survey(survey, rng, A_phi=0.0).maps) for _ in range(120)]
    results = fl.quadratic_spectra(survey, maps, simulations=150, workers=fl.Workers(), progress=False)
    assert abs(np.mean([result.A_phi for result in results])) < 2 * results[0].monte_carlo_error
    assert np.std([result.A_phi / result.sd for result in results]) == pytest.approx(1, abs=0.15)
    scatter = np.std([result.lensing.values for result in results], axis=0)
    variances = np.mean([np.diag(result.lensing.covariance) for result in results], axis=0)
    np.testing.assert_allclose(scatter, np.sqrt(variances), rtol=0.3)
