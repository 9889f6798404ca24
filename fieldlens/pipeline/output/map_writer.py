"""The FITS maps of a run: the convergence, the noise fill and the posterior moments."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fieldlens.fields import Field
from fieldlens.inference import posterior_maps
from fieldlens.instrument import Frame, Survey
from fieldlens.io import write_map
from fieldlens.lensing import kappa
from fieldlens.pipeline.loading.analysis import Analysis
from fieldlens.pipeline.output.run_directory import (
    KAPPA_FILE,
    NOISE_FILL_FILE,
    POSTERIOR_MAPS_DIRECTORY,
    RunDirectory,
    add_channel_suffix,
)

if TYPE_CHECKING:
    from xarray import DataTree

# The stored names of the MAP estimates, in the FITS keyword ESTIMATE and in the summary.
JOINT_MAP_NAME = "joint maximum"
MARGINAL_MAP_NAME = "marginal maximum"


def compute_map_kappa(survey: Survey, map_estimate: Mapping[str, Field]) -> Field:
    """Return the convergence of a MAP estimate on the data's pixels, in host memory."""
    return kappa(survey.on_data_pixels(map_estimate["phi"].to_backend("cpu")))


def write_kappa(directory: RunDirectory, frame: Frame, kappa_map: Field, estimate_name: str) -> None:
    """Write a convergence of the working grid on the input's pixels, with the keyword ``ESTIMATE``."""
    path = directory.path / KAPPA_FILE
    write_map(path, frame.leave(kappa_map), None, overwrite=True, QUANTITY="kappa", ESTIMATE=estimate_name)


def write_noise_fills(directory: RunDirectory, analysis: Analysis) -> None:
    """Write the noise that was added to each channel's masked maps, on the working grid."""
    seed = analysis.config_file.config.data.fill_seed
    for name, channel in analysis.survey.channels.items():
        path = directory.path / add_channel_suffix(NOISE_FILL_FILE, name)
        unit = channel.observable.unit
        write_map(path, analysis.noise_fills[name], unit, overwrite=True, SEED=seed, ALPHA=channel.alpha)


def write_posterior_maps(directory: RunDirectory, frame: Frame, chain: "DataTree") -> None:
    """Write the posterior mean and standard deviation of each field whose variance the chain stores."""
    maps_directory = directory.create_subdirectory(POSTERIOR_MAPS_DIRECTORY)
    if "posterior_variance" not in chain:
        return
    for name in map(str, chain["posterior_variance"].data_vars):
        unit = None if name in ("phi", "kappa") else "uK"
        mean, sd = posterior_maps(chain, name, frame.grid)
        for moment, field in {"mean": mean, "sd": sd}.items():
            path = maps_directory / f"{name}_{moment}.fits"
            write_map(path, frame.leave(field), unit, overwrite=True, QUANTITY=name, ESTIMATE=moment)
