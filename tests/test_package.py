import subprocess
import sys
from pathlib import Path

import pytest

from fieldlens.cli import main

HEAVY_LIBRARIES = (
    "camb",
    "astropy",
    "zarr",
    "pydantic",
    "matplotlib",
    "arviz",
    "torch",
    "cupy",
    "pyfftw",
    "xarray",
    "numba",
)


def test_importing_cli_loads_no_heavy_library():
    script = f"import sys, fieldlens.cli; print([name for name in {HEAVY_LIBRARIES} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize(
    "command",
    ["demo", "init", "check", "sample", "map", "muse", "qe", "forecast", "report", "simulate", "validate"],
)
def test_command_help_lists_output_or_config_argument(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert {"init": "--out FILE", "check": "analysis.toml"}.get(
        command, "--out DIR"
    ) in capsys.readouterr().out


GRADIENT_SCRIPT = """
from numba.core import event
from tests.surveys import build_small_posterior

with event.install_recorder("numba:compile") as recorder:
    posterior = build_small_posterior((12, 10), ("A_phi", "P_cal", "psi_pol_deg"), "float32")
    truth = posterior.simulate(0)
    for values in {}:
        posterior.gradient(f=truth["f"], phi=truth["phi"], **values)
print(len(recorder.buffer))
"""


def test_second_process_compiles_no_kernel_for_new_parameter_values():
    def count_compilations(values):
        script = GRADIENT_SCRIPT.format(values)
        return int(subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1]))

    count_compilations([{}])
    assert count_compilations([{}, {"A_phi": 1.3, "P_cal": 1, "psi_pol_deg": -0.5}]) == 0


def test_subpackages_are_lazy_attributes_of_package():
    script = "import fieldlens as fl; fl.pipeline.run_check, fl.neural.Recipe; print(hasattr(fl, 'other'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
