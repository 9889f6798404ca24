import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from multipledispatch import Dispatcher
from multipledispatch.conflict import ambiguities
from numpy.testing import assert_allclose

from fieldlens.backends import count_operations
from fieldlens.errors import InputError
from fieldlens.fields import Basis, EBFourier, Fourier, Grid, Map, QUMap, Space, dot, rules, stack, where
from tests.strategies import fields

GRID = Grid((6, 10), 3, "float64")
SCALARS = st.floats(-10, 10)


def get_stokes_pixels(field):
    return field.to(Basis.STOKES_MAP).array


def draw_noise(spin=0, batch=(), grid=GRID):
    return Space(grid, spin).white_noise(0, batch)


def assert_fields_close(left, right):
    assert_allclose(get_stokes_pixels(left), get_stokes_pixels(right), atol=1e-11)


@given(fields(3), SCALARS, SCALARS)
def test_arithmetic_satisfies_vector_space_axioms(random_fields, a, b):
    f, g, h = random_fields
    assert_fields_close(f + g, g + f)
    assert_fields_close((f + g) + h, f + (g + h))
    assert_fields_close(a * (f + g), a * f + g * a)
    assert_fields_close((a + b) * f, a * f + b * f)
    assert_fields_close(f - g, f + -g)
    assert_fields_close(a @ f, a * f)


@given(fields(2), SCALARS)
def test_arithmetic_in_any_basis_matches_arithmetic_on_stokes_pixels(random_fields, number):
    f, g = random_fields
    g = (g**2 + 1).to(type(g))
    for operation in (operator.add, operator.sub, operator.mul, operator.truediv):
        assert_allclose(
            get_stokes_pixels(operation(f, g)),
            operation(get_stokes_pixels(f), get_stokes_pixels(g)),
            atol=1e-11,
        )
        assert_allclose(
            get_stokes_pixels(operation(number, g)), operation(number, get_stokes_pixels(g)), atol=1e-11
        )
        assert_allclose(
            get_stokes_pixels(operation(f, 2.5)), operation(get_stokes_pixels(f), 2.5), atol=1e-11
        )


@given(fields(2))
def test_dot_equals_pixel_sum_for_any_pair_of_bases(random_fields):
    f, g = random_fields
    for basis in Basis:
        assert dot(f.to(basis), g) == pytest.approx(
            np.sum(get_stokes_pixels(f) * get_stokes_pixels(g)), abs=1e-11
        )


def test_dot_accumulates_float32_fields_in_float64():
    grid = Grid((128, 64), 3)
    values = np.ones(grid.shape)
    values[0, 0] = 2**20 + 1  # its square needs 41 bits
    total = dot(Map(values, grid), Map(values, grid))
    assert total.dtype == np.float64
    assert total == (2**20 + 1) ** 2 + grid.size - 1


@given(fields(2, batch=(3,)))
def test_batched_arithmetic_matches_loop_over_elements(random_fields):
    f, g = random_fields
    weights = np.array([2.0, -1.0, 0.5])
    combined = weights * f + g / weights - weights + g[0] * f
    for i, weight in enumerate(weights):
        assert_fields_close(combined[i], weight * f[i] + g[i] / weight - weight + g[0] * f[i])
    assert_allclose(dot(f, g), [dot(a, b) for a, b in zip(f, g, strict=True)], atol=1e-11)
    assert_allclose(dot(f[0], g), [dot(f[0], b) for b in g], atol=1e-11)
    assert_fields_close(weights * f[0], stack([weight * f[0] for weight in weights]))
    assert_fields_close(where(weights > 0, f, g), stack([f[0], g[1], f[2]]))


def test_spin_0_field_multiplies_every_component():
    mask = draw_noise(0, (2,))
    polarization = draw_noise(2)
    for product in (mask * polarization.to(EBFourier), polarization * mask.to(Fourier)):
        assert type(product) is QUMap
        assert_allclose(product.array, mask.array[:, None] * polarization.array, atol=1e-13)


@pytest.mark.parametrize(
    "scalar", [3, 3.0, np.float32(3), np.float64(3), np.int64(3), np.array(3, "f4")], ids=repr
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_result_dtype_follows_grid_for_any_scalar_type(scalar, dtype):
    field = draw_noise(grid=GRID.replace(dtype=dtype))
    for operation in (operator.add, operator.sub, operator.mul, operator.truediv):
        assert np.array_equal(operation(field, scalar).array, operation(field.array, 3))
        assert operation(field, scalar).array.dtype == operation(scalar, field).array.dtype == dtype


def test_linear_arithmetic_uses_minimum_number_of_ffts():
    f = draw_noise(2).to(EBFourier)
    constant = draw_noise(2).remembering()
    with count_operations() as counts:
        total = sum([2 * f, -f, f / 3])
        dot(total, f)
    assert (type(total), counts["fft"]) == (EBFourier, 0)
    with count_operations() as counts:
        results = [constant + f, f - constant, constant - f]
    assert ({type(result) for result in results}, counts["fft"]) == ({EBFourier}, 1)


def test_arithmetic_dispatchers_have_no_ambiguous_rules():
    dispatchers = [rule for rule in vars(rules).values() if isinstance(rule, Dispatcher)]
    assert dispatchers
    assert not any(ambiguities(dispatcher.funcs) for dispatcher in dispatchers)


def test_arithmetic_with_unknown_type_defers_to_its_reflected_method():
    class UnknownType:
        def __rmul__(self, other):
            return "handled"

    assert draw_noise() * UnknownType() == "handled"
    with pytest.raises(TypeError):
        draw_noise() + "text"
    with pytest.raises(TypeError):
        1j * draw_noise()


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda: draw_noise() + draw_noise(2), "cannot add Map and QUMap"),
        (lambda: draw_noise(2) * draw_noise((0, 2)), "cannot multiply QUMap and TQUMap"),
        (
            lambda: draw_noise() - draw_noise(grid=Grid(8, 3)),
            r"subtract fields on different grids.*6, 10.*8, 8",
        ),
        (lambda: draw_noise() * draw_noise(grid=Grid((6, 10), 3)), "float64.*float32"),
        (lambda: draw_noise() * np.ones(GRID.shape), "make it a field first"),
        (lambda: draw_noise() / np.ones(GRID.fourier_shape), "make it a field first"),
        (lambda: draw_noise() * np.array(1j), "must be real; got dtype complex"),
        (lambda: draw_noise(0, (2,)) + draw_noise(0, (3,)), r"batch shapes \(2,\) and \(3,\)"),
        (lambda: draw_noise(0, (2,)) * draw_noise(2, (3,)), r"batch shapes \(2,\) and \(3,\)"),
        (lambda: draw_noise(0, (2,)) * np.ones(3), r"batch shapes \(2,\) and \(3,\)"),
        (lambda: dot(draw_noise(), draw_noise().array), "Map and ndarray"),
        (lambda: stack([]), "one or more fields"),
        (lambda: stack([draw_noise(), draw_noise(0, (2,))]), "different batch shapes"),
    ],
)
def test_arithmetic_rejects_incompatible_operands(invalid_call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        invalid_call()
