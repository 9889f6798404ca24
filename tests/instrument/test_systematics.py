"""Instrument systematics, the leakage bias and lensing-like power in the standard model."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.mcmc.adaptation import PARAMETER_FREQUENCY
from fieldlens.inference.mcmc.adaptive_hmc import AdaptiveHmcSampler
from fieldlens.inference.mcmc.hmc import LEAPFROG, integrate_trajectory
from fieldlens.theory import Beam, Spectra, Spectrum
from tests.instrument.noise.models import build_inhomogeneous_noise
from tests.surveys import build_mask_with_hole, compute_dense_matrix, flatten_pixels

ALL_PARAMETERS = ("A_phi", "P_cal", "psi_pol_deg", "eps_Q", "eps_U", "beta", "delta_A_L")
PARAMETER_VALUES = {
    "A_phi": 1.2,
    "P_cal": 1.1,
    "psi_pol_deg": 2.0,
    "eps_Q": 0.02,
    "eps_U": -0.01,
    "beta": [1.0, -2.0],
}
ELL = np.arange(6000.0)
BEAM = Beam(ELL, np.exp(-ELL / 9000), [ELL / 3e5, 0.01 * np.cos(ELL / 900)])


def compute_scan_filter(grid):
    return np.broadcast_to(1 - np.exp(-((grid.lx / 600) ** 2)), grid.fourier_shape)


def build_survey(shape=(8, 9), dtype="float64", **changes):
    grid = fl.Grid(shape, (3.0, -3.0), dtype)
    settings = {
        "noise": build_inhomogeneous_noise(grid),
        "transfer": fl.Response(compute_scan_filter(grid), grid),
        "oversample": 1,
    } | changes
    return fl.Survey(
        build_mask_with_hole(grid), BEAM, ell_min=300, ell_max=3000, spectra=fl.fiducial_spectra(), **settings
    )


def build_posterior(survey, sample=ALL_PARAMETERS, **values):
    grid = survey.grid
    temperature = 40 * fl.Space(grid.replace(backend="cpu")).white_noise(5).to_backend(grid.backend)
    return survey.posterior(fl.Space(grid, 2).zeros(), sample, temperature, **values), temperature


def test_posterior_mean_with_sampled_or_fixed_systematics_matches_equation_1(rng):
    """The expected mean is computed in NumPy, with a potential of zero."""
    survey = build_survey(noise=5.0)
    posterior, temperature = build_posterior(survey)
    grid = survey.grid
    f = fl.Space(grid, 2).white_noise(rng)
    ell = np.maximum(grid.ell - 0.5, 0)

    def apply_filter(maps, response):
        return np.fft.irfft2(np.fft.rfft2(maps) * response, grid.shape)

    q, u = apply_filter(
        f.array, compute_scan_filter(grid) * (np.exp(-ell / 9000) + ell / 3e5 - 0.02 * np.cos(ell / 900))
    )
    signal = (
        1.1 * np.exp(2j * np.deg2rad(2)) * (q + 1j * u) + (0.02 - 0.01j) * temperature.array
    ) * survey.primary_channel.mask.array
    expected = apply_filter(
        np.stack([signal.real, signal.imag]), (ell > 300) & (ell < 3000) & (compute_scan_filter(grid) >= 0.9)
    )
    fields = {"f": f, "phi": fl.Space(grid).zeros()}
    leakage = {name: PARAMETER_VALUES[name] - offset for name, offset in survey.mimicked_leakage.items()}
    sampled = fl.evaluate(
        posterior.terms["d"].mean, **fields, **posterior.validate_values(PARAMETER_VALUES | leakage)
    )
    fixed = fl.evaluate(build_posterior(survey, (), **PARAMETER_VALUES)[0].terms["d"].mean, **fields)
    np.testing.assert_allclose(
        [flatten_pixels(sampled), flatten_pixels(fixed)], [expected.ravel()] * 2, atol=1e-7
    )


def test_mimicked_leakage_matches_bias_of_dense_fit():
    """Lensing is negligible, and the Fourier mask is oblique so that it biases both eps_Q and eps_U."""
    grid = fl.Grid((30, 32), (5.0, -5.0), "float64")
    table = fl.fiducial_spectra()
    spectra = Spectra(
        {name: table[name] for name in ("TT", "TE", "EE", "BB")}
        | {"PP": Spectrum(ELL, 1e-9 * table["PP"](ELL))}
    )
    transfer = fl.Response(1.0 * (abs(grid.lx + 0.5 * grid.ly) > 450), grid)
    survey = fl.Survey(build_mask_with_hole(grid), BEAM, 3.0, 300, 2000, spectra, transfer, oversample=1)
    space = fl.Space(grid, 2)
    beam = survey.smoothing()
    tt, te = survey.evaluate_temperature_spectra(grid)
    masks = survey.primary_channel.fourier_mask @ survey.primary_channel.pixel_mask @ beam
    response = compute_dense_matrix(masks.__matmul__, space)
    prior_matrix = compute_dense_matrix(survey.priors(survey.resolve_values())[0].__matmul__, space)
    weight = response.T @ np.linalg.solve(
        response @ prior_matrix @ response.T + fl.pixel_variance(3.0, grid) * np.eye(len(response)), response
    )
    c_tt, c_te = (
        compute_dense_matrix(fl.fourier_filter(grid, spectrum).__matmul__, fl.Space(grid))
        for spectrum in (tt, te)
    )
    cross_covariance = compute_dense_matrix(lambda f: fl.fourier_filter(grid, 1.0) @ f["E"], space).T @ c_te
    blocks = weight.reshape(2, grid.size, 2, grid.size)
    score = np.einsum("ixx->i", (weight @ cross_covariance).reshape(2, grid.size, grid.size))
    expected = np.linalg.solve(np.einsum("ixjy,xy->ij", blocks, c_tt), score)
    np.testing.assert_allclose(list(survey.mimicked_leakage.values()), expected, rtol=0.25)
    assert abs(survey.replace(transfer=None).mimicked_leakage["eps_Q"]) < 0.1 * abs(expected[0])


@pytest.mark.parametrize("sample", [ALL_PARAMETERS, ("A_f",)])
def test_systematics_gradients_match_finite_differences(sample):
    posterior, _ = build_posterior(build_survey(), sample)
    values = {
        name: np.array(value)
        for name, value in (PARAMETER_VALUES | {"delta_A_L": 0.3, "A_f": 1.1}).items()
        if name in sample
    }
    point = posterior.simulate(0) | values
    gradient = posterior.gradient(**point)
    for name, value in values.items():
        for entry in np.ndindex(value.shape):
            step = np.zeros(value.shape)
            step[entry] = 1e-6
            forward, backward = (posterior.logpdf(**point | {name: value + sign * step}) for sign in (1, -1))
            assert gradient[name][entry] == pytest.approx((forward - backward) / 2e-6, rel=1e-4, abs=1e-4), (
                name
            )


@pytest.mark.parametrize("form", ["safe", "paper"])
def test_delta_a_l_adds_lensed_minus_unlensed_spectra_to_data_covariance(form):
    survey = build_survey((10, 12), lensing_like=form)
    posterior, _ = build_posterior(survey, ["delta_A_L"])
    grid = survey.grid
    prior = posterior.parameters["delta_A_L"].prior
    space = fl.Space(grid, 2)
    ell = np.maximum(grid.ell - 0.5, 0)
    response = compute_dense_matrix(
        lambda f: fl.evaluate(posterior.terms["d"].mean, f=f, phi=fl.Space(grid).zeros()), space
    )

    def compute_covariances(delta_A_L):
        return [
            compute_dense_matrix(posterior.terms[name].cov.given({"delta_A_L": delta_A_L}).__matmul__, space)
            for name in "fd"
        ]

    def compute_lensing_power(name):
        return (fl.fiducial_spectra(True)[name](ell) - fl.fiducial_spectra()[name](ell)) * (ell < 3000)

    positive_part, negative_part = (
        fl.covariance(
            grid, **{name: np.maximum(sign * compute_lensing_power(name), 0) for name in ("EE", "BB")}
        )
        for sign in (1, -1)
    )
    prior_matrix, noise = compute_covariances(0.0)
    changed_prior_matrix, changed_noise = compute_covariances(0.1)
    expected = (
        0.1 * response @ compute_dense_matrix((positive_part - negative_part).__matmul__, space) @ response.T
    )
    np.testing.assert_allclose(
        response @ (changed_prior_matrix - prior_matrix) @ response.T + changed_noise - noise,
        expected,
        atol=1e-10,
    )
    assert np.array_equal(prior_matrix, changed_prior_matrix) == (form == "paper")
    assert (
        min(
            np.linalg.eigvalsh(matrix).min()
            for bound in (prior.low, prior.high)
            for matrix in compute_covariances(bound)
        )
        > -1e-9
    )


def test_delta_a_l_prior_bounds_depend_on_noise_level():
    grid = fl.Grid(96, 3.0)

    def compute_prior_bounds(noise, form):
        mask = fl.Map(np.ones(grid.shape), grid)
        spectra = fl.fiducial_spectra()
        survey = fl.Survey(mask, fl.gaussian_beam(1.2), noise, 300, 3000, spectra, lensing_like=form)
        return survey.lensing_like_power.prior.low, survey.lensing_like_power.prior.high

    assert compute_prior_bounds(5.8, "paper") == pytest.approx((-0.33, 0.24), rel=0.1)
    assert [compute_prior_bounds(noise, "safe")[0] for noise in (5.8, 1.0)] == pytest.approx(
        [-1.3, -0.04], rel=0.1
    )


def test_lensed_spectra_of_a_table_match_camb():
    actual = fl.lensed_spectra(Spectra(fl.fiducial_spectra(), source="a table"))
    ell = np.arange(100, 3000)
    for name in ("EE", "BB"):
        np.testing.assert_allclose(actual[name](ell), fl.fiducial_spectra(True)[name](ell), 0.01)


def test_a_phi_window_argument_selects_the_scaled_modes():
    survey = build_survey((16, 16), a_phi_window=(400, 1000))
    prior = build_posterior(survey, ["A_phi"])[0].terms["phi"].cov
    ell = survey.grid.ell - 0.5
    doubled, fiducial = (prior.given({"A_phi": value}).diagonal.array.real for value in (2.0, 1.0))
    np.testing.assert_allclose(doubled, fiducial * np.where((ell > 400) & (ell < 1000), 2, 1))


def test_gradient_at_fixed_fields_does_not_repeat_lensing():
    posterior, _ = build_posterior(build_survey(), ALL_PARAMETERS[:-1])
    point = posterior.simulate(0)
    fixed = posterior.given(f=point["f"], phi=point["phi"])
    fixed.logpdf()
    with fl.count_operations() as counts:
        fixed.gradient(**PARAMETER_VALUES)
    with fl.count_operations() as full_counts:
        posterior.logpdf(**point)
    assert counts["flow"] == 0 < full_counts["flow"]


def test_parameter_coupling_lets_leakage_chain_reach_its_marginal_width():
    survey = build_survey((16, 18), noise=1.0)
    posterior, _ = build_posterior(survey, ["P_cal", "eps_Q"])
    offset = survey.mimicked_leakage["eps_Q"]  # the model adds it to eps_Q
    truth = posterior.simulate(1, eps_Q=0.04)
    posterior = posterior.given(d=truth["d"], phi=truth["phi"])
    space = fl.Space.from_field(truth["f"])
    sampler = AdaptiveHmcSampler(posterior, warmup=12)
    state = sampler.initialize_state(np.random.default_rng(0))
    chain = []
    for _ in range(112):
        state, info = sampler.run_iteration(state)
        chain.append(info.point.values["eps_Q"])
    draws = np.array(chain[12:])

    def compute_mean(f, eps_Q=0.0):
        return fl.evaluate(posterior.terms["d"].mean, f=f, phi=truth["phi"], P_cal=1.0, eps_Q=eps_Q - offset)

    response = compute_dense_matrix(compute_mean, space)
    prior_matrix = compute_dense_matrix(posterior.terms["f"].cov.__matmul__, space)
    template = flatten_pixels(compute_mean(space.zeros(), 1.0))
    data_covariance = response @ prior_matrix @ response.T + np.eye(space.dimension) / 9
    weights = np.linalg.solve(data_covariance, template)
    sd = (weights @ template) ** -0.5
    assert draws.mean() == pytest.approx(sd**2 * weights @ flatten_pixels(truth["d"]) - offset, abs=0.5 * sd)
    assert draws.std() == pytest.approx(sd, rel=0.3)
    # Without the parameter coupling, the conditional width of P_cal is ten times below this bound.
    assert 1 / np.sqrt(state.mass.blocks["P_cal'"]) / PARAMETER_FREQUENCY > 0.1


def test_coupled_trajectory_has_second_order_energy_error_near_a_prior_bound():
    posterior, _ = build_posterior(build_survey((10, 12), noise=1.0), ["P_cal"])
    sampler = AdaptiveHmcSampler(posterior.with_data(d=posterior.simulate(0, P_cal=1.45)["d"]), warmup=8)
    state = sampler.initialize_state(np.random.default_rng(0))
    for _ in range(8):
        state, _ = sampler.run_iteration(state)
    active_names = sampler.target.field_names + sampler.target.parameter_names

    def evaluate(position):
        return sampler.target.evaluate(position, state.schedules, active_names)

    momentum = state.mass.draw_momentum(state.position, active_names, state.rng)
    momentum = momentum.with_blocks({"P_cal'": 4 * state.mass.blocks["P_cal'"]})
    (_, coarse_energy_error), (end, fine_energy_error) = (
        integrate_trajectory(
            evaluate, evaluate(state.position), momentum, state.mass, LEAPFROG, 1 / step_count, step_count
        )
        for step_count in (40, 80)
    )
    assert end.values["P_cal"] > 1.45
    assert fine_energy_error == pytest.approx(coarse_energy_error / 4, rel=0.1)
    assert abs(fine_energy_error) < 0.02


def test_sample_updates_every_systematic_on_each_backend(backend):
    posterior, _ = build_posterior(build_survey((10, 12), "float32").to_backend(backend))
    with pytest.warns(fl.ConvergenceWarning):
        chain = fl.sample(
            posterior.with_data(d=posterior.simulate(0)["d"]),
            chains=1,
            steps=4,
            warmup=2,
            seed=0,
            workers=fl.Workers(),
            progress=False,
        )
    assert all(np.ptp(chain["posterior"][name].values) > 0 for name in ALL_PARAMETERS)


@pytest.mark.parametrize(
    ("sample", "values", "expected_message"),
    [
        (["A_f", "P_cal"], {}, "not both"),
        (["eps_Q"], {}, "must include T"),
        ([], {"beta": [1.0]}, "2 numbers"),
        ([], {"P_cal": 3.0}, "outside its prior"),
        ([], {"w0": 70}, "no parameter w0"),
        ([], {"delta_A_L": -1.99}, "at this noise level"),
    ],
)
def test_posterior_rejects_invalid_or_degenerate_parameters(sample, values, expected_message):
    survey = build_survey(noise=0.5)
    with pytest.raises(fl.InputError, match=expected_message):
        survey.posterior(fl.Space(survey.grid, 2).zeros(), sample, **values)


def test_simulate_survey_gives_lensed_spectra_scaled_by_calibration():
    grid = fl.Grid(200, 3.0)
    survey = fl.Survey(build_mask_with_hole(grid), fl.gaussian_beam(0), 0.1, 300, 3000, fl.fiducial_spectra())
    window = fl.Map(np.outer(*[np.hanning(200)] * 2), grid)  # a sharper window would mix E into B
    maps = window * fl.simulate_survey(survey, 0, P_cal=1.2).maps / np.sqrt((window.array**2).mean())
    for name, gain, low in (("TT", 1, 680), ("TE", 1.2, 680), ("EE", 1.44, 680), ("BB", 1.44, 1500)):
        expected = gain * fl.fiducial_spectra(True)[name](np.arange(low, low + 170)).mean()
        actual = fl.power_spectrum(maps, bins=[low, low + 170])[name][0]
        assert actual == pytest.approx(expected, rel=0.35), name
