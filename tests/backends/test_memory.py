import numpy as np
import pytest

from fieldlens.backends import as_real_view, memory
from fieldlens.backends.memory import PooledScratch


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    monkeypatch.setattr(memory, "_pool", memory._ArrayPool())


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_allocate_aligned_starts_on_cache_line(dtype):
    for length in range(1, 20):
        array = memory.allocate_aligned((3, length), dtype)
        assert (array.ctypes.data % 64, array.shape, array.dtype) == (0, (3, length), dtype)


def test_as_real_view_interleaves_without_copying():
    numbers = np.array([1 + 2j, 3 + 4j], "complex64")
    assert as_real_view(numbers).tolist() == [1, 2, 3, 4]
    assert np.shares_memory(as_real_view(numbers), numbers)


def test_scratch_array_is_reused_only_after_its_allocator_is_released():
    first = PooledScratch("float32")
    second = PooledScratch("float32")
    array = first.empty(4, 5)
    array.fill(7)
    assert second.empty(4, 5) is not array
    del first
    assert PooledScratch("float64").empty(4, 5) is not array
    assert second.zeros(4, 5) is array
    assert not array.any()


def test_full_pool_evicts_least_recently_used_shape(monkeypatch):
    monkeypatch.setattr(memory, "_POOL_HEADROOM_BYTES", 100)
    oldest = PooledScratch("float64").empty(100)
    newest = PooledScratch("float64").empty(101)
    scratch = PooledScratch("float64")
    assert scratch.empty(101) is newest
    assert scratch.empty(100) is not oldest
