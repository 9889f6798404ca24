"""Opening of FITS files, with every form of corruption reported as one ``InputError``."""

import gzip
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fieldlens.errors import InputError, MissingOptionError

if TYPE_CHECKING:
    from astropy.io.fits import HDUList

# astropy warns about every harmless repair of a header, and reports these errors as warnings too.
_FATAL_WARNINGS = (
    "Error validating header for HDU|File may have been truncated|An exception occurred matching"
)
_COUNT_KEYWORD = re.compile(r"Z?NAXIS\d*|TFIELDS|[PG]COUNT")
_MAX_AXIS_COUNT = 999
_MAX_ELEMENT_COUNT = 2**40
_FITS_BLOCK_SIZE = 2880
_GZIP_SIGNATURE = b"\x1f\x8b"


@contextmanager
def open_fits(path: Path, max_megabytes: float = math.inf) -> Iterator["HDUList"]:
    """Open a FITS file. Its data are memory-mapped unless the file is compressed.

    Args:
        path: An existing file.
        max_megabytes: The limit on the uncompressed size that the headers declare.

    Raises:
        InputError: If the file is unreadable, corrupt or too large. Any other exception in the ``with``
            block is also converted, since astropy parses lazily.
    """
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("error", _FATAL_WARNINGS)
        try:
            with path.open("rb") as stream:
                is_gzipped = stream.peek(2).startswith(_GZIP_SIGNATURE)
                _verify_structure(
                    path, gzip.GzipFile(fileobj=stream) if is_gzipped else stream, max_megabytes
                )
                stream.seek(0)
                with fits.open(stream, lazy_load_hdus=False) as hdus:
                    # astropy also decompresses bzip2, xz and zip, which _verify_structure does not parse.
                    _require_size(path, sum(hdu.header.data_size for hdu in hdus), max_megabytes)
                    yield hdus
        except InputError:
            raise
        except PermissionError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        except MemoryError as error:
            raise MissingOptionError(
                f"{path}: does not fit in memory; set a patch to read only a region", option_names=["patch"]
            ) from error
        except Exception as error:  # astropy and the decompressors raise many types for a corrupt file
            cause = " ".join(str(error).split()).split(". ")[0]
            raise InputError(f"{path}: is not a FITS file, or is truncated or corrupt ({cause})") from error


def _require_size(path: Path, byte_count: int, max_megabytes: float) -> None:
    if byte_count > max_megabytes * 1e6:
        raise InputError(
            f"{path}: the uncompressed size is at least {byte_count / 1e6:.0f} MB; "
            f"the limit is {max_megabytes} MB"
        )


def _verify_structure(path: Path, stream: io.BufferedIOBase, max_megabytes: float) -> None:
    """Check the counts in each header and seek to the end of the file, which makes gzip verify its checksum.

    astropy treats a bad checksum as the end of the file, and loops over any count in a header.
    """
    from astropy.io import fits

    hdu_end = 0
    while stream.read(8) in (b"SIMPLE  ", b"XTENSION"):
        stream.seek(hdu_end)
        header = fits.Header.fromfile(stream)
        for key in filter(_COUNT_KEYWORD.fullmatch, header):
            maximum = _MAX_AXIS_COUNT if key in ("NAXIS", "ZNAXIS", "TFIELDS") else _MAX_ELEMENT_COUNT
            if not isinstance(header[key], int) or not 0 <= header[key] <= maximum:
                raise ValueError(f"{key} must be an integer in [0, {maximum}]; got {header[key]!r}")
        hdu_end = stream.tell() + header.data_size_padded
        _require_size(path, hdu_end, max_megabytes)  # before seek decompresses the data
        stream.seek(hdu_end)
    file_size = stream.seek(0, io.SEEK_END)
    if hdu_end and (file_size < hdu_end or file_size % _FITS_BLOCK_SIZE):
        raise ValueError(f"the file has {file_size} bytes, but its headers declare {hdu_end}")
