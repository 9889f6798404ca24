"""Apodized pixel masks from a depth map and from a source catalogue (section 3.5 of Millea et al. 2021)."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, Grid, Map, convert_quantity
from fieldlens.projection.pixel_coordinates import convert_icrs_to_pixel

BORDER_TAPER_ARCMIN = 60.0
SOURCE_TAPER_ARCMIN = 9.0
SOURCE_RADIUS_ARCMIN = 5.0
DEPTH_THRESHOLD = 5.0
_EDGE_SMOOTHING_ARCMIN = 10.0


def apodize_mask(inside: np.ndarray, grid: Grid, width_arcmin: float) -> np.ndarray:
    """Return 0 where ``inside`` is false, and a cosine ramp to 1 over ``width_arcmin`` where it is true."""
    from scipy.ndimage import distance_transform_edt

    width_arcmin = convert_quantity(width_arcmin, "taper_arcmin", "arcmin")
    if not 0 <= width_arcmin < math.inf:
        raise InputError(f"taper_arcmin must be finite and non-negative; got {width_arcmin}")
    if width_arcmin == 0 or inside.all():
        return 1.0 * inside
    distance_arcmin = distance_transform_edt(inside, np.abs(grid.pixel_arcmin))
    return np.sin(np.pi / 2 * np.minimum(distance_arcmin / width_arcmin, 1)) ** 2


def depth_mask(
    depth: Field, threshold: float = DEPTH_THRESHOLD, taper_arcmin: float = BORDER_TAPER_ARCMIN
) -> Map:
    """Build an apodized mask of the pixels that have low noise.

    The boundary of the region is smoothed and then apodized, as is the edge of the map. Holes inside the
    region are apodized over at most 9 arcmin, like sources.

    Args:
        depth: The noise level of each pixel in uK arcmin, as one map or as Q and U. Zero or NaN marks an
            unobserved pixel.
        threshold: The largest noise variance that is kept, relative to its first percentile.
        taper_arcmin: The apodization width. 0 gives a binary mask.

    Returns:
        A ``Map`` with values in [0, 1], on the grid of ``depth``.

    Raises:
        InputError: If ``threshold`` is at most 1, ``taper_arcmin`` is negative, or no pixel is observed.
    """
    from scipy.ndimage import binary_fill_holes, gaussian_filter

    taper_arcmin = convert_quantity(taper_arcmin, "taper_arcmin", "arcmin")
    if not threshold > 1:
        raise InputError(f"threshold is a ratio to the lowest variance, and must exceed 1; got {threshold}")
    grid = depth.grid
    planes = grid.device.to_host(depth.to(Basis.STOKES_MAP).planes)
    is_observed = (np.isfinite(planes) & (planes > 0)).all(axis=0)
    if not is_observed.any():
        raise InputError(f"depth must be positive in some pixel; all {grid.size} pixels are zero or NaN")
    variance = np.where(is_observed, planes.astype(np.float64) ** 2, np.inf).mean(axis=0)
    is_deep = variance <= threshold * np.percentile(variance[is_observed], 1)
    footprint = binary_fill_holes(is_deep)
    footprint &= gaussian_filter(1.0 * footprint, _EDGE_SMOOTHING_ARCMIN / np.abs(grid.pixel_arcmin)) > 0.5
    border_mask = apodize_mask(np.pad(footprint, 1), grid, taper_arcmin)[1:-1, 1:-1]
    hole_mask = apodize_mask(is_deep | ~footprint, grid, min(taper_arcmin, SOURCE_TAPER_ARCMIN))
    return Map(border_mask * hole_mask, grid)


def source_mask(
    grid: Grid,
    ra_deg: ArrayLike,
    dec_deg: ArrayLike,
    radius_arcmin: ArrayLike = SOURCE_RADIUS_ARCMIN,
    taper_arcmin: float = SOURCE_TAPER_ARCMIN,
) -> Map:
    """Build a mask with an apodized hole around each point source.

    Args:
        grid: A grid with a WCS.
        ra_deg, dec_deg: The ICRS coordinates of the sources, in degrees. Sources off the grid are allowed.
        radius_arcmin: One radius for all holes, or one for each. A source's own pixel is always masked.
        taper_arcmin: The apodization width outside each hole. 0 gives a binary mask.

    Returns:
        A ``Map`` with values in [0, 1].

    Raises:
        InputError: If the grid has no WCS, a coordinate is invalid, or a radius or the width is negative.
    """
    if grid.wcs is None:
        raise InputError("grid must have a WCS to locate the sources; got no WCS")
    ra_deg, dec_deg = convert_quantity((ra_deg, dec_deg), "ra_deg and dec_deg", "deg")
    radius_arcmin = convert_quantity(radius_arcmin, "radius_arcmin", "arcmin")
    ra, dec, radii = np.broadcast_arrays(
        np.array(ra_deg, float, ndmin=1),
        np.array(dec_deg, float, ndmin=1),
        np.array(radius_arcmin, float, ndmin=1),
    )
    is_valid = np.isfinite(ra + radii) & (abs(dec) <= 90) & (radii >= 0)
    if not is_valid.all():
        index = np.argmin(is_valid)
        raise InputError(
            "a source needs a finite right ascension, a declination from -90 to 90, and a non-negative "
            f"radius; source {index} has {ra.flat[index]:g}, {dec.flat[index]:g} and {radii.flat[index]:g}"
        )
    centres = np.transpose(convert_icrs_to_pixel(grid.wcs, grid.shape[1], ra, dec)[::-1])
    pixel_sides = np.abs(grid.pixel_arcmin)
    half_widths = radii[:, None] / pixel_sides + 1
    overlaps_grid = ((centres > -half_widths) & (centres < grid.shape + half_widths)).all(axis=1)
    is_unmasked = np.ones(grid.shape, bool)
    for index in np.flatnonzero(overlaps_grid):
        centre = centres[index]
        start = np.clip(centre - half_widths[index] + 0.5, 0, grid.shape).astype(int)
        stop = np.clip(centre + half_widths[index] + 0.5, 0, grid.shape).astype(int)
        y, x = np.ogrid[start[0] : stop[0], start[1] : stop[1]]
        dy = abs(y - centre[0])
        dx = abs(x - centre[1])
        is_outside_radius = np.hypot(dy * pixel_sides[0], dx * pixel_sides[1]) > radii[index]
        is_unmasked[y, x] &= is_outside_radius & (np.maximum(dy, dx) > 0.5)
    return Map(apodize_mask(is_unmasked, grid, taper_arcmin), grid)
