import pickle

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Grid, Space
from tests.strategies import grids, spins

GRID = Grid((6, 10), 3, "float64")


@given(grids(), spins())
def test_zeros_in_any_basis_match_converted_zero_map(grid, spin):
    space = Space(grid, spin)
    assert space.dimension == space.zeros().array.size
    for basis in Basis:
        zeros = space.zeros((2,), basis)
        assert Space.from_field(zeros) == space
        assert_array_equal(zeros.array, space.zeros((2,)).to(basis).array, strict=True)


def test_white_noise_has_identity_covariance(rng):
    draws = Space(Grid(3, 3), 2).white_noise(rng, (10_000,)).array.reshape(10_000, 18)
    assert np.abs(draws.T @ draws / 10_000 - np.eye(18)).max() < 0.06


def test_white_noise_from_one_seed_matches_across_precisions():
    double = Space(GRID).white_noise(7).array
    single = Space(GRID.replace(dtype="float32")).white_noise(np.random.default_rng(7)).array
    assert_array_equal(single, double.astype("float32"), strict=True)


def test_unseeded_white_noise_differs_and_preserves_global_numpy_state():
    state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    first, second, _ = (Space(GRID).white_noise(seed).array for seed in (None, None, 1))
    assert not np.array_equal(first, second)
    assert pickle.dumps(np.random.get_state()) == state  # noqa: NPY002


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda: Space((6, 10)), "grid must be a Grid"),
        (lambda: Space(GRID, 1), "spin must be 0, 2"),
        (lambda: Space(GRID).require_field(np.zeros((6, 10)), "phi"), "phi must be a field of spin 0"),
        (
            lambda: Space(GRID, 2).require_field(Space(GRID).zeros(), "f"),
            "f must be a field of spin 2; got Map",
        ),
        (lambda: Space(GRID).require_field(Space(Grid(8, 3)).zeros(), "phi"), r"phi must be on.*6, 10.*8, 8"),
    ],
)
def test_space_rejects_invalid_grid_spin_or_field(invalid_call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        invalid_call()
