"""Selection of the rows and columns of an image that cover a patch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.fields.grid import MAX_SIDE_PIXELS, compute_overlap
from fieldlens.projection.coordinates import convert_to_angles_deg, get_wcs_frame
from fieldlens.projection.patch import ROUNDING_OFFSET, Patch
from fieldlens.projection.pixel_coordinates import (
    convert_direction_to_pixel,
    convert_pixel_to_direction,
    convert_pixel_to_world,
    get_column_period,
)
from fieldlens.projection.wcs import compute_pixel_jacobian
from fieldlens.projection.zea_projection import ZeaProjection, require_input_size

if TYPE_CHECKING:
    from astropy.wcs import WCS

# The row and column of the first pixel of a rectangle, and its shape.
type _Rectangle = tuple[tuple[int, int], tuple[int, int]]


@dataclass(frozen=True, eq=False)
class ImageCutout:
    """A rectangle of pixels that may extend beyond its image. Flat indices are in row-major order.

    Attributes:
        wcs: The WCS of the rectangle.
        shape: ``(ny, nx)`` of the rectangle.
        corner: The row and column in the image of the first pixel of the rectangle.
        period: The number of columns in 360 degrees of longitude, if the image contains all of them.
    """

    wcs: "WCS"
    shape: tuple[int, int]
    corner: tuple[int, int] = (0, 0)
    period: int | None = None

    def compute_overlap(
        self, image_shape: tuple[int, int]
    ) -> tuple[tuple[slice, slice], tuple[slice, slice | np.ndarray]]:
        """Return the overlap with the image, as an index into the cutout and an index into the image."""
        (rows, columns), (image_rows, image_columns) = compute_overlap(self.corner, self.shape, image_shape)
        if self.period:
            wrapped_columns = (self.corner[1] + np.arange(self.shape[1])) % self.period
            return (rows, slice(None)), (image_rows, wrapped_columns)
        return (rows, columns), (image_rows, image_columns)

    def compute_directions(self, indices: np.ndarray) -> np.ndarray:
        """Return the unit vectors of the pixels at the flat ``indices``."""
        rows, columns = np.divmod(indices, self.shape[1])
        return convert_pixel_to_direction(self.wcs, columns, rows)

    def locate_directions(self, directions: np.ndarray) -> np.ndarray:
        """Return the flat index of the pixel that contains each direction, or -1 outside the cutout."""
        ny, nx = self.shape
        columns, rows = np.floor(np.add(convert_direction_to_pixel(self.wcs, directions), 0.5))
        if self.period == nx:
            columns %= self.period
        is_inside = (rows >= 0) & (rows < ny) & (columns >= 0) & (columns < nx)
        return np.where(is_inside, rows * nx + columns, -1).astype(int)

    def compute_relative_areas(self, positions: np.ndarray, projection: ZeaProjection) -> np.ndarray:
        """Return the area of each pixel in units of the pixel area of ``projection``.

        The projection is equal-area, so this is the Jacobian determinant of the projected ``positions``.
        """
        rows, columns = positions.T.reshape(2, *self.shape)
        determinant = np.gradient(rows, axis=0) * np.gradient(columns, axis=1)
        determinant -= np.gradient(rows, axis=1) * np.gradient(columns, axis=0)
        return np.abs(determinant).ravel()

    def compute_resolution_arcmin(self, projection: ZeaProjection) -> float:
        """Return the longest pixel side within the grid of ``projection``."""
        indices = self.locate_directions(projection.build_mesh(17, 0))
        rows, columns = np.divmod(indices[indices >= 0], self.shape[1])
        sides = np.linalg.norm(compute_pixel_jacobian(self.wcs, columns, rows), axis=-2)
        return float(sides[np.isfinite(sides)].max(initial=0))


def select_image_cutout(
    path: Path | str, wcs: "WCS", image_shape: tuple[int, int], patch: Patch | None
) -> ImageCutout:
    """Return the pixels of ``patch``, or the input pixels for resampling it, or the full image for None."""
    ny, nx = image_shape
    if patch is None:
        if max(image_shape) > MAX_SIDE_PIXELS:
            raise MissingOptionError(
                f"{path}: has {ny} x {nx} pixels, and the limit is {MAX_SIDE_PIXELS} per side; "
                "select a region by setting a patch with centre_deg and size_deg",
                option_names=["patch"],
            )
        return ImageCutout(wcs, image_shape)

    frame = get_wcs_frame(path, wcs)
    longitude, latitude = convert_to_angles_deg(patch.compute_axes(frame)[2])
    wcs, period = _shift_reference_longitude(wcs, nx, float(longitude))
    centre_column, centre_row = np.array(wcs.world_to_pixel_values(longitude, latitude))
    is_row_inside = abs(centre_row - (ny - 1) / 2) <= ny / 2 + 1e-6
    is_column_inside = abs(centre_column - (nx - 1) / 2) <= nx / 2 + 1e-6
    if not (is_row_inside and is_column_inside):
        image_longitude, image_latitude = convert_pixel_to_world(wcs, (nx - 1) / 2, (ny - 1) / 2)
        raise InputError(
            f"{path}: centre_deg {patch.centre_deg} ({patch.frame}) is outside the image, whose centre is "
            f"at ({image_longitude:.2f}, {image_latitude:.2f}) ({frame})"
        )

    if patch.pixel_arcmin is None:
        corner, shape = _compute_patch_rectangle(path, wcs, centre_row, centre_column, patch)
    else:
        projection = ZeaProjection(patch, frame, "float32")
        corner, shape = _compute_bounding_rectangle(wcs, image_shape, projection, centre_column, period)
        require_input_size(path, shape[0] * shape[1])
    wcs.wcs.crpix -= corner[::-1]
    wcs.pixel_shape = shape[::-1]
    wcs.wcs.set()
    return ImageCutout(wcs, shape, corner, period)


def _shift_reference_longitude(wcs: "WCS", column_count: int, longitude: float) -> tuple["WCS", int | None]:
    """Return a copy of ``wcs``, and the column period if the image covers all longitudes.

    In a cylindrical projection, the copy has CRVAL1 at ``longitude``, so its branch cut is 180 degrees away.
    """
    wcs = wcs.deepcopy()
    exact_period = get_column_period(wcs)
    if exact_period is None:
        return wcs, None
    step = wcs.pixel_scale_matrix[0, 0]
    central_column = (column_count + 1) / 2
    offset = longitude - wcs.wcs.crval[0] - (central_column - wcs.wcs.crpix[0]) * step
    wcs.wcs.crpix[0] = central_column + ((offset + 180) % 360 - 180) / step
    wcs.wcs.crval[0] = longitude % 360
    wcs.wcs.set()
    period = round(exact_period)
    is_periodic = period <= column_count and abs(period - exact_period) < 0.01
    return wcs, period if is_periodic else None


def _compute_patch_rectangle(
    path: Path | str, wcs: "WCS", centre_row: float, centre_column: float, patch: Patch
) -> _Rectangle:
    """Return the rectangle of stored pixels that has the angular size of ``patch``."""
    sides_arcmin = np.hypot(*compute_pixel_jacobian(wcs, centre_column, centre_row))[::-1]
    ny, nx = patch.compute_shape(sides_arcmin) if (sides_arcmin > 1e-6).all() else (0, 0)
    if min(ny, nx) < 2 or max(ny, nx) > MAX_SIDE_PIXELS:
        raise InputError(
            f"{path}: the patch must have 2 to {MAX_SIDE_PIXELS} pixels per side; got {ny} x {nx}. "
            "Change size_deg, or resample with pixel_arcmin"
        )
    first_row = math.floor(centre_row - (ny - 1) / 2 + ROUNDING_OFFSET)
    first_column = math.floor(centre_column - (nx - 1) / 2 + ROUNDING_OFFSET)
    return (first_row, first_column), (ny, nx)


def _compute_bounding_rectangle(
    wcs: "WCS",
    image_shape: tuple[int, int],
    projection: ZeaProjection,
    centre_column: float,
    period: int | None,
) -> _Rectangle:
    """Return the rectangle of stored pixels that contains the grid of ``projection`` and its margin."""
    positions = np.array(convert_direction_to_pixel(wcs, projection.build_mesh(129, projection.margin)))[::-1]
    lower = np.nanmin(positions, axis=1)
    upper = np.nanmax(positions, axis=1)
    padding = (upper - lower) / 64 + 2  # for extrema between the mesh points, such as a pole
    min_index = np.zeros(2)
    max_index = np.array(image_shape, float)
    if period:
        min_index[1] = math.ceil(centre_column - period / 2)
        max_index[1] = min_index[1] + period
    start = np.clip(np.floor(lower - padding), min_index, max_index).astype(int)
    stop = np.clip(upper + padding + 1, min_index, max_index).astype(int)
    return (int(start[0]), int(start[1])), (int(stop[0] - start[0]), int(stop[1] - start[1]))
