"""Readers of maps, masks and weights in FITS files."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from fieldlens.errors import InputError
from fieldlens.fields import Map, QUMap, TQUMap
from fieldlens.io.fits.conventions import UnitConversion
from fieldlens.io.fits.grid_mapping import GridMapping
from fieldlens.io.fits.plane_loader import MAP_CLASS_BY_PLANE_COUNT, read_planes, validate_planes
from fieldlens.io.fits.read_options import Layers, ReadOptions
from fieldlens.io.fits.stokes_plane import StokesPlane
from fieldlens.io.paths import PathLike
from fieldlens.projection.patch import Patch

MASK_TOLERANCE = 1e-3


def read_map(
    path: PathLike | Sequence[PathLike],
    *,
    dtype: DTypeLike = "float32",
    unit: str | None = None,
    convention: str | None = None,
    patch: Patch | None = None,
    layers: Layers = None,
    coordsys: str | None = None,
    weighted: bool | None = None,
    flattened: bool | None = None,
) -> Map | QUMap | TQUMap:
    """Read a temperature or polarization map from FITS images or HEALPix tables.

    An option that describes the file overrides its header, and None uses the header.

    Args:
        path: A FITS file with one plane, with Q and U, or with T, Q and U; or a list with one file per
            Stokes parameter, in that order. Files may be gzipped or tile-compressed.
        dtype: The precision of the result: ``"float32"`` or ``"float64"``.
        unit: The unit of the stored values: ``"K"``, ``"mK"``, ``"uK"``, or ``"raw"`` for no conversion.
            If the header has no unit either, it is uK.
        convention: The sign convention of the stored U: ``"COSMO"`` or ``"IAU"``. If the header has no
            POLCCONV either, it is IAU for images from spt3g_software and COSMO otherwise.
        patch: The region to cut out or resample. A HEALPix map requires a patch with ``pixel_arcmin``.
        layers: The one to three HDUs, or columns of a HEALPix table, that contain the map, by name or by
            zero-based index. By default they are identified by their labels.
        coordsys: The frame of a HEALPix map: ``"equatorial"``, ``"galactic"`` or ``"ecliptic"``.
        weighted: Whether the stored maps are multiplied by the weights in the same file. If so, the weights
            are removed, and pixels with a singular weight matrix are NaN.
        flattened: Whether the stored Q and U are relative to the array axes instead of local north.

    Returns:
        A ``Map`` of shape ``(ny, nx)``, a ``QUMap`` of shape ``(2, ny, nx)`` or a ``TQUMap`` of shape
        ``(3, ny, nx)``, in uK, on a CPU grid with a WCS. Q and U are in the COSMO convention and relative
        to local north. Missing pixels (NaN, infinity, HEALPix's UNSEEN) are NaN.

    Raises:
        MissingOptionError: If the file is ambiguous without one of the options, or requires ``patch``.
            It is an ``InputError`` whose attribute ``option_names`` lists those options.
        InputError: If an option is invalid; a file is missing or corrupt, or has no valid celestial WCS;
            the planes do not form one map; or ``patch`` is outside the map or finer than its pixels.
    """
    options = ReadOptions(
        dtype,
        patch=patch,
        layers=layers,
        coordsys=coordsys,
        weighted=weighted,
        unit=unit,
        convention=convention,
        flattened=flattened,
    )
    return build_map(read_planes(path, options), options)


def build_map(planes: list[StokesPlane], options: ReadOptions) -> Map | QUMap | TQUMap:
    """Convert stored planes to a field in uK and in the COSMO convention."""
    validate_planes(planes)
    conversion = UnitConversion(planes, options)
    mapping = GridMapping(planes, options, is_polarized=conversion.is_polarized)
    values = mapping.convert_maps(conversion.convert_planes(planes))
    return MAP_CLASS_BY_PLANE_COUNT[len(planes)].from_planes(values, mapping.grid)


def read_mask(
    path: PathLike,
    dtype: DTypeLike = "float32",
    *,
    patch: Patch | None = None,
    layers: Layers = None,
    coordsys: str | None = None,
) -> Map:
    """Read a binary or apodized mask from a FITS image or a HEALPix table.

    Args:
        path: A FITS file with one plane, or with several equal planes. Any unit in its header is ignored.
        dtype: The precision of the result: ``"float32"`` or ``"float64"``.
        patch: The region to cut out or resample. A HEALPix mask requires a patch with ``pixel_arcmin``.
            A resampled pixel is the mean of the stored pixels in it, or 0 if any of them is 0.
        layers: The HDU, or column of a HEALPix table, that contains the mask, by name or by zero-based index.
        coordsys: The frame of a HEALPix mask: ``"equatorial"``, ``"galactic"`` or ``"ecliptic"``. By default
            it is the keyword COORDSYS.

    Returns:
        A dimensionless ``Map`` of shape ``(ny, nx)``, clipped to [0, 1], on a CPU grid with a WCS.
        Missing pixels are 0.

    Raises:
        MissingOptionError: If the file requires ``patch``, ``layers`` or ``coordsys``.
        InputError: If the planes differ, a value is more than 0.001 outside [0, 1], or the mask is zero
            everywhere; or for an invalid file or option, as in ``read_map``.
    """
    options = ReadOptions(dtype, patch=patch, layers=layers, coordsys=coordsys, weighted=False)
    planes = read_planes(path, options)
    plane = planes[0]
    if not all(np.array_equal(plane.values, other.values, equal_nan=True) for other in planes[1:]):
        raise InputError(f"{plane.path}: a mask must have one plane; got {len(planes)} planes that differ")
    minimum = np.fmin.reduce(plane.values, axis=None)
    maximum = np.fmax.reduce(plane.values, axis=None)
    if minimum < -MASK_TOLERANCE or maximum > 1 + MASK_TOLERANCE:
        raise InputError(
            f"{plane.path}: mask values must be in [0, 1]; got the range [{minimum:g}, {maximum:g}]"
        )
    np.clip(plane.values, 0, 1, out=plane.values)
    mapping = GridMapping([plane], options)
    values = mapping.convert_weights([plane])
    if values.max() <= MASK_TOLERANCE:
        region = "everywhere" if patch is None else "everywhere in the patch"
        raise InputError(f"{plane.path}: the mask must have a nonzero pixel, but it is zero {region}")
    return Map.from_planes(values, mapping.grid)


def read_weights(
    path: PathLike,
    *,
    dtype: DTypeLike = "float32",
    patch: Patch | None = None,
    layers: Layers = None,
    coordsys: str | None = None,
) -> Map | QUMap | TQUMap:
    """Read a map of noise depths or inverse variances, without converting its unit or sign.

    Args:
        path: A FITS file with one plane, with planes for Q and U, or with planes for T, Q and U.
        dtype: The precision of the result: ``"float32"`` or ``"float64"``.
        patch: The region to cut out or resample. A HEALPix map requires a patch with ``pixel_arcmin``.
            A resampled pixel is the mean of the stored pixels in it, or 0 if any of them is 0.
        layers: The one to three HDUs, or columns of a HEALPix table, to read, by name or by zero-based index.
        coordsys: The frame of a HEALPix map: ``"equatorial"``, ``"galactic"`` or ``"ecliptic"``. By default
            it is the keyword COORDSYS.

    Returns:
        A ``Map`` of shape ``(ny, nx)``, a ``QUMap`` of shape ``(2, ny, nx)`` or a ``TQUMap`` of shape
        ``(3, ny, nx)``, in the stored unit, on a CPU grid with a WCS. Missing pixels are 0.

    Raises:
        MissingOptionError: If the file requires ``patch``, ``layers`` or ``coordsys``.
        InputError: For an invalid file or option, as in ``read_map``.
    """
    options = ReadOptions(dtype, patch=patch, layers=layers, coordsys=coordsys, weighted=False)
    planes = read_planes(path, options)
    validate_planes(planes)
    mapping = GridMapping(planes, options)
    return MAP_CLASS_BY_PLANE_COUNT[len(planes)].from_planes(mapping.convert_weights(planes), mapping.grid)
