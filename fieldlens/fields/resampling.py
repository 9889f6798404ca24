"""Fourier resampling: the same patch of sky on a different number of pixels."""

from fieldlens.backends import Array
from fieldlens.fields.field import Field
from fieldlens.fields.grid import Grid


def resample_grid(grid: Grid, shape: tuple[int, int]) -> Grid:
    """Return a grid of ``shape`` that covers the same patch as ``grid``. It has no WCS."""
    pixel_arcmin = tuple(
        side * old_length / new_length
        for side, old_length, new_length in zip(grid.pixel_arcmin, grid.shape, shape, strict=True)
    )
    return grid.replace(shape=shape, pixel_arcmin=pixel_arcmin, wcs=None)


def find_common_orders(*shapes: tuple[int, int]) -> tuple[int, int]:
    """Return the highest Fourier index along y and x that is below the Nyquist index of all ``shapes``."""
    order_y, order_x = ((min(lengths) - 1) // 2 for lengths in zip(*shapes, strict=True))
    return order_y, order_x


def copy_modes(source: Array, target: Array, orders: tuple[int, int]) -> Array:
    """Copy the modes with indices up to ``orders`` between Fourier planes of any sizes. Return ``target``."""
    order_y, order_x = orders
    columns = slice(order_x + 1)
    target[..., : order_y + 1, columns] = source[..., : order_y + 1, columns]
    if order_y:
        target[..., -order_y:, columns] = source[..., -order_y:, columns]
    return target


def resample_field(field: Field, grid: Grid, scale: float | None = None) -> Field:
    """Resample ``field`` to another grid of the same patch, keeping only the modes that both grids resolve.

    The Fourier coefficients are multiplied by ``scale``. The default preserves the pixel values.
    """
    if grid == field.grid:
        return field
    field = field.to_fourier()
    modes = grid.device.xp.zeros((*field.array.shape[:-2], *grid.fourier_shape), grid.complex_dtype)
    copy_modes(field.array, modes, find_common_orders(grid.shape, field.grid.shape))
    modes *= scale or grid.size / field.grid.size
    return field.wrap(modes, grid)
