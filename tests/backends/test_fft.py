from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fieldlens.backends import find_fast_fft_length, get_backend, wisdom
from fieldlens.backends.fft import get_cached_plan

CPU = get_backend("cpu")
TOLERANCE = {"float32": 1e-5, "float64": 1e-13}


@pytest.fixture(params=["fftw", "scipy"])
def call_with_fft_library(request, monkeypatch):
    """Calls a function with one FFT library, in a new thread because plans are cached per thread."""
    if request.param == "scipy":
        monkeypatch.setattr(wisdom, "import_pyfftw", lambda: None)
        monkeypatch.setattr("fieldlens.backends.derivative.find_spec", lambda name: None)
    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *arguments: thread.submit(function, *arguments).result()


def assert_close(actual, expected, dtype):
    assert_allclose(actual, expected, rtol=0, atol=TOLERANCE[dtype] * np.abs(expected).max())


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(2, 2), (7, 7), (3, 2, 6, 10), (2, 12, 5), (13, 45, 63)], ids=str)
def test_rfft2_and_irfft2_match_numpy(call_with_fft_library, rng, shape, dtype):
    pixels = rng.standard_normal(shape).astype(dtype)
    pixels.setflags(write=False)
    modes = call_with_fft_library(CPU.rfft2, pixels)
    restored = call_with_fft_library(CPU.irfft2, modes, shape[-2:])
    assert (modes.dtype, restored.dtype) == (np.result_type(dtype, 1j), dtype)
    assert_close(restored, pixels, dtype)
    assert_close(modes, np.fft.rfft2(pixels.astype(float)), dtype)  # irfft2 must not modify its input


def test_rfft2_result_does_not_alias_plan_buffers(rng):
    pixels = rng.standard_normal((8, 8))
    first = CPU.rfft2(pixels)
    CPU.rfft2(2 * pixels)
    assert_close(first, np.fft.rfft2(pixels), "float64")


def test_rfft2_accepts_empty_batch():
    assert CPU.rfft2(np.empty((0, 8, 8))).shape == (0, 8, 5)


def test_get_cached_plan_caches_per_thread():
    with ThreadPoolExecutor(1) as thread:
        other_thread_plan = thread.submit(get_cached_plan, object).result()
    assert get_cached_plan(object) is get_cached_plan(object)
    assert get_cached_plan(object) is not other_thread_plan


def compute_derivatives(values_x, values_y):
    """Differentiate two arrays of shape (batch_size, ny, plane_count, nx), along x and y respectively."""
    batch_size, ny, plane_count, nx = values_x.shape
    scratch = CPU.create_scratch(values_x.dtype)
    source_x, target_x, source_y, target_y = (
        scratch.zeros(batch_size * ny, plane_count, nx) for _ in range(4)
    )
    source_x.flat = values_x
    source_y.flat = values_y
    CPU.plan_derivative(values_x.shape, values_x.dtype)(source_x, target_x, source_y, target_y)
    assert np.array_equal(source_x.ravel(), values_x.ravel())
    assert np.array_equal(source_y.ravel(), values_y.ravel())
    return target_x.reshape(values_x.shape).copy(), target_y.reshape(values_y.shape).copy()


def differentiate_with_numpy(values, axis):
    values = np.moveaxis(values.astype(float), axis, -1)
    length = values.shape[-1]
    # irfft drops the imaginary part of the Nyquist mode, which is the convention under test.
    derivative = np.fft.irfft(2j * np.pi * np.fft.rfftfreq(length) * np.fft.rfft(values), length)
    return np.moveaxis(derivative, -1, axis)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 8, 2, 8),
        (3, 7, 1, 10),
        (2, 3, 3, 5),
        (7, 45, 3, 63),
        (1, 3, 1, 16),
        (2, 128, 2, 64),
        (1, 345, 3, 128),
    ],
    ids=str,
)
def test_derivative_matches_numpy(call_with_fft_library, rng, shape, dtype):
    values_x, values_y = rng.standard_normal((2, *shape)).astype(dtype)
    derivative_x, derivative_y = call_with_fft_library(compute_derivatives, values_x, values_y)
    assert_close(derivative_x, differentiate_with_numpy(values_x, 3), dtype)
    assert_close(derivative_y, differentiate_with_numpy(values_y, 1), dtype)


def test_derivative_is_antisymmetric_on_even_grid(rng):
    left, right = rng.standard_normal((2, 1, 8, 3, 16))
    for left_derivative, right_derivative in zip(
        compute_derivatives(left, left), compute_derivatives(right, right), strict=True
    ):
        assert np.vdot(left_derivative, right) == pytest.approx(-np.vdot(left, right_derivative), rel=1e-12)


@pytest.mark.parametrize(("min_length", "expected"), [(1, 2), (64, 64), (65, 72), (81, 96), (145, 160)])
def test_find_fast_fft_length_returns_next_even_length_with_small_odd_factor(min_length, expected):
    assert find_fast_fft_length(min_length) == expected
