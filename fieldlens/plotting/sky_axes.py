"""The limits, ticks and labels of a panel that shows a map.

The data coordinates of a panel are degrees from the centre of the grid. Sky coordinates only set its ticks,
since astropy's ``WCSAxes`` draws several times more slowly, and lacks the cases of ``pixel_coordinates``.
"""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from fieldlens.fields import Grid
from fieldlens.projection.pixel_coordinates import convert_pixel_to_world

_EDGE_POINT_COUNT = 200
_MAX_TICK_INTERVALS = 5
_COORDINATE_NAMES = {
    "RA": "RA",
    "DEC": "Dec",
    "GLON": "Galactic longitude",
    "GLAT": "Galactic latitude",
    "ELON": "ecliptic longitude",
    "ELAT": "ecliptic latitude",
}


class PixelBounds(NamedTuple):
    """The edges of a rectangle, in pixel coordinates whose integers are the centres of pixels."""

    left: float
    right: float
    bottom: float
    top: float

    @classmethod
    def enclose(cls, is_selected: np.ndarray) -> "PixelBounds":
        """Return the bounding box of the true pixels, or of all pixels if none is true."""
        if not is_selected.any():
            is_selected = ~is_selected
        columns = np.flatnonzero(is_selected.any(axis=0))
        rows = np.flatnonzero(is_selected.any(axis=1))
        return cls(columns[0] - 0.5, columns[-1] + 0.5, rows[0] - 0.5, rows[-1] + 0.5)

    def compute_aspect_ratio(self, grid: Grid) -> float:
        """Return the angular height divided by the angular width."""
        return abs((self.top - self.bottom) * grid.dy / ((self.right - self.left) * grid.dx))


def compute_extent_degrees(grid: Grid) -> tuple[float, float, float, float]:
    """Return the ``extent`` of ``imshow``. A negative pixel side gives an axis that runs backwards."""
    top, right = (count * side / 120 for count, side in zip(grid.shape, grid.pixel_arcmin, strict=True))
    return -right, right, -top, top


def set_sky_axes(axes: Axes, grid: Grid, bounds: PixelBounds) -> None:
    """Crop a panel to ``bounds``, and label it in the frame of the grid's WCS, or else in degrees."""
    columns = np.linspace(bounds.left, bounds.right, _EDGE_POINT_COUNT)
    rows = np.linspace(bounds.bottom, bounds.top, _EDGE_POINT_COUNT)
    x = (columns - (grid.shape[1] - 1) / 2) * grid.pixel_arcmin[1] / 60
    y = (rows - (grid.shape[0] - 1) / 2) * grid.pixel_arcmin[0] / 60
    axes.set(xlabel="x [deg]", ylabel="y [deg]")
    if grid.wcs is not None:
        names = [axis_type[:4].rstrip("-") for axis_type in grid.wcs.wcs.ctype]
        bottom_edge = convert_pixel_to_world(grid.wcs, columns, np.full_like(columns, bounds.bottom))
        left_edge = convert_pixel_to_world(grid.wcs, np.full_like(rows, bounds.left), rows)
        _set_sky_ticks(axes.xaxis, x, *bottom_edge, names)
        _set_sky_ticks(axes.yaxis, y, *left_edge, names)
    axes.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))


def _set_sky_ticks(
    axis: Axis, positions: np.ndarray, longitudes: np.ndarray, latitudes: np.ndarray, names: list[str]
) -> None:
    """Mark round values of the coordinate that varies most along an edge, which depends on the rotation."""
    is_on_sky = np.isfinite(longitudes) & np.isfinite(latitudes)
    if is_on_sky.sum() < 2:
        return
    positions = positions[is_on_sky]
    longitudes = np.unwrap(longitudes[is_on_sky], period=360)
    latitudes = latitudes[is_on_sky]
    is_longitude = np.ptp(longitudes) * np.cos(np.radians(latitudes)).mean() > np.ptp(latitudes)
    name, angles = (names[0], longitudes) if is_longitude else (names[1], latitudes)
    locator = MaxNLocator(_MAX_TICK_INTERVALS, steps=(1, 2, 3, 5, 10))
    labels_by_position = {}
    for angle in locator.tick_values(angles.min(), angles.max()):
        rounded_angle = round(angle, 6) % 360 if is_longitude else round(angle, 6) + 0.0  # no negative zero
        # Near a pole, an edge can cross a parallel twice.
        for index in np.flatnonzero(np.diff(angles > angle)):
            fraction = (angle - angles[index]) / (angles[index + 1] - angles[index])
            position = positions[index] + fraction * (positions[index + 1] - positions[index])
            labels_by_position[position] = f"{rounded_angle:g}°".replace("-", "\N{MINUS SIGN}")
    axis.set_ticks(list(labels_by_position), list(labels_by_position.values()))
    axis.set_label_text(_COORDINATE_NAMES.get(name, "longitude" if is_longitude else "latitude"))
