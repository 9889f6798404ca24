"""Scalar multiples, sums and products of operators, compared with the same algebra on dense matrices."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fieldlens as fl
from tests.operators import dense
from tests.operators.dense import (
    OperatorWithMatrix,
    assert_close,
    assert_matches_matrix,
    compute_matrix,
    flatten_pixels,
    make_small_space,
)
from tests.strategies import grids, seeds, spins

# Each formula applies to operators and to matrices, given the matching function for the adjoint.
OPERATIONS = {
    "product": lambda a, b, adjoint: a @ b,
    "sum": lambda a, b, adjoint: a + b,
    "difference": lambda a, b, adjoint: 0.3 * a - b,
    "negative": lambda a, b, adjoint: -a,
    "multiple": lambda a, b, adjoint: a / 0.7,
    "adjoint": lambda a, b, adjoint: adjoint(a),
    "sandwich middle": lambda a, b, adjoint: b @ a @ adjoint(b),
    "sandwich outer": lambda a, b, adjoint: a @ b @ adjoint(a),
    "square": lambda a, b, adjoint: adjoint(a) @ a,
}


def get_adjoint(operator):
    return operator.H


@st.composite
def generate_leaf_operators(draw, space, entry_types):
    rng = np.random.default_rng(draw(seeds()))
    choices = [*entry_types, *entry_types, "identity"]  # diagonals are twice as likely
    if space.spin != 0:
        choices += ["uniform rotation", "pixel rotation"]
    choice = draw(st.sampled_from(choices))
    if choice == "identity":
        return OperatorWithMatrix(fl.Identity(), np.eye(space.dimension))
    if choice == "uniform rotation":
        return dense.make_rotation(space, rng.uniform(-90, 90))
    if choice == "pixel rotation":
        return dense.make_rotation(space, rng.uniform(-90, 90, space.grid.shape))
    return dense.make_diagonal(space, draw(st.sampled_from(fl.Basis)), rng, choice, draw(st.booleans()))


@st.composite
def generate_composites(
    draw, operation_names=tuple(OPERATIONS), entry_types=("positive", "singular", "general")
):
    space = fl.Space(draw(grids()), draw(spins()))
    operator, matrix = draw(generate_leaf_operators(space, entry_types))
    for name in draw(st.lists(st.sampled_from(operation_names), min_size=1, max_size=4)):
        other = draw(generate_leaf_operators(space, entry_types))
        operator = OPERATIONS[name](operator, other.operator, get_adjoint)
        matrix = OPERATIONS[name](matrix, other.matrix, np.transpose)
    return space, operator, matrix


@settings(max_examples=120)
@given(generate_composites())
def test_composite_action_and_structure_flags_match_dense_matrix(case):
    space, operator, matrix = case
    assert_matches_matrix(operator, matrix, space)
    assert_matches_matrix(operator.H, matrix.T, space)
    if operator.self_adjoint or operator.positive:
        assert_close(matrix, matrix.T)
    if operator.positive:
        assert np.linalg.eigvalsh(matrix).min() >= -1e-10 * abs(matrix).max()
    if operator.orthogonal:
        assert_close(matrix @ matrix.T, np.eye(space.dimension))


@given(
    generate_composites(
        operation_names=("product", "negative", "multiple", "adjoint", "sandwich middle"),
        entry_types=("positive", "general"),
    )
)
def test_product_of_invertible_factors_has_exact_inverse_and_logdet(case):
    space, operator, matrix = case
    for inverse in (operator.inv, operator.pinv):
        assert_matches_matrix(inverse, np.linalg.inv(matrix), space)
    assert operator.logdet(space) == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-8)


@given(generate_composites())
def test_pickle_round_trip_preserves_action_and_structure_flags(case):
    space, operator, matrix = case
    expected_flags = operator.self_adjoint, operator.positive, operator.orthogonal
    copy = pickle.loads(pickle.dumps(operator))
    assert (copy.self_adjoint, copy.positive, copy.orthogonal) == expected_flags
    assert_matches_matrix(copy, matrix, space)


# w: signed pixel diagonal; c: non-negative Fourier diagonal; d: complex Fourier diagonal; r: rotation.
COVARIANCE_FORMULAS = {
    "sandwich": lambda w, c, d, r, adjoint: w @ c @ adjoint(w),
    "multiple": lambda w, c, d, r, adjoint: 2.5 * (r @ w @ c @ adjoint(r @ w)),
    "merged outer factors": lambda w, c, d, r, adjoint: d @ c @ d @ w @ w @ adjoint(d) @ c @ adjoint(d),
    "complex square": lambda w, c, d, r, adjoint: d @ c @ adjoint(d),
    "square": lambda w, c, d, r, adjoint: adjoint(w @ d) @ (w @ d),
}


def make_covariance(formula, rng, middle_entry_type):
    space = make_small_space()
    operators, matrices = zip(
        dense.make_pixel_diagonal(space, rng, "general"),
        dense.make_fourier_diagonal(space, rng, middle_entry_type),
        dense.make_fourier_diagonal(space, rng, "general"),
        dense.make_rotation(space, rng.uniform(-90, 90, space.grid.shape)),
        strict=True,
    )
    return space, formula(*operators, get_adjoint), formula(*matrices, np.transpose)


@pytest.mark.parametrize("name", COVARIANCE_FORMULAS)
@pytest.mark.parametrize("middle_entry_type", ["positive", "singular"])
def test_sandwich_is_positive_and_has_exact_square_root(name, middle_entry_type, rng):
    space, operator, matrix = make_covariance(COVARIANCE_FORMULAS[name], rng, middle_entry_type)
    assert operator.positive
    root = compute_matrix(operator.sqrt, space)
    assert_close(root @ root.T, matrix)


@pytest.mark.parametrize(
    "formula",
    [
        COVARIANCE_FORMULAS["multiple"],
        COVARIANCE_FORMULAS["complex square"],
        lambda w, c, d, r, adjoint: w @ w + 2 * c,
    ],
    ids=["multiple", "complex square", "sum"],
)
def test_sample_has_operator_covariance_and_is_reproducible(formula, rng):
    _, operator, matrix = make_covariance(formula, rng, "singular")
    draws = flatten_pixels(operator.sample(rng, (20000,)))
    dense.assert_drawn_from(draws, matrix)
    with pytest.raises(AssertionError):
        dense.assert_drawn_from(draws, 1.1 * matrix)
    assert np.array_equal(operator.sample(5).array, operator.sample(5).array)


@pytest.mark.parametrize("name", ["sandwich", "multiple"])
def test_singular_sandwich_has_logdet_and_pseudo_inverse_but_no_inverse(name, rng):
    space, operator, matrix = make_covariance(COVARIANCE_FORMULAS[name], rng, "singular")
    assert operator.logdet() == pytest.approx(dense.compute_log_pseudo_determinant(matrix), abs=1e-6)
    assert_matches_matrix(operator.pinv, np.linalg.pinv(matrix, 1e-10), space, 1e-7)
    with pytest.raises(fl.SingularError, match="pinv"):
        operator.inv @ operator.sample(rng)


def test_structure_flags_are_false_when_structure_is_not_guaranteed(rng):
    space = make_small_space()
    w = dense.make_pixel_diagonal(space, rng).operator
    v = dense.make_pixel_diagonal(space, rng).operator
    c = dense.make_fourier_diagonal(space, rng).operator
    r = fl.Rotation(degrees=10)
    for operator in (-c, -(w @ c @ w), w @ -c @ w, c - w, np.array([1, -1]) * (c + w), (-(c + w)).inv):
        assert operator.self_adjoint
        assert not operator.positive
    for operator in (w @ c, w @ c @ v, w @ c @ (w * (1 + 1e-9)), r @ c @ r, w @ r @ w, c + r):
        assert not operator.self_adjoint
        assert not operator.positive
    assert not (fl.Parameter("a", 1.0) * c).positive
    assert not any(operator.orthogonal for operator in (2 * r, r + r, r @ w))


def test_zero_scale_factor_makes_all_modes_null(rng):
    space = make_small_space()
    operator = np.array([0.0, 2.0]) * fl.Identity()
    assert_close(operator.logdet(space), [0, space.dimension * np.log(2)])
    field = space.white_noise(rng)
    assert_close(flatten_pixels(operator.pinv @ field), np.outer([0, 0.5], flatten_pixels(field)))
    with pytest.raises(fl.SingularError):
        _ = operator.inv


def test_scalar_operand_acts_as_multiple_of_identity(rng):
    space = make_small_space()
    c, matrix = dense.make_fourier_diagonal(space, rng)
    identity = np.eye(space.dimension)
    assert_matches_matrix(2 @ c @ np.float32(3), 6 * matrix, space)
    assert_matches_matrix(1 - c, identity - matrix, space)
    assert_matches_matrix(sum([c, fl.Identity(), 2]), matrix + 3 * identity, space)


@pytest.mark.parametrize("shape", [(128, 64), (64, 128), (45, 63)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_adjoint_passes_dot_product_test_on_rectangular_grids(shape, dtype, tolerance, rng):
    space = make_small_space((0, 2), shape, dtype)
    diagonals = [fl.Diagonal(space.white_noise(rng).to(basis)) for basis in fl.Basis]
    rotation = fl.Rotation(degrees=30 * space.white_noise(rng)["T"])
    x, y = space.white_noise(rng), space.white_noise(rng)
    for operator in (*diagonals, rotation, diagonals[2] @ rotation @ diagonals[3] - 2 * diagonals[1]):
        image = flatten_pixels(operator @ x)
        forward_product = flatten_pixels(y) @ image
        adjoint_product = flatten_pixels(operator.H @ y) @ flatten_pixels(x)
        assert abs(forward_product - adjoint_product) < tolerance * np.linalg.norm(image)


def test_composites_use_minimal_fft_count(rng):
    space = make_small_space()
    w = dense.make_pixel_diagonal(space, rng).operator
    c = dense.make_fourier_diagonal(space, rng).operator
    beam = fl.fourier_filter(space.grid, lambda k: np.exp(-k / 1e4))
    rotation = fl.Rotation(degrees=3)
    pixels = space.white_noise(rng)
    modes = pixels.to(fl.EBFourier)
    for operator, field, expected_fft_count in [
        (2 * rotation @ w, pixels, 0),
        (beam @ rotation @ c, modes, 0),
        (beam @ rotation @ c, pixels, 1),
        (w @ c @ w.H, pixels, 2),
        ((w @ c @ w.H).inv, pixels, 2),
        (beam @ w @ rotation @ beam @ c, modes, 2),
        (c + rotation @ beam, pixels, 1),
    ]:
        with fl.count_operations() as counts:
            operator @ field
        assert counts["fft"] == expected_fft_count


def test_setting_or_deleting_operator_attribute_raises(rng):
    space = make_small_space()
    w = dense.make_pixel_diagonal(space, rng).operator
    c = dense.make_fourier_diagonal(space, rng).operator
    operators = [w, c.inv, w @ c, w + c, (w + c).inv, fl.Identity(), fl.Rotation(degrees=1).H, c.named("C")]
    for operator in [*operators, pickle.loads(pickle.dumps(w))]:
        for name in ("grid", "positive", "orthogonal", "inv", "new_attribute"):
            with pytest.raises(AttributeError, match="immutable"):
                setattr(operator, name, True)
        with pytest.raises(AttributeError, match="immutable"):
            del operator.grid


@pytest.mark.parametrize(
    "build_operator",
    [lambda array: array * fl.Identity(), lambda array: fl.Rotation(degrees=array)],
    ids=["scale factor", "rotation angle"],
)
def test_operator_is_unaffected_by_later_writes_to_argument_array(build_operator, rng):
    array = np.array([2.0, 3.0])
    field = make_small_space().white_noise(rng)
    operator = build_operator(array)
    expected = build_operator(array.copy()) @ field
    array[:] = 0
    assert np.array_equal((operator @ field).array, expected.array)


def test_invalid_operands_raise_input_error_with_specific_message(rng):
    space = make_small_space()
    c = dense.make_fourier_diagonal(space, rng).operator
    field = space.white_noise(rng)
    for action, expected_message in [
        (lambda: c * field, "Apply and compose with @"),
        (lambda: c * c, "Apply and compose with @"),
        (lambda: np.ones(space.grid.shape) * c, "Diagonal"),
        (lambda: 1j * c, "real numbers"),
        (lambda: fl.Parameter("beta", 1.0, shape=(2,)) * c, "must be a scalar; got the vector"),
        (lambda: c + field, "Diagonal"),
        (lambda: c @ field.array, "Wrap an array in a field"),
        (lambda: c @ field["Q"], "spin 2; got spin 0"),
        (lambda: c @ make_small_space(shape=(7, 7)).zeros(), "different grids"),
        (lambda: c @ fl.covariance(space.grid, TT=1.0), "spins 2 and 0"),
        (lambda: (2 * fl.Identity()).logdet(), "any grid"),
        (lambda: (fl.Parameter("a", 1.0) * c).fourier_approximation(), "symbolic: substitute a first"),
        (lambda: fl.Parameter("a", 1.0)["T"], "only a field has the component 'T'"),
    ]:
        with pytest.raises(fl.InputError, match=expected_message):
            action()
