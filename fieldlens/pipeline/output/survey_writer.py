"""A simulated survey as the input files of an analysis, with its configuration and its true values."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from fieldlens.fields import Field
from fieldlens.instrument import PRIMARY_CHANNEL, Survey, pixel_window
from fieldlens.instrument.channel import Channel
from fieldlens.instrument.simulation import Simulation
from fieldlens.io import write_map, write_stack, write_transfer
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.config.key_roles import KeyRole
from fieldlens.pipeline.output.run_directory import add_channel_suffix
from fieldlens.runtime import report_write_errors, write_atomically
from fieldlens.theory import Response

CONFIG_FILE = "analysis.toml"
TRUTH_FILE = "truth.json"
TRUE_KAPPA_FILE = "true_kappa.fits"
NOISE_MAP_COUNT = 100

_CHANNEL_FILES = {
    "maps": "data.fits",
    "mask": "mask.fits",
    "beam": "beam.txt",
    "noise": "noise.fits",
    "transfer": "transfer.fits",
}
_SPECTRA_FILES = {"theory": "spectra.dat", "foreground": "foreground.dat"}
_EXAMPLE_TABLE_NAMES = {PRIMARY_CHANNEL: "data", "d_T": "temperature"}

type Table = dict[str, Any]


def list_survey_files(survey: Survey) -> list[str]:
    """Return the name of every file that ``write_survey`` may write."""
    channel_files = [
        add_channel_suffix(file_name, channel_name)
        for file_name in _CHANNEL_FILES.values()
        for channel_name in survey.channels
    ]
    return [CONFIG_FILE, TRUTH_FILE, TRUE_KAPPA_FILE, *channel_files, *_SPECTRA_FILES.values()]


def _convert_pixel_window(channel: Channel) -> tuple[Table, Response | None]:
    """Return the configuration keys and the transfer function that reproduce the channel's pixel window."""
    grid = channel.mask.grid
    transfer = channel.transfer and Response(channel.transfer.interpolate_to_grid(grid), grid)
    sides = np.abs(np.broadcast_to(channel.pixel_window, 2))
    if sides[0] == sides[1]:
        return {"pixel_window": float(sides[0]) or False}, transfer
    if np.allclose(sides, np.abs(grid.pixel_arcmin), rtol=1e-9, atol=0):
        return {"pixel_window": True}, transfer
    # The key cannot state the rectangular pixels of maps that were downgraded, so the transfer includes them.
    window = pixel_window(grid, channel.pixel_window).entries.array[0]  # type: ignore[attr-defined]
    keys = {"pixel_window": False, "least_transfer": channel.least_transfer * float(window.min())}
    return keys, Response(window * (transfer.interpolate_to_grid(grid) if transfer else 1), grid)


def _write_beam(path: Path, channel: Channel) -> None:
    beam = channel.beam
    ell = np.arange(math.ceil(channel.mask.grid.ell.max()) + 2)
    columns = {"l": ell, "B_l": beam(ell)}
    columns |= {f"mode_{index}": mode(ell) for index, mode in enumerate(beam.error_modes, 1)}
    with write_atomically(path) as temporary_path:
        np.savetxt(temporary_path, np.transpose([*columns.values()]), "%.8g", header=" ".join(columns))


def _write_channel(
    directory: Path,
    survey: Survey,
    channel_name: str,
    maps: Field,
    rng: np.random.Generator,
    source_config: ConfigFile | None,
) -> Table:
    """Write the files of one channel, and return its configuration table."""
    channel = survey.channels[channel_name]
    unit = channel.observable.unit
    file_names = {key: add_channel_suffix(name, channel_name) for key, name in _CHANNEL_FILES.items()}
    if channel.beam is survey.primary_channel.beam:
        file_names["beam"] = _CHANNEL_FILES["beam"]
    table: Table = {key: file_names[key] for key in ("maps", "mask", "beam")}
    write_map(directory / file_names["maps"], maps, unit, overwrite=True)
    write_map(directory / file_names["mask"], channel.mask, None, overwrite=True)
    _write_beam(directory / file_names["beam"], channel)
    if channel.noise.uniform_level is None:
        noise_maps = channel.noise_covariance.sample(rng, (NOISE_MAP_COUNT,), channel.space)
        write_stack(directory / file_names["noise"], noise_maps, unit, overwrite=True)
        table["noise"] = file_names["noise"]
    else:
        table["noise"] = channel.noise.uniform_level
    pixel_window_keys, transfer = _convert_pixel_window(channel)
    if transfer is not None:
        write_transfer(directory / file_names["transfer"], transfer, overwrite=True)
        table |= {"transfer": file_names["transfer"], "transfer_centred": False}
    table |= {"ell_min": channel.ell_min, "ell_max": channel.ell_max}
    if source_config is not None:
        table |= source_config.config.channel_specs[channel_name].table.get_values(KeyRole.CHANNEL_OPTION)
        table |= {"normalize": False} | pixel_window_keys
    return table


def _copy_spectra(directory: Path, source_config: ConfigFile) -> dict[str, Table]:
    """Copy the theory and foreground spectra of a configuration, and return the tables that name them."""
    tables = {}
    for table_name, file_name in _SPECTRA_FILES.items():
        source_table = getattr(source_config.config, table_name)
        if source_table is not None and source_table.spectra:
            with write_atomically(directory / file_name) as temporary_path:
                shutil.copyfile(source_config.resolve_path(source_table.spectra), temporary_path)
            tables[table_name] = {"spectra": file_name} | source_table.get_options()
    return tables


def _format_config(tables: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the non-empty ``tables`` as TOML. A dot in a name denotes a nested table."""
    document: Table = {}
    for name, table in tables.items():
        if table:
            nested_table = document
            for key in name.split("."):
                nested_table = nested_table.setdefault(key, {})
            nested_table.update(table)
    return tomli_w.dumps(document)


def write_survey(
    directory: Path,
    survey: Survey,
    simulation: Simulation,
    model_table: Mapping[str, Any],
    rng: np.random.Generator,
    source_config: ConfigFile | None = None,
) -> None:
    """Write the maps and instrument files of a simulation, ``analysis.toml`` and ``truth.json``.

    Args:
        directory: An existing directory.
        survey: The survey that was simulated.
        simulation: Its maps, true convergence and true parameter values.
        model_table: The configuration's ``[model]`` table.
        rng: Draws the stack of noise maps of each channel whose noise is not uniform and white.
        source_config: The configuration that ``survey`` was read from, or None for the example survey.
    """
    write_map(directory / TRUE_KAPPA_FILE, simulation.kappa, None, overwrite=True)
    maps = survey.split_by_channel(simulation.maps)
    tables: dict[str, Mapping[str, Any]] = {}
    with report_write_errors(directory):
        for channel_name in survey.channels:
            table = _write_channel(directory, survey, channel_name, maps[channel_name], rng, source_config)
            if source_config is None:
                table_name = _EXAMPLE_TABLE_NAMES[channel_name]
            else:
                table_name = source_config.config.channel_specs[channel_name].table_name
            # A temperature table needs a parent table even if the survey has no polarization.
            parent_name = "data" if table_name == "temperature" else table_name.removesuffix(".temperature")
            tables.setdefault(parent_name, {key: value for key, value in table.items() if key != "noise"})
            tables[table_name] = table
        if source_config is not None:
            tables |= _copy_spectra(directory, source_config)
        tables |= {"bandpowers": survey.bandpowers, "model": model_table}
        with write_atomically(directory / CONFIG_FILE) as temporary_path:
            temporary_path.write_text(_format_config(tables), encoding="utf-8")
        with write_atomically(directory / TRUTH_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(simulation.values, indent=1) + "\n", encoding="utf-8")
