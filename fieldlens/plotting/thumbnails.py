"""The HTML representation of a field in a notebook: its description, and a thumbnail of each component."""

import base64
import io
import math
from html import escape

import numpy as np
from matplotlib import colormaps
from PIL import Image

from fieldlens.fields import Field
from fieldlens.plotting.maps import compute_colour_limit, get_component_label, mask_pixels

# Both along the longer side.
_MAX_IMAGE_PIXELS = 96
_DISPLAY_PIXELS = 144
_COLOUR_COUNT = 63  # odd, so that zero has the middle colour
_TRANSPARENT_INDEX = _COLOUR_COUNT


def _encode_png(pixels: np.ma.MaskedArray, limit: float) -> str:
    """Return a base64-encoded PNG with the first row at the bottom, and masked pixels transparent."""
    colour_indices = np.round((np.clip(pixels / limit, -1, 1) + 1) / 2 * (_COLOUR_COUNT - 1))
    image = Image.fromarray(np.ma.filled(colour_indices, _TRANSPARENT_INDEX).astype(np.uint8)[::-1])
    colours = colormaps["RdBu_r"](np.linspace(0, 1, _COLOUR_COUNT), bytes=True)[:, :3]
    image.putpalette(colours.tobytes() + bytes(3))
    buffer = io.BytesIO()
    image.save(buffer, "png", optimize=True, transparency=_TRANSPARENT_INDEX)
    return base64.b64encode(buffer.getvalue()).decode()


def _render_component(scalar: Field, label: str) -> str:
    grid = scalar.grid
    stride = math.ceil(max(grid.shape) / _MAX_IMAGE_PIXELS)
    pixels = mask_pixels(scalar)[::stride, ::stride]
    limit = compute_colour_limit(pixels)
    range_text = f"±{limit:.3g}" if pixels.filled(0).any() else "0"
    sides_arcmin = np.abs(np.multiply(grid.shape, grid.pixel_arcmin))
    height, width = np.ceil(_DISPLAY_PIXELS * sides_arcmin / sides_arcmin.max())
    return (
        '<div style="display: inline-block; margin-right: 1em; text-align: center">'
        f'<img alt="{label or "map"}" width="{width:.0f}" height="{height:.0f}" '
        f'style="height: {height:.0f}px" src="data:image/png;base64,{_encode_png(pixels, limit)}">'
        f"<br>{label} {range_text}</div>"
    )


def render_thumbnails(field: Field) -> str:
    """Render a field, or the first element of a batch, as HTML."""
    description = f"<code>{escape(repr(field)[1:-1])}</code>"
    if 0 in field.batch_shape:
        return description
    if field.batch_shape:
        description += " (first batch element)"
        field = field[(0,) * len(field.batch_shape)]
    field = field.remembering()
    images = [_render_component(field[name], get_component_label(field, name)) for name in field.components]
    return f"<div>{description}<br>{''.join(images)}</div>"
