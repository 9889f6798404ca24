"""Images of operators that are diagonal in pixel space or in Fourier space."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from fieldlens.fields import Field
from fieldlens.plotting.figures import LIGHT_GREY, create_figure
from fieldlens.plotting.maps import SATURATION_PERCENTILE, find_pixel_bounds
from fieldlens.plotting.sky_axes import compute_extent_degrees, set_sky_axes
from fieldlens.plotting.symbols import escape_mathtext
from fieldlens.theory import Response

_COLUMN_COUNT = 3


def plot_diagonals(diagonals: Mapping[str, Field | np.ndarray], mask: Field) -> Figure:
    """Plot one titled panel for each diagonal: a scalar map, cropped to ``mask``, or an array of modes."""
    grid = mask.grid
    row_count = math.ceil(len(diagonals) / _COLUMN_COUNT)
    figure = create_figure(13.5, 3.6 * row_count)
    figure.set_layout_engine("compressed")  # keeps each colour bar as tall as its map
    cmap = colormaps["viridis"].with_extremes(bad=LIGHT_GREY)
    for index, (title, diagonal) in enumerate(diagonals.items()):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, index + 1, title=escape_mathtext(title))
        if isinstance(diagonal, Field):
            values = diagonal.array
            extent = compute_extent_degrees(grid)
            set_sky_axes(axes, grid, find_pixel_bounds(grid, mask))
        else:
            values = np.fft.fftshift(Response(diagonal, grid).values[0])
            extent = (-np.pi / grid.dx, np.pi / grid.dx, -np.pi / grid.dy, np.pi / grid.dy)
            axes.set(xlabel=r"$\ell_x$", ylabel=r"$\ell_y$")
        minimum, maximum = np.nanpercentile(values, (0, SATURATION_PERCENTILE))
        if maximum - minimum <= 1e-3 * abs(maximum):  # a constant would show only its rounding errors
            minimum = 0
        image = axes.imshow(values, cmap, vmin=minimum, vmax=maximum, origin="lower", extent=extent)
        figure.colorbar(image, pad=0.03)
    return figure
