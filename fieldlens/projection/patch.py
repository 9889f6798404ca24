"""The specification of a region to extract from a larger map."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import convert_quantity
from fieldlens.projection.coordinates import (
    compute_frame_rotation,
    compute_tangent_basis,
    convert_to_unit_vectors,
    validate_frame,
)

MAX_PATCH_DEG = 90
MIN_PIXEL_ARCMIN = 1e-3
MAX_PIXEL_ARCMIN = 300
# The offset for rounding with floor. The excess over 0.5 rounds ties up despite the precision of a header.
ROUNDING_OFFSET = 0.501


@dataclass(frozen=True, init=False)
class Patch:
    """A rectangular region of the sky, for the ``patch`` argument of the map readers.

    Angles may also be astropy quantities. Each argument is available as an attribute, with ``size_deg``
    as ``(height, width)``.

    Args:
        centre_deg: Right ascension and declination in degrees, or longitude and latitude in ``frame``.
        size_deg: The side, or ``(height, width)``, as true angles in degrees. At most 90.
        pixel_arcmin: If set, maps are resampled onto a ZEA grid with this pixel side, from 0.001 to 300
            arcmin, with north up and east to the left. If None, the stored pixels are cut out unchanged.
        frame: The coordinate frame of ``centre_deg`` and of a resampled grid: ``"equatorial"``,
            ``"galactic"`` or ``"ecliptic"``.

    Raises:
        InputError: If an argument has the wrong length or unit, or is out of range.
    """

    centre_deg: tuple[float, float]
    size_deg: tuple[float, float]
    pixel_arcmin: float | None
    frame: str

    def __init__(
        self,
        centre_deg: tuple[float, float],
        size_deg: float | tuple[float, float],
        pixel_arcmin: float | None = None,
        frame: str = "equatorial",
    ) -> None:
        object.__setattr__(self, "centre_deg", _validate_centre(centre_deg))
        object.__setattr__(self, "size_deg", _validate_size(size_deg))
        object.__setattr__(self, "pixel_arcmin", _validate_pixel_side(pixel_arcmin))
        object.__setattr__(self, "frame", validate_frame(frame))

    def compute_shape(self, sides_arcmin: ArrayLike) -> tuple[int, int]:
        """Return the size of the patch in pixels, rounded to the nearest integers. Ties round up.

        Args:
            sides_arcmin: The side of a pixel in arcmin, or ``(height, width)``.

        Returns:
            ``(ny, nx)``.
        """
        ny, nx = np.floor(60 * np.divide(self.size_deg, sides_arcmin) + ROUNDING_OFFSET)
        return int(ny), int(nx)

    def compute_axes(self, frame: str) -> np.ndarray:
        """Return the orthonormal basis at the centre of the patch.

        Args:
            frame: The frame of the Cartesian components: ``"equatorial"``, ``"galactic"`` or ``"ecliptic"``.

        Returns:
            An array of shape ``(3, 3)`` whose rows are the patch's east, north and radial unit vectors.
        """
        tangent_basis = compute_tangent_basis(*self.centre_deg)
        radial = convert_to_unit_vectors(*self.centre_deg)
        return np.vstack([tangent_basis, radial]) @ compute_frame_rotation(self.frame, frame)


def _parse_angles(value: object, name: str, unit: str) -> list[float]:
    """Return the elements of ``value`` in ``unit``. Non-numeric elements are NaN, so range checks fail."""
    elements = np.ravel(np.array(convert_quantity(value, name, unit), object))
    return [
        float(element) if isinstance(element, int | float | np.integer | np.floating) else math.nan
        for element in elements
    ]


def _validate_centre(centre_deg: object) -> tuple[float, float]:
    angles = _parse_angles(centre_deg, "centre_deg", "deg")
    if not (len(angles) == 2 and abs(angles[0]) <= 360 and abs(angles[1]) <= 90):
        raise InputError(
            "centre_deg must be (ra, dec) in degrees, with ra in [-360, 360] and dec in [-90, 90]; "
            f"got {centre_deg!r}"
        )
    return angles[0], angles[1]


def _validate_size(size_deg: object) -> tuple[float, float]:
    sides = _parse_angles(size_deg, "size_deg", "deg")
    if not (len(sides) in (1, 2) and all(0 < side <= MAX_PATCH_DEG for side in sides)):
        raise InputError(
            f"size_deg must be a side or (height, width) in (0, {MAX_PATCH_DEG}] degrees; got {size_deg!r}"
        )
    return sides[0], sides[-1]


def _validate_pixel_side(pixel_arcmin: object) -> float | None:
    if pixel_arcmin is None:
        return None
    sides = _parse_angles(pixel_arcmin, "pixel_arcmin", "arcmin")
    if not (len(sides) == 1 and MIN_PIXEL_ARCMIN <= sides[0] <= MAX_PIXEL_ARCMIN):
        raise InputError(
            f"pixel_arcmin must be in [{MIN_PIXEL_ARCMIN}, {MAX_PIXEL_ARCMIN}]; got {pixel_arcmin!r}"
        )
    return sides[0]
