"""Directions as unit vectors, and rotations between the equatorial, galactic and ecliptic frames."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError

if TYPE_CHECKING:
    from astropy.wcs import WCS

# The CTYPE prefixes of the longitude and latitude axes of each frame.
AXIS_NAMES = {"equatorial": ("RA--", "DEC-"), "galactic": ("GLON", "GLAT"), "ecliptic": ("ELON", "ELAT")}
_ASTROPY_FRAMES = {"equatorial": "icrs", "galactic": "galactic", "ecliptic": "barycentricmeanecliptic"}
_FRAME_ALIASES = {
    "c": "equatorial",
    "q": "equatorial",
    "celestial": "equatorial",
    "icrs": "equatorial",
    "fk5": "equatorial",
    "g": "galactic",
    "e": "ecliptic",
}


def parse_frame(name: object) -> str | None:
    """Return the key of ``AXIS_NAMES`` for a frame name or a HEALPix COORDSYS letter, or None if unknown."""
    spelling = str(name).strip().lower()
    return spelling if spelling in AXIS_NAMES else _FRAME_ALIASES.get(spelling)


def validate_frame(name: str) -> str:
    """Return the key of ``AXIS_NAMES`` for the argument ``frame``, or raise ``InputError``."""
    frame = parse_frame(name)
    if frame is None:
        raise InputError(f"frame must be one of {', '.join(AXIS_NAMES)}; got {name!r}")
    return frame


def describe_frame(wcs: "WCS") -> str:
    """Return the name of the longitude axis, with its reference system unless that is ICRS or J2000."""
    axis_name = wcs.wcs.ctype[0][:4].rstrip("-")
    system = wcs.wcs.radesys
    is_icrs_aligned = system in ("", "ICRS") or (system == "FK5" and wcs.wcs.equinox == 2000)
    return axis_name if is_icrs_aligned else f"{axis_name} in {system} {wcs.wcs.equinox:g}"


def get_wcs_frame(path: Path | str, wcs: "WCS") -> str:
    """Return the key of ``AXIS_NAMES`` for the frame of ``wcs``. ``path`` is used in the error message."""
    description = describe_frame(wcs)
    for frame, (longitude_name, _) in AXIS_NAMES.items():
        if longitude_name.rstrip("-") == description:
            return frame
    raise InputError(
        f"{path}: coordinate conversion requires an ICRS, J2000, galactic or ecliptic WCS; got {description}"
    )


def convert_to_unit_vectors(longitude_deg: ArrayLike, latitude_deg: ArrayLike) -> np.ndarray:
    """Return Cartesian unit vectors of shape ``(..., 3)``. Unlike longitudes, they do not wrap."""
    longitude = np.radians(longitude_deg)
    latitude = np.radians(latitude_deg)
    cos_latitude = np.cos(latitude)
    components = [cos_latitude * np.cos(longitude), cos_latitude * np.sin(longitude), np.sin(latitude)]
    return np.stack(components, axis=-1)


def convert_to_angles_deg(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the longitude and latitude in degrees of vectors of shape ``(..., 3)``."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    return np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))


def compute_tangent_basis(longitude_deg: ArrayLike, latitude_deg: ArrayLike) -> np.ndarray:
    """Return the east and north unit vectors, of shape ``(..., 2, 3)``.

    At a pole they are the limits along the meridian of ``longitude_deg``.
    """
    east = convert_to_unit_vectors(np.add(longitude_deg, 90), np.zeros_like(latitude_deg))
    north = convert_to_unit_vectors(longitude_deg, np.add(latitude_deg, 90))
    return np.stack([east, north], axis=-2)


@cache
def compute_frame_rotation(source_frame: str, target_frame: str) -> np.ndarray:
    """Return the matrix R for which ``vectors @ R`` converts from ``source_frame`` to ``target_frame``."""
    if source_frame == target_frame:
        return np.eye(3)
    from astropy.coordinates import SkyCoord

    axes = SkyCoord([0, 90, 0], [0, 0, 90], unit="deg", frame=_ASTROPY_FRAMES[source_frame])
    return axes.transform_to(_ASTROPY_FRAMES[target_frame]).cartesian.xyz.value.T
