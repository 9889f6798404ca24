"""Images of fields in pixel space."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import Field, Grid, Map
from fieldlens.plotting.figures import LIGHT_GREY, create_figure, create_pyplot_figure
from fieldlens.plotting.sky_axes import PixelBounds, compute_extent_degrees, set_sky_axes
from fieldlens.plotting.symbols import escape_mathtext

MAX_BATCH_SIZE = 8
# Colour scales saturate above this percentile, so that a few outliers such as point sources do not set them.
SATURATION_PERCENTILE = 99.5
_PANEL_INCHES = 3.2
_SINGLE_PANEL_INCHES = 4.6


def plot_field(
    field: Field,
    components: str | Sequence[str] | None = None,
    *,
    title: str | None = None,
    unit: str = "",
    limit: float | None = None,
    mask: Field | ArrayLike | None = None,
    cmap: str = "RdBu_r",
) -> Figure:
    """Plot a field with one column per component and one row per batch element. The axes are in degrees.

    Args:
        field: A field in any basis, with at most 8 batch elements. It is drawn in pixel space.
        components: The components to draw, such as ``"EB"``. By default those of the field's basis.
        title: The title of the figure, as plain text.
        unit: The label of each colour bar, as plain text.
        limit: The colour scale spans ``-limit`` to ``limit``, in the unit of the field. By default each
            component uses the 99.5th percentile of its nonzero absolute values over the whole batch.
        mask: A map or an array of shape ``(ny, nx)``. Pixels where it is zero are grey, and do not affect
            the default limit.
        cmap: The name of a matplotlib colour map.

    Returns:
        A figure that pyplot manages, so ``pyplot.show()`` displays it.

    Raises:
        InputError: If the field lacks one of ``components``, the batch is empty or too large, ``limit`` is
            not positive, or ``mask`` has another shape than the field's grid.
    """
    names = list(field.components if components is None else components)
    batch_indices = list(np.ndindex(field.batch_shape))
    if not names or "P" in names:
        raise InputError(f"components must be some of T, Q, U, E and B; got {components!r}")
    if not 1 <= len(batch_indices) <= MAX_BATCH_SIZE:
        raise InputError(
            f"field must have 1 to {MAX_BATCH_SIZE} batch elements; got {len(batch_indices)}: "
            "select some, as in field[:4].plot()"
        )
    if limit is not None and not 0 < limit < math.inf:
        raise InputError(f"limit must be a positive number; got {limit!r}")
    field = field.remembering()
    images = [mask_pixels(field[name], mask) for name in names]
    aspect_ratio = find_pixel_bounds(field.grid).compute_aspect_ratio(field.grid)
    figure, panels = _create_panels(create_pyplot_figure, len(batch_indices), len(names), aspect_ratio)
    for axes in panels[-1]:
        axes.set_xlabel("x [deg]")
    for axes in panels[:, 0]:
        axes.set_ylabel("y [deg]")
    for name, pixels, column in zip(names, images, panels.T, strict=True):
        colour_limit = limit or compute_colour_limit(pixels)
        for index, axes in zip(batch_indices, column, strict=True):
            _draw_image(axes, pixels[index], field.grid, (-colour_limit, colour_limit), unit, cmap)
            index_label = str(list(index)) if index else ""
            axes.set_title(f"{get_component_label(field, name)} {index_label}".strip())
    if title:
        figure.suptitle(escape_mathtext(title))
    return figure


def plot_maps(
    maps: Mapping[str, tuple[Field, str]],
    mask: Field | ArrayLike | None = None,
    one_scale: bool = False,
    signed: bool = True,
    columns: int = 3,
    crop_to: Field | ArrayLike | None = None,
) -> Figure:
    """Plot scalar fields in a grid of panels.

    The axes show the sky coordinates of a field's WCS, or else degrees from the centre of its grid.

    Args:
        maps: ``{title: (field, unit)}``, where each field is scalar and has no batch axes. Titles and units
            are plain text.
        mask: A map or an array of shape ``(ny, nx)``. Pixels where it is zero are grey, and do not affect
            the colour scales.
        one_scale: Whether all panels share the largest colour limit. The limit of one map is the 99.5th
            percentile of its nonzero absolute values.
        signed: Whether the colour scales are symmetric about zero. If not, each starts at its map's minimum.
        columns: The maximum number of panels in a row.
        crop_to: A map or an array of shape ``(ny, nx)``, such as the mask. Only the bounding box of its
            nonzero pixels is shown. By default the whole grid is shown.

    Returns:
        A figure that pyplot does not manage.

    Raises:
        InputError: If ``maps`` is empty, an entry is not one scalar field, or ``mask`` or ``crop_to`` has
            another shape than a field's grid.
    """
    if not maps:
        raise InputError("maps must contain at least one map; got none")
    for title, (field, _) in maps.items():
        if not isinstance(field, Field) or field.spin != 0 or field.batch_shape:
            raise InputError(f'maps[{title!r}] must be one scalar field, such as field["E"]; got {field!r}')
    images = {title: mask_pixels(field, mask) for title, (field, _) in maps.items()}
    limits = {title: compute_colour_limit(pixels) for title, pixels in images.items()}
    first_field, _ = next(iter(maps.values()))
    column_count = min(columns, len(maps))
    row_count = math.ceil(len(maps) / column_count)
    aspect_ratio = find_pixel_bounds(first_field.grid, crop_to).compute_aspect_ratio(first_field.grid)
    panel_inches = _SINGLE_PANEL_INCHES if len(maps) == 1 else _PANEL_INCHES
    figure, panels = _create_panels(create_figure, row_count, column_count, aspect_ratio, panel_inches)
    for unused_axes in panels.flat[len(maps) :]:
        unused_axes.set_axis_off()
    cmap = "RdBu_r" if signed else "viridis"
    for index, (title, (field, unit)) in enumerate(maps.items()):
        axes = panels.flat[index]
        maximum = max(limits.values()) if one_scale else limits[title]
        minimum = -maximum if signed else images[title].min()
        _draw_image(axes, images[title], field.grid, (minimum, maximum), unit, cmap)
        axes.set_title(escape_mathtext(title))
        set_sky_axes(axes, field.grid, find_pixel_bounds(field.grid, crop_to))
        if index + column_count < len(maps):
            axes.set_xlabel("")
        if index % column_count:
            axes.set_ylabel("")
    return figure


def _create_panels(
    figure_factory: Callable[[float, float], Figure],
    row_count: int,
    column_count: int,
    aspect_ratio: float,
    panel_inches: float = _PANEL_INCHES,
) -> tuple[Figure, np.ndarray]:
    """Create a figure and a 2-D array of its axes, sized for maps with this ratio of height to width."""
    stretch = math.sqrt(min(max(aspect_ratio, 1 / 3), 3))
    panel_width = panel_inches / stretch + 1.3
    panel_height = panel_inches * stretch + 0.6
    figure = figure_factory(column_count * panel_width, row_count * panel_height + 0.3)
    figure.set_layout_engine("compressed", w_pad=0.1)  # keeps each colour bar as tall as its map
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def get_component_label(field: Field, component: str) -> str:
    """Return the label of a component. A scalar field may be phi or a mask, so it is not labelled T."""
    return "" if field.spin == 0 else component


def _copy_pixels_to_host(scalar: Field) -> np.ndarray:
    return scalar.grid.device.to_host(scalar.to(Map).array)


def _read_weights(weights: Field | ArrayLike, grid: Grid, name: str) -> np.ndarray:
    pixels = _copy_pixels_to_host(weights) if isinstance(weights, Field) else np.asarray(weights)
    if pixels.shape != grid.shape:
        raise InputError(f"{name} must have the map's shape {grid.shape}; got {pixels.shape}")
    return pixels


def find_pixel_bounds(grid: Grid, crop_to: Field | ArrayLike | None = None) -> PixelBounds:
    """Return the bounding box of the nonzero pixels of ``crop_to``, or by default of the whole grid."""
    if crop_to is None:
        return PixelBounds.enclose(np.ones(grid.shape, bool))
    return PixelBounds.enclose(_read_weights(crop_to, grid, "crop_to") != 0)


def mask_pixels(scalar: Field, mask: Field | ArrayLike | None = None) -> np.ma.MaskedArray:
    """Return the pixels of a scalar field on the host, masked where they are not finite or ``mask`` is 0."""
    pixels = _copy_pixels_to_host(scalar)
    is_masked = ~np.isfinite(pixels)
    if mask is not None:
        is_masked |= _read_weights(mask, scalar.grid, "mask") == 0
    return np.ma.masked_array(pixels, is_masked)


def compute_colour_limit(pixels: np.ma.MaskedArray) -> float:
    """Return the absolute value at which the colour scale of an image saturates."""
    magnitudes = np.abs(pixels.compressed())
    # Zeros tend to be unobserved pixels, and a map that is mostly unobserved would get a limit of zero.
    magnitudes = magnitudes[magnitudes > 0]
    return float(np.percentile(magnitudes, SATURATION_PERCENTILE)) if magnitudes.size else 1.0


def _draw_image(
    axes: Axes, pixels: np.ndarray, grid: Grid, limits: tuple[float, float], unit: str, cmap: str
) -> None:
    image = axes.imshow(
        pixels,
        cmap=colormaps[cmap].with_extremes(bad=LIGHT_GREY),
        vmin=limits[0],
        vmax=limits[1],
        origin="lower",
        extent=compute_extent_degrees(grid),
    )
    colour_bar = axes.figure.colorbar(image, ax=axes, label=escape_mathtext(unit), pad=0.03)
    colour_bar.ax.ticklabel_format(scilimits=(-3, 4), useMathText=True)
    colour_bar.ax.yaxis.set_offset_position("left")
