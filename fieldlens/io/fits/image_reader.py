"""Selection and reading of the images in a FITS file."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.io.fits.read_options import ReadOptions, format_layers
from fieldlens.io.fits.stokes_plane import (
    StokesPlane,
    convert_missing_to_nan,
    extract_keywords,
    parse_stokes_name,
)
from fieldlens.io.fits.stokes_weights import remove_weights
from fieldlens.projection.image_cutout import ImageCutout, select_image_cutout
from fieldlens.projection.wcs import parse_celestial_wcs, require_same_pixels

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU, CompImageHDU, HDUList, Header, ImageHDU, PrimaryHDU

type ImageHdu = PrimaryHDU | ImageHDU | CompImageHDU

_STOKES_CODES = {1: "T", 2: "Q", 3: "U"}
# The names of extensions that accompany a map and are not one of its Stokes parameters.
_AUXILIARY_NAME = re.compile(
    r"WEIGHT|WGT|WHT|VAR|COV|ERR|UNC|SIGMA|RMS|STD|NOISE|DEPTH|MASK|FLAG|HIT|N_?OBS|COUNT|EXPOS|BEAM|PSF|^DQ$",
    re.IGNORECASE,
)


def is_image(hdu: "ImageHdu | BinTableHDU") -> bool:
    """Return whether ``hdu`` contains an image with at least two axes."""
    return hdu.is_image and len(hdu.shape) >= 2


def read_image_planes(path: Path, hdus: "HDUList", options: ReadOptions) -> list[StokesPlane]:
    """Read the unweighted planes of the map in a file: from a cube, or from one HDU per Stokes parameter."""
    map_hdus = select_map_hdus(path, hdus, options)
    planes = []
    for hdu in map_hdus:
        planes += next(iter_maps(path, hdus[0].header, hdu, options))

    weight_hdus = [hdu for hdu in hdus if hdu.header.get("ISWEIGHT") and hdu not in map_hdus]
    cutouts = [plane.cutout for plane in planes if isinstance(plane.cutout, ImageCutout)]
    if weight_hdus:
        for cutout in cutouts[1:]:
            require_same_pixels(cutouts[0], cutout, f"{path}: the weighted maps")

    def load_weights(hdu: ImageHdu) -> np.ndarray:
        weight_cutout = _select_cutout(path, hdu, options)
        require_same_pixels(cutouts[0], weight_cutout, f"{path}: the maps and the weights")
        return _load_plane(hdu, (), weight_cutout, options.dtype)

    weight_loaders = {hdu.header.get("WTYPE"): partial(load_weights, hdu) for hdu in weight_hdus}
    return remove_weights(planes, weight_loaders, options.weighted)


def select_map_hdus(path: Path, hdus: "HDUList", options: ReadOptions) -> list[ImageHdu]:
    """Return the images of the map's Stokes parameters, excluding weights and other auxiliary images."""
    names = [str(hdu.header.get("WTYPE", hdu.header.get("POLTYPE", hdu.name))) for hdu in hdus]
    if options.layers is not None:
        selected = [hdus[index] for index in options.select_layers(path, names)]
        if not all(is_image(hdu) for hdu in selected):
            raise InputError(f"{path}: layers={options.layers!r} selects an HDU that contains no image")
        return selected
    if not any(is_image(hdu) for hdu in hdus):
        raise InputError(f"{path}: contains no image, only tables or headers")
    images = [hdu for hdu in hdus if is_image(hdu) and not hdu.header.get("ISWEIGHT")]
    if not images:
        raise InputError(f"{path}: contains only weights (ISWEIGHT = T), and no map")

    labelled_images = [
        image
        for stokes in "TQU"
        for image in images
        if _get_stokes_label(image.header) == stokes and len(image.shape) == 2
    ]
    if len(labelled_images) > 1:
        return labelled_images
    candidate = (labelled_images or images)[0]
    if labelled_images and candidate.header.get("POLAR") is True and candidate.header.get("POLTYPE") == "T":
        raise MissingOptionError(
            f"{path}: has POLAR = T but no Q and U, so it may be truncated; set layers='T' to read T alone",
            option_names=["layers"],
        )
    alternatives = [image for image in images if image is not candidate]
    if labelled_images or candidate is hdus[0]:
        # Only an image of the same shape with an unknown label could be another Stokes parameter.
        alternatives = [
            image
            for image in alternatives
            if image.shape[-2:] == candidate.shape[-2:] and not _AUXILIARY_NAME.search(image.name)
        ]
    if alternatives:
        raise MissingOptionError(
            f"{path}: has {len(images)} images, and their labels do not identify the map; "
            f"select it with layers=, from {format_layers(names)}",
            option_names=["layers"],
        )
    return [candidate]


def iter_maps(
    path: Path, primary_header: "Header", hdu: ImageHdu, options: ReadOptions, *, is_stack: bool = False
) -> Iterator[list[StokesPlane]]:
    """Yield the planes of each map in an image: one map, or one per index of the first axis of a stack."""
    header = hdu.header
    stack_shape = hdu.shape[:1] if is_stack else ()
    stokes_shape = hdu.shape[len(stack_shape) : -2]
    plane_count = math.prod(stokes_shape)
    if not 1 <= plane_count <= 3:
        raise InputError(
            f"{path}: a map must have one plane, two (Q, U) or three (T, Q, U); got shape {hdu.shape}"
        )
    # FITS numbers axes from 1, in the reverse of NumPy's order.
    stokes_axis = _find_stokes_axis(path, header, stack_axis=len(hdu.shape) if is_stack else None)
    has_stokes_axis = stokes_axis is not None
    cutout = _select_cutout(path, hdu, options)
    keywords = extract_keywords(primary_header, header)
    labels = _get_plane_labels(path, header, stokes_axis, plane_count)
    for map_index in np.ndindex(stack_shape):
        planes = []
        for plane_index, label in zip(np.ndindex(stokes_shape), labels, strict=True):
            values = _load_plane(hdu, map_index + plane_index, cutout, options.dtype)
            planes.append(StokesPlane(path, values, cutout, label, keywords, has_stokes_axis))
        yield planes


def _get_stokes_label(header: "Header") -> str | None:
    return parse_stokes_name(header.get("POLTYPE", header.get("EXTNAME", "")))


def _select_cutout(path: Path, hdu: ImageHdu, options: ReadOptions) -> ImageCutout:
    ny, nx = hdu.shape[-2:]
    if min(ny, nx) < 2:
        raise InputError(f"{path}: a map must have at least 2 pixels per side; got {ny} x {nx}")
    return select_image_cutout(path, parse_celestial_wcs(path, hdu.header), (ny, nx), options.patch)


def _load_plane(hdu: ImageHdu, index: tuple[int, ...], cutout: ImageCutout, dtype: DTypeLike) -> np.ndarray:
    """Read only the pages or tiles of the rows of ``cutout``. Pixels outside the image are NaN."""
    cutout_index, (rows, columns) = cutout.compute_overlap(hdu.shape[-2:])
    # Each section of a gzipped file is decompressed from the start, so a stack is decompressed once in full.
    is_gzipped_stack = math.prod(hdu.shape[:-2]) > 3 and hdu.fileinfo()["file"].compression
    source = hdu.data if is_gzipped_stack else hdu.section
    overlap = convert_missing_to_nan(source[(*index, rows)][:, columns], dtype)
    if overlap.shape == cutout.shape:
        return overlap
    values = np.full(cutout.shape, np.nan, dtype)
    values[cutout_index] = overlap
    return values


def _find_stokes_axis(path: Path, header: "Header", stack_axis: int | None) -> int | None:
    """Return the FITS axis of type STOKES, if any. Reject planes along another axis, such as frequency."""
    last_axis = max(header["NAXIS"], 4)
    axis_types = {axis: str(header.get(f"CTYPE{axis}") or "").upper() for axis in range(3, last_axis + 1)}
    for axis, axis_type in axis_types.items():
        if axis != stack_axis and axis_type not in ("", "STOKES") and header.get(f"NAXIS{axis}", 1) > 1:
            raise InputError(f"{path}: the planes must be Stokes parameters; got CTYPE{axis} = {axis_type}")
    return next((axis for axis, axis_type in axis_types.items() if axis_type == "STOKES"), None)


def _get_plane_labels(
    path: Path, header: "Header", stokes_axis: int | None, plane_count: int
) -> list[str | None]:
    """Return the Stokes parameter of each plane, or None where the header does not specify it."""
    from astropy.wcs import WCS

    if stokes_axis is None or f"CRVAL{stokes_axis}" not in header:
        return [_get_stokes_label(header)] if plane_count == 1 else [None] * plane_count
    axis_values = WCS(header).sub([stokes_axis]).pixel_to_world_values(np.arange(plane_count))
    codes = [round(value) for value in axis_values]
    if not set(codes).issubset(_STOKES_CODES):
        raise InputError(f"{path}: the STOKES axis must have the values 1 (I), 2 (Q) or 3 (U); got {codes}")
    return [_STOKES_CODES[code] for code in codes]
