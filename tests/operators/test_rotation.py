import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fieldlens as fl
from tests.operators import dense
from tests.operators.dense import assert_close, flatten_pixels, make_small_space
from tests.strategies import grids, seeds


@given(grids(), st.sampled_from([2, (0, 2)]), st.sampled_from(fl.Basis), st.booleans(), seeds())
def test_rotation_and_its_inverse_match_dense_matrix_in_any_basis(grid, spin, basis, is_per_pixel, seed):
    space = fl.Space(grid, spin)
    rng = np.random.default_rng(seed)
    operator, matrix = dense.make_rotation(space, rng.uniform(-90, 90, grid.shape if is_per_pixel else None))
    field = space.white_noise(rng).to(basis)
    assert_close(flatten_pixels(operator @ field), matrix @ flatten_pixels(field))
    for inverse in (operator.H, operator.inv, operator.pinv):
        assert_close(flatten_pixels(inverse @ field), matrix.T @ flatten_pixels(field))
    assert operator.logdet() == 0


def test_rotation_by_45_degrees_maps_q_to_u():
    grid = make_small_space().grid
    ones, zeros = np.ones(grid.shape), np.zeros(grid.shape)
    assert_close((fl.Rotation(degrees=45) @ fl.QUMap([ones, zeros], grid)).array, [zeros, ones])


def test_batched_rotation_matches_separate_rotations(rng):
    space = make_small_space()
    angles = np.array([-20.0, 0.0, 33.0])
    field = space.white_noise(rng).to(fl.EBFourier)
    expected = [dense.build_rotation_matrix(space, angle) @ flatten_pixels(field) for angle in angles]
    assert_close(flatten_pixels(fl.Rotation(degrees=angles) @ field), expected)


def test_rotation_and_its_adjoint_reject_spin_0_field(rng):
    rotation = fl.Rotation(degrees=10)
    fields = make_small_space(0).white_noise(rng, (2,))
    for operator in (rotation, rotation.H):
        with pytest.raises(fl.InputError, match="polarization"):
            operator @ fields


def test_product_with_rotation_defaults_to_spin_2_space(rng):
    diagonal, matrix = dense.make_diagonal(make_small_space(), fl.Basis.STOKES_MAP, rng, is_scalar=True)
    assert (diagonal @ fl.Rotation(degrees=10)).logdet() == pytest.approx(np.linalg.slogdet(matrix)[1])


@pytest.mark.parametrize(
    ("degrees", "expected_message"),
    [
        ("ten", "number or a spin-0 field"),
        (make_small_space().zeros(), "number or a spin-0 field"),
        (np.nan, "degrees must be finite"),
        (np.array([1j]), "degrees must be real"),
        (np.ones((5, 6)), "make it a field"),
        (fl.Parameter("psi", 0.0, shape=(2,)), "degrees must be a scalar; got the vector"),
    ],
)
def test_rotation_rejects_invalid_angle(degrees, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        fl.Rotation(degrees=degrees) @ make_small_space().zeros()
