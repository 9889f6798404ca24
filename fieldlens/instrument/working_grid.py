"""The working grid: a periodic grid with fast FFTs that contains a masked map and a gap around it."""

import math
from dataclasses import dataclass

import numpy as np

from fieldlens.backends import find_fast_fft_length
from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, Grid, Map
from fieldlens.fields.grid import compute_overlap

# The model's fields are periodic and the sky is not, so this gap separates opposite edges of the data,
# and exceeds the correlation length of the polarization.
GAP_ARCMIN = 90.0


@dataclass(frozen=True)
class Frame:
    """A working grid, and its position in the original grid of the maps. ``Frame.around`` creates one.

    Attributes:
        original: The grid of the maps.
        grid: The working grid, which has the same pixel size.
        corner: The index ``(y, x)`` in ``original`` of the first pixel of ``grid``. It may be negative.
    """

    original: Grid
    grid: Grid
    corner: tuple[int, int]

    @classmethod
    def around(cls, mask: Map) -> "Frame":
        """Find the smallest grid with fast FFTs that contains the unmasked pixels and a gap of 90 arcmin.

        Args:
            mask: The pixel mask. Its grid is cropped, padded or both, and its WCS is shifted to match.

        Returns:
            The frame from the mask's grid to that working grid.

        Raises:
            InputError: If the mask has no positive pixel.
        """
        original = mask.grid
        is_unmasked = original.device.to_host(mask.array) > 0
        if not is_unmasked.any():
            raise InputError(
                f"the mask cannot be zero everywhere; none of its {original.size} pixels is positive"
            )
        ny, corner_y = _choose_axis_range(is_unmasked.any(axis=1), original.pixel_arcmin[0])
        nx, corner_x = _choose_axis_range(is_unmasked.any(axis=0), original.pixel_arcmin[1])
        wcs = original.wcs
        if wcs is not None:
            wcs = wcs.deepcopy()
            wcs.wcs.crpix -= [corner_x, corner_y]
            wcs.pixel_shape = [nx, ny]
        return cls(original, original.replace(shape=(ny, nx), wcs=wcs), (corner_y, corner_x))

    def enter(self, field: Field) -> Field:
        """Copy a field from ``original`` to the working grid, in pixel space. Added pixels are 0.

        Args:
            field: A field on ``original``, with any batch shape.

        Returns:
            The field on ``grid``, with the same units and batch shape.
        """
        return _copy_to_grid(field, self.grid, self.corner)

    def leave(self, field: Field) -> Field:
        """Copy a field from the working grid to ``original``, in pixel space. Cropped pixels are 0.

        Args:
            field: A field on ``grid``, with any batch shape.

        Returns:
            The field on ``original``, with the same units and batch shape.
        """
        return _copy_to_grid(field, self.original, (-self.corner[0], -self.corner[1]))


def build_padded_frame(grid: Grid) -> Frame:
    """Return the frame that contains every pixel of ``grid`` and a gap."""
    return Frame.around(Map(np.ones(grid.shape), grid))


def _choose_axis_range(is_unmasked: np.ndarray, pixel_arcmin: float) -> tuple[int, int]:
    """Return the length and the start index of a range centred on the unmasked indices of one axis."""
    indices = np.flatnonzero(is_unmasked)
    extent = int(indices[-1] - indices[0]) + 1
    length = find_fast_fft_length(extent + math.ceil(GAP_ARCMIN / abs(pixel_arcmin) - 1e-6))
    return length, int(indices[0]) - (length - extent) // 2


def _copy_to_grid(field: Field, grid: Grid, corner: tuple[int, int]) -> Field:
    field = field.to(Basis.STOKES_MAP)
    target, source = compute_overlap(corner, grid.shape, field.grid.shape)
    array = grid.device.xp.zeros((*field.array.shape[:-2], *grid.shape), grid.dtype)
    array[..., *target] = field.array[..., *source]
    return field.wrap(array, grid)
