"""Numbered checkpoints of a tree: nested dicts and lists of JSON values and NumPy arrays."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fieldlens.argument_checks import require_format_version
from fieldlens.errors import InputError
from fieldlens.runtime.archives import is_fieldlens_archive
from fieldlens.runtime.atomic_files import write_atomically

FORMAT_VERSION = 1


class CheckpointWarning(UserWarning):
    """Part of a stored run is corrupt or missing, and the run resumes from the valid part."""


class CheckpointStore:
    """The two most recent checkpoints in a directory.

    Each is a NumPy archive of the tree's arrays, and of the tree itself as JSON text. Nothing is pickled,
    and the archive's checksums detect corruption.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._last_valid_path: Path | None = None

    def _list_paths(self) -> list[Path]:
        return sorted(self._directory.glob("[0-9]" * 8 + ".npz"))

    def save(self, tree: object) -> None:
        """Write ``tree`` as the next checkpoint, and delete the earlier ones except the last valid one."""
        arrays: dict[str, Any] = {}

        def encode_array(array: np.ndarray) -> dict[str, str]:
            name = str(len(arrays))
            arrays[name] = array
            return {"array": name}

        text = json.dumps({"format": FORMAT_VERSION, "tree": tree}, default=encode_array)
        earlier_paths = self._list_paths()
        index = int(earlier_paths[-1].stem) + 1 if earlier_paths else 1
        path = self._directory / f"{index:08}.npz"
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, json=np.frombuffer(text.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())  # or a power failure could leave the file without its content
        for earlier_path in earlier_paths:
            if earlier_path != self._last_valid_path and is_fieldlens_archive(earlier_path, "json"):
                earlier_path.unlink()
        self._last_valid_path = path

    def load(self) -> Any:
        """Return the tree of the newest valid checkpoint, or None if there are no checkpoints.

        Warns:
            CheckpointWarning: If a newer checkpoint is corrupt.

        Raises:
            InputError: If every checkpoint is corrupt, or the newest valid one has another format version.
        """
        failures = []
        for path in reversed(self._list_paths()):
            try:
                version, tree = _read_checkpoint(path)
            except Exception as error:  # a corrupt archive can raise nearly any exception type
                failures.append(f"{path} is corrupt ({error})")
                continue
            require_format_version(path, version, FORMAT_VERSION)
            if failures:
                message = f"{'; '.join(failures)}; resuming from {path.name}"
                warnings.warn(message, CheckpointWarning, stacklevel=2)
            self._last_valid_path = path
            return tree
        if failures:
            raise InputError(
                f"{'; '.join(failures)}. There is no earlier checkpoint: restart in another output directory"
            )
        return None


def _read_checkpoint(path: Path) -> tuple[object, Any]:
    """Return the format version and the tree."""
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:

        def decode_array(entry: dict[str, Any]) -> object:
            return archive[entry["array"]] if entry.keys() == {"array"} else entry

        content = json.loads(archive["json"].tobytes(), object_hook=decode_array)
    return content["format"], content["tree"]
