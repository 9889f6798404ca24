"""Quadratic estimators (QE) compared with symlens, and the commands that use them."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

import fieldlens as fl
from benchmarks.commands import RESOURCE_TABLE_HEADER, run_command, write_survey
from benchmarks.timing import Shape, format_number, format_table, measure_min_seconds
from tests.inference.quadratic import symlens_reference

PAIRS_BY_SHAPE = {
    (64, 64): ["EB"],
    (260, 260): ["TT", "EE", "EB"],
    (231, 405): ["EB"],
    (1024, 1024): ["EB"],
}


def compare_with_symlens(shape: Shape, pair: str) -> list[str]:
    """Time the reconstruction and N0 in both libraries, and return a table row.

    Both reconstructions start from Fourier modes, with a precomputed normalization. symlens is timed with
    and without grouping its terms, and the faster time is reported.
    """
    import symlens
    from pixell import enmap, fft

    fft.nthread_fft = 1
    fft.nthread_ifft = 1
    grid = fl.Grid(shape, 3.0)
    modes = fl.Space(grid, (0, 2)).white_noise(0).to(fl.TEBFourier)
    estimator = symlens_reference.build_estimator(grid, pair)

    (map_shape, wcs, spectra_feed), masks = symlens_reference.build_symlens_arguments(grid)
    data_feed = dict(spectra_feed)
    for leg, component in zip("XY", pair, strict=True):
        data_feed[leg] = enmap.ndmap(np.fft.fft2(modes[component].to(fl.Map).array), wcs)
    symlens_estimator = symlens.QE(map_shape, wcs, spectra_feed, "hu_ok", pair, **masks)
    weights = symlens.get_mc_expressions("hu_ok", pair)[1]

    def reconstruct_with_grouped_terms() -> object:
        return symlens_estimator.Al * symlens.unnormalized_quadratic_estimator_custom(
            map_shape, wcs, data_feed, weights, groups=[symlens.Lx, symlens.Ly], **masks
        )

    tasks = {
        "reconstruction": lambda: estimator(modes),
        "symlens_ungrouped": lambda: symlens_estimator.reconstruct(data_feed),
        "symlens_grouped": reconstruct_with_grouped_terms,
        "n0": lambda: symlens_reference.build_estimator(grid, pair).n0,
        "symlens_n0": lambda: symlens.N_l_optimal(map_shape, wcs, spectra_feed, "hu_ok", pair, **masks),
    }
    repeat_count = 1 if grid.size > 512**2 else 3
    seconds = dict(zip(tasks, measure_min_seconds(*tasks.values(), repeat_count=repeat_count), strict=True))
    symlens_seconds = min(seconds["symlens_ungrouped"], seconds["symlens_grouped"])
    return [
        f"{shape[0]} × {shape[1]}",
        pair,
        format_number(1e3 * seconds["reconstruction"]),
        format_number(symlens_seconds / seconds["reconstruction"]),
        format_number(1e3 * seconds["n0"]),
        format_number(seconds["symlens_n0"] / seconds["n0"]),
    ]


def benchmark_estimators() -> str:
    with fl.using_threads(1), warnings.catch_warnings(action="ignore"):
        rows = [
            compare_with_symlens(shape, pair) for shape, pairs in PAIRS_BY_SHAPE.items() for pair in pairs
        ]
    header = ["Grid", "Pair", "Reconstruction, ms", "Speedup over symlens", "N0, ms", "Speedup over symlens"]
    return format_table(header, rows)


def benchmark_commands(config_path: Path | None) -> str:
    """Time ``fieldlens qe`` on ``config_path`` (default: a simulation), and ``fieldlens forecast``."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = config_path or write_survey(Path(directory, "survey"), (256, 256))
        results = {
            "`fieldlens qe`": run_command("qe", config_path),
            "`fieldlens forecast`": run_command("forecast"),
            "`fieldlens forecast --simulations 0`": run_command("forecast", "--simulations", 0),
        }
    rows = [[label, *result.format_resource_usage()] for label, result in results.items()]
    return format_table(RESOURCE_TABLE_HEADER, rows)
