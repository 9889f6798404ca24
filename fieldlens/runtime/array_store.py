"""A persistent mapping from names to dicts of arrays."""

import os
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np

from fieldlens.argument_checks import require_format_version
from fieldlens.errors import InputError
from fieldlens.runtime.archives import is_fieldlens_archive
from fieldlens.runtime.atomic_files import remove_partial_files, report_write_errors, write_atomically

FORMAT_VERSION = 1
_VERSION_ARRAY_NAME = "format"  # the first array of each archive


def _require_replaceable(path: Path) -> None:
    if os.path.lexists(path) and not is_fieldlens_archive(path, _VERSION_ARRAY_NAME):
        raise InputError(
            f"{path}: was not written by fieldlens, and would be overwritten; move it and repeat the call, "
            "or choose another output directory"
        )


class ArrayStore(MutableMapping[str, dict[str, np.ndarray]]):
    """A directory with one NumPy archive per name. A corrupt archive counts as absent, so it is recomputed.

    Other files in the directory are not entries, and are never replaced or deleted.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with report_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
        remove_partial_files(directory)

    def _get_path(self, name: str) -> Path:
        return self._directory / f"{name}.npz"

    def __getitem__(self, name: str) -> dict[str, np.ndarray]:
        path = self._get_path(name)
        try:
            _require_replaceable(path)
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            version = int(arrays.pop(_VERSION_ARRAY_NAME))
        except Exception as error:  # a corrupt archive can raise nearly any exception type
            raise KeyError(name) from error
        require_format_version(path, version, FORMAT_VERSION)
        return arrays

    def __setitem__(self, name: str, arrays: dict[str, Any]) -> None:
        path = self._get_path(name)
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, format=FORMAT_VERSION, **arrays)
            _require_replaceable(path)

    def __delitem__(self, name: str) -> None:
        path = self._get_path(name)
        _require_replaceable(path)
        path.unlink()

    def __iter__(self) -> Iterator[str]:
        paths = sorted(self._directory.glob("*.npz"))
        return (path.stem for path in paths if is_fieldlens_archive(path, _VERSION_ARRAY_NAME))

    def __len__(self) -> int:
        return sum(1 for _ in self)
