import numpy as np
from numpy.testing import assert_allclose

import fieldlens as fl
from fieldlens.fields.grid import ARCMIN
from fieldlens.inference.postprocessing.kappa_spectrum import (
    compute_kappa_signal_and_precision,
    compute_kappa_spectrum,
)
from fieldlens.theory import Spectra, Spectrum
from tests.surveys import with_simulated_data

GRID = fl.Grid((48, 40), (4.0, -4.0), "float64")
EDGES = [100, 400, 800, 1300, 2000]


def build_survey(mask=None, noise=2.0, oversample=1, ell_max=2600, **options):
    mask = fl.Map(np.ones(GRID.shape) if mask is None else mask, GRID)
    return fl.Survey(mask, 1.0, noise, 100, ell_max, fl.fiducial_spectra(), oversample=oversample, **options)


def compute_precision(survey):
    _, precision = compute_kappa_signal_and_precision(survey, {})
    return GRID.build_multipole_bins(EDGES).mean(precision)


def test_expected_power_matches_map_estimates_of_simulations():
    survey = build_survey()
    posterior = survey.posterior(survey.primary_channel.space.zeros(), [], A_phi=1.5)
    spectra = []
    for seed in range(2):
        estimate = fl.joint_map(with_simulated_data(posterior, seed)[0], tolerance=0.02, progress=False)
        spectra.append(compute_kappa_spectrum(survey, fl.kappa(estimate["phi"]), {"A_phi": 1.5}, EDGES))
    measured = np.mean([spectrum.measured for spectrum in spectra], axis=0)
    pulls = (measured - spectra[0].expected) / (spectra[0].expected_sd / np.sqrt(len(spectra)))
    assert abs(pulls).max() < 3


def test_masked_gaussian_maps_have_expected_power_and_scatter():
    mask = np.zeros(GRID.shape)
    mask[6:40, 8:36] = 1
    mask[6:10] /= 2
    survey = build_survey(mask)
    signal, precision = compute_kappa_signal_and_precision(survey, {})
    filtered_power = signal**2 * precision / (1 + signal * precision)
    maps = fl.covariance(GRID, PP=filtered_power).sample(0, (1000,), fl.Space(GRID)).to(fl.Map)
    powers = fl.power_spectrum(fl.Map(mask * maps.array, GRID), bins=np.add(EDGES, 0.5)).cl / (mask**2).mean()
    spectrum = compute_kappa_spectrum(survey, maps[0], {}, EDGES)
    assert_allclose(spectrum.measured, powers[0])
    assert_allclose(spectrum.expected, powers.mean(axis=0), rtol=0.04)
    assert_allclose(spectrum.expected_sd, powers.std(axis=0), rtol=0.25)


def test_tracer_adds_its_white_inverse_noise():
    survey = build_survey()
    added_precision = compute_precision(survey.adding("d_tracer", sees="kappa", noise=0.5))
    added_precision -= compute_precision(survey)
    assert_allclose(added_precision, (0.5 * ARCMIN) ** -2, rtol=1e-3)


def test_white_foreground_is_equivalent_to_noise():
    white_spectrum = Spectrum(np.arange(5000), np.full(5000, (2.0 * ARCMIN) ** 2))
    foreground = Spectra({"EE": white_spectrum, "BB": white_spectrum})
    expected = compute_precision(build_survey(noise=2.0 * np.sqrt(2)))
    assert_allclose(compute_precision(build_survey(foreground=foreground)), expected, rtol=0.06)


def test_oversampled_survey_has_same_spectra_if_band_cannot_alias():
    kappa_map = fl.Space(GRID).zeros()
    expected = compute_kappa_spectrum(build_survey(ell_max=1500), kappa_map, {})
    actual = compute_kappa_spectrum(build_survey(oversample=1.5, ell_max=1500), kappa_map, {})
    assert_allclose(actual.noise, expected.noise, rtol=0.03)
    assert_allclose(actual.expected, expected.expected, rtol=0.03)
