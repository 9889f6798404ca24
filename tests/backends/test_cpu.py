import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fieldlens.backends import (
    count_operations,
    get_backend,
    iter_columns,
    iter_rows,
    kernel,
    record_operation,
)
from fieldlens.errors import InputError

CPU = get_backend("cpu")


def test_get_backend_rejects_unknown_name_and_lists_choices():
    with pytest.raises(InputError, match=r"backend must be one of cpu, cuda; got 'abacus'"):
        get_backend("abacus")


def test_dot_applies_column_weights_and_broadcasts_batches(rng):
    left = rng.standard_normal((4, 1, 2, 3, 5)) + 1j * rng.standard_normal((4, 1, 2, 3, 5))
    right = rng.standard_normal((6, 2, 3, 5)) + 1j * rng.standard_normal((6, 2, 3, 5))
    weights = rng.uniform(size=5)
    expected = (weights * left.conj() * right).real.sum(axis=(-3, -2, -1))
    assert_allclose(CPU.dot(left, right, np.repeat(weights, 2)), expected, atol=1e-13)


def test_dot_propagates_nan_to_its_batch_element_only():
    values = np.ones((2, 1, 3, 5))
    values[1, 0, 2, 4] = np.nan
    assert_array_equal(CPU.dot(values, values, np.ones(5)), [15, np.nan])


def test_kernel_without_source_file_compiles_without_cache():
    namespace = {"iter_rows": iter_rows, "iter_columns": iter_columns}
    exec(
        "def double(span, values):\n"
        "    for row in iter_rows(span):\n"
        "        for x in iter_columns(values.shape[1]):\n"
        "            values[row, x] *= 2",
        namespace,
    )
    values = np.arange(6.0).reshape(3, 2)
    CPU.launch_kernel(kernel(namespace["double"]), values)
    assert values.ravel().tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("shape", [(8, 8), (45, 63), (512, 512)])
def test_iter_chunks_covers_each_plane_once(shape):
    planes = list(range(30))
    assert [plane for chunk in CPU.iter_chunks(30, shape) for plane in planes[chunk]] == planes


def test_count_operations_nests_and_stops_at_end_of_block():
    with count_operations() as outer:
        record_operation("flow")
        with count_operations() as inner:
            record_operation("term", 3)
            CPU.rfft2(np.zeros((3, 8, 8)))
    record_operation("flow")
    assert (outer, inner) == ({"flow": 1, "term": 3, "fft": 1}, {"term": 3, "fft": 1})


def test_importing_fields_and_plotting_loads_no_heavy_library():
    script = "import sys, fieldlens.fields, fieldlens.plotting; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fieldlens.backends" in module_names
    assert not {"matplotlib", "numba", "pyfftw"} & set(module_names)
