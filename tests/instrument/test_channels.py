"""Surveys with temperature, several frequencies, foregrounds and tracers, and the parameters of spectra."""

from functools import partial

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.operators.fourier_approximation import compute_fourier_entries
from fieldlens.theory import Spectra, Spectrum
from fieldlens.theory.spectrum_derivatives import COSMOLOGICAL_PARAMETERS
from tests.surveys import build_mask_with_hole, compute_dense_matrix, flatten_pixels

ELL = np.arange(2, 9000)
DUST_SHAPE = (ELL / 500) ** -2.4
DUST = Spectra({"TT": Spectrum(ELL, 1e-3 * DUST_SHAPE), "BB": Spectrum(ELL, 1e-5 * DUST_SHAPE)})
BAND_EDGES = [300, 800, 1600]


def build_survey(shape=(10, 12), **options):
    mask = build_mask_with_hole(fl.Grid(shape, (6.0, -6.0), "float64"))
    options = {"oversample": 1} | options
    return fl.Survey(mask, fl.gaussian_beam(2.0), 4.0, 100, 1700, fl.fiducial_spectra(), **options)


def add_temperature(survey):
    return survey.adding("d_T", sees="T", noise=6.0, ell_max=1500, beam=fl.gaussian_beam(3.0))


def build_posterior(survey, sample=(), **values):
    data = {name: channel.space.zeros() for name, channel in survey.channels.items()}
    return survey.posterior(data, sample, **values)


def prepare_polarization_only(survey):
    return survey.prepare(fl.Space(survey.grid, 2).zeros(), 0)


GRADIENT_CASES = {
    "T": (lambda: build_survey(sees="T", bandpowers={"TT": BAND_EDGES}), ["A_phi", "A_TT", "ns", "r"]),
    "P": (
        lambda: build_survey(oversample=1.5, bandpowers={"PP": BAND_EDGES, "EE": BAND_EDGES}),
        ["A_PP", "A_EE", "r", "H0"],
    ),
    "T+P": (
        lambda: add_temperature(build_survey(bandpowers={"TE": BAND_EDGES}, foreground=DUST)),
        ["A_phi", "A_TE", "P_cal", "psi_pol_deg", "eps_U", "r", "A_fg", "omch2", "logA"],
    ),
}


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_parameter_gradients_match_finite_differences(case, backend):
    build_case_survey, sample = GRADIENT_CASES[case]
    posterior = build_posterior(build_case_survey().to_backend(backend), sample)
    point = posterior.simulate(0)
    gradient = posterior.gradient(**point)
    for name in sample:
        prior = posterior.parameters[name].prior
        value = posterior.parameters[name].default
        direction = np.array([1.0, -2.0])[: np.size(value)].reshape(np.shape(value))
        step = 1e-6 * (prior.high - prior.low) * direction
        forward = float(posterior.logpdf(**point | {name: value + step}))
        backward = float(posterior.logpdf(**point | {name: value - step}))
        directional_derivative = np.sum(posterior.device.to_host(gradient[name]) * step)
        assert directional_derivative == pytest.approx((forward - backward) / 2, rel=2e-3, abs=1e-9), name


@pytest.mark.parametrize("oversample", [1, 1.5])
def test_wiener_filter_of_three_channels_matches_dense_solution(oversample):
    survey = add_temperature(build_survey((6, 8), oversample=oversample, noise_floor=0))
    survey = survey.adding("d_90", noise=7.0, beam=fl.gaussian_beam(5.0))
    model = build_posterior(survey, eps_Q=0.01)
    truth = model.simulate(1)
    posterior = model.with_data(**{name: truth[name] for name in survey.channels})
    space = survey.signal_prior.space

    def compute_mean(name, f):
        return fl.evaluate(model.terms[name].mean, f=f, phi=truth["phi"])

    response = np.vstack(
        [compute_dense_matrix(partial(compute_mean, name), space) for name in survey.channels]
    )
    prior = compute_dense_matrix(model.terms["f"].cov.__matmul__, space)
    noise_variances = [
        np.full(channel.space.dimension, fl.pixel_variance(channel.noise.uniform_level, survey.grid))
        for channel in survey.channels.values()
    ]
    data = np.concatenate([flatten_pixels(truth[name]) for name in survey.channels])
    data_covariance = response @ prior @ response.T + np.diag(np.concatenate(noise_variances))
    expected = prior @ response.T @ np.linalg.solve(data_covariance, data)
    with fl.count_operations() as counts:
        posterior.gradient(f=truth["f"], phi=truth["phi"])
    assert counts["flow"] == 2
    actual = fl.wiener_filter(posterior, phi=truth["phi"])
    np.testing.assert_allclose(flatten_pixels(actual), expected, atol=1e-6 * expected.std())


def test_joint_map_of_two_frequencies_equals_joint_map_of_their_coadd():
    survey = build_survey().adding("d_90", noise=3.0)
    truth = build_posterior(survey).simulate(2)
    coadd = (truth["d"] / 16 + truth["d_90"] / 9) / (1 / 16 + 1 / 9)
    coadd_posterior = build_survey().replace(noise=2.4).posterior(coadd)
    actual = flatten_pixels(fl.joint_map(survey.posterior(truth), tolerance=1e-4)["phi"])
    expected = flatten_pixels(fl.joint_map(coadd_posterior, tolerance=1e-4)["phi"])
    np.testing.assert_allclose(actual, expected, atol=0.01 * expected.std())


def test_joint_map_recovers_foreground_from_frequencies_and_kappa_from_a_tracer():
    grid = fl.Grid(16, 6.0, "float64")
    mask = fl.Map(np.ones(grid.shape), grid)
    survey = build_survey(sees="T", foreground=DUST, noise_floor=0).replace(mask=mask, noise=60.0)
    survey = survey.adding("d_220", foreground_weight=30.0)
    survey = survey.adding("d_kappa", sees="kappa", noise=0.05, beam=fl.gaussian_beam(0))
    truth = build_posterior(survey).simulate(3)
    estimate = fl.joint_map(survey.posterior(truth), tolerance=0.02)

    def compute_correlation(first, second):
        return fl.correlation(mask * first, mask * second, [200, 1400])

    assert compute_correlation(estimate["foreground"]["T"], truth["foreground"]["T"]) > 0.9
    assert compute_correlation(fl.kappa(estimate["phi"]), fl.kappa(truth["phi"])) > 0.9


def test_masked_removes_b_modes_below_b_ell_min_and_keeps_e_modes():
    grid = fl.Grid(16, 6.0, "float64")
    survey = build_survey().replace(mask=fl.Map(np.ones(grid.shape), grid), b_ell_min=700)
    maps = fl.fourier_filter(grid, lambda ell: (ell > 101) & (ell < 700)) @ fl.Space(grid, 2).white_noise(0)
    masked = survey.masked(maps)
    np.testing.assert_allclose(flatten_pixels(masked["B"]), 0, atol=1e-12)
    np.testing.assert_allclose(flatten_pixels(masked["E"]), flatten_pixels(maps["E"]), atol=1e-12)


def test_replace_changes_noise_of_primary_channel_and_spectra_of_all_channels():
    spectra = Spectra(fl.fiducial_spectra(), source="a table")
    survey = add_temperature(build_survey()).replace(noise=9.0, spectra=spectra)
    assert [channel.noise.uniform_level for channel in survey.channels.values()] == [9.0, 6.0]
    assert all(channel.spectra is spectra for channel in survey.channels.values())
    assert survey.spectra is spectra


def test_compute_spectrum_matches_prior_covariance_on_the_grid():
    survey = build_survey(bandpowers={"EE": BAND_EDGES})
    values = survey.resolve_values({"A_EE": [1.2, 0.7], "r": 0.1, "H0": 70.0})
    spectrum = survey.signal_prior.compute_spectrum("EE", values, 3000)
    variances = compute_fourier_entries(survey.priors(values)[0], survey.signal_prior.space)["EE"]
    multipole = survey.grid.multipole
    is_smooth = abs(multipole[..., None] - BAND_EDGES).min(axis=-1) > 1
    expected = np.interp(multipole[is_smooth], np.arange(3001), spectrum)
    np.testing.assert_allclose(variances[is_smooth] * survey.grid.pixel_area, expected, rtol=1e-4)
    assert not survey.signal_prior.compute_spectrum("TT", values, 10)[:2].any()


@pytest.mark.parametrize(
    "name",
    [
        name if name == "omch2" else pytest.param(name, marks=pytest.mark.long)
        for name in [*COSMOLOGICAL_PARAMETERS, "r"]
    ],
)
def test_linearized_spectra_match_camb_halfway_to_the_prior_bound(name):
    if name == "r":
        value = 0.1
        ell = np.arange(30, 150)
        spectrum_names = ["BB"]
        camb_options = {"nt": 0.0}
    else:
        value = COSMOLOGICAL_PARAMETERS[name].fiducial + COSMOLOGICAL_PARAMETERS[name].half_width / 2
        ell = np.arange(30, 2000)
        spectrum_names = ["TT", "TE", "EE", "PP"]
        camb_options = {}
    survey = add_temperature(build_survey())
    prior = survey.signal_prior
    camb_fiducial = fl.camb_spectra(lmax=2300, lens_potential_accuracy=1)
    camb_shifted = fl.camb_spectra(lmax=2300, lens_potential_accuracy=1, **{name: value}, **camb_options)
    for spectrum_name in spectrum_names:
        fiducial = prior.compute_spectrum(spectrum_name, survey.resolve_values(), 2000)[ell]
        shifted = prior.compute_spectrum(spectrum_name, survey.resolve_values({name: value}), 2000)[ell]
        scale = prior.compute_window_scale(spectrum_name, ell)
        expected = (camb_shifted[spectrum_name](ell) - camb_fiducial[spectrum_name](ell)) / scale
        relative_error = np.linalg.norm((shifted - fiducial) / scale - expected) / np.linalg.norm(expected)
        assert relative_error < 0.2 or np.abs(expected).max() < 3e-3, spectrum_name


@pytest.mark.parametrize(
    ("build_invalid_model", "expected_message"),
    [
        (lambda: build_survey().adding("d_T", sees="T"), "d_T needs the argument noise"),
        (lambda: build_survey().adding("phi"), "starts with d_"),
        (lambda: build_survey().adding("d_90", oversample=2), "oversample cannot be set"),
        (lambda: build_survey(sees="E"), "sees must be one of P, T, kappa; got 'E'"),
        (lambda: prepare_polarization_only(build_survey().adding("d_90")), "by name"),
        (lambda: prepare_polarization_only(add_temperature(build_survey())), "needs a map of T"),
        (lambda: build_posterior(build_survey(), ["A_PP"]), "no bands"),
        (lambda: build_posterior(build_survey(bandpowers={"TT": BAND_EDGES})), "EE, BB, PP; got TT"),
        (lambda: build_posterior(build_survey(bandpowers={"BB": BAND_EDGES}), ["A_BB"]), "set r"),
        (lambda: build_posterior(build_survey(bandpowers={"PP": [10, 20, 900]}), ["A_PP"]), "l = 10 to 20"),
        (lambda: build_posterior(build_survey(bandpowers={"PP": BAND_EDGES}), ["A_PP", "A_phi"]), "not both"),
        (lambda: build_posterior(build_survey(sees="T"), ["P_cal"]), "P_cal, since .* no polarization"),
        (lambda: build_posterior(add_temperature(build_survey()), ["delta_A_L"]), "one polarization channel"),
        (
            lambda: build_posterior(build_survey().replace(spectra=Spectra(fl.fiducial_spectra())), ["H0"]),
            "another cosmology",
        ),
        (lambda: build_survey(oversample=9), "from 1 to 4"),
    ],
)
def test_survey_rejects_inconsistent_channels_and_parameters(build_invalid_model, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        build_invalid_model()


@pytest.mark.parametrize("is_inhomogeneous", [False, True])
def test_prepared_temperature_noise_has_data_covariance_with_noise_floor(is_inhomogeneous):
    survey = build_survey(sees="T")
    if is_inhomogeneous:
        depth = fl.Map(np.linspace(3, 6, 12) * np.ones((10, 1)), survey.grid)
        survey = survey.replace(noise=fl.Noise.with_knee(depth, 300))
    channel = survey.primary_channel
    data = survey.prepare(channel.noise_covariance.sample(0, (400,), channel.space), 1)
    assert fl.dot(data, survey.data_covariance.inv @ data).mean() == pytest.approx(120, rel=0.03)
    raw_noise = channel.noise_covariance.sample(2, (), channel.space)
    assert fl.dot(data, data).mean() > 3 * fl.dot(raw_noise, raw_noise)
