"""Compares the density and simulator of one Gaussian field with dense matrices."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import fieldlens as fl
from tests.expressions.differences import assert_gradients_match
from tests.operators import dense
from tests.operators.dense import assert_close, flatten_pixels, make_small_space

SPACE = make_small_space()
A = fl.Parameter("A", 1.0)

# Each takes an amplitude, three operators or matrices, the identity and the adjoint function.
COVARIANCES = {
    "white": lambda a, w, c, r, identity, adjoint: a * identity,
    "multiple": lambda a, w, c, r, identity, adjoint: a * c,
    "merged": lambda a, w, c, r, identity, adjoint: c + (a - 1) * c @ c + a**2 * identity,
    "sandwich": lambda a, w, c, r, identity, adjoint: a * (r @ w @ c @ adjoint(r @ w)),
    "symbolic outer factors": lambda a, w, c, r, identity, adjoint: (
        (w + a * identity) @ c @ (w + a * identity)
    ),
    "symbolic inner factor": lambda a, w, c, r, identity, adjoint: w @ (c + a * identity) @ w,
    "no closed form": lambda a, w, c, r, identity, adjoint: a * c + w,
}


def build_posterior_and_matrix(name, rng):
    """Return a posterior of one field with the parameter A, and its dense covariance as a function of A."""
    operators, matrices = zip(
        dense.make_pixel_diagonal(SPACE, rng),
        dense.make_fourier_diagonal(SPACE, rng),
        dense.make_rotation(SPACE, rng.uniform(-90, 90, SPACE.grid.shape)),
        (fl.Identity(), np.eye(SPACE.dimension)),
        strict=True,
    )
    cov = COVARIANCES[name](A, *operators, lambda operator: operator.H)
    return build_posterior(cov), lambda a: COVARIANCES[name](a, *matrices, np.transpose)


def build_posterior(cov):
    return fl.Posterior(fl.Normal(fl.Latent("x", SPACE.grid, spin=2), cov=cov))


@pytest.mark.parametrize("name", COVARIANCES)
def test_logpdf_and_gradients_match_dense_normal(name, rng):
    posterior, compute_matrix = build_posterior_and_matrix(name, rng)

    def compute_dense_logpdf(x, A):
        return multivariate_normal(cov=compute_matrix(A)).logpdf(flatten_pixels(x))

    values = {"x": SPACE.white_noise(rng).to(fl.EBMap), "A": 1.3}
    log_density, gradients = posterior.logpdf_and_gradient(**values)
    assert log_density == pytest.approx(compute_dense_logpdf(**values), rel=1e-9)
    assert posterior.given(A=1.3).logpdf(x=values["x"]) == pytest.approx(log_density, rel=1e-9)
    assert gradients.keys() == values.keys()
    assert_gradients_match(compute_dense_logpdf, values, gradients, rng)


@pytest.mark.parametrize("name", COVARIANCES)
def test_batched_parameter_matches_loop_over_elements(name, rng):
    posterior = build_posterior_and_matrix(name, rng)[0]
    x = SPACE.white_noise(rng)
    amplitudes = np.array([0.8, 2.0])
    log_densities, gradients = posterior.logpdf_and_gradient(x=x, A=amplitudes)
    for index, amplitude in enumerate(amplitudes):
        log_density, gradient = posterior.logpdf_and_gradient(x=x, A=amplitude)
        assert_close([log_densities[index], gradients["A"][index]], [log_density, gradient["A"]], 1e-8)
        assert_close(flatten_pixels(gradients["x"][index]), flatten_pixels(gradient["x"]), 1e-8)


@pytest.mark.parametrize("name", COVARIANCES)
def test_simulate_draws_with_specified_covariance(name, rng):
    posterior, compute_matrix = build_posterior_and_matrix(name, rng)
    dense.assert_drawn_from(
        flatten_pixels(posterior.simulate(rng, batch=(8000,), A=1.5)["x"]), compute_matrix(1.5)
    )


def test_logpdf_of_singular_covariance_ignores_null_modes(rng):
    cov, matrix = dense.make_fourier_diagonal(SPACE, rng, "singular")
    x = cov.sample(rng)
    posterior = build_posterior(A * cov)
    expected = multivariate_normal(cov=2 * matrix, allow_singular=True).logpdf(flatten_pixels(x))
    assert posterior.logpdf(x=x, A=2) == pytest.approx(expected)
    assert posterior.logpdf(x=x + (1 - cov.pinv @ cov) @ SPACE.white_noise(rng), A=2) == pytest.approx(
        expected
    )


def test_logpdf_of_sandwich_uses_modes_of_inner_covariance_and_outer_jacobian(rng):
    cov, matrix = dense.make_fourier_diagonal(SPACE, rng, "singular")
    w, w_matrix = dense.make_pixel_diagonal(SPACE, rng)
    outer = w + fl.Rotation(degrees=20)
    inner = cov.sample(rng)
    log_jacobian = np.linalg.slogdet(w_matrix + dense.build_rotation_matrix(SPACE, 20))[1]
    expected = (
        multivariate_normal(cov=2 * matrix, allow_singular=True).logpdf(flatten_pixels(inner)) - log_jacobian
    )
    assert build_posterior(A * outer @ cov @ outer.H).logpdf(x=outer @ inner, A=2) == pytest.approx(expected)


def test_logpdf_rejects_negative_variance(rng):
    w = dense.make_pixel_diagonal(SPACE, rng).operator
    c = dense.make_fourier_diagonal(SPACE, rng).operator
    for cov in (A * c, c + A, A * c + w, w - c):
        posterior = build_posterior(cov)
        with pytest.raises(fl.FieldlensError, match="not positive"):
            posterior.logpdf(x=SPACE.white_noise(rng), **dict.fromkeys(posterior.parameters, -1.2))


def test_normal_rejects_invalid_variable_covariance_or_mean(rng):
    x = fl.Latent("x", SPACE.grid, spin=2)
    c = dense.make_fourier_diagonal(SPACE, rng).operator
    mask = dense.make_pixel_diagonal(SPACE, rng, "singular").operator
    for variable, options, expected_message in [
        (A, {"cov": 1}, "variable must be a field"),
        (x, {"cov": SPACE.zeros()}, "Diagonal"),
        (x, {"cov": -1}, "not a covariance"),
        (x, {"cov": 0}, "is zero"),
        (x, {"cov": mask @ c}, "self-adjoint"),
        (x, {"cov": mask @ c @ mask}, "Put a mask in the mean"),
        (x, {"cov": fl.covariance(SPACE.grid, TT=1.0)}, "spin 0; got spin 2"),
        (x, {"cov": 1, "mean": SPACE.zeros().array}, "must be a field .* got ndarray"),
    ]:
        with pytest.raises(fl.FieldlensError, match=expected_message):
            fl.Normal(variable, **options)
