"""Writers of maps and transfer functions as FITS images."""

import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, Grid
from fieldlens.io.fits.units import get_microkelvin_factor
from fieldlens.io.paths import PathLike, as_path
from fieldlens.projection.coordinates import describe_frame
from fieldlens.projection.wcs import patch_wcs
from fieldlens.runtime.atomic_files import write_atomically
from fieldlens.theory import Response

if TYPE_CHECKING:
    from astropy.io.fits import Header

# Keywords that would change the interpretation or the position of the pixels.
_RESERVED_KEYWORD = re.compile(
    r"SIMPLE|BITPIX|NAXIS\d*|END|BSCALE|BZERO|BUNIT|UNITS?|POLC?CONV|(CD|PC|PV)\d+_\d+"
    r"|C(TYPE|RVAL|RPIX|DELT|UNIT|ROTA)\d|L(ON|AT)POLE|WCSAXES|BLANK|PS\d+_\d+|(PC|CD)\d{6}|PROJP\d"
    r"|[AB]P?_(ORDER|\d+_\d+)|C[PQ]DIS\d|XTENSION|GROUPS|[PG]COUNT"
)
_FRAME_KEYWORDS = {"RADESYS", "RADECSYS", "EQUINOX", "EPOCH"}
_DIMENSIONLESS_BUNIT = ("", "dimensionless")  # the value and the comment


def write_map(
    path: PathLike, field: Field, unit: str | None = "uK", *, overwrite: bool = False, **keywords: object
) -> None:
    """Write one field as a FITS image. The write is atomic.

    The image has shape ``(ny, nx)``, ``(2, ny, nx)`` for Q and U, or ``(3, ny, nx)`` for T, Q and U. Its
    header contains the WCS, BUNIT and POLCCONV = COSMO.

    Args:
        path: The file to write. A name that ends in ``.gz`` is compressed.
        field: A field without batch axes, in any basis and on any device. If its grid has no WCS,
            ``patch_wcs(grid)`` is used.
        unit: The unit of the file, to which the field is converted from uK: ``"uK"``, ``"mK"`` or ``"K"``.
            None writes a dimensionless field, such as kappa or a mask, unchanged.
        overwrite: Whether to replace an existing file.
        **keywords: Additional header cards, each a value or a ``(value, comment)`` pair.

    Raises:
        InputError: If ``field`` is not a single field, ``unit`` is unknown, a keyword is invalid or would
            change the WCS or the conventions, or ``path`` cannot be written or exists without ``overwrite``.
    """
    if not isinstance(field, Field):
        raise InputError(f"{path}: field must be a Field; got {type(field).__name__}")
    if field.batch_shape:
        raise InputError(
            f"{path}: field must have no batch axes; got batch_shape {field.batch_shape}. "
            "Index it, or use write_stack"
        )
    write_stack(path, field, unit, overwrite=overwrite, **keywords)


def write_stack(
    path: PathLike, field: Field, unit: str | None = "uK", *, overwrite: bool = False, **keywords: object
) -> None:
    """Write a batch of fields as one FITS image, for ``read_stack``. The write is atomic.

    The image has shape ``(maps, ny, nx)``, ``(maps, 2, ny, nx)`` for Q and U, or ``(maps, 3, ny, nx)`` for
    T, Q and U. Its header contains the WCS, BUNIT and POLCCONV = COSMO.

    Args:
        path: The file to write. A name that ends in ``.gz`` is compressed.
        field: A batch of fields, in any basis and on any device. ``read_stack`` requires one batch axis.
            If the grid has no WCS, ``patch_wcs(grid)`` is used.
        unit: The unit of the file, to which the fields are converted from uK: ``"uK"``, ``"mK"`` or ``"K"``.
            None writes dimensionless fields unchanged.
        overwrite: Whether to replace an existing file.
        **keywords: Additional header cards, each a value or a ``(value, comment)`` pair.

    Raises:
        InputError: If ``unit`` is unknown, a keyword is invalid or would change the WCS or the conventions,
            or ``path`` cannot be written or exists without ``overwrite``.
    """
    path = as_path(path)
    factor = 1.0 if unit is None else get_microkelvin_factor(str(unit))
    if factor is None:
        raise InputError(
            f"{path}: unit must be 'uK', 'mK', 'K', or None for a dimensionless map; got {unit!r}"
        )
    header = build_wcs_header(field.grid)
    if unit is None:
        header["BUNIT"] = _DIMENSIONLESS_BUNIT
    else:
        header["BUNIT"] = unit if unit.isascii() else "uK"  # a header cannot contain the micro sign
    header["POLCCONV"] = ("COSMO", "sign of U as in HEALPix, opposite to IAU")
    _add_keywords(path, header, keywords)
    frame_keywords = _FRAME_KEYWORDS.intersection(key.upper() for key in keywords)
    if frame_keywords:
        _require_same_frame(path, header, field.grid, frame_keywords)
    values = field.grid.device.to_host(field.to(Basis.STOKES_MAP).array) / factor
    _write_image(path, values, header, overwrite)


def write_transfer(path: PathLike, transfer: Response, *, overwrite: bool = False) -> None:
    """Write a transfer function as a FITS image, for ``read_transfer``. The write is atomic.

    The image is dimensionless and in the layout of ``numpy.fft.fft2``, with CENTRED = F. Its shape is
    ``(ny, nx)``, or ``(2, ny, nx)`` if Q and U differ.

    Args:
        path: The file to write. A name that ends in ``.gz`` is compressed.
        transfer: The transfer function.
        overwrite: Whether to replace an existing file.

    Raises:
        InputError: If ``path`` cannot be written, or exists without ``overwrite``.
    """
    from astropy.io import fits

    header = fits.Header()
    header["BUNIT"] = _DIMENSIONLESS_BUNIT
    header["CENTRED"] = (False, "l = 0 is the first pixel")
    _write_image(as_path(path), np.squeeze(transfer.values), header, overwrite)


def build_wcs_header(grid: Grid) -> "Header":
    """Return the header of the WCS of ``grid``, or of ``patch_wcs(grid)`` if it has none."""
    wcs = patch_wcs(grid) if grid.wcs is None else grid.wcs
    header = wcs.to_header(relax=True)
    matrix = wcs.pixel_scale_matrix
    is_diagonal = np.count_nonzero(matrix) == np.count_nonzero(np.diag(matrix))
    if is_diagonal:
        # astropy converts a CD matrix to PC with CDELT = 1, but pixell reads the pixel size only from CDELT.
        header["CDELT1"], header["CDELT2"] = np.diag(matrix)
        for key in ("PC1_1", "PC2_2"):
            header.remove(key, ignore_missing=True)
    return header


def _write_image(path: Path, values: np.ndarray, header: "Header", overwrite: bool) -> None:
    from astropy.io import fits

    with write_atomically(path) as temporary_path:
        if path.is_dir():
            raise InputError(f"{path}: is a directory, not a file")
        if path.exists() and not overwrite:
            raise InputError(f"{path}: already exists; set overwrite=True to replace it")
        fits.PrimaryHDU(values, header).writeto(temporary_path)


def _require_same_frame(path: Path, header: "Header", grid: Grid, keywords: Collection[str]) -> None:
    """Raise ``InputError`` if ``keywords`` in ``header`` change the reference system of ``grid``."""
    from astropy.wcs import WCS

    expected_frame = describe_frame(WCS(build_wcs_header(grid), fix=False))
    actual_frame = describe_frame(WCS(header, fix=False))
    if actual_frame != expected_frame:
        raise InputError(
            f"{path}: {', '.join(sorted(keywords))} would change the frame from {expected_frame} "
            f"to {actual_frame}"
        )


def _add_keywords(path: Path, header: "Header", keywords: Mapping[str, object]) -> None:
    from astropy.io.fits.verify import VerifyWarning

    for key, value in keywords.items():
        if _RESERVED_KEYWORD.fullmatch(key.upper()):
            raise InputError(f"{path}: {key.upper()} is derived from field and unit, and cannot be set")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", VerifyWarning)  # a long name becomes a HIERARCH card
                header[key] = value
        except ValueError as error:
            raise InputError(f"{path}: {key}={value!r} is not a valid FITS header card: {error}") from error
