"""Wall-clock time in a new process of the import, of the first gradient and of CLI commands."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

import fieldlens as fl
from benchmarks.problems import (
    BEAM_FWHM_ARCMIN,
    DEFAULT_NOISE_LEVEL,
    ELL_MAX,
    ELL_MIN,
    build_survey,
    build_survey_mask,
)
from benchmarks.timing import Shape, format_number, format_table, measure_seconds
from fieldlens.io import patch_wcs

MAP_SHAPES = [(64, 64), (150, 190), (256, 256), (512, 512)]
RESOURCE_TABLE_HEADER = ["", "Seconds", "Peak RSS, MiB"]
FIRST_GRADIENT_SCRIPT = """
import numpy as np
import fieldlens as fl

grid = fl.Grid(256, 3.0)
mask = fl.Map(np.ones(grid.shape), grid)
survey = fl.Survey(mask, fl.gaussian_beam(1.2), 5.8, 300, 3000, fl.fiducial_spectra())
f = fl.Space(grid, 2).white_noise(0)
phi = fl.covariance(grid, PP=survey.spectra["PP"]).sample(0)
survey.posterior(f).gradient(f=f, phi=phi)
"""
CONFIG_TEMPLATE = """\
[data]
maps = "data.fits"
mask = "mask.fits"
beam = {beam}
noise = {noise}
ell_min = {ell_min}
ell_max = {ell_max}
"""


@dataclass(frozen=True)
class CommandResult:
    """A command's summary.json, its wall-clock time, and the peak RSS of its largest process."""

    summary: dict[str, Any]
    wall_seconds: float
    peak_memory_mib: float

    def format_resource_usage(self) -> list[str]:
        return [format_number(self.wall_seconds), format_number(self.peak_memory_mib)]


def write_survey(
    output_directory: Path, shape: Shape, noise_level: float = DEFAULT_NOISE_LEVEL, seed: int = 10
) -> Path:
    """Write simulated maps, a mask and a configuration file, and return the path of the configuration."""
    grid = fl.Grid(shape, (3.0, -3.0))
    grid = grid.replace(wcs=patch_wcs(grid, (0.0, -10.0)))
    unmasked_survey = build_survey(fl.Map(np.ones(shape), grid), noise_level)
    maps = cast(fl.Field, fl.simulate_survey(unmasked_survey, seed).maps)  # the survey has one channel
    output_directory.mkdir()
    fl.write_map(output_directory / "data.fits", maps)
    fl.write_map(output_directory / "mask.fits", build_survey_mask(grid), unit=None)
    config_path = output_directory / "analysis.toml"
    config_path.write_text(
        CONFIG_TEMPLATE.format(beam=BEAM_FWHM_ARCMIN, noise=noise_level, ell_min=ELL_MIN, ell_max=ELL_MAX)
    )
    return config_path


def run_command(*arguments: object, environment: Mapping[str, str] | None = None) -> CommandResult:
    """Run ``fieldlens`` with ``arguments`` and additional ``environment`` variables in a subprocess."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "fieldlens", *map(str, arguments)]
        command += ["--out", output_directory, "--quiet"]
        start_time = time.perf_counter()
        process = subprocess.Popen(command, env={**os.environ, **(environment or {})}, stdout=sys.stderr)
        _, _, resource_usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time
        summary = json.loads(Path(output_directory, "summary.json").read_text())
    return CommandResult(summary, wall_seconds, peak_memory_mib=resource_usage.ru_maxrss / 2**10)


def time_script(script: str, repeat_count: int, environment: Mapping[str, str] | None = None) -> float:
    """Return the minimum wall-clock time of ``script`` over ``repeat_count`` new Python processes."""

    def run_script() -> None:
        subprocess.run([sys.executable, "-c", script], env={**os.environ, **(environment or {})}, check=True)

    return min(measure_seconds(run_script) for _ in range(repeat_count))


def benchmark_commands() -> str:
    with tempfile.TemporaryDirectory() as directory:
        cache_environment = {
            "NUMBA_CACHE_DIR": str(Path(directory, "numba")),
            "XDG_CACHE_HOME": str(Path(directory, "plans")),
        }
        script_seconds = {
            "`from fieldlens import Grid`": time_script("from fieldlens import Grid", 5),
            "First gradient at 256², cold caches": time_script(FIRST_GRADIENT_SCRIPT, 1, cache_environment),
            "First gradient at 256², warm caches": time_script(FIRST_GRADIENT_SCRIPT, 3, cache_environment),
        }
        results = {"`fieldlens demo`": run_command("demo")}
        for ny, nx in MAP_SHAPES:
            config_path = write_survey(Path(directory, str(ny)), (ny, nx))
            results[f"`fieldlens map`, {ny} × {nx}"] = run_command("map", config_path)
    rows = [[label, format_number(seconds), ""] for label, seconds in script_seconds.items()]
    rows += [[label, *result.format_resource_usage()] for label, result in results.items()]
    return format_table(RESOURCE_TABLE_HEADER, rows)
