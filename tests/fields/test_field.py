import pickle

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

from fieldlens.errors import InputError
from fieldlens.fields import (
    Basis,
    EBFourier,
    EBMap,
    Fourier,
    Grid,
    Map,
    QUMap,
    Space,
    TEBMap,
    dot,
    power_spectrum,
)
from tests.strategies import fields, grids, seeds

GRID = Grid((6, 10), 3, "float64")


def make_read_only(array):
    array.setflags(write=False)
    return array


MEMORY_LAYOUTS = {
    "plain": np.copy,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "fortran": np.asfortranarray,
    "read-only": lambda array: make_read_only(array.copy()),
}


@pytest.mark.parametrize("layout", MEMORY_LAYOUTS)
@pytest.mark.parametrize("field_class", [QUMap, EBFourier])
def test_constructor_accepts_any_memory_layout_and_copies_input(rng, layout, field_class):
    values = rng.standard_normal(field_class.get_core_shape(GRID)) * (
        1 + 2j if field_class is EBFourier else 1
    )
    input_array = MEMORY_LAYOUTS[layout](values)
    field = field_class(input_array, GRID)
    result = (2 * field).to(EBMap) - field
    assert_allclose(result.array, field_class(values, GRID).to(EBMap).array, atol=1e-13)
    assert_array_equal(input_array, values)
    assert not np.shares_memory(field.array, input_array)


@given(fields(2))
def test_operations_do_not_modify_their_operands(random_fields):
    f, g = random_fields
    before = f.array.copy()
    alias = f
    alias += g
    alias *= 2
    _ = [f.to(basis) for basis in Basis], f * g, -f, dot(f, g), power_spectrum(f, g)
    assert_array_equal(f.array, before)


@given(grids(), seeds())
def test_constructor_projects_arbitrary_modes_onto_real_map(grid, seed):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *grid.fourier_shape))
    field = Fourier(real + 1j * imaginary, grid)
    pixels = np.fft.irfft2(real + 1j * imaginary, grid.shape)
    assert_allclose(field.array, np.fft.rfft2(pixels), atol=1e-13)
    assert dot(field, field) == pytest.approx(np.sum(pixels**2))


@pytest.mark.parametrize("basis", Basis)
def test_component_selection_works_in_every_basis(basis):
    tqu = Space(GRID, (0, 2)).white_noise(0, (2,))
    planes = np.concatenate([tqu.array, tqu.to(TEBMap).array[:, 1:]], axis=1)
    field = tqu.to(basis)
    for index, name in enumerate("TQUEB"):
        assert type(field[name]) is (Fourier if basis.is_fourier else Map)
        assert_allclose(field[name].to(Map).array, planes[:, index], atol=1e-13)
    assert_allclose(field["P"].to(QUMap).array, tqu.array[:, 1:], atol=1e-13)


@pytest.mark.parametrize("key", [1, -1, (1, 2), slice(None, None, -1), (..., 0), [1, 0], None], ids=str)
def test_indexing_selects_only_batch_axes(key):
    batch = Space(GRID, 2).white_noise(0, (2, 3))
    selected_indices = np.arange(6).reshape(2, 3)[key]
    assert_array_equal(batch[key].array, batch.array.reshape(6, 2, 6, 10)[selected_indices])
    assert_allclose(dot(batch[key], batch[key]), dot(batch, batch)[key])


def test_indexing_and_iteration_raise_without_batch_axis():
    field = Space(GRID, 2).zeros()
    with pytest.raises(IndexError, match="no batch axis"):
        field[0]
    with pytest.raises(TypeError, match="no batch axis"):
        list(field)


@given(fields(1, batch=(2,)))
def test_pickle_preserves_class_grid_values_and_basis_caching(random_fields):
    for field in (random_fields[0], random_fields[0].remembering()):
        restored = pickle.loads(pickle.dumps(field))
        assert (type(restored), restored.grid, restored.caches_bases) == (
            type(field),
            field.grid,
            field.caches_bases,
        )
        assert_array_equal((restored - field).array, 0)


def test_repr_shows_class_batch_shape_and_grid():
    assert repr(Space(GRID).zeros()) == f"<Map: {GRID}>"
    assert repr(Space(GRID, 2).zeros((4,), Basis.EB_FOURIER)) == f"<EBFourier: batch (4,), {GRID}>"


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda: QUMap(np.zeros((6, 10)), GRID), r"must end in \(2, 6, 10\); got \(6, 10\)"),
        (lambda: Fourier(np.zeros((6, 10)), GRID), r"must end in \(6, 6\)"),
        (lambda: Map(np.zeros((6, 10), complex), GRID), "must be real"),
        (lambda: Map(np.ma.masked_all((6, 10)), GRID), "fill them first"),
        (lambda: Map(np.zeros((6, 10)), 3.0), "grid must be a Grid"),
        (lambda: Fourier(Space(GRID).zeros(), GRID), r"field\.to\(Fourier\)"),
        (lambda: Space(GRID, 2).zeros().to(Map), "Select a component"),
        (lambda: Space(GRID, 2).zeros()["T"], "no component 'T'"),
        (lambda: Space(GRID).zeros()["E"], "no component 'E'"),
    ],
)
def test_invalid_construction_conversion_or_component_raises(invalid_call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        invalid_call()
