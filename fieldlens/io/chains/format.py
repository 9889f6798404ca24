"""The stored format of chains: its version, its dimension names, and compatibility with earlier stores."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Final

import numpy as np

from fieldlens.io.chains.chunks import (
    CONSOLIDATED_METADATA,
    FIELD_SAMPLES_GROUP,
    InvalidChunk,
    find_invalid_chunks,
    read_array_metadata,
)
from fieldlens.version import __version__

if TYPE_CHECKING:
    import xarray

# Every release of zarr, and therefore of ArviZ, can read this format.
ZARR_FORMAT: Final = 2
FORMAT_VERSION = 1
VERSION_KEY = "fieldlens_chain_format"
VERSION_ATTRIBUTES: dict[str, int | str] = {VERSION_KEY: FORMAT_VERSION, "fieldlens_version": __version__}
# An attribute of a store that has a file for every chunk. Other stores, such as those of commit 275926e and
# copies made by xarray, omit a chunk that equals the fill value. The tree in memory lacks this attribute,
# so that a copy does not inherit it.
ALL_CHUNKS_KEY = "fieldlens_all_chunks_stored"

# In a chunk with fewer draws, every proposal may have been rejected.
_MIN_DRAWS_WITH_ACCEPTANCE = 10
_NONZERO_STATISTICS = ("lp", "step_size", "n_steps")
_NONZERO_PREFIXES = ("power_", "chi2_")


def get_batch_dimensions(batch_axis_count: int) -> list[str]:
    """Return the dimension names of the batch axes of the data."""
    if batch_axis_count == 1:
        return ["member"]
    return [f"member_{axis}" for axis in range(batch_axis_count)]


def get_field_dimensions(name: str, axis_count: int, batch_axis_count: int) -> list[str]:
    """Return the dimension names of the field ``name``, which has ``axis_count`` axes in one chain."""
    stokes_axis_count = axis_count - batch_axis_count - 2
    stokes_dimensions = [f"{name}_stokes" for _ in range(stokes_axis_count)]
    return [*get_batch_dimensions(batch_axis_count), *stokes_dimensions, f"{name}_y", f"{name}_x"]


def find_corrupt_chunks(store_path: Path, chain: "xarray.DataTree") -> list[InvalidChunk]:
    """Return the chunks of an opened store that are truncated, or missing although they were written."""
    has_all_chunks = bool(chain.attrs.get(ALL_CHUNKS_KEY))
    is_consolidated = has_all_chunks or (store_path / CONSOLIDATED_METADATA).exists()
    arrays = read_array_metadata(store_path, is_consolidated=is_consolidated)
    sample_count = 0
    if FIELD_SAMPLES_GROUP in chain:
        sample_count = int(np.isin(chain[FIELD_SAMPLES_GROUP]["draw"], chain["sample_stats"]["draw"]).sum())
    invalid = list(find_invalid_chunks(store_path, arrays, sample_count))
    if has_all_chunks:
        return invalid

    truncated = [chunk for chunk in invalid if not chunk.is_missing]
    missing = [chunk for chunk in invalid if chunk.is_missing]
    missing_keys = {(chunk.group, chunk.name, chunk.grid_index[:2]) for chunk in missing}
    return truncated + [chunk for chunk in missing if not _is_omission_possible(chunk, chain, missing_keys)]


def _is_omission_possible(
    chunk: InvalidChunk, chain: "xarray.DataTree", missing_keys: Collection[object]
) -> bool:
    """Return whether a store without ``ALL_CHUNKS_KEY`` may have omitted this missing chunk."""
    group = chain[chunk.group] if chunk.group else chain
    statistics = chain["sample_stats"]

    def is_missing(group_name: str, name: object) -> bool:
        return (group_name, name, chunk.grid_index[:2]) in missing_keys

    if chunk.name in group.coords:
        return group[chunk.name].size == 1  # the index 0
    if chunk.group == FIELD_SAMPLES_GROUP:
        # A store that was rebuilt from its checkpoint lacks every field of a draw.
        return all(is_missing(FIELD_SAMPLES_GROUP, name) for name in group.data_vars)
    if chunk.group == "sample_stats":
        if chunk.name == "acceptance_rate":
            first_draw = chunk.grid_index[1] * group[chunk.name].encoding["chunks"][1]
            return statistics.sizes["draw"] - first_draw < _MIN_DRAWS_WITH_ACCEPTANCE
        return not (chunk.name in _NONZERO_STATISTICS or chunk.name.startswith(_NONZERO_PREFIXES))
    if chunk.group == "posterior_mean":
        # A derived field, such as the unlensed B, can be zero.
        return is_missing("posterior_variance", chunk.name) and f"power_{chunk.name}" not in statistics
    if chunk.group == "posterior_variance":
        # The variance is zero for a field that is zero, and if no chain accepted a proposal.
        if is_missing("posterior_mean", chunk.name):
            return True
        return not np.ptp(np.asarray(statistics["lp"]), axis=1).any()
    return chunk.group != "posterior"
