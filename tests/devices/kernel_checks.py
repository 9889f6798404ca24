"""Checks of the CUDA kernels that need no GPU. Each runs in its own process, as numba reads its mode once."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.backends import cuda_kernels
from fieldlens.backends.cpu import CpuBackend
from fieldlens.backends.memory import PooledScratch
from fieldlens.instrument.noise.shrinkage import Shrinkage, ShrinkageLayer
from fieldlens.lensing import FiniteDifferenceFlow


def copy_arguments(arguments):
    return [np.copy(argument) if isinstance(argument, np.ndarray) else argument for argument in arguments]


def get_qualified_name(function):
    return f"{function.source.__module__}.{function.source.__name__}"


def record_kernel_launches(dtype):
    """Map each device-independent kernel to the arguments of one launch, copied before that launch."""
    arguments_by_kernel = {}
    launch_kernel = CpuBackend.launch_kernel

    def record_and_launch(backend, function, *arguments):
        if not function.source.__module__.startswith("fieldlens.backends"):  # those run on the CPU only
            arguments_by_kernel[function] = copy_arguments(arguments)
        launch_kernel(backend, function, *arguments)

    grid = fl.Grid((5, 7), (3.0, -2.0), dtype)
    phi = fl.Latent("phi", grid)
    f = fl.Space(grid, (0, 2)).white_noise(0, (2,))
    potential = fl.covariance(grid, PP=fl.fiducial_spectra()["PP"]).sample(1, (2,))
    with pytest.MonkeyPatch.context() as patch:
        # Uninitialized memory could contain NaN.
        patch.setattr(PooledScratch, "empty", lambda scratch, *shape: np.zeros(shape, dtype))
        patch.setattr("fieldlens.lensing.lenseflow.step_control._MAX_PROBE_COUNT", 1)
        patch.setattr(CpuBackend, "launch_kernel", record_and_launch)
        lensed = fl.LenseFlow(phi) @ FiniteDifferenceFlow(phi) @ f
        fl.gradient(fl.dot(f.to(fl.TEBFourier), lensed), phi=potential)
        modes = np.random.default_rng(0).standard_normal((3, 8), np.float32)
        layer = ShrinkageLayer(np.arange(16).reshape(2, 8), modes, np.array([0, 1, 1]), np.array([0, 1, 3]))
        Shrinkage(fl.Space.from_field(f), [layer]) @ f
    return arguments_by_kernel


def simulate_kernels():
    """Compare numba's CUDA simulator with the CPU, using so few threads that each loops over both axes."""
    cuda_kernels.THREADS_PER_BLOCK = 6
    cuda_kernels.THREADS_PER_ROW = 3
    cuda_kernels.MIN_BLOCK_COUNT = 1
    for function, arguments in record_kernel_launches("float64").items():
        cpu_arguments = copy_arguments(arguments)
        CpuBackend().launch_kernel(function, *cpu_arguments)
        cuda_kernels.launch_kernel(function, *arguments)
        for actual, expected in zip(arguments, cpu_arguments, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12 * np.nanmax(np.abs(expected)))
        print(get_qualified_name(function))


def compile_kernels_to_ptx():
    import numba
    from numba import cuda
    from numba.cuda import dispatcher

    # Device functions are compiled for the current GPU, which is therefore mocked.
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
    for dtype in ("float32", "float64"):
        for function, arguments in record_kernel_launches(dtype).items():
            signature = tuple(map(numba.typeof, [(0, 1), *arguments]))
            ptx, _ = cuda.compile_ptx(cuda_kernels.build_cuda_function(function), signature, cc=(9, 0))
            assert "%ctaid.x" in ptx
            # Double precision is slow on most GPUs, so only the planning of schedules may use it.
            if dtype == "float32" and not function.source.__module__.endswith("truncation_error"):
                assert ".f64" not in ptx
            print(get_qualified_name(function))


if __name__ == "__main__":
    {"simulate": simulate_kernels, "compile": compile_kernels_to_ptx}[sys.argv[1]]()
