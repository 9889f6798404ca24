import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fieldlens as fl
from tests.operators import dense
from tests.operators.dense import (
    assert_close,
    assert_matches_matrix,
    compute_matrix,
    flatten_pixels,
    make_small_space,
)
from tests.strategies import grids, seeds, spins


@st.composite
def generate_diagonals(draw, entry_types):
    space = fl.Space(draw(grids()), draw(spins()))
    basis = draw(st.sampled_from(fl.Basis))
    entry_type = draw(st.sampled_from(entry_types))
    rng = np.random.default_rng(draw(seeds()))
    operator, matrix = dense.make_diagonal(space, basis, rng, entry_type, is_scalar=draw(st.booleans()))
    return space, operator, matrix


@pytest.mark.parametrize("spin", [0, 2, (0, 2)])
@pytest.mark.parametrize("basis", fl.Basis)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-13)])
def test_diagonal_matches_dense_matrix_for_any_input_basis(spin, basis, dtype, tolerance, rng):
    space = make_small_space(spin, (6, 10), dtype)
    operator, matrix = dense.make_diagonal(space, basis, rng, "general")
    field = space.white_noise(rng)
    for input_basis in fl.Basis:
        result = operator @ field.to(input_basis)
        assert type(result) is type(field.to(basis))
        assert result.array.real.dtype == dtype
        assert_close(flatten_pixels(result), matrix @ flatten_pixels(field), tolerance)


@given(generate_diagonals(["positive", "general"]))
def test_diagonal_adjoint_inverse_and_logdet_match_dense_matrix(case):
    space, operator, matrix = case
    assert_matches_matrix(operator.H, matrix.T, space)
    assert_matches_matrix(operator.inv, np.linalg.inv(matrix), space)
    assert operator.logdet(space) == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-9)


@given(generate_diagonals(["singular"]))
def test_singular_diagonal_has_pseudo_inverse_and_logdet_but_no_inverse(case):
    space, operator, matrix = case
    assert_matches_matrix(operator.pinv, np.linalg.pinv(matrix, 1e-10, hermitian=True), space)
    assert operator.logdet(space) == pytest.approx(dense.compute_log_pseudo_determinant(matrix), abs=1e-9)
    with pytest.raises(fl.SingularError, match="pinv"):
        _ = operator.inv


@given(generate_diagonals(["positive", "singular"]))
def test_square_root_of_non_negative_diagonal_reproduces_matrix(case):
    space, operator, matrix = case
    root = compute_matrix(operator.sqrt, space)
    assert_close(root @ root.T, matrix)


@pytest.mark.parametrize("basis", fl.Basis)
def test_sample_rejects_signed_or_complex_diagonal(basis, rng):
    with pytest.raises(fl.InputError, match="not a covariance"):
        dense.make_diagonal(make_small_space(), basis, rng, "general").operator.sample(rng)


def test_batched_diagonal_matches_separate_diagonals(rng):
    space = make_small_space()
    diagonals = [dense.make_fourier_diagonal(space, rng).operator for _ in range(3)]
    batched = fl.Diagonal(fl.stack([diagonal.diagonal for diagonal in diagonals]))
    field = space.white_noise(rng)
    expected = [flatten_pixels(diagonal.inv @ field) for diagonal in diagonals]
    assert_close(flatten_pixels(batched.inv @ field), expected)
    assert_close(batched.logdet(), [diagonal.logdet() for diagonal in diagonals])
    assert batched.sample(rng).batch_shape == (3,)
    with pytest.raises(fl.InputError, match="do not broadcast"):
        batched @ space.white_noise(rng, (2,))


@given(grids())
def test_covariance_evaluates_spectra_at_wavenumber_and_divides_by_pixel_area(grid):
    spectra = {"TT": lambda k: 1 / (k + 300), "EE": lambda k: 1e-7 * k, "BB": lambda k: 1e-4 + 0 * k}
    space = fl.Space(grid, (0, 2))
    wavenumbers = np.hypot(*dense.compute_wavenumbers(grid))
    pixel_area = abs(np.prod(np.deg2rad(np.array(grid.pixel_arcmin) / 60)))
    entries = np.stack([spectrum(wavenumbers) for spectrum in spectra.values()]) / pixel_area
    expected = dense.build_diagonal_matrix(space, fl.Basis.EB_FOURIER, entries)
    assert_matches_matrix(fl.covariance(grid, **spectra), expected, space)


@pytest.mark.parametrize(
    ("spectra", "expected_message"),
    [
        ({}, "got none"),
        ({"PP": 1.0, "EE": 1.0}, "PP alone"),
        ({"EE": -1.0}, "EE is negative"),
        ({"TT": lambda k: k**-2.0}, "not finite at l = 0"),
        ({"TT": np.ones(7)}, "Fourier shape"),
    ],
)
def test_covariance_rejects_invalid_spectra(spectra, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        fl.covariance(make_small_space().grid, **spectra)


def test_diagonal_rejects_bare_array_and_non_finite_field():
    grid = make_small_space().grid
    with pytest.raises(fl.InputError, match="requires a field"):
        fl.Diagonal(np.ones(grid.shape))
    with pytest.raises(fl.InputError, match="requires a finite field"):
        fl.Diagonal(fl.Map(np.full(grid.shape, np.nan), grid))
