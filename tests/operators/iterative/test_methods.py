"""Iterative inverses, square roots and log-determinants."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.operators import conjugate_gradient
from tests.operators import dense
from tests.operators.dense import (
    OperatorWithMatrix,
    assert_close,
    assert_matches_matrix,
    compute_matrix,
    flatten_pixels,
    make_small_space,
)


def make_sum(space, rng, entry_type="positive"):
    """Make the sum of a pixel diagonal and a Fourier diagonal, which has no closed forms."""
    w, w_matrix = dense.make_pixel_diagonal(space, rng, entry_type)
    c, c_matrix = dense.make_fourier_diagonal(space, rng, entry_type)
    return OperatorWithMatrix(w + 3 * c, w_matrix + 3 * c_matrix)


def make_singular_sum(space, rng):
    """Make a sum whose terms both vanish on the masked pixels, which its structure does not reveal."""
    mask, mask_matrix = dense.make_pixel_diagonal(space, rng, "singular")
    c, c_matrix = dense.make_fourier_diagonal(space, rng)
    return OperatorWithMatrix(mask @ c @ mask + mask, mask_matrix @ c_matrix @ mask_matrix + mask_matrix)


@pytest.mark.parametrize("entry_type", ["positive", "general"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-4), ("float64", 1e-8)])
def test_inverse_of_sum_matches_dense_inverse(entry_type, dtype, tolerance, rng):
    space = make_small_space(dtype=dtype)
    operator, matrix = make_sum(space, rng, entry_type)
    assert_matches_matrix(operator.inv, np.linalg.inv(matrix), space, tolerance)
    assert_matches_matrix(operator.inv.H, np.linalg.inv(matrix).T, space, tolerance)
    assert operator.inv.inv is operator


def test_inverse_of_indefinite_sum_matches_dense_inverse(rng):
    space = make_small_space()
    w, w_matrix = dense.make_pixel_diagonal(space, rng, "general")
    c, c_matrix = dense.make_fourier_diagonal(space, rng)
    assert_matches_matrix((w + 0.1 * c).inv, np.linalg.inv(w_matrix + 0.1 * c_matrix), space, 1e-8)


def test_batched_cg_with_unequal_iteration_counts_matches_separate_solves(rng):
    space = make_small_space()
    w = dense.make_pixel_diagonal(space, rng).operator
    c = dense.make_fourier_diagonal(space, rng).operator
    weights = np.array([0.0, 1e-3, 30.0, 1.0])
    fields = np.array([1, 1e8, 1e-8, 0]) * space.white_noise(rng)

    def solve_system(weight, field):
        return conjugate_gradient((c + weight * w).__matmul__, field, c.inv.__matmul__, tolerance=1e-4)

    batched_solution = solve_system(weights, fields)
    separate_solutions = list(map(solve_system, weights, fields))
    assert len({solution.iterations for solution in separate_solutions}) == 4
    assert batched_solution.iterations == max(solution.iterations for solution in separate_solutions)
    for actual, expected in zip(batched_solution.field, separate_solutions, strict=True):
        assert_close(flatten_pixels(actual), flatten_pixels(expected.field), 1e-12)


def test_inverse_raises_convergence_error_at_max_iterations(rng):
    space = make_small_space()
    with pytest.raises(fl.ConvergenceError, match="in 2 iterations"):
        fl.Inverse(make_sum(space, rng).operator, max_iterations=2) @ space.white_noise(rng)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("left_factor", [1, fl.Rotation(degrees=20)])
def test_inverse_of_singular_sum_raises_convergence_error(dtype, left_factor, rng):
    space = make_small_space(dtype=dtype)
    with pytest.raises(fl.ConvergenceError):
        fl.Inverse(left_factor @ make_singular_sum(space, rng).operator) @ space.white_noise(rng)


def test_inverse_rejects_nan_right_hand_side(rng):
    space = make_small_space()
    with pytest.raises(fl.InputError, match="NaN"):
        make_sum(space, rng).operator.inv @ (np.nan * space.white_noise(rng))


def test_pseudo_inverse_of_singular_sum_matches_dense_pseudo_inverse(rng):
    space = make_small_space()
    operator, matrix = make_singular_sum(space, rng)
    assert_matches_matrix(operator.pinv, np.linalg.pinv(matrix, 1e-10), space, 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_square_root_of_sum_reproduces_matrix_and_has_consistent_adjoint(dtype, rng):
    space = make_small_space(0, dtype=dtype)
    operator, matrix = make_sum(space, rng)
    root = compute_matrix(operator.sqrt, space)
    assert_close(root @ root.T, matrix, 2e-4)
    assert_matches_matrix(operator.sqrt.H, root.T, space, 2e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_square_root_of_singular_noise_fill_covariance_reproduces_matrix(dtype):
    space = make_small_space(0, (6, 10), dtype)
    variance = 1e-6
    pixel_mask = np.ones(space.grid.shape)
    pixel_mask[:2, :3] = 0
    pixel_mask[2, :3] = 0.5
    mask = fl.fourier_filter(space.grid, lambda k: k < 4000) @ fl.Diagonal(fl.Map(pixel_mask, space.grid))
    fourier_mask = np.hypot(*dense.compute_wavenumbers(space.grid)) < 4000
    mask_matrix = dense.build_diagonal_matrix(space, fl.Basis.EB_FOURIER, fourier_mask) * pixel_mask.ravel()
    expected = variance * (np.eye(space.dimension) - mask_matrix @ mask_matrix.T)
    assert np.linalg.matrix_rank(expected, 1e-10 * variance) < space.dimension
    root = compute_matrix((variance - mask @ variance @ mask.H).sqrt, space)
    assert_close(root @ root.T, expected, 3e-4)


def test_square_root_rejects_non_positive_operator(rng):
    space = make_small_space()
    w = dense.make_pixel_diagonal(space, rng).operator
    c = dense.make_fourier_diagonal(space, rng).operator
    for operator in (w @ c, -(w + c)):
        with pytest.raises(fl.InputError, match="not a covariance"):
            _ = operator.sqrt
    with pytest.raises(fl.ConvergenceError, match="not positive"):
        (w - c).sample(rng)


@pytest.mark.parametrize("entry_type", ["positive", "general"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logdet_is_exact_when_dimension_is_below_probe_count(entry_type, dtype, rng):
    operator, matrix = make_sum(make_small_space(dtype=dtype), rng, entry_type)
    expected = np.linalg.slogdet(matrix)[1]
    assert operator.logdet() == pytest.approx(expected, abs=1e-3)
    assert operator.inv.logdet() == pytest.approx(-expected, abs=1e-3)


def test_estimate_logdet_scatter_matches_reported_standard_error(rng):
    operator, matrix = make_sum(make_small_space(shape=(9, 8)), rng)
    results = [fl.estimate_logdet(operator, probes=16, seed=seed) for seed in range(30)]
    estimates, standard_errors = np.transpose(results)
    z_scores = (estimates - np.linalg.slogdet(matrix)[1]) / standard_errors
    assert standard_errors.max() < 0.5
    assert abs(z_scores.mean()) < 0.6
    assert 0.6 < z_scores.std() < 1.5


def test_batched_logdet_and_square_root_match_separate_operators(rng):
    space = make_small_space(0, (9, 8))
    weights = np.array([0.1, 5.0])
    w = dense.make_pixel_diagonal(space, rng).operator
    c = dense.make_fourier_diagonal(space, rng).operator
    batched = c + weights * w
    operators = [c + weight * w for weight in weights]
    field = space.white_noise(rng)
    assert_close(batched.logdet(), [operator.logdet() for operator in operators], 1e-6)
    expected = [flatten_pixels(operator.sqrt @ field) for operator in operators]
    assert_close(flatten_pixels(batched.sqrt @ field), expected, 1e-8)


def test_logdet_of_singular_sum_raises_singular_error(rng):
    with pytest.raises(fl.SingularError, match="null modes"):
        make_singular_sum(make_small_space(), rng).operator.logdet()


def test_logdet_of_sandwich_with_null_monopole_matches_pseudo_determinant(rng):
    space = make_small_space(shape=(9, 8))
    w, w_matrix = dense.make_pixel_diagonal(space, rng)
    c = fl.fourier_filter(space.grid, lambda k: k / 1000)
    wavenumbers = np.hypot(*dense.compute_wavenumbers(space.grid))
    c_matrix = dense.build_diagonal_matrix(space, fl.Basis.EB_FOURIER, wavenumbers / 1000)
    expected = dense.compute_log_pseudo_determinant(w_matrix @ c_matrix @ w_matrix)
    assert (w @ c @ w).logdet() == pytest.approx(expected, abs=0.1)
