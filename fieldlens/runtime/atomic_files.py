"""Atomic writes of files and directories: each appears complete or not at all."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fieldlens.errors import InputError

PARTIAL_PREFIX = ".partial-"
# A user's directory could have the same prefix, so each temporary directory also contains this file.
_MARKER_FILE = ".fieldlens-temporary"

# Called with (destination, temporary_path).
type WriteGuard = Callable[[Path, Path], None]

_guards: ContextVar[tuple[WriteGuard, ...]] = ContextVar("write_guards", default=())


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an ``OSError`` in the block, such as a full disk, to an ``InputError`` that names ``path``."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from error


@contextmanager
def guard_writes(guard: WriteGuard) -> Iterator[None]:
    """In this block ``write_atomically`` calls ``guard(destination, temporary_path)`` before each rename.

    The guard prevents the rename by raising an exception.
    """
    token = _guards.set((*_guards.get(), guard))
    try:
        yield
    finally:
        _guards.reset(token)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to ``path`` if the block ends without an error.

    The temporary path is on the same file system, so that the rename is atomic. It has the same file name,
    whose suffix may select a format.
    """
    prefix = f"{PARTIAL_PREFIX}{path.name[:40]}-"
    with report_write_errors(path), tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as directory:
        Path(directory, _MARKER_FILE).touch()
        temporary_path = Path(directory, path.name)
        yield temporary_path
        for guard in _guards.get():
            guard(path, temporary_path)
        temporary_path.replace(path)


def remove_partial_files(directory: Path, name: str = "") -> None:
    """Remove the temporary directories that killed jobs left: those of the file ``name``, or all."""
    for marker in list(directory.glob(f"{PARTIAL_PREFIX}{name}*/{_MARKER_FILE}")):
        shutil.rmtree(marker.parent, ignore_errors=True)
