"""Detection of missing and truncated chunk files in a chain's zarr store, which zarr would read as zeros."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

FIELD_SAMPLES_GROUP = "posterior_fields"
CONSOLIDATED_METADATA = ".zmetadata"
_ARRAY_METADATA = ".zarray"
_BLOSC_HEADER_SIZE = 16  # the last four bytes of the header are the size of the compressed chunk


class ArrayMetadata(TypedDict):
    """The entries of a zarr format 2 ``.zarray`` file that determine the names and sizes of chunk files."""

    shape: list[int]
    chunks: list[int]
    dtype: str
    compressor: dict[str, object] | None
    filters: list[object] | None
    dimension_separator: NotRequired[str]


class InvalidChunk(NamedTuple):
    """A missing or truncated chunk of the array ``group/name``. ``grid_index`` counts chunks on each axis."""

    group: str
    name: str
    grid_index: tuple[int, ...]
    path: Path
    is_missing: bool


def read_array_metadata(store_path: Path, *, is_consolidated: bool) -> dict[str, ArrayMetadata]:
    """Return the metadata by array path. Readers use the consolidated copy, and the writer the originals."""
    if is_consolidated:
        entries = json.loads((store_path / CONSOLIDATED_METADATA).read_bytes())["metadata"]
    else:
        paths = store_path.glob(f"*/*/{_ARRAY_METADATA}")
        entries = {path.relative_to(store_path).as_posix(): json.loads(path.read_bytes()) for path in paths}
    suffix = f"/{_ARRAY_METADATA}"
    return {key.removesuffix(suffix): entry for key, entry in entries.items() if key.endswith(suffix)}


def find_invalid_chunks(
    store_path: Path, arrays: Mapping[str, ArrayMetadata], sample_count: int
) -> Iterator[InvalidChunk]:
    """Yield the invalid chunks of ``arrays``. Field samples from index ``sample_count`` may be missing."""
    for array_path, metadata in arrays.items():
        group, _, name = array_path.rpartition("/")
        chunk_shape = metadata["chunks"]
        index_ranges = [
            range(math.ceil(size / max(chunk_size, 1)))
            for size, chunk_size in zip(metadata["shape"], chunk_shape, strict=True)
        ]
        for index in itertools.product(*index_ranges):
            key = metadata.get("dimension_separator", ".").join(map(str, index)) or "0"
            path = store_path / array_path / key
            if not path.is_file():
                is_sample = group == FIELD_SAMPLES_GROUP and len(index) > 1
                is_reserved = is_sample and index[1] * chunk_shape[1] >= sample_count
                if not is_reserved:
                    yield InvalidChunk(group, name, index, path, is_missing=True)
            elif not _has_expected_size(path, metadata):
                yield InvalidChunk(group, name, index, path, is_missing=False)


def _has_expected_size(chunk_path: Path, metadata: ArrayMetadata) -> bool:
    """Check the encodings that fieldlens writes: uncompressed, and zarr's default, Blosc. Accept others."""
    size = chunk_path.stat().st_size
    compressor = metadata["compressor"]
    if not (compressor or metadata["filters"]):
        return size == math.prod(metadata["chunks"]) * np.dtype(metadata["dtype"]).itemsize
    if compressor and compressor.get("id") == "blosc":
        with chunk_path.open("rb") as file:
            header = file.read(_BLOSC_HEADER_SIZE)
        return len(header) == _BLOSC_HEADER_SIZE and size == int.from_bytes(header[-4:], "little")
    return True
