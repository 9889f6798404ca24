import copy
import pickle

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.backends.cpu import _compute_row_dots
from fieldlens.fields.bases import _rotate_planes

GRID = fl.Grid((6, 8), 3.0, "float64")


def create_field():
    return fl.Space(GRID, 2).white_noise(0, (2,))


def create_conditional_posterior():
    amplitudes = fl.Parameter("A", [1.0, 2.0], shape=(2,))
    term = fl.Normal(fl.Latent("x", GRID), cov=fl.bands(GRID, [0, 900, 2000], amplitudes))
    return fl.Posterior(term).given(A=[2.0, 3.0])


ARRAY_SOURCES = {
    "constructor": lambda: fl.Map(np.ones(GRID.shape), GRID).array,
    "arithmetic": lambda: (2 * create_field() + create_field()).array,
    "batch element": lambda: create_field()[0].array,
    "component": lambda: create_field()["U"].array,
    "cached basis": lambda: create_field().remembering().to(fl.EBFourier).array,
    "lensed": lambda: (fl.LenseFlow(fl.Space(GRID).zeros()) @ create_field()).array,
    "pickled": lambda: pickle.loads(pickle.dumps(create_field(), protocol=4)).array,
    "deep copy": lambda: copy.deepcopy(create_field()).array,
    "diagonal entries": lambda: fl.Diagonal(create_field()).entries.array,
    "copied diagonal entries": lambda: copy.deepcopy(fl.fourier_filter(GRID, 2.0)).entries.array,
    "angles": lambda: fl.Rotation(degrees=np.array([1.0, 2.0])).degrees,
    "factors": lambda: (np.array([1.0, 2.0]) * fl.Identity()).factor,
    "default": lambda: fl.Parameter("A", 1.0, shape=(2,)).default,
    "fixed value": lambda: create_conditional_posterior().known_values["A"],
}


@pytest.mark.parametrize("source", ARRAY_SOURCES)
def test_array_that_caches_depend_on_is_read_only(source):
    array = ARRAY_SOURCES[source]()
    with pytest.raises(ValueError, match="read-only"):
        array[...] = 0


@pytest.mark.parametrize("name", ["array", "grid"])
def test_field_attribute_cannot_be_reassigned(name):
    field = create_field()
    with pytest.raises(AttributeError, match="immutable"):
        setattr(field, name, getattr(field, name))


def test_input_arrays_stay_writable_and_are_not_aliased():
    pixels = np.ones(GRID.shape)
    factors = np.array([2.0, 3.0])
    field = fl.Map(pixels, GRID)
    expression = factors * fl.Parameter("A", 1.0) * field
    pixels[:] = 0
    factors[:] = 0
    np.testing.assert_array_equal(fl.evaluate(expression, A=1.0).array[:, 0, 0], [2, 3])


def test_grid_copies_its_wcs():
    wcs = fl.patch_wcs(GRID, centre_deg=(10, -50))
    grid = GRID.replace(wcs=wcs)
    wcs.wcs.crval = [20, 0]
    assert tuple(grid.wcs.wcs.crval) == (10, -50)


def test_kernels_compile_once_per_dtype_with_or_without_broadcasting(monkeypatch):
    for kernel in (_compute_row_dots, _rotate_planes):
        # A new dispatcher, since the fake CuPy runs the same kernels on writable arrays.
        monkeypatch.setattr(kernel, "cpu_function", type(kernel)(kernel.source).cpu_function)
    field = create_field()
    fl.dot(field, field)
    fl.dot(field, field[0])
    field.to(fl.EBFourier)
    fl.Rotation(degrees=np.array([1.0, 2.0])) @ field[0]
    fl.Rotation(degrees=np.array([1.0, 2.0])) @ field
    for kernel in (_compute_row_dots, _rotate_planes):
        dtypes = [signature[1].dtype for signature in kernel.cpu_function.signatures]
        assert len(dtypes) == len(set(dtypes))


@pytest.mark.parametrize(
    "convert",
    [np.asarray, np.mean, lambda field: np.where(True, field, 0), lambda field: np.array([field, field])],
)
def test_implicit_array_conversion_raises(convert):
    with pytest.raises(TypeError, match=r"field\.to\(QUMap\)\.array"):
        convert(create_field().to(fl.EBFourier))
