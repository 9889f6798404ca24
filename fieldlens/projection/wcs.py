"""Construction, validation and comparison of celestial WCS, and the flat grids that they define."""

import math
import re
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.fields import Field, Grid, convert_quantity
from fieldlens.fields.grid import ARCMIN
from fieldlens.projection.coordinates import AXIS_NAMES, compute_tangent_basis, describe_frame, validate_frame
from fieldlens.projection.pixel_coordinates import convert_pixel_to_direction, convert_pixel_to_world

if TYPE_CHECKING:
    from astropy.io.fits import Header
    from astropy.wcs import WCS

MAX_SHEAR_DEG = 2.0
MAX_OFFSET_PIXELS = 0.05
RESAMPLING_HINT = "resample it by setting a patch with centre_deg, size_deg and pixel_arcmin"

_NUMERIC_KEYWORD = re.compile(r"C(RVAL|RPIX|DELT|ROTA)\d|(CD|PC|PV)\d_\d|L(ON|AT)POLE")
_FINITE_DIFFERENCE_PIXELS = 0.05


class Pixelization(Protocol):
    """A rectangle of pixels with sky coordinates, such as a ``Grid`` or an ``ImageCutout``."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def wcs(self) -> "WCS": ...


def patch_wcs(grid: Grid, centre_deg: tuple[float, float] = (0.0, 0.0), frame: str = "equatorial") -> "WCS":
    """Build a zenithal equal-area (ZEA) WCS for a grid.

    Args:
        grid: Provides the shape and the signed pixel sides. A negative dx puts east to the left.
        centre_deg: Longitude and latitude of the centre of the grid in degrees, such as ``(ra, dec)``.
        frame: ``"equatorial"``, ``"galactic"`` or ``"ecliptic"``.

    Returns:
        An astropy WCS with two axes. Attach it with ``grid.replace(wcs=...)``.

    Raises:
        InputError: If ``centre_deg`` is not a finite longitude and a latitude in [-90, 90], or ``frame``
            is unknown.
    """
    from astropy.wcs import WCS

    centre_deg = convert_quantity(centre_deg, "centre_deg", "deg")
    if np.shape(centre_deg) != (2,) or not (math.isfinite(centre_deg[0]) and abs(centre_deg[1]) <= 90):
        raise InputError(
            f"centre_deg must be (ra, dec) in degrees, with dec in [-90, 90]; got {centre_deg!r}"
        )
    axis_names = AXIS_NAMES[validate_frame(frame)]
    ny, nx = grid.shape
    dy, dx = grid.pixel_arcmin
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = [f"{axis}-ZEA" for axis in axis_names]
    wcs.wcs.crval = centre_deg
    wcs.wcs.lonpole = 180  # the default everywhere except at the north pole
    wcs.wcs.crpix = [(nx + 1) / 2, (ny + 1) / 2]
    wcs.wcs.cdelt = [dx / 60, dy / 60]
    wcs.wcs.set()
    return wcs


def parse_celestial_wcs(path: Path | str, header: "Header") -> "WCS":
    """Return the WCS of the first two axes of an image, which must be longitude and latitude."""
    from astropy.wcs import WCS

    axis_types = f"CTYPE1 and CTYPE2 are {header.get('CTYPE1')!r} and {header.get('CTYPE2')!r}"
    # WCSLIB silently replaces a non-numeric value with the default.
    for key in filter(_NUMERIC_KEYWORD.fullmatch, header):
        value = header[key]
        if isinstance(value, bool) or not isinstance(value, Real):
            raise InputError(f"{path}: the WCS is invalid: {key} must be a number; got {value!r}")
    try:
        wcs = WCS(header)
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: the WCS is invalid ({axis_types}): {cause}") from error
    if not wcs.has_celestial:
        raise InputError(f"{path}: has no celestial WCS to define pixel sizes and positions ({axis_types})")
    if (wcs.wcs.lng, wcs.wcs.lat) != (0, 1):
        raise InputError(f"{path}: longitude must be FITS axis 1 and latitude axis 2 ({axis_types})")
    # The FITS default of one degree per pixel is never the intended size.
    for axis in "12":
        scale_keywords = (f"CDELT{axis}", f"CD{axis}_1", f"CD{axis}_2", f"PC{axis}_{axis}")
        if not any(key in header for key in scale_keywords):
            raise InputError(f"{path}: the WCS has no pixel size: CDELT{axis} is missing")
    return wcs.celestial


def compute_rotation_deg(wcs: "WCS") -> float:
    """Return the angle between the pixel axes and the projection axes, from 0 to 90 degrees."""
    (_, off_diagonal), (_, diagonal) = np.abs(wcs.pixel_scale_matrix)
    return math.degrees(math.atan2(off_diagonal, diagonal))


def build_grid(path: Path | str, wcs: "WCS", shape: tuple[int, int], dtype: DTypeLike) -> Grid:
    """Return the grid whose signed pixel sides are the true angles at the centre of the image."""
    jacobian = compute_pixel_jacobian(wcs, (shape[1] - 1) / 2, (shape[0] - 1) / 2)
    determinant = np.linalg.det(jacobian) if np.isfinite(jacobian).all() else 0.0
    if determinant == 0:
        raise InputError(f"{path}: the WCS is undefined or singular at the centre of the image")
    sides = np.hypot(*jacobian)
    shear_deg = math.degrees(math.acos(min(abs(determinant) / sides.prod(), 1)))
    if shear_deg > MAX_SHEAR_DEG:
        raise MissingOptionError(
            f"{path}: the pixels are sheared by {shear_deg:.1f} degrees at the centre of the image, and the "
            f"limit is {MAX_SHEAR_DEG:g}; {RESAMPLING_HINT}",
            option_names=["patch"],
        )
    # Where the projection is true to scale, the header's value avoids the finite-difference error.
    header_sides = 60 * np.hypot(*wcs.pixel_scale_matrix)
    width, height = np.where(np.isclose(sides, header_sides, rtol=1e-6, atol=0), header_sides, sides)
    dy = math.copysign(height, jacobian[1, 1])
    dx = math.copysign(width, determinant * dy)  # preserves the handedness even where north is not along y
    return Grid(shape, (dy, dx), dtype, wcs=wcs)


def compute_pixel_jacobian(wcs: "WCS", x: ArrayLike, y: ArrayLike) -> np.ndarray:
    """Return d(east, north) / d(x, y) in arcmin per pixel, of shape ``(..., 2, 2)``."""
    chords = []
    for dx, dy in _FINITE_DIFFERENCE_PIXELS * np.eye(2):
        forward = convert_pixel_to_direction(wcs, np.add(x, dx), np.add(y, dy))
        backward = convert_pixel_to_direction(wcs, np.add(x, -dx), np.add(y, -dy))
        chords.append(forward - backward)
    tangent_basis = compute_tangent_basis(*convert_pixel_to_world(wcs, x, y))
    return tangent_basis @ np.stack(chords, axis=-1) / (2 * _FINITE_DIFFERENCE_PIXELS * ARCMIN)


def compute_flattening_angle(wcs: "WCS", shape: tuple[int, int]) -> np.ndarray:
    """Return chi in radians per pixel, such that COSMO (Q + iU) exp(i chi) is relative to the array axes."""
    ny, nx = shape
    chi = np.empty(shape)
    for row in range(ny):
        east, north = np.moveaxis(compute_pixel_jacobian(wcs, np.arange(nx), np.full(nx, row)), 1, 0)
        # The phase of each axis is its position angle. Chi is their sum minus 90 degrees, for either parity.
        x_axis, y_axis = (north + 1j * east).T
        chi[row] = np.angle(-1j * x_axis * y_axis * (x_axis * y_axis.conj()).imag)
    return np.nan_to_num(chi)


def require_same_sky(field_a: Field, field_b: Field, name_a: object, name_b: object) -> None:
    """Check that two fields have the same pixel positions, to within 0.05 pixel.

    If either grid has no WCS, only shapes and pixel sides are compared.

    Args:
        field_a: The first field.
        field_b: The second field.
        name_a: The name or path of ``field_a``, for the error message.
        name_b: The name or path of ``field_b``.

    Raises:
        InputError: If the shapes, coordinate frames or pixel positions differ.
    """
    grid_a = field_a.grid
    grid_b = field_b.grid
    names = f"{name_a} and {name_b}"
    if grid_a.shape != grid_b.shape or (grid_a.wcs is not None and grid_b.wcs is not None):
        require_same_pixels(grid_a, grid_b, names)
        return
    edge_offsets = np.abs(np.divide(grid_b.pixel_arcmin, grid_a.pixel_arcmin) - 1) * grid_a.shape / 2
    if edge_offsets.max() > MAX_OFFSET_PIXELS:
        raise InputError(
            f"{names} must have the same pixels; "
            f"got pixel_arcmin {grid_a.pixel_arcmin} and {grid_b.pixel_arcmin}"
        )


def require_same_pixels(first: Pixelization, second: Pixelization, names: str) -> None:
    """Raise ``InputError``, starting with ``names``, unless shapes, frames and pixel positions agree."""
    if first.shape != second.shape:
        raise InputError(f"{names} must have the same shape; got {first.shape} and {second.shape}")
    first_frame = describe_frame(first.wcs)
    second_frame = describe_frame(second.wcs)
    if first_frame != second_frame:
        raise InputError(f"{names} must be in the same coordinates; got {first_frame} and {second_frame}")
    y, x = np.meshgrid(*(np.linspace(0, side - 1, 9) for side in first.shape))
    chords = convert_pixel_to_direction(first.wcs, x, y) - convert_pixel_to_direction(second.wcs, x, y)
    separations = np.linalg.norm(chords, axis=-1)
    separations = separations[np.isfinite(separations)]
    pixel_side = np.radians(np.hypot(*first.wcs.pixel_scale_matrix).min())
    offset = separations.max() / pixel_side if separations.size else math.inf
    if offset > MAX_OFFSET_PIXELS:
        raise InputError(
            f"{names} must cover the same sky, but their WCS differ by up to {offset:.3g} pixels; "
            "reproject one onto the other"
        )
