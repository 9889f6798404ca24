import re

import numba

from fieldlens.backends.kernels import _NUMBA_OPTIONS
from tests.devices.kernel_checks import record_kernel_launches

HOT_KERNEL_NAMES = {
    "compute_next_term",
    "compute_previous_adjoint",
    "add_coefficients_gradient",
    "add_derivatives_gradient",
    "add_deflection_gradient",
    "_rotate_planes",
}


def test_hot_kernels_compile_to_simd_instructions():
    checked_names = set()
    for function, arguments in record_kernel_launches("float32").items():
        if function.source.__name__ in HOT_KERNEL_NAMES:
            compiled = numba.njit(**_NUMBA_OPTIONS)(function.source)  # a cached function has no LLVM IR
            compiled((0, 0), *arguments)
            (llvm_ir,) = compiled.inspect_llvm().values()
            assert re.search(r"fmul[a-z ]* <(4|8|16) x float>", llvm_ir), function.source
            checked_names.add(function.source.__name__)
    assert checked_names == HOT_KERNEL_NAMES
