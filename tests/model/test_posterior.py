import pickle

import numpy as np
import pytest
from scipy.stats import multivariate_normal, norm

import fieldlens as fl
from tests.expressions.differences import assert_gradients_match
from tests.operators import dense
from tests.operators.dense import assert_close, flatten_pixels, make_small_space

SPECTRA = {0: ["TT"], 2: ["EE", "BB"], (0, 2): ["TT", "EE", "BB"]}


def build_lensing_model(spin=2, shape=(8, 8), dtype="float64"):
    """Return a posterior with each type of parameter and a null mode at l = 0, and values to evaluate."""
    space = make_small_space(spin, shape, dtype)
    rng = np.random.default_rng(3)
    theory = fl.fiducial_spectra(True)
    grid = space.grid
    template = space.white_noise(rng)
    f = fl.Latent("f", grid, spin=spin)
    phi = fl.Latent("phi", grid)
    A_f, A_phi, P_cal = (fl.Parameter(name, 1.0, fl.Uniform(0, 3)) for name in ("A_f", "A_phi", "P_cal"))
    psi = fl.Parameter("psi", 0.0, fl.Uniform(-5, 5))
    eps = fl.Parameter("eps", 0.0)
    beta = fl.Parameter("beta", 0.0, fl.Gaussian(), shape=(2,))
    C_f = fl.covariance(grid, "C_f", **{name: theory[name] for name in SPECTRA[spin]})
    C_phi = fl.covariance(grid, "C_phi", PP=fl.fiducial_spectra()["PP"])
    V = fl.fourier_filter(grid, lambda k: k < 2000, "V")
    B = fl.fourier_filter(grid, fl.gaussian_beam(2), "B")
    R = fl.Rotation(degrees=psi) if spin else 1
    signal = (
        P_cal
        * R
        @ (B + beta[0] * V + beta[1] * B @ B)
        @ fl.LenseFlow(phi, tolerance=1e-10 if dtype == "float64" else 1e-4)
        @ f
    )
    mask, W = (
        dense.make_pixel_diagonal(space, rng, structure).operator for structure in ("singular", "positive")
    )
    N = dense.make_fourier_diagonal(space, rng).operator
    posterior = fl.Posterior(
        fl.Normal(fl.Observed("d", space.zeros()), mean=mask @ (signal + eps * template), cov=W @ N @ W.H),
        fl.Normal(f, cov=A_f * C_f),
        fl.Normal(phi, cov=C_phi + (A_phi - 1) * V @ C_phi),
    )
    values = posterior.simulate(rng)
    posterior = posterior.with_data(d=values.pop("d"))
    non_default_values = {
        "A_f": 0.8,
        "A_phi": 1.3,
        "P_cal": 1.1,
        "psi": 2.0,
        "eps": 0.2,
        "beta": np.array([0.1, -0.2]),
    }
    return posterior, {name: non_default_values.get(name, value) for name, value in values.items()}


@pytest.mark.parametrize(("spin", "shape"), [(0, (7, 7)), (2, (8, 8)), ((0, 2), (6, 10))])
def test_gradients_match_finite_differences(spin, shape, rng):
    posterior, values = build_lensing_model(spin, shape)
    gradients = posterior.gradient(**values)
    assert gradients.keys() == values.keys()
    assert_gradients_match(posterior.logpdf, values, gradients, rng, tolerance=1e-5)


def test_float32_logpdf_and_gradients_match_float64():
    (single, single_gradients), (double, double_gradients) = (
        posterior.logpdf_and_gradient(**values)
        for posterior, values in (build_lensing_model(dtype="float32"), build_lensing_model(dtype="float64"))
    )
    assert single == pytest.approx(double, rel=1e-5)
    for name, expected in double_gradients.items():
        to_array = flatten_pixels if isinstance(expected, fl.Field) else np.asarray
        assert_close(to_array(single_gradients[name]), to_array(expected), 1e-3)


@pytest.mark.parametrize("batched_names", [["f"], ["phi"], ["psi"], ["beta", "A_phi"], ["f", "phi", "P_cal"]])
def test_batched_values_match_loop_over_elements(batched_names):
    posterior, values = build_lensing_model()
    elements = [values | {name: scale * values[name] for name in batched_names} for scale in (1.0, 0.5)]
    batch = values | {name: values[name] * np.array([1, 0.5]) for name in batched_names}
    batch["beta"] = (
        np.array([element["beta"] for element in elements]) if "beta" in batched_names else values["beta"]
    )
    log_densities, gradients = posterior.logpdf_and_gradient(**batch)
    for index, element in enumerate(elements):
        log_density, expected = posterior.logpdf_and_gradient(**element)
        assert log_densities[index] == pytest.approx(log_density, rel=1e-9)
        for name, expected_gradient in expected.items():
            to_array = flatten_pixels if isinstance(expected_gradient, fl.Field) else np.asarray
            assert_close(to_array(gradients[name][index]), to_array(expected_gradient), 1e-7)


def test_lensed_field_is_computed_once_for_two_operator_products():
    posterior, values = build_lensing_model()
    f = posterior.latents["f"]
    flow = fl.LenseFlow(posterior.latents["phi"])
    a = posterior.parameters["P_cal"]
    rotation = fl.Rotation(degrees=posterior.parameters["psi"])
    beam = fl.fourier_filter(f.space.grid, 0.5)
    with fl.count_operations() as counts:
        fl.evaluate(a * rotation @ beam @ flow @ f + beam @ flow @ f, **values)
    assert counts["flow"] == 1


def test_gradient_uses_one_forward_and_one_adjoint_flow():
    posterior, values = build_lensing_model()
    with fl.count_operations() as counts:
        posterior.gradient(**values)
    assert counts["flow"] == 2


def test_given_fields_are_lensed_once_for_all_parameter_values():
    posterior, values = build_lensing_model()
    log_density, gradients = posterior.logpdf_and_gradient(**values)
    with fl.count_operations() as counts:
        conditional = posterior.given(f=values.pop("f"), phi=values.pop("phi"))
        assert conditional.logpdf(P_cal=0.7, psi=1.0) != log_density
        conditional_log_density, conditional_gradients = conditional.logpdf_and_gradient(**values)
    assert counts["flow"] == 1
    assert conditional_log_density == pytest.approx(log_density)
    assert conditional_gradients.keys() == values.keys()
    for name in values:
        assert_close(conditional_gradients[name], gradients[name])


def test_pickled_posterior_has_same_logpdf():
    posterior, values = build_lensing_model()
    log_density = posterior.logpdf(**values)
    assert pickle.loads(pickle.dumps(posterior)).logpdf(**values) == log_density


def test_logpdf_is_minus_infinity_outside_prior():
    posterior, values = build_lensing_model()
    log_densities = posterior.logpdf(**values | {"A_phi": [-1.0, 1.0, 3.5]})
    assert np.isneginf(log_densities).tolist() == [True, False, True]


def test_two_observations_of_one_field_match_joint_dense_normal(rng):
    space = make_small_space()
    c, c_matrix = dense.make_fourier_diagonal(space, rng)
    w, w_matrix = dense.make_pixel_diagonal(space, rng, "singular")
    f = fl.Latent("f", space.grid, spin=2)
    gain = fl.Parameter("gain", 1.0, fl.Gaussian(1, 0.5))
    offset = space.white_noise(rng)
    identity = np.eye(space.dimension)
    posterior = fl.Posterior(
        fl.Normal(fl.Observed("d1", space.zeros()), mean=gain * w @ f, cov=0.5),
        fl.Normal(fl.Observed("d2", space.zeros()), mean=fl.Rotation(degrees=30) @ f + offset, cov=c),
        fl.Normal(f, cov=c),
    )
    response = np.vstack([identity, 1.4 * w_matrix, dense.build_rotation_matrix(space, 30)])
    joint = response @ c_matrix @ response.T + np.kron(np.diag([0, 0.5, 0]), identity)
    joint += np.kron(np.diag([0, 0, 1]), c_matrix)

    def flatten_centered(draw):
        return np.concatenate(
            [flatten_pixels(draw["f"]), flatten_pixels(draw["d1"]), flatten_pixels(draw["d2"] - offset)],
            axis=-1,
        )

    dense.assert_drawn_from(flatten_centered(posterior.simulate(rng, batch=(8000,), gain=1.4)), joint)
    draw = posterior.simulate(rng, gain=1.4)
    expected = multivariate_normal(cov=joint).logpdf(flatten_centered(draw)) + norm(1, 0.5).logpdf(1.4)
    observed = posterior.with_data(d1=draw["d1"], d2=draw["d2"])
    assert observed.logpdf(f=draw["f"], gain=1.4) == pytest.approx(expected)
    assert observed.chi_squared(f=draw["f"])["f"] == pytest.approx(
        flatten_pixels(draw["f"]) @ np.linalg.solve(c_matrix, flatten_pixels(draw["f"]))
    )


def test_simulate_draws_independent_noise_for_each_element_of_batched_mean(rng):
    space = make_small_space()
    posterior = fl.Posterior(fl.Normal(fl.Observed("d", space.zeros()), mean=space.zeros((2,)), cov=1))
    first, second = posterior.simulate(rng)["d"]
    assert not np.array_equal(first.array, second.array)


def test_simulate_is_reproducible_from_seed_and_keeps_passed_fields():
    posterior, values = build_lensing_model()
    first, same_seed, other_seed = (posterior.simulate(seed, phi=values["phi"]) for seed in (1, 1, 2))
    assert np.array_equal(first["d"].array, same_seed["d"].array)
    assert not np.array_equal(first["d"].array, other_seed["d"].array)
    assert first["phi"] is values["phi"]


@pytest.mark.parametrize("role", ["mask", "beam", "lensing"])
@pytest.mark.parametrize(
    ("replacement", "factor"), [(1, 1), (0.5, 0.5), (np.float32(2), 2), (fl.Identity(), 1)]
)
def test_number_or_identity_can_replace_any_operator_in_mean(role, replacement, factor, rng):
    space = make_small_space()
    pairs = {
        "mask": dense.make_pixel_diagonal(space, rng),
        "beam": dense.make_fourier_diagonal(space, rng),
        "lensing": dense.make_rotation(space, 10),
    } | {role: (replacement, factor * np.eye(space.dimension))}
    (mask, beam, lensing), matrices = zip(*pairs.values(), strict=True)
    f = fl.Latent("f", space.grid, spin=2)
    d = fl.Observed("d", space.zeros())
    for mean in (mask @ beam @ lensing @ f, mask @ (beam @ (lensing @ f))):
        posterior = fl.Posterior(fl.Normal(f, cov=1), fl.Normal(d, mean=mean, cov=0.01))
        draw = posterior.simulate(rng)
        noise = flatten_pixels(draw["d"]) - np.linalg.multi_dot(matrices) @ flatten_pixels(draw["f"])
        assert 0.06 < noise.std() < 0.14
        expected = norm.logpdf(flatten_pixels(draw["f"])).sum() + norm(0, 0.1).logpdf(noise).sum()
        assert posterior.with_data(d=draw["d"]).logpdf(f=draw["f"]) == pytest.approx(expected)


def test_strided_big_endian_read_only_arrays_are_accepted_and_unmodified(rng):
    grid = make_small_space().grid
    shapes = [(2, *grid.shape), grid.shape, grid.fourier_shape, (2,), (3,)]
    native_arrays = [rng.uniform(1, 2, shape) for shape in shapes]
    strided_arrays = [np.repeat(array, 2, axis=-1).astype(">f8")[..., ::2] for array in native_arrays]
    for array in strided_arrays:
        array.flags.writeable = False

    def evaluate_posterior(data, weights, spectrum, coefficients, batch_factors):
        beta = fl.Parameter("beta", coefficients, shape=(2,))
        data = fl.QUMap(data, grid)
        mean = (
            beta[1]
            * batch_factors
            * fl.Rotation(degrees=batch_factors)
            @ fl.Diagonal(fl.Map(weights, grid))
            @ data
        )
        cov = fl.covariance(grid, EE=spectrum, BB=spectrum)
        posterior = fl.Posterior(fl.Normal(fl.Observed("d", data), mean=mean, cov=cov))
        return posterior.logpdf(), posterior.gradient(beta=coefficients)["beta"][:, 1]

    assert np.array_equal(evaluate_posterior(*strided_arrays), evaluate_posterior(*native_arrays))
    assert all(map(np.array_equal, strided_arrays, native_arrays))


def test_latex_contains_each_distribution():
    latex = build_lensing_model()[0]._repr_latex_()
    for expected_text in (
        r"f &\sim \mathcal{N}\left(0,\; A_{f}\,C_{f}\right)",
        r"C_{\phi} + \left(A_{\phi} - 1\right)\,V\,C_{\phi}",
        r"P_{\mathrm{cal}}\,R\left(\psi\right)\,\left(B + {\beta}_{0}\,V",
        r"L\left(\phi\right)\,f",
        r"\psi &\sim \mathcal{U}\left(-5, 5\right)",
    ):
        assert expected_text in latex


def test_posterior_rejects_invalid_terms():
    grid = make_small_space().grid
    x = fl.Latent("x", grid)
    y = fl.Latent("y", grid)
    for terms, expected_message in [
        ([], "one or more Normal"),
        ([fl.Normal(2 * x, cov=1)], "Latent or an Observed"),
        ([fl.Normal(x, cov=1), fl.Normal(x, cov=2)], "more than one"),
        ([fl.Normal(x, mean=y, cov=1)], "y has no distribution"),
        ([fl.Normal(x, mean=y, cov=1), fl.Normal(y, mean=x, cov=1)], "circular dependency"),
        ([fl.Normal(x, cov=1), fl.Normal(fl.Latent("x", grid), cov=1)], "two different symbols"),
    ]:
        with pytest.raises(fl.InputError, match=expected_message):
            fl.Posterior(*terms)


def test_posterior_methods_reject_invalid_values():
    posterior, values = build_lensing_model()
    f = values["f"]
    for invalid_values, expected_message in [
        ({"A_fi": 1.0}, "has no A_fi"),
        ({"f": f.array}, "f must be a field of spin 2"),
        ({"f": make_small_space().zeros()}, "f must be on"),
        ({"f": f * np.nan}, "NaN"),
        ({"d": f * np.nan}, "d contains NaN"),
        ({"psi": np.nan}, "psi must be finite"),
        ({"beta": 1.0}, "beta has 2 entries"),
        ({"A_phi": np.ones(2), "psi": np.ones(3)}, "do not broadcast"),
    ]:
        with pytest.raises(fl.InputError, match=expected_message):
            posterior.logpdf(**values | invalid_values)
    with pytest.raises(fl.InputError, match="no value was given for phi"):
        posterior.logpdf(f=f)
    with pytest.raises(fl.InputError, match="f is not observed"):
        posterior.with_data(f=f)
