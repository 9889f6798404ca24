"""The zarr store of a running chain, which is extended in place while other processes read it.

Every file is replaced atomically, and readers take shapes from the consolidated metadata, which is written
last. They therefore see the chain as of one checkpoint, even if the writer is killed during the next one.
"""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import DTypeLike

from fieldlens.errors import InputError
from fieldlens.io.chains.chunks import (
    FIELD_SAMPLES_GROUP,
    InvalidChunk,
    find_invalid_chunks,
    read_array_metadata,
)
from fieldlens.io.chains.format import (
    ALL_CHUNKS_KEY,
    VERSION_ATTRIBUTES,
    VERSION_KEY,
    ZARR_FORMAT,
    get_field_dimensions,
)
from fieldlens.runtime import CheckpointWarning, remove_partial_files, report_write_errors, write_atomically

if TYPE_CHECKING:
    import xarray
    import zarr

_DRAWS_PER_CHUNK = 4096
_ZARR_TEMPORARY_FILE_GLOB = f"*.{'[0-9a-f]' * 32}.partial"
_RECOVERY_HINT = "Move it and rerun the command: the checkpoint restores everything except field samples"


class ChainStore:
    """Writes a running chain to the zarr store at ``path``, which is created on the first write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._arrays: dict[tuple[str, str], zarr.Array] = {}
        self._has_unchecked_samples = True

    def require_matching_seed(self, seed: object) -> None:
        """Raise ``InputError`` if ``path`` exists and is not the store of the run with this seed."""
        if not os.path.lexists(self.path):
            return
        try:
            attributes = json.loads((self.path / ".zattrs").read_bytes())
            # A store has no seed until the first call of write.
            is_match = VERSION_KEY in attributes and attributes.get("seed", str(seed)) == str(seed)
        except (OSError, ValueError, TypeError, AttributeError):
            is_match = False
        if not is_match:
            raise InputError(f"{self.path}: is corrupt, or is not the chain of this run. {_RECOVERY_HINT}")

    def write(self, chain: "xarray.DataTree") -> None:
        """Write every group of ``chain``, then publish the result by consolidating the metadata."""
        import zarr

        with self._report_errors():
            for group_name, group in chain.children.items():
                for name, variable in group.variables.items():
                    dimensions = [str(dimension) for dimension in variable.dims]
                    self._write_array(group_name, str(name), dimensions, variable.values)
            self._fill_lost_samples(chain["sample_stats"].sizes["draw"])
            attributes = {str(key): value for key, value in chain.attrs.items()}
            self._root.attrs.put({**attributes, ALL_CHUNKS_KEY: 1})
            zarr.consolidate_metadata(self.path, zarr_format=ZARR_FORMAT)

    def reserve_samples(
        self,
        field_layouts: Mapping[str, tuple[tuple[int, ...], DTypeLike]],
        batch_axis_count: int,
        draws: np.ndarray,
    ) -> None:
        """Create or resize the arrays of field samples. A sample is NaN until it is written.

        Args:
            field_layouts: The shape ``(chains, ..., ny, nx)`` and the dtype of each field.
            batch_axis_count: The number of batch axes of the data.
            draws: The draw index of each sample.
        """
        with self._report_errors():
            for name, (shape, dtype) in field_layouts.items():
                chain_count = shape[0]
                field_shape = shape[1:]
                self._open_array(
                    FIELD_SAMPLES_GROUP,
                    name,
                    ["chain", "draw", *get_field_dimensions(name, len(field_shape), batch_axis_count)],
                    shape=(chain_count, len(draws), *field_shape),
                    chunk_shape=(1, 1, *field_shape),
                    dtype=np.dtype(dtype),
                    fill_value=np.nan,
                )
                self._write_array(FIELD_SAMPLES_GROUP, "chain", ["chain"], np.arange(chain_count))
                self._write_array(FIELD_SAMPLES_GROUP, "draw", ["draw"], draws)

    def write_sample(self, chains: slice, sample_index: int, fields: Mapping[str, np.ndarray]) -> None:
        """Write the reserved sample ``sample_index`` of each field, for a slice of the chains."""
        with self._report_errors():
            for name, values in fields.items():
                self._arrays[FIELD_SAMPLES_GROUP, name][chains, sample_index] = values

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        """Convert write failures and corrupt metadata to ``InputError``."""
        try:
            with report_write_errors(self.path):
                yield
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
            raise InputError(f"{self.path}: is corrupt ({error}). {_RECOVERY_HINT}") from error

    @cached_property
    def _root(self) -> "zarr.Group":
        """The root group. The first access creates it, or removes what a killed writer left incomplete."""
        import zarr

        if not self.path.exists():
            remove_partial_files(self.path.parent, self.path.name)
            with write_atomically(self.path) as temporary_path:
                zarr.create_group(temporary_path, zarr_format=ZARR_FORMAT, attributes=VERSION_ATTRIBUTES)
                zarr.consolidate_metadata(temporary_path)
        for stale_path in self.path.rglob(_ZARR_TEMPORARY_FILE_GLOB):
            stale_path.unlink()
        for chunk in self._find_invalid_chunks(sample_count=0):
            if not chunk.is_missing:  # zarr reads a chunk before a partial update
                chunk.path.unlink()
        return zarr.open_group(self.path, mode="r+", zarr_format=ZARR_FORMAT, use_consolidated=False)

    def _find_invalid_chunks(self, sample_count: int) -> list[InvalidChunk]:
        arrays = read_array_metadata(self.path, is_consolidated=False)
        return list(find_invalid_chunks(self.path, arrays, sample_count))

    def _fill_lost_samples(self, draw_count: int) -> None:
        """Write NaN for each field sample of the first ``draw_count`` draws that has no chunk file."""
        if not self._has_unchecked_samples or (FIELD_SAMPLES_GROUP, "draw") not in self._arrays:
            return
        sample_draws = np.asarray(self._arrays[FIELD_SAMPLES_GROUP, "draw"][:])
        invalid_chunks = self._find_invalid_chunks(sample_count=int((sample_draws < draw_count).sum()))
        lost_chunks = [chunk for chunk in invalid_chunks if chunk.group == FIELD_SAMPLES_GROUP]
        for chunk in lost_chunks:
            self._arrays[FIELD_SAMPLES_GROUP, chunk.name][chunk.grid_index[:2]] = np.nan
        if lost_chunks:
            warnings.warn(
                f"{self.path}: {len(lost_chunks)} earlier field samples are missing or truncated, "
                "and are replaced by NaN",
                CheckpointWarning,
                stacklevel=2,
            )
        self._has_unchecked_samples = False

    def _open_array(
        self,
        group_name: str,
        name: str,
        dimensions: Sequence[str],
        *,
        shape: tuple[int, ...],
        chunk_shape: tuple[int, ...],
        dtype: np.dtype,
        fill_value: float | None,
    ) -> "zarr.Array":
        """Return the array, resized to ``shape``. Create it if it does not exist."""
        array = self._arrays.get((group_name, name))
        if array is None:
            group = self._root.require_group(group_name)
            if name in group:
                array = cast("zarr.Array", group[name])
            else:
                # Compressing short series or noise-like maps takes time and saves little space.
                array = group.create_array(
                    name,
                    shape=shape,
                    chunks=chunk_shape,
                    dtype=dtype,
                    fill_value=fill_value,
                    compressors=None,
                )
            array.attrs["_ARRAY_DIMENSIONS"] = list(dimensions)
            array = array.with_config({"write_empty_chunks": True})
            self._arrays[group_name, name] = array
        if array.shape != shape:
            array.resize(shape)
        return array

    def _write_array(self, group_name: str, name: str, dimensions: Sequence[str], values: np.ndarray) -> None:
        chunk_shape = tuple(
            _DRAWS_PER_CHUNK if dimension == "draw" else size
            for dimension, size in zip(dimensions, values.shape, strict=True)
        )
        array = self._open_array(
            group_name,
            name,
            dimensions,
            shape=values.shape,
            chunk_shape=chunk_shape,
            dtype=values.dtype,
            fill_value=None,
        )
        array[...] = values
