import os
import subprocess
import sys

import numpy as np
import pytest

from fieldlens.backends import (
    count_available_cores,
    get_backend,
    set_threads,
    thread_count,
    threads,
    using_threads,
)
from fieldlens.errors import InputError

CPU = get_backend("cpu")

DIGEST_SCRIPT = """
import hashlib, os
{prelude}
from fieldlens.backends import thread_count
from fieldlens.fields import EBMap, Grid, Space, dot
field = Space(Grid((128, 64), 3.0), 2).white_noise(1, (24,))
converted = field.to(EBMap)
print(thread_count(), hashlib.sha256(converted.array.tobytes() + dot(converted, field).tobytes()).hexdigest())
"""


def run_digest_script(prelude="", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", DIGEST_SCRIPT.format(prelude=prelude)]
    count, digest = subprocess.check_output(command, env=environment | variables, text=True).split()
    return int(count), digest


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity and XDG_CACHE_HOME")
def test_affinity_and_omp_num_threads_limit_thread_count_without_changing_results(tmp_path):
    cache_variables = {"XDG_CACHE_HOME": str(tmp_path)}
    count, digest = run_digest_script(**cache_variables)
    assert count == len(os.sched_getaffinity(0))
    assert run_digest_script(OMP_NUM_THREADS="1", **cache_variables) == (1, digest)
    pin_to_one_core = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_digest_script(pin_to_one_core, **cache_variables) == (1, digest)


@pytest.mark.parametrize(
    ("setting", "expected_count"), [("3", 3), ("2,4", 2), ("64", 6), ("0", 6), ("", 6), ("all", 6)]
)
def test_omp_num_threads_can_only_lower_core_count(monkeypatch, setting, expected_count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert count_available_cores() == expected_count


def test_using_threads_restores_count_after_exception():
    with using_threads(5):
        with pytest.raises(ZeroDivisionError), using_threads(3):
            _ = thread_count() / 0
        assert thread_count() == 5
    assert thread_count() == count_available_cores()


@pytest.mark.parametrize("count", [0, -1, 2.5, "2"])
def test_set_threads_rejects_invalid_count(count):
    with pytest.raises(InputError, match="integer of at least 1"):
        set_threads(count)


def test_choose_thread_count_uses_one_thread_for_small_arrays():
    with using_threads(4):
        assert [threads.choose_thread_count(size) for size in (0, 128**2, 2048**2)] == [1, 1, 4]


@pytest.mark.parametrize(("count", "thread_limit"), [(0, 3), (2, 5), (10, 1), (10, 3)])
def test_parallel_for_covers_each_index_once(count, thread_limit):
    visited_indices = []
    threads.parallel_for(lambda start, stop: visited_indices.extend(range(start, stop)), count, thread_limit)
    assert sorted(visited_indices) == list(range(count))


def test_parallel_for_propagates_exception_from_worker_thread():
    with pytest.raises(ZeroDivisionError):
        threads.parallel_for(lambda start, stop: 1 / (start - 1), 2, 2)


def run_threaded_operations(pixels):
    plane_count, ny, nx = pixels.shape
    modes = CPU.rfft2(pixels)
    scratch = CPU.create_scratch(pixels.dtype)
    source, derivative_x, derivative_y = (scratch.zeros(plane_count * ny // 2, 2, nx) for _ in range(3))
    source.flat = pixels
    CPU.plan_derivative((plane_count // 2, ny, 2, nx), pixels.dtype)(
        source, derivative_x, source, derivative_y
    )
    restored = CPU.irfft2(modes, (ny, nx))
    squared_norm = CPU.dot(pixels, pixels, np.ones(nx))
    return modes, restored, squared_norm, derivative_x.copy(), derivative_y.copy()


@pytest.mark.parametrize("shape", [(26, 45, 63), (2, 256, 160), (2, 600, 64)], ids=str)
def test_results_are_bitwise_identical_for_any_thread_count(monkeypatch, rng, shape):
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 100)
    pixels = rng.standard_normal(shape).astype("float32")
    with using_threads(1):
        expected = run_threaded_operations(pixels)
    for count in (2, 5):
        with using_threads(count):
            assert all(map(np.array_equal, run_threaded_operations(pixels), expected))
