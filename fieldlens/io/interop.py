"""Conversion of fields to and from pixell's ``ndmap`` and xarray's ``DataArray``."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, stack
from fieldlens.io.fits.map_reader import build_map
from fieldlens.io.fits.read_options import ReadOptions
from fieldlens.io.fits.stokes_plane import StokesPlane, convert_missing_to_nan, parse_stokes_name
from fieldlens.io.fits.writer import build_wcs_header
from fieldlens.projection.image_cutout import select_image_cutout
from fieldlens.projection.wcs import parse_celestial_wcs

if TYPE_CHECKING:
    import xarray
    from astropy.wcs import WCS
    from pixell import enmap  # type: ignore[import-untyped, import-not-found]

_REQUIRED_ATTRIBUTES = {"units", "convention", "wcs"}


def to_ndmap(field: Field) -> "enmap.ndmap":
    """Copy a field to a pixell ``ndmap``.

    Args:
        field: A field or a batch of fields, in any basis and on any device.

    Returns:
        The Stokes maps in the unit of the field and in the COSMO convention, as pixell expects. The shape is
        ``(ny, nx)`` for one scalar map and ``(..., planes, ny, nx)`` otherwise, so that a batch of scalar
        maps is not mistaken for Stokes parameters. If the grid has no WCS, ``patch_wcs(grid)`` is used.

    Raises:
        InputError: If ``field`` is not a ``Field``, or pixell is not installed.
    """
    values = _copy_stokes_values(field)
    if field.spin == 0 and field.batch_shape:
        values = values[..., None, :, :]
    try:
        from pixell import enmap
    except ImportError as error:
        raise InputError("to_ndmap requires pixell: pip install pixell") from error
    return enmap.ndmap(values, parse_celestial_wcs("the field", build_wcs_header(field.grid)))


def from_ndmap(
    ndmap: "enmap.ndmap", *, dtype: DTypeLike = "float32", unit: str = "uK", convention: str = "COSMO"
) -> Field:
    """Copy a pixell ``ndmap`` to a field.

    Args:
        ndmap: Real values of shape ``(ny, nx)`` or ``(..., planes, ny, nx)``. The planes are T, or Q and U,
            or T, Q and U.
        dtype: The precision of the result: ``"float32"`` or ``"float64"``.
        unit: The unit of the values: ``"K"``, ``"mK"``, ``"uK"``, or ``"raw"`` for no conversion.
        convention: The sign convention of U: ``"COSMO"`` or ``"IAU"``.

    Returns:
        A ``Map``, ``QUMap`` or ``TQUMap`` in uK and in the COSMO convention, with any leading axes as batch
        axes. The grid has the WCS of ``ndmap``. Missing pixels are NaN.

    Raises:
        InputError: If ``ndmap`` has the wrong type, dtype or shape, ``read_map`` would reject its WCS, or an
            option is invalid.
    """
    if not (isinstance(ndmap, np.ndarray) and hasattr(ndmap, "wcs")):
        raise InputError(f"ndmap must be a pixell ndmap; got {type(ndmap).__name__}")
    name = "the ndmap"
    wcs = parse_celestial_wcs(name, ndmap.wcs.to_header())
    values = np.array(ndmap, copy=None, ndmin=3)
    return _build_field(name, values, wcs, None, ReadOptions(dtype, unit=unit, convention=convention))


def to_xarray(field: Field, unit: str | None = "uK") -> "xarray.DataArray":
    """Copy a field to an xarray ``DataArray``.

    Args:
        field: A field or a batch of fields, in any basis and on any device.
        unit: The label in the attribute ``units``, or None for an empty label. The values are not converted.

    Returns:
        The Stokes maps in the COSMO convention, with dimensions ``(batch_0, ..., stokes, y, x)``. A scalar
        field has no ``stokes`` dimension. The coordinates ``y`` and ``x`` are pixel indices of the WCS, which
        the attribute ``wcs`` contains as a FITS header. If the grid has no WCS, ``patch_wcs(grid)`` is used.

    Raises:
        InputError: If ``field`` is not a ``Field``.
    """
    import xarray

    values = _copy_stokes_values(field)
    coordinates: dict[str, ArrayLike] = {}
    if field.spin != 0:
        coordinates["stokes"] = list(field.to(Basis.STOKES_MAP).components)
    coordinates["y"] = np.arange(field.grid.shape[0])
    coordinates["x"] = np.arange(field.grid.shape[1])
    batch_dimensions = [f"batch_{axis}" for axis in range(len(field.batch_shape))]
    attributes = {"units": unit or "", "convention": "COSMO", "wcs": build_wcs_header(field.grid).tostring()}
    return xarray.DataArray(values, coordinates, [*batch_dimensions, *coordinates], attrs=attributes)


def from_xarray(array: "xarray.DataArray", *, dtype: DTypeLike = "float32") -> Field:
    """Copy a ``DataArray`` in the layout of ``to_xarray`` to a field.

    Args:
        array: Has the dimensions ``y`` and ``x`` and the attributes ``units``, ``convention`` and ``wcs``.
            It may be transposed, or sliced to a contiguous range of ``y`` and ``x``.
        dtype: The precision of the result: ``"float32"`` or ``"float64"``.

    Returns:
        A ``Map``, ``QUMap`` or ``TQUMap`` in uK and in the COSMO convention, on a grid with the WCS of the
        slice. Dimensions other than ``stokes``, ``y`` and ``x`` become batch axes. Missing pixels are NaN.

    Raises:
        InputError: If a dimension or attribute is missing or invalid, ``y`` or ``x`` is not consecutive, or
            ``stokes`` is not in the order T, Q, U.
    """
    from astropy.io import fits

    name = "the DataArray"
    has_attributes = _REQUIRED_ATTRIBUTES.issubset(getattr(array, "attrs", ()))
    if not (has_attributes and {"y", "x"}.issubset(array.dims)):
        raise InputError(
            "array must be a DataArray with dimensions y and x and the attributes units, convention and wcs, "
            "as to_xarray returns"
        )
    wcs = parse_celestial_wcs(name, fits.Header.fromstring(array.attrs["wcs"]))
    for axis, dimension in enumerate("xy"):
        pixel_indices = array[dimension].values
        if dimension not in array.coords or len(pixel_indices) < 2 or (np.diff(pixel_indices) != 1).any():
            raise InputError(
                f"{name}: the coordinate {dimension} must be two or more consecutive pixel indices of the WCS"
            )
        wcs.wcs.crpix[axis] -= pixel_indices[0]
    labels = None
    if "stokes" in array.coords:
        labels = [parse_stokes_name(label) for label in np.ravel(array["stokes"])]
    if "stokes" not in array.dims:
        array = array.expand_dims("stokes")
    values = array.transpose(..., "stokes", "y", "x").values
    options = ReadOptions(dtype, unit=array.attrs["units"], convention=array.attrs["convention"])
    return _build_field(name, values, wcs, labels, options)


def _copy_stokes_values(field: Field) -> np.ndarray:
    if not isinstance(field, Field):
        raise InputError(f"field must be a Field; got {type(field).__name__}")
    return np.array(field.grid.device.to_host(field.to(Basis.STOKES_MAP).array))


def _build_field(
    name: str, values: np.ndarray, wcs: "WCS", labels: Sequence[str | None] | None, options: ReadOptions
) -> Field:
    """Convert ``values`` of shape ``(..., planes, ny, nx)``. ``labels`` has the Stokes name of each plane."""
    if values.dtype.kind not in "biuf" or not values.size or values.shape[-3] > 3:
        raise InputError(
            f"{name} must be real and have one plane, two (Q, U) or three (T, Q, U); "
            f"got dtype {values.dtype} and shape {values.shape}"
        )
    if values.ndim > 3:
        return stack([_build_field(name, element, wcs, labels, options) for element in values])
    cutout = select_image_cutout(name, wcs, (values.shape[1], values.shape[2]), patch=None)
    planes = []
    for index, plane in enumerate(values):
        label = labels[index] if labels else None
        planes.append(StokesPlane(name, convert_missing_to_nan(plane, options.dtype), cutout, label, {}))
    return build_map(planes, options)
