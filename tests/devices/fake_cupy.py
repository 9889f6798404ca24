"""A strict fake of CuPy that computes with NumPy, and rejects what CuPy rejects.

Its arrays cannot be combined with NumPy arrays or converted to them implicitly, and it has only the functions
listed here. Reading a value on the host counts as a transfer, so ``forbid_transfers`` detects that too. Each
operation is counted as a ``"launch"``, with the ``"bytes"`` that it reads and writes.
"""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np

from fieldlens.backends.base import forbid_transfers, record_transfer
from fieldlens.backends.counting import record_operation


def _split_names(text):
    return frozenset(text.split())


CREATION_FUNCTIONS = _split_names("arange empty full ones zeros")
VIEW_FUNCTIONS = _split_names("broadcast_to expand_dims moveaxis ndim reshape shape")
FUNCTIONS = _split_names(
    "all any broadcast_arrays clip concatenate copyto count_nonzero max ones_like repeat roll stack sum "
    "where zeros_like"
)
UFUNCS = _split_names(
    "absolute add bitwise_and bitwise_or conjugate cos divide equal exp greater greater_equal invert "
    "isfinite isnan less less_equal log log1p logaddexp maximum minimum multiply negative not_equal power "
    "arctan2 sin sqrt subtract tan tanh"
)
VIEW_METHODS = _split_names("reshape swapaxes view")
METHODS = _split_names("all any astype conj copy cumsum fill max mean min sum")
BUILTIN_NAMES = _split_names("all any max sum")


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value.host_array if isinstance(value, ndarray) else value


def _wrap(value):
    if isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
        return [ndarray(entry) for entry in value]
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _count_bytes(value):
    entries = value if isinstance(value, list | tuple) else [value]
    return sum(entry.nbytes for entry in entries if isinstance(entry, ndarray))


def record_launch(*operands):
    record_operation("launch")
    record_operation("bytes", sum(map(_count_bytes, operands)))


def _call_numpy(function, *arguments, is_launch=True, **options):
    host_options = {name: _unwrap(value) for name, value in options.items()}
    with np.errstate(all="ignore"):  # a GPU raises no floating-point flags
        result = _wrap(function(*_unwrap(arguments), **host_options))
    if is_launch:
        record_launch(*arguments, result)
    return result


def _is_host_or_boolean_index(index):
    return isinstance(index, np.ndarray | list) or getattr(index, "dtype", 0) == np.bool_


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __array_priority__ = 100

    def __init__(self, host_array):
        self.host_array = host_array

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes"):
            return getattr(self.host_array, name)
        if name in METHODS or name in VIEW_METHODS:
            return partial(_call_numpy, getattr(np.ndarray, name), self, is_launch=name in METHODS)
        raise AttributeError(name)

    @property
    def real(self):
        return ndarray(self.host_array.real)

    @real.setter
    def real(self, value):
        self.real[...] = value

    @property
    def imag(self):
        return ndarray(self.host_array.imag)

    @imag.setter
    def imag(self, value):
        self.imag[...] = value

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if method != "__call__" or ufunc.__name__ not in UFUNCS:
            return NotImplemented
        return _call_numpy(ufunc, *inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        name = function.__name__
        if name not in FUNCTIONS and name not in VIEW_FUNCTIONS:
            return NotImplemented
        return _call_numpy(function, *arguments, is_launch=name in FUNCTIONS, **options)

    def _convert_key(self, key):
        indices = key if isinstance(key, tuple) else (key,)
        if any(map(_is_host_or_boolean_index, indices)):
            record_transfer("an index was copied from the host, or a boolean mask was counted on the host")
        return tuple(index.host_array if isinstance(index, ndarray) else index for index in indices)

    def __getitem__(self, key):
        key = self._convert_key(key)
        has_ellipsis = any(index is ... for index in key)  # with an ellipsis, NumPy never returns a scalar
        return ndarray(self.host_array[key if has_ellipsis else (*key, ...)])

    def __setitem__(self, key, value):
        record_launch(self[key], value)
        self.host_array[self._convert_key(key)] = _unwrap(value)

    def __len__(self):
        return len(self.host_array)

    def _read_on_host(self):
        record_transfer("a value was read on the host")
        return self.host_array

    def __bool__(self):
        return bool(self._read_on_host())

    def __float__(self):
        return float(self._read_on_host())

    def __int__(self):
        return int(self._read_on_host())


def asarray(values, dtype=None, order=None):
    if not isinstance(values, ndarray):
        return ndarray(np.array(values, dtype, order="C"))
    host_array = np.asarray(values.host_array, dtype, order=order)
    if host_array is values.host_array:
        return values
    record_launch(values, ndarray(host_array))
    return ndarray(host_array)


def asnumpy(array):
    return np.array(array.host_array if isinstance(array, ndarray) else array)


def _compute_fft(function, launch_count, array, **options):
    if not isinstance(array, ndarray):
        raise TypeError("The input array a must be a cupy.ndarray")
    result = ndarray(function(array.host_array, **options))
    for _ in range(launch_count):
        record_launch(array, result)
    return result


class _Plan1d:
    """Out-of-place real transforms of rows. ``fft_type`` is the pair of source and target dtypes."""

    def __init__(self, length, fft_type, row_count):
        self._length = length
        self._fft_type = fft_type
        self._row_count = row_count

    def fft(self, source, target, direction):
        assert (source.dtype, target.dtype) == self._fft_type
        assert not np.shares_memory(source.host_array, target.host_array)
        alignment = max(source.dtype.itemsize, target.dtype.itemsize)
        for array in (source.host_array, target.host_array):
            assert array.flags.c_contiguous
            assert array.ctypes.data % alignment == 0
        record_launch(source, target)
        pixels, modes = sorted((source.host_array, target.host_array), key=np.iscomplexobj)
        pixels = pixels.reshape(self._row_count, self._length)
        modes = modes.reshape(self._row_count, self._length // 2 + 1)
        if source.dtype.kind == "f":
            modes[...] = np.fft.rfft(pixels)
        else:
            pixels[...] = np.fft.irfft(modes, self._length, norm="forward")
            modes.fill(np.nan)  # cuFFT may overwrite its input


class _RandomState:
    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)

    def standard_normal(self, size, dtype):
        return _call_numpy(self._rng.standard_normal, size, dtype)


for _name in CREATION_FUNCTIONS:
    globals()[_name] = partial(_call_numpy, getattr(np, _name), is_launch=_name != "empty")
for _name in (VIEW_FUNCTIONS | FUNCTIONS | UFUNCS) - BUILTIN_NAMES:
    globals()[_name] = getattr(np, _name)  # NumPy dispatches these to the protocols of ndarray

# The inverse real transform also copies its input and scales its result.
fft = SimpleNamespace(
    rfft2=partial(_compute_fft, np.fft.rfft2, 2), irfft2=partial(_compute_fft, np.fft.irfft2, 4)
)
random = SimpleNamespace(RandomState=_RandomState)
cuda = SimpleNamespace(
    cufft=SimpleNamespace(
        Plan1d=_Plan1d,
        CUFFT_R2C=(np.float32, np.complex64),
        CUFFT_C2R=(np.complex64, np.float32),
        CUFFT_D2Z=(np.float64, np.complex128),
        CUFFT_Z2D=(np.complex128, np.float64),
        CUFFT_FORWARD=-1,
        CUFFT_INVERSE=1,
    ),
    get_current_stream=lambda: SimpleNamespace(ptr=0),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1, memGetInfo=lambda: (2**36, 2**36), CUDARuntimeError=OSError
    ),
)


def launch_kernel_on_cpu(function, first_array, *arguments, stream):
    """Replace numba's CUDA launch by the same kernel, compiled for the CPU."""
    record_launch(first_array, *arguments)
    function.cpu_function((0, len(first_array)), *_unwrap((first_array, *arguments)))


def capture_fake_graph(graphed_function):
    """Replace graph capture: each launch calls the function again, and no call may read a host value."""
    outputs = []

    def launch_graph():
        with forbid_transfers():
            outputs[:] = graphed_function._function(graphed_function._inputs)

    launch_graph()
    return outputs, SimpleNamespace(launch=launch_graph)


def install(patch):
    """Make ``backend="cuda"`` use this module, through the ``pytest.MonkeyPatch`` instance ``patch``."""
    patch.setitem(sys.modules, "cupy", sys.modules[__name__])
    patch.setattr("fieldlens.backends.cuda_kernels.require_compiler", lambda: None)
    patch.setattr("fieldlens.backends.cuda_kernels.launch_kernel", launch_kernel_on_cpu)
    patch.setattr("fieldlens.backends.cuda_graphs.GraphedFunction._capture_graph", capture_fake_graph)
