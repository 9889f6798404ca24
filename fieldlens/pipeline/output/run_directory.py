"""The output directory of a run: its settings, its lock and the files that it may replace."""

import io
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.inference.mcmc.checkpointing import CHAIN_STORE_NAME, CHECKPOINT_DIRECTORY_NAME
from fieldlens.instrument import PRIMARY_CHANNEL
from fieldlens.io import read_chain
from fieldlens.io.paths import PathLike, as_path
from fieldlens.pipeline.config.config_file import is_file_key
from fieldlens.pipeline.output.manifest import Manifest
from fieldlens.pipeline.output.run_format import (
    RECORD_FILE,
    SUMMARY_FILE,
    RunRecord,
    format_versioned_json,
    read_record,
    read_summary,
)
from fieldlens.runtime import guard_writes, lock_directory, report_write_errors, write_atomically
from fieldlens.runtime.fingerprint import (
    compute_file_digest,
    describe_change,
    find_changed_keys,
    verify_fingerprint,
)

KAPPA_FILE = "kappa.fits"
NOISE_FILL_FILE = "noise-fill.fits"
REPORT_FILE = "report.html"
DELENSED_DIRECTORY = "delensed"
DEMO_SURVEY_DIRECTORY = "demo-survey"
POSTERIOR_MAPS_DIRECTORY = "posterior-maps"
SIMULATIONS_DIRECTORY = "simulations"

# These stores recognize their own files, which are too many for the manifest.
_STORES = (CHAIN_STORE_NAME, CHECKPOINT_DIRECTORY_NAME, SIMULATIONS_DIRECTORY)
_RESULT_DIRECTORIES = (DEMO_SURVEY_DIRECTORY, POSTERIOR_MAPS_DIRECTORY, DELENSED_DIRECTORY)
_RESERVED_NAMES = (SUMMARY_FILE, *_STORES, KAPPA_FILE, REPORT_FILE, NOISE_FILL_FILE, *_RESULT_DIRECTORIES)
_CHANNEL_NOISE_FILL_PATTERN = "noise-fill_*.fits"
_CORRECTIONS_KEY = "corrections"


def add_channel_suffix(file_name: str, channel_name: str) -> str:
    """Return the file name for a channel: ``noise-fill_T.fits`` for ``noise-fill.fits`` and ``d_T``."""
    return file_name.replace(".", f"{channel_name.removeprefix(PRIMARY_CHANNEL)}.", 1)


def _is_in_store(name: str) -> bool:
    return name.partition("/")[0] in _STORES


def _describe_file_changes(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> dict[str, str]:
    """Return the text for each setting that is a file, whose digest would mean nothing to a user."""
    return {
        key: f"{key} (another file)"
        for key, value in [*stored.items(), *requested.items()]
        if is_file_key(key) and isinstance(value, str | list)
    }


class RunDirectory:
    """A directory that is reserved for the run with the given settings.

    ``run.json`` contains the settings and the manifest. ``summary.json`` is written last, and marks the run
    as finished. While the directory is locked, every file that ``write_atomically`` writes into it is added
    to the manifest, and may replace only a file that the manifest lists.

    Args:
        path: The directory, which need not exist.
        settings: The fingerprint of the run, including its ``command``.
        result_names: The command's files beyond the reserved names, so that a conflict with a user's file is
            reported before any computation.
        inherited_keys: The settings for which None means the stored run's value.
    """

    def __init__(
        self,
        path: PathLike,
        settings: Mapping[str, Any],
        result_names: Collection[str] = (),
        inherited_keys: Collection[str] = (),
    ) -> None:
        self.path = as_path(path)
        self._settings = json.loads(json.dumps(settings))  # stored tuples are read back as lists
        self._result_names = result_names
        self._inherited_keys = inherited_keys
        self._manifest = Manifest(self.path)

    def _list_existing_results(self) -> list[str]:
        try:
            channel_fills = [path.name for path in self.path.glob(_CHANNEL_NOISE_FILL_PATTERN)]
            names = [*_RESERVED_NAMES, *self._result_names, *channel_fills]
            return [name for name in names if (self.path / name).exists() or (self.path / name).is_symlink()]
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read: {error.strerror}") from error

    def read_finished_summary(self) -> dict[str, Any] | None:
        """Load the manifest, and return the summary of this run, or None if it has not finished.

        Raises:
            InputError: If the directory contains results of another run or another program.
        """
        existing_names = self._list_existing_results()
        self._manifest = Manifest(self.path)
        if not os.path.lexists(self.path / RECORD_FILE):
            if existing_names:
                raise InputError(
                    f"{self.path}: already contains {existing_names[0]}; choose another directory with --out"
                )
            return None
        record = read_record(self.path, [name for name in existing_names if not _is_in_store(name)])
        self._manifest = Manifest(self.path, record.digests)
        if not existing_names:  # a run that failed before it had a result does not reserve the directory
            return None
        self._verify_settings(record)
        return read_summary(self.path) if SUMMARY_FILE in existing_names else None

    def _verify_settings(self, record: RunRecord) -> None:
        subject = f"{self.path}: the stored run"
        verify_fingerprint(
            {"command": record.settings["command"]}, {"command": self._settings["command"]}, subject
        )
        for key in self._inherited_keys:
            if self._settings[key] is None:
                self._settings[key] = record.settings.get(key)
        stored = dict(record.settings)
        requested = dict(self._settings)
        stored_corrections = stored.pop(_CORRECTIONS_KEY, [])
        requested_corrections = requested.pop(_CORRECTIONS_KEY, [])
        descriptions = _describe_file_changes(stored, requested)
        changes = [
            descriptions.get(key) or describe_change(key, stored.get(key), requested.get(key))
            for key in find_changed_keys(stored, requested)
        ]
        new_corrections = [name for name in requested_corrections if name not in stored_corrections]
        # A run of this release with other settings may lack a correction only because it needs none.
        if new_corrections and (record.is_from_earlier_release or not changes):
            other_changes = f", and that differs in {', '.join(changes)}" if changes else ""
            raise InputError(
                f"{self.path}: contains a run that was made by an earlier release of fieldlens, whose "
                f"posterior has since been corrected ({', '.join(new_corrections)}){other_changes}. Its "
                "results still open, but it cannot be extended: choose another directory with --out"
            )
        # The corrections follow from the other settings, so they are named only if nothing else differs.
        verify_fingerprint(stored, requested, subject, descriptions=descriptions)
        verify_fingerprint(
            {_CORRECTIONS_KEY: stored_corrections}, {_CORRECTIONS_KEY: requested_corrections}, subject
        )

    def find_missing_results(self) -> list[str]:
        """Return the deleted files of the run that ``read_finished_summary`` found, and a corrupt chain."""
        missing_names = self._manifest.find_missing()
        missing_names += [
            name for name in self._result_names if _is_in_store(name) and not (self.path / name).exists()
        ]
        if CHAIN_STORE_NAME in self._manifest.digests and CHAIN_STORE_NAME not in missing_names:
            try:
                read_chain(self.path / CHAIN_STORE_NAME).close()
            except InputError:
                missing_names.append(f"a chunk of {CHAIN_STORE_NAME}")
        return missing_names

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory for writing. Existing results stay until new ones replace them."""
        with lock_directory(self.path):
            self.read_finished_summary()  # another run may have written here since the caller's check
            for name in dict.fromkeys([*self._list_existing_results(), *self._manifest.digests]):
                if not _is_in_store(name) and name not in _RESULT_DIRECTORIES:
                    self._manifest.require_replaceable(name)
            self._write_record()
            with guard_writes(self._register_write):
                yield
            self._finalize_manifest()

    def _register_write(self, destination: Path, new_file: Path) -> None:
        if destination.is_relative_to(self.path):
            name = destination.relative_to(self.path).as_posix()
            if name != RECORD_FILE and not _is_in_store(name):
                self._manifest.register_replacement(name, new_file)
                self._write_record()  # before the rename, so that a kill leaves no unlisted file

    def _finalize_manifest(self) -> None:
        """Add the results that the write guard misses: the chain, and files not written atomically."""
        self._manifest.digests[CHAIN_STORE_NAME] = []
        for name in self._result_names:
            if not _is_in_store(name) and (self.path / name).is_file():
                self._manifest.digests[name] = [compute_file_digest(self.path / name)]
        self._manifest.finalize()
        self._write_record()

    def _write_record(self) -> None:
        self.write_json(RECORD_FILE, {"settings": self._settings, "files": self._manifest.digests})

    def create_subdirectory(self, name: str) -> Path:
        """Return the path of the subdirectory ``name``, which is created if it does not exist."""
        path = self.path / name
        with report_write_errors(path):
            path.mkdir(exist_ok=True)
        return path

    def write_text(self, name: str, text: str) -> None:
        with write_atomically(self.path / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def write_table(
        self, name: str, rows: ArrayLike, header: str, formats: str | Sequence[str] = "%.8g"
    ) -> None:
        buffer = io.StringIO()
        np.savetxt(buffer, rows, formats, header=header)
        self.write_text(name, buffer.getvalue())

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.write_text(name, format_versioned_json(content))
