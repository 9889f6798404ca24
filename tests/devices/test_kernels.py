import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from fieldlens.backends import kernel
from fieldlens.fields import bases
from fieldlens.instrument.noise import shrinkage
from fieldlens.lensing.lenseflow import finite_difference_kernels, taylor_kernels, truncation_error

ROOT = Path(__file__).parents[2]
# The compiler has its own virtual environment, which imports every other package from this one.
CHECK_SCRIPT = f"""
import runpy, sys
sys.path.append({sysconfig.get_path("purelib")!r})
runpy.run_module("tests.devices.kernel_checks", run_name="__main__")
"""
KERNEL_NAMES = {
    f"{module.__name__}.{name}"
    for module in (bases, finite_difference_kernels, shrinkage, taylor_kernels, truncation_error)
    for name, value in vars(module).items()
    if isinstance(value, kernel)
}


@pytest.mark.parametrize(("check", "use_simulator"), [("simulate", "1"), ("compile", "0")])
def test_every_kernel_runs_in_simulator_and_compiles_to_ptx(check, use_simulator):
    process = subprocess.run(
        [ROOT / ".venv/cuda-compiler/bin/python", "-c", CHECK_SCRIPT, check],
        cwd=ROOT,
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": use_simulator},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert set(process.stdout.split()) == KERNEL_NAMES
