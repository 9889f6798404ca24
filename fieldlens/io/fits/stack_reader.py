"""Readers of FITS images that contain a stack of maps."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fieldlens.errors import InputError
from fieldlens.fields import Field, Grid
from fieldlens.io.fits.conventions import UnitConversion
from fieldlens.io.fits.grid_mapping import GridMapping
from fieldlens.io.fits.hdu_list import open_fits
from fieldlens.io.fits.image_reader import iter_maps, select_map_hdus
from fieldlens.io.fits.plane_loader import MAP_CLASS_BY_PLANE_COUNT, validate_planes
from fieldlens.io.fits.read_options import ReadOptions
from fieldlens.io.fits.stokes_plane import StokesPlane
from fieldlens.io.paths import PathLike, require_existing_file
from fieldlens.projection.patch import Patch

MAX_STACK_SIZE = 2**31


class _Converter(NamedTuple):
    """The output grid of a stack, and the function that converts the planes of one map to values on it."""

    grid: Grid
    convert_planes: Callable[[list[StokesPlane]], np.ndarray]


def read_stack(
    path: PathLike,
    *,
    dtype: DTypeLike = "float32",
    unit: str | None = None,
    convention: str | None = None,
    patch: Patch | None = None,
    flattened: bool | None = None,
) -> Field:
    """Read a stack of maps, such as noise simulations, as one batch. Each is converted as by ``read_map``.

    Args:
        path: A FITS image of shape ``(maps, ny, nx)`` for scalars, ``(maps, 2, ny, nx)`` for Q and U, or
            ``(maps, 3, ny, nx)`` for T, Q and U, of which T is dropped.
        dtype: The precision of the result: ``"float32"`` or ``"float64"``.
        unit: The unit of the stored values: ``"K"``, ``"mK"``, ``"uK"``, or ``"raw"`` for no conversion.
            By default it is the header's unit, or uK.
        convention: The sign convention of the stored U: ``"COSMO"`` or ``"IAU"``. By default it is inferred
            from the header.
        patch: The region of each map to cut out or resample.
        flattened: Whether the stored Q and U are relative to the array axes instead of local north.
            By default it is the keyword FLATPOL.

    Returns:
        A ``Map`` of shape ``(maps, ny, nx)`` or a ``QUMap`` of shape ``(maps, 2, ny, nx)``, in uK and in the
        COSMO convention, on a CPU grid with a WCS. Missing pixels are NaN.

    Raises:
        MissingOptionError: If the file is ambiguous without one of the options, or requires ``patch``.
        InputError: If the image has another shape, the stack has more than 2^31 values, or its maps are
            weighted (WEIGHTED = T); or for an invalid file or option, as in ``read_map``.
    """
    options = ReadOptions(dtype, patch=patch, unit=unit, convention=convention, flattened=flattened)
    return _read_stack(path, options, _build_map_converter)


def read_weight_stack(path: PathLike, *, dtype: DTypeLike = "float32", patch: Patch | None = None) -> Field:
    """Read a stack of weight maps as one batch, without converting the unit or sign.

    Args:
        path: A FITS image of shape ``(maps, ny, nx)``, ``(maps, 2, ny, nx)`` for Q and U, or
            ``(maps, 3, ny, nx)`` for T, Q and U, of which T is dropped.
        dtype: The precision of the result: ``"float32"`` or ``"float64"``.
        patch: The region of each map to cut out or resample. A resampled pixel is the mean of the stored
            pixels in it, or 0 if any of them is 0.

    Returns:
        A ``Map`` of shape ``(maps, ny, nx)`` or a ``QUMap`` of shape ``(maps, 2, ny, nx)``, in the stored
        unit, on a CPU grid with a WCS. Missing pixels are 0.

    Raises:
        MissingOptionError: If the file requires ``patch``.
        InputError: If the image has another shape, or the stack has more than 2^31 values; or for an invalid
            file or option, as in ``read_map``.
    """
    return _read_stack(path, ReadOptions(dtype, patch=patch), _build_weight_converter)


def require_stack_size(path: Path, shape: tuple[int, ...]) -> None:
    """Raise ``InputError`` if an array of this shape has more than ``MAX_STACK_SIZE`` values."""
    if math.prod(shape) > MAX_STACK_SIZE:
        raise InputError(f"{path}: the shape {shape} exceeds the limit of {MAX_STACK_SIZE:,} values")


def _build_map_converter(planes: list[StokesPlane], options: ReadOptions) -> _Converter:
    if planes[0].get_flag("WEIGHTED"):
        raise InputError(f"{planes[0].path}: the maps of a stack must be unweighted; got WEIGHTED = T")
    conversion = UnitConversion(planes, options)
    mapping = GridMapping(planes, options, is_polarized=conversion.is_polarized)
    return _Converter(mapping.grid, lambda stored: mapping.convert_maps(conversion.convert_planes(stored)))


def _build_weight_converter(planes: list[StokesPlane], options: ReadOptions) -> _Converter:
    mapping = GridMapping(planes, options)
    return _Converter(mapping.grid, mapping.convert_weights)


def _read_stack(
    path: PathLike,
    options: ReadOptions,
    build_converter: Callable[[list[StokesPlane], ReadOptions], _Converter],
) -> Field:
    """Read and convert one map at a time. ``build_converter`` is called once, with the first map."""
    path = require_existing_file(path)
    with open_fits(path) as hdus:
        hdu = select_map_hdus(path, hdus, options)[0]
        map_count = hdu.shape[0]
        if len(hdu.shape) not in (3, 4) or map_count == 0:
            raise InputError(
                f"{path}: a stack of maps must have shape (maps, 2, ny, nx), (maps, 3, ny, nx) or "
                f"(maps, ny, nx); got {hdu.shape}"
            )
        if options.patch is None:
            require_stack_size(path, hdu.shape)
        maps = iter_maps(path, hdus[0].header, hdu, options, is_stack=True)
        first_planes = next(maps)
        validate_planes(first_planes)
        converter = build_converter(first_planes, options)
        plane_count = min(len(first_planes), 2)  # T is dropped from T, Q and U
        shape = (map_count, plane_count, *converter.grid.shape)
        require_stack_size(path, shape)
        values = np.empty(shape, converter.grid.dtype)
        for index, planes in enumerate(itertools.chain([first_planes], maps)):
            values[index] = converter.convert_planes(planes)[-plane_count:]
    return MAP_CLASS_BY_PLANE_COUNT[plane_count].from_planes(values, converter.grid)
