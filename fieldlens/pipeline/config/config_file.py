"""A configuration together with its path, against which the paths in it are resolved.

The command line imports this module for ``--help``, so the schema, which loads pydantic, is imported late.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fieldlens.errors import InputError
from fieldlens.io.paths import PathLike, as_path, require_existing_file
from fieldlens.runtime.fingerprint import compute_file_digest

if TYPE_CHECKING:
    from fieldlens.pipeline.config.schema import Config


def is_file_key(key: str) -> bool:
    """Return whether the string values of a setting, such as ``tracer.maps``, are paths of files."""
    from fieldlens.pipeline.config.schema import FILE_KEYS

    return key.rpartition(".")[2] in FILE_KEYS


@dataclass(frozen=True)
class ConfigFile:
    """A configuration, and the location of the files that it names.

    Attributes:
        path: The TOML file. Relative paths in it start at its directory.
        config: The validated content of that file.
        survey_directory: If given, a file in this directory replaces the configuration's file of that name.
    """

    path: Path
    config: "Config"
    survey_directory: Path | None = None

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read and validate the configuration at ``path``."""
        from fieldlens.pipeline.config.loader import read_config

        path = as_path(path)
        return cls(path, read_config(path))

    def resolve_path(self, name: str) -> Path:
        """Return the path of a file that the configuration names."""
        if self.survey_directory:
            replacement = self.survey_directory / as_path(name).name
            if replacement.exists():
                return replacement
        return self.path.parent / as_path(name)

    def resolve_map_paths(self, channel_name: str) -> list[Path]:
        """Return the paths of the maps of one channel."""
        return [self.resolve_path(name) for name in self.config.channel_specs[channel_name].table.maps]

    def require_files_exist(self) -> None:
        """Raise ``InputError`` for the first setting that names a missing file."""
        for key, value in self.config.get_settings().items():
            if is_file_key(key):
                self._require_exists(key, value)

    def _require_exists(self, key: str, value: object) -> None:
        if isinstance(value, list):
            for element in value:
                self._require_exists(key, element)
        elif isinstance(value, str) and not os.path.lexists(self.resolve_path(value)):
            message = f"{self.path}: {key} names {self.resolve_path(value)}, but there is no such file"
            if value.replace(".", "").isdigit():
                message += "; write a number without quotes"
            raise InputError(message)

    def compute_fingerprint(self) -> dict[str, Any]:
        """Return the non-default settings, with the digest of each file in place of its path."""
        settings = self.config.get_settings()
        settings.pop("oversample", None)  # the model's fingerprint contains the resolved value
        return {
            key: self._replace_paths_with_digests(value) if is_file_key(key) else value
            for key, value in settings.items()
        }

    def _replace_paths_with_digests(self, value: object) -> object:
        if isinstance(value, list):
            return [self._replace_paths_with_digests(element) for element in value]
        if isinstance(value, str):
            return compute_file_digest(require_existing_file(self.resolve_path(value)))
        return value
