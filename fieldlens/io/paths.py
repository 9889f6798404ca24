"""Validation of the paths that callers pass."""

import os
import stat
from pathlib import Path

from fieldlens.errors import InputError

type PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Convert to a ``Path`` with ``~`` expanded. Raise ``InputError`` for an argument of another type."""
    try:
        return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on names like ~old.fits)
    except TypeError as error:
        raise InputError(f"path must be a str or os.PathLike; got {type(path).__name__}") from error


def require_existing_file(path: PathLike) -> Path:
    """Convert to a ``Path``. It must be a regular file, which unlike a pipe or device has a finite size."""
    path = as_path(path)
    try:
        mode = path.stat().st_mode
    except FileNotFoundError as error:
        raise InputError(f"{path}: there is no such file") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from error
    if stat.S_ISDIR(mode):
        raise InputError(f"{path}: is a directory, not a file")
    if not stat.S_ISREG(mode):
        raise InputError(f"{path}: is not a regular file")
    return path
