"""Conversion between the pixels of a WCS and sky positions, including cases that astropy does not handle."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.projection.coordinates import (
    compute_frame_rotation,
    convert_to_angles_deg,
    convert_to_unit_vectors,
    get_wcs_frame,
)

if TYPE_CHECKING:
    from astropy.wcs import WCS

_CYLINDRICAL_PROJECTIONS = ("CAR", "CEA", "MER")
# A rounded CDELT2 can put the polar row of a CAR map this far beyond the pole.
_POLE_TOLERANCE_PIXELS = 0.04
_BOUNDS_MARGIN_PIXELS = 1e-7


def get_column_period(wcs: "WCS") -> float | None:
    """Return the number of columns in 360 degrees, or None unless ``wcs`` is cylindrical and unrotated."""
    (longitude_step, skew_x), (skew_y, _) = wcs.pixel_scale_matrix
    is_unrotated = wcs.wcs.crval[1] == wcs.wcs.lonpole == skew_x == skew_y == 0 and wcs.wcs.latpole > 0
    is_cylindrical = wcs.wcs.ctype[0][5:] in _CYLINDRICAL_PROJECTIONS
    return 360 / abs(longitude_step) if is_unrotated and is_cylindrical else None


def convert_pixel_to_world(wcs: "WCS", x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return longitude and latitude in degrees, or NaN for pixels outside the projection's domain.

    WCSLIB returns NaN more than 180 degrees from CRVAL1, where pixell's cutouts continue periodically.
    """
    period = get_column_period(wcs)
    if period is None:
        return wcs.pixel_to_world_values(x, y)
    origin_x, origin_y = wcs.wcs.crpix - 1
    max_offset = period / 2 - _BOUNDS_MARGIN_PIXELS
    x = np.clip(_wrap_columns(x, origin_x, period), origin_x - max_offset, origin_x + max_offset)
    if wcs.wcs.ctype[0].endswith("CAR"):
        pole_offset = 90 / abs(wcs.pixel_scale_matrix[1, 1]) - _BOUNDS_MARGIN_PIXELS
        clipped_y = np.clip(y, origin_y - pole_offset, origin_y + pole_offset)
        y = np.where(np.abs(clipped_y - y) < _POLE_TOLERANCE_PIXELS, clipped_y, y)
    return wcs.pixel_to_world_values(x, y)


def convert_pixel_to_direction(wcs: "WCS", x: ArrayLike, y: ArrayLike) -> np.ndarray:
    """Return unit vectors of shape ``(..., 3)``, or NaN for pixels outside the projection's domain."""
    return convert_to_unit_vectors(*convert_pixel_to_world(wcs, x, y))


def convert_direction_to_pixel(wcs: "WCS", directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractional column and row of unit vectors in the frame of ``wcs``."""
    return wcs.world_to_pixel_values(*convert_to_angles_deg(directions))


def convert_icrs_to_pixel(
    wcs: "WCS", column_count: int, ra_deg: np.ndarray, dec_deg: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the column and row of ICRS positions in an image of any celestial frame."""
    from astropy.coordinates import SkyCoord

    if wcs.wcs.ctype[0].startswith("RA--"):
        x, y = wcs.world_to_pixel(SkyCoord(ra_deg, dec_deg, unit="deg"))
    else:  # astropy treats the axes ELON and ELAT as equatorial
        rotation = compute_frame_rotation("equatorial", get_wcs_frame("the grid", wcs))
        x, y = convert_direction_to_pixel(wcs, convert_to_unit_vectors(ra_deg, dec_deg) @ rotation)
    period = get_column_period(wcs)
    if period is not None:
        x = _wrap_columns(x, (column_count - 1) / 2, period)
    return x, y


def _wrap_columns(x: ArrayLike, centre_x: float, period: float) -> np.ndarray:
    """Shift ``x`` by a multiple of ``period`` to within half a period of ``centre_x``."""
    return np.subtract(x, period * np.round(np.subtract(x, centre_x) / period))
