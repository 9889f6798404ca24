"""Reading of a region of a HEALPix map from its FITS table."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.io.fits.hdu_list import open_fits
from fieldlens.io.fits.image_reader import is_image
from fieldlens.io.fits.read_options import ReadOptions, format_layers
from fieldlens.io.fits.stokes_plane import (
    StokesPlane,
    convert_missing_to_nan,
    extract_keywords,
    parse_stokes_name,
)
from fieldlens.io.fits.stokes_weights import WEIGHT_NAMES, remove_weights
from fieldlens.projection.coordinates import parse_frame
from fieldlens.projection.healpix_cutout import HealpixCutout, select_healpix_cutout
from fieldlens.projection.wcs import RESAMPLING_HINT
from fieldlens.projection.zea_projection import ZeaProjection

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU, Column, HDUList, Header

_MAX_NSIDE = 2**29
_CHUNK_SIZE = 2**20


def find_healpix_table(hdus: "HDUList") -> "BinTableHDU | None":
    """Return the first HEALPix table, or None if there is none or the file also contains an image."""
    if any(is_image(hdu) for hdu in hdus):
        return None
    for hdu in hdus:
        if not hdu.is_image and ("NSIDE" in hdu.header or hdu.header.get("PIXTYPE") == "HEALPIX"):
            return hdu
    return None


def read_healpix_nside(path: Path) -> int | None:
    """Return the NSIDE of a HEALPix file, or None for an image."""
    with open_fits(path) as hdus:
        table = find_healpix_table(hdus)
        return None if table is None else table.header.get("NSIDE")


def read_healpix_planes(
    path: Path, primary_header: "Header", table: "BinTableHDU", options: ReadOptions
) -> list[StokesPlane]:
    """Read the unweighted planes of the map in ``table``, on the pixels that cover ``options.patch``."""
    header = table.header
    names = [name.upper() for name in table.columns.names]
    cutout = _select_cutout(path, header, options)
    # A plain ndarray view, since astropy's record array copies every column when the file is closed.
    columns = [table.data.view(np.ndarray)[name] for name in table.columns.names]
    is_partial_sky = header.get("INDXSCHM") == "EXPLICIT" or names[0] == "PIXEL"
    if is_partial_sky:
        table_indices = _find_table_indices(path, columns[0], cutout)
        expected_size = columns[0].size
    else:
        table_indices = cutout.pixel_numbers
        expected_size = cutout.healpix.npix()
    bad_data = _get_bad_data(path, header if "BAD_DATA" in header else primary_header)

    def load_column(index: int) -> np.ndarray:
        stored = columns[index]
        if stored.size != expected_size or stored.dtype.kind not in "iuf":
            raise InputError(
                f"{path}: the column {names[index]} must contain {expected_size} numbers; "
                f"got {stored.size} values of dtype {stored.dtype.name}"
            )
        return _gather_values(stored, table.columns[index], table_indices, options.dtype, bad_data)

    if options.layers is None:
        map_indices = _find_map_columns(path, names, is_partial_sky)
    else:
        map_indices = options.select_layers(path, names)
    planes = []
    for index in map_indices:
        keywords = extract_keywords(primary_header, header)
        if table.columns[index].unit:
            keywords["BUNIT"] = table.columns[index].unit
        planes.append(
            StokesPlane(path, load_column(index), cutout, parse_stokes_name(names[index]), keywords)
        )
    weight_loaders = {
        name: partial(load_column, index)
        for index, name in enumerate(names)
        if name in WEIGHT_NAMES and index not in map_indices
    }
    return remove_weights(planes, weight_loaders, options.weighted)


def _select_cutout(path: Path, header: "Header", options: ReadOptions) -> HealpixCutout:
    from ducc0.healpix import Healpix_Base

    patch = options.patch
    if patch is None or patch.pixel_arcmin is None:
        raise MissingOptionError(
            f"{path}: is a HEALPix map, and fieldlens requires a flat patch; {RESAMPLING_HINT}",
            option_names=["patch"],
        )
    ordering = str(header.get("ORDERING")).upper()
    if ordering not in ("RING", "NEST", "NESTED"):
        raise InputError(f"{path}: ORDERING must be RING or NESTED; got {header.get('ORDERING')!r}")
    nside = header.get("NSIDE")
    if type(nside) is not int or not 1 <= nside <= _MAX_NSIDE:
        raise InputError(f"{path}: NSIDE must be an integer in [1, {_MAX_NSIDE}]; got {nside!r}")
    if ordering != "RING" and nside.bit_count() != 1:
        raise InputError(f"{path}: NSIDE must be a power of 2 in {ordering} order; got {nside}")
    frame = parse_frame(options.coordsys or header.get("COORDSYS", header.get("COORDREF")))
    if frame is None:
        raise MissingOptionError(
            f"{path}: COORDSYS is missing or unknown; set coordsys='galactic' (as for Planck and WMAP), "
            "'equatorial' or 'ecliptic'",
            option_names=["coordsys"],
        )
    healpix = Healpix_Base(nside, ordering[:4])
    return select_healpix_cutout(path, healpix, frame, ZeaProjection(patch, frame, options.dtype))


def _find_map_columns(path: Path, names: list[str], is_partial_sky: bool) -> list[int]:
    """Return the columns that are named as Stokes parameters, in the order T, Q, U, or the only column."""
    first_index = 1 if is_partial_sky else 0  # skips the pixel numbers
    candidates = list(range(first_index, len(names)))
    stokes_indices = [
        index for stokes in "TQU" for index in candidates if parse_stokes_name(names[index]) == stokes
    ]
    if not stokes_indices and len(candidates) != 1:
        raise MissingOptionError(
            f"{path}: no column is named as a Stokes parameter; "
            f"select the map with layers=, from {format_layers(names)}",
            option_names=["layers"],
        )
    return stokes_indices or candidates


def _find_table_indices(path: Path, pixel_numbers: np.ndarray, cutout: HealpixCutout) -> np.ndarray:
    """Return the flat index in a partial-sky table of each pixel of ``cutout``, or -1 if it is absent."""
    table_indices = np.full(cutout.shape, -1)
    pixel_count = cutout.healpix.npix()
    chunk_start = 0
    for chunk in np.array_split(pixel_numbers, pixel_numbers.size // _CHUNK_SIZE + 1):
        if chunk.dtype.kind not in "iu" or not ((chunk >= 0) & (chunk < pixel_count)).all():
            raise InputError(
                f"{path}: the first column of a partial sky must contain pixel numbers of {cutout}"
            )
        cutout_indices = cutout.find_indices(chunk.ravel())
        matches = np.flatnonzero(cutout_indices >= 0)
        table_indices[cutout_indices[matches]] = chunk_start + matches
        chunk_start += chunk.size
    if (table_indices < 0).all():
        raise InputError(f"{path}: has no pixel in the patch; check centre_deg")
    return table_indices


def _get_bad_data(path: Path, header: "Header") -> float:
    """Return the sentinel of missing pixels, or NaN if there is none. Some writers store it as a string."""
    try:
        return float(header.get("BAD_DATA", np.nan))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: BAD_DATA must be a number; got {header['BAD_DATA']!r}") from error


def _gather_values(
    stored: np.ndarray, column: "Column", table_indices: np.ndarray, dtype: DTypeLike, bad_data: float
) -> np.ndarray:
    """Return the scaled values at the flat ``table_indices``, with NaN for missing pixels."""
    raw_values = stored[np.unravel_index(np.maximum(table_indices, 0), stored.shape)]
    if column.format.format == "L":  # FITS stores logical values as the characters T and F
        raw_values = raw_values == ord("T")
    values = convert_missing_to_nan(raw_values, dtype) * (column.bscale or 1) + (column.bzero or 0)
    is_missing = table_indices < 0
    if column.null is not None:
        is_missing |= raw_values == column.null
    is_missing |= raw_values == np.float64(bad_data)
    # The header and a float32 column round the sentinel differently.
    is_missing |= np.isclose(values, np.float64(bad_data), rtol=1e-6, atol=0)
    values[is_missing] = np.nan
    return values
