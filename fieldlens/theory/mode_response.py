"""A function of the 2-D wave vector, such as a transfer function, that can be interpolated onto any grid."""

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import Grid, convert_quantity
from fieldlens.theory.tabulated import Immutable


class Response(Immutable):
    """A real, dimensionless number for each Fourier mode of a grid, shared by Q and U or separate for each.

    Args:
        values: An array in the layout of ``numpy.fft.fft2`` or ``rfft2``, with an optional leading axis of
            length 2 for Q and U. It is symmetrized between opposite wave vectors.
        grid: The grid whose modes ``values`` describes.

    Attributes:
        values: A read-only array of shape ``(1, ny, nx)`` or ``(2, ny, nx)``, in the layout of ``fft2``.
        grid: The same grid, on the CPU.

    Raises:
        InputError: If ``values`` has another shape, or is not finite.
    """

    values: np.ndarray
    grid: Grid

    def __init__(self, values: ArrayLike, grid: Grid) -> None:
        values = convert_quantity(values, "the values of a Response")
        planes = np.array(values, np.float64, ndmin=3)
        if planes.shape[:-2] not in ((1,), (2,)) or planes.shape[-2:] not in (grid.shape, grid.fourier_shape):
            raise InputError(
                f"a Response on this grid is shaped {grid.shape} or {grid.fourier_shape}, with an "
                f"optional leading axis for Q and U; got {np.shape(values)}"
            )
        if nonfinite_count := np.count_nonzero(~np.isfinite(planes)):
            raise InputError(
                f"the values of a Response must be finite; got NaN or infinity in {nonfinite_count} modes"
            )
        ny, nx = grid.shape
        opposite_rows = -np.arange(ny)
        opposite_columns = -np.arange(nx)
        missing_columns = planes[:, opposite_rows][..., nx - np.arange(planes.shape[-1], nx)]
        planes = np.concatenate([planes, missing_columns], axis=-1)
        planes = (planes + planes[:, opposite_rows][..., opposite_columns]) / 2
        if np.array_equal(planes[0], planes[-1]):
            planes = planes[:1]
        planes.flags.writeable = False
        self._set_attributes(values=planes, grid=grid.replace(backend="cpu"))

    def interpolate_to_grid(self, grid: Grid) -> np.ndarray:
        """Evaluate the response on the modes of a grid, by monotonic cubic (PCHIP) interpolation.

        Args:
            grid: Any grid. Modes beyond the response's Nyquist frequency get the nearest tabulated value.

        Returns:
            A NumPy array of shape ``(len(values), *grid.fourier_shape)``.
        """
        if (grid.shape, grid.pixel_arcmin) == (self.grid.shape, self.grid.pixel_arcmin):
            return self.values[..., : grid.fourier_shape[1]]
        values = _interpolate_axis(self.values, -2, self.grid.dy, grid.ly)
        return _interpolate_axis(values, -1, self.grid.dx, grid.lx)

    def __repr__(self) -> str:
        return f"<Response: {self.values.min():.3g} to {self.values.max():.3g}, on {self.grid}>"


def _interpolate_axis(
    values: np.ndarray, axis: int, pixel_side: float, wavenumbers: np.ndarray
) -> np.ndarray:
    """Interpolate one FFT axis, of pixels of ``pixel_side`` radians, to ``wavenumbers``."""
    from scipy.interpolate import PchipInterpolator

    length = values.shape[axis]
    orders = np.arange(-(length // 2), length // 2 + 1)
    interpolator = PchipInterpolator(orders, np.take(values, orders, axis), axis)
    target_orders = wavenumbers.ravel() * pixel_side * length / (2 * np.pi)
    return interpolator(np.clip(target_orders, orders[0], orders[-1]))
