"""The list of files that a run wrote, which distinguishes them from a user's files and reveals deletions."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from fieldlens.errors import InputError
from fieldlens.runtime.fingerprint import compute_file_digest


@dataclass
class Manifest:
    """The files of the run in ``directory``.

    Attributes:
        digests: The valid SHA-256 digests of each file, by relative path. There are two while a file is
            being replaced, and none for an entry whose presence alone is checked.
    """

    directory: Path
    digests: dict[str, list[str]] = field(default_factory=dict)

    def find_missing(self) -> list[str]:
        """Return the listed names that do not exist."""
        return [name for name in self.digests if not (self.directory / name).exists()]

    def require_replaceable(self, name: str) -> list[str]:
        """Return the file's current digest, or ``[]`` if it is absent.

        Raises:
            InputError: If the file exists, and fieldlens did not write this content.
        """
        path = self.directory / name
        if not os.path.lexists(path):
            return []
        if self.digests.get(name) and path.is_file():
            actual_digest = compute_file_digest(path)
            if actual_digest in self.digests[name]:
                return [actual_digest]
        cause = (
            "has been modified since fieldlens wrote it" if name in self.digests else "is not from this run"
        )
        raise InputError(
            f"{path}: {cause}, and would be overwritten; move it away and repeat the command, "
            "or choose another directory with --out"
        )

    def register_replacement(self, name: str, new_file: Path) -> None:
        """Record that ``new_file`` is about to be renamed to ``name``, which must be replaceable."""
        self.digests[name] = [*self.require_replaceable(name), compute_file_digest(new_file)]

    def finalize(self) -> None:
        """Drop the digests of replaced content, and the entries of files that do not exist."""
        missing_names = set(self.find_missing())
        self.digests = {
            name: digests[-1:] for name, digests in self.digests.items() if name not in missing_names
        }
