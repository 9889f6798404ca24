"""Construction, writing and reading of MCMC chains as xarray trees."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fieldlens.argument_checks import require_format_version
from fieldlens.errors import InputError
from fieldlens.io.chains.chunks import FIELD_SAMPLES_GROUP
from fieldlens.io.chains.format import (
    ALL_CHUNKS_KEY,
    FORMAT_VERSION,
    VERSION_ATTRIBUTES,
    VERSION_KEY,
    ZARR_FORMAT,
    find_corrupt_chunks,
    get_batch_dimensions,
    get_field_dimensions,
)
from fieldlens.io.paths import PathLike, as_path
from fieldlens.runtime import write_atomically

if TYPE_CHECKING:
    import xarray


def build_chain(
    parameters: Mapping[str, np.ndarray],
    statistics: Mapping[str, np.ndarray],
    means: Mapping[str, np.ndarray],
    variances: Mapping[str, np.ndarray],
    batch_axis_count: int,
    attributes: Mapping[str, object],
) -> "xarray.DataTree":
    """Assemble a tree with ArviZ's groups.

    Args:
        parameters: The group ``posterior``. Each array has shape ``(chains, draws, ...)``.
        statistics: The group ``sample_stats``, with the same leading axes. It must contain ``"lp"``.
        means: The group ``posterior_mean``. Each map has shape ``(chains, ..., ny, nx)``.
        variances: The group ``posterior_variance``, shaped like ``means``. It is omitted if empty.
        batch_axis_count: The number of batch axes of the data, which follow the chain and draw axes.
        attributes: The attributes of the root. The format version is added.
    """
    import xarray

    chain_count, draw_count = statistics["lp"].shape[:2]
    batch_dimensions = get_batch_dimensions(batch_axis_count)

    def build_draw_dataset(arrays: Mapping[str, np.ndarray]) -> xarray.Dataset:
        variables = {}
        for name, values in arrays.items():
            dimensions = ["chain", "draw", *batch_dimensions, f"{name}_entry"]
            variables[name] = (dimensions[: values.ndim], values)
        return xarray.Dataset(variables, {"chain": np.arange(chain_count), "draw": np.arange(draw_count)})

    def build_map_dataset(maps: Mapping[str, np.ndarray]) -> xarray.Dataset:
        variables = {}
        for name, values in maps.items():
            dimensions = ["chain", *get_field_dimensions(name, values.ndim - 1, batch_axis_count)]
            variables[name] = (dimensions, values)
        return xarray.Dataset(variables)

    groups = {
        "/": xarray.Dataset(attrs={**attributes, **VERSION_ATTRIBUTES}),
        "posterior": build_draw_dataset(parameters),
        "sample_stats": build_draw_dataset(statistics),
        "posterior_mean": build_map_dataset(means),
    }
    if variances:
        groups["posterior_variance"] = build_map_dataset(variances)
    return xarray.DataTree.from_dict(groups)


def write_chain(path: PathLike, chain: "xarray.DataTree") -> None:
    """Write an MCMC chain as a zarr store (format 2), which ``read_chain``, xarray and ArviZ can open.

    The write is atomic, and never replaces an existing file or directory.

    Args:
        path: The directory to create, such as ``"chain.zarr"``. Its parent must exist.
        chain: A tree returned by ``sample`` or ``read_chain``.

    Raises:
        InputError: If ``path`` already exists or cannot be written.
    """
    path = as_path(path)
    with write_atomically(path) as temporary_path:
        if os.path.lexists(path):
            raise InputError(f"{path}: already exists; choose another path, or remove it")
        stored_chain = chain.copy()
        stored_chain.attrs = {**chain.attrs, ALL_CHUNKS_KEY: 1}
        stored_chain.to_zarr(temporary_path, zarr_format=ZARR_FORMAT, write_empty_chunks=True)


def read_chain(path: PathLike) -> "xarray.DataTree":
    """Read a stored MCMC chain. The chain of a running job is read as of its last checkpoint.

    Args:
        path: A zarr store written by ``write_chain`` or by ``sample``, such as ``"run/chain.zarr"``.

    Returns:
        A tree with ArviZ's groups ``posterior`` and ``sample_stats``, whose variables have the dimensions
        ``(chain, draw, ...)``, and ``posterior_mean``, whose maps have ``(chain, ..., y, x)``. It also has
        ``posterior_variance`` and ``posterior_fields`` if they were stored. The field samples in
        ``posterior_fields`` are loaded lazily, and all other groups are in memory.

    Raises:
        InputError: If ``path`` is not a fieldlens chain, has another format version, has no draws yet, or
            has a missing or truncated chunk file.
    """
    import xarray

    path = as_path(path)
    if not path.is_dir():
        raise InputError(f"{path} is not a directory, so it is not a chain")
    try:
        chain = xarray.open_datatree(path, engine="zarr")
        _validate_chain(path, chain)
        chain.attrs.pop(ALL_CHUNKS_KEY, None)
        for group_name in chain.children.keys() - {FIELD_SAMPLES_GROUP}:
            chain[group_name].load()
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is not a chain, or is corrupt: {error}") from error
    return chain


def _validate_chain(path: Path, chain: "xarray.DataTree") -> None:
    version = chain.attrs.get(VERSION_KEY)
    if version is None:
        raise InputError(f"{path} was not written by fieldlens: the attribute {VERSION_KEY} is missing")
    require_format_version(path, version, FORMAT_VERSION)
    if "sample_stats" not in chain:
        raise InputError(f"{path} has no draws yet: its run has saved no checkpoint since warm-up")
    corrupt_chunks = find_corrupt_chunks(path, chain)
    if corrupt_chunks:
        chunk = corrupt_chunks[0]
        state = "missing" if chunk.is_missing else "truncated"
        raise InputError(
            f"{path} is corrupt: the chunk {chunk.path.relative_to(path)} is {state}. Copy the chain again, "
            "or rerun the command that wrote it, which restores everything except lost field samples from "
            "its checkpoint"
        )
