"""A store of task results as JSON files."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

from fieldlens.pipeline.output.run_format import CorruptFileError, format_versioned_json, read_versioned_json
from fieldlens.runtime import remove_partial_files, report_write_errors, write_atomically


class JsonStore(MutableMapping[str, dict[str, Any]]):
    """One JSON file per entry. A corrupt file counts as absent, so that its task is repeated.

    Reading a file of another program or of a later release raises ``InputError``.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with report_write_errors(directory):
            directory.mkdir(exist_ok=True)
        remove_partial_files(directory)

    def _get_path(self, name: str) -> Path:
        return self._directory / f"{name}.json"

    def __getitem__(self, name: str) -> dict[str, Any]:
        try:
            return read_versioned_json(self._get_path(name))
        except CorruptFileError as error:
            raise KeyError(name) from error

    def __setitem__(self, name: str, content: dict[str, Any]) -> None:
        with write_atomically(self._get_path(name)) as temporary_path:
            temporary_path.write_text(format_versioned_json(content), encoding="utf-8")

    def __delitem__(self, name: str) -> None:
        self._get_path(name).unlink()

    def __iter__(self) -> Iterator[str]:
        return (path.stem for path in sorted(self._directory.glob("*.json")) if path.stem in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
