import pickle

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose

from fieldlens.errors import InputError
from fieldlens.fields import Grid
from tests.strategies import grids


def test_wavenumbers_and_pixel_area_of_mirrored_rectangle():
    grid = Grid((4, 6), (90, -120))  # 6 by 12 degrees, so the fundamentals are 60 and 30
    assert_allclose(grid.ly, [[0], [60], [-120], [-60]])
    assert_allclose(grid.lx, [[0, -30, -60, -90]])
    assert grid.ell[2, 3] == pytest.approx(150)
    assert grid.nyquist == pytest.approx(90)
    assert grid.pixel_area == pytest.approx(np.radians(1.5) * np.radians(2))


@given(grids())
def test_multiplicities_sum_to_pixel_count(grid):
    assert grid.shape[0] * grid.multiplicity.sum() == grid.size


@given(grids())
def test_repr_and_pickle_reproduce_equal_grid(grid):
    for rebuilt in (eval(repr(grid)), pickle.loads(pickle.dumps(grid))):
        assert (rebuilt, hash(rebuilt)) == (grid, hash(grid))


def test_equality_ignores_wcs_and_header_rounding():
    grid = Grid(8, 1 / 3)
    assert grid == Grid((np.int64(8), 8), 0.333333333333, ">f4", wcs="mock WCS")
    for change in ({"shape": 9}, {"pixel_arcmin": (1 / 3, -1 / 3)}, {"dtype": "float64"}):
        assert grid.replace(**change) != grid


def test_replace_and_pickle_preserve_wcs():
    grid = Grid(8, 3, wcs="mock WCS").replace(dtype="float64")
    assert pickle.loads(pickle.dumps(grid)).wcs == "mock WCS"


def test_setting_grid_attribute_raises():
    with pytest.raises(AttributeError, match=r"replace\(shape="):
        Grid(8, 3).shape = (4, 4)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((8.5, 3), "shape must be one or two integers"),
        (((2, 8, 8), 3), "one or two"),
        ((8, None), "pixel_arcmin must be one or two numbers"),
        ((8, 3, "decimal"), "float32 or float64; got 'decimal'"),
        ((1, 3), "got 1 x 1"),
        (((8, 10**6), 3), "got 8 x 1000000"),
        ((8, (3, 0)), "nonzero"),
        ((8, np.nan), "finite"),
        ((8, 3, "int32"), "float32 or float64"),
        ((8, 3, "float32", "abacus"), "backend must be one of"),
    ],
)
def test_constructor_rejects_invalid_argument(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Grid(*arguments)
