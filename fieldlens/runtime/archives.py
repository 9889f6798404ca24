"""Distinguishes the NumPy archives that fieldlens wrote, even truncated ones, from a user's files."""

from pathlib import Path

# The layout of a ZIP file's first local header (APPNOTE.TXT 4.3.7).
_ZIP_SIGNATURE = b"PK\x03\x04"
_NAME_OFFSET = 30


def is_fieldlens_archive(path: Path, first_array_name: str) -> bool:
    """Return whether the file's header, even if truncated, matches an archive that starts with this array."""
    expected_name = f"{first_array_name}.npy".encode()
    try:
        with path.open("rb") as file:
            header = file.read(_NAME_OFFSET + len(expected_name))
    except OSError:
        return False
    signature = header[: len(_ZIP_SIGNATURE)]
    return _ZIP_SIGNATURE.startswith(signature) and expected_name.startswith(header[_NAME_OFFSET:])
