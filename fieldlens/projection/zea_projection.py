"""The zenithal equal-area (ZEA) projection onto which a patch is resampled."""

from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fieldlens.errors import InputError
from fieldlens.fields import Grid
from fieldlens.fields.grid import ARCMIN
from fieldlens.projection.coordinates import compute_frame_rotation
from fieldlens.projection.patch import Patch
from fieldlens.projection.wcs import patch_wcs

MAX_INPUT_PIXEL_COUNT = 2**27
_MAX_MARGIN_PIXELS = 24
_MAX_MARGIN_ARCMIN = 600


class ZeaProjection:
    """The output grid of a resampled patch, and the mapping between its pixels and directions.

    Directions are unit vectors in ``frame``, the coordinate frame of the input map.

    Attributes:
        grid: The output grid, with its WCS.
        margin: The width in pixels of the border around the grid in which the input is apodized.
        axes: The east, north and radial unit vectors at the centre, as rows.
        pole: The direction of the north pole of the patch's frame.
    """

    def __init__(self, patch: Patch, frame: str, dtype: DTypeLike) -> None:
        pixel_arcmin = patch.pixel_arcmin
        assert pixel_arcmin is not None
        grid = Grid(patch.compute_shape(pixel_arcmin), (pixel_arcmin, -pixel_arcmin), dtype)
        self.grid = grid.replace(wcs=patch_wcs(grid, patch.centre_deg, patch.frame))
        self.margin = min(_MAX_MARGIN_PIXELS, round(_MAX_MARGIN_ARCMIN / pixel_arcmin))
        self.axes = patch.compute_axes(frame)
        self.pole = compute_frame_rotation(patch.frame, frame)[2]
        self._centre_pixel = (np.array(grid.shape) - 1) / 2
        self._pixel_side = pixel_arcmin * ARCMIN

    def project_directions(self, directions: np.ndarray) -> np.ndarray:
        """Return the fractional row and column, of shape ``(n, 2)``, of directions of shape ``(n, 3)``."""
        east, north, radial = self.axes @ directions.T
        scale = np.sqrt(2 / np.maximum(1 + radial, 1e-9)) / self._pixel_side
        return self._centre_pixel + np.column_stack([north * scale, -east * scale])

    def compute_directions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the directions of fractional rows and columns, of shape ``(..., 3)``."""
        north = (rows - self._centre_pixel[0]) * self._pixel_side
        east = (self._centre_pixel[1] - columns) * self._pixel_side
        radial = 1 - (north**2 + east**2) / 2
        scale = np.sqrt((1 + radial) / 2)
        return np.stack([east * scale, north * scale, radial], axis=-1) @ self.axes

    def build_mesh(self, points_per_side: int, margin: int) -> np.ndarray:
        """Return the directions of a regular mesh over the grid and ``margin`` pixels around it."""
        rows, columns = (np.linspace(-margin, side - 1 + margin, points_per_side) for side in self.grid.shape)
        return self.compute_directions(*np.meshgrid(rows, columns)).reshape(-1, 3)

    def compute_transport_phase(self, directions: np.ndarray, pole: np.ndarray) -> np.ndarray:
        """Return the factor that rotates COSMO Q + iU from local north to the transported basis.

        Local north points to ``pole``. The transported basis is the north vector at the centre,
        parallel-transported along a great circle to each direction.
        """
        _, north, centre = self.axes
        coefficient = (directions @ north) / np.maximum(1 + directions @ centre, 1e-9)
        transported_north = north - coefficient[:, None] * (directions + centre)
        east_component = (transported_north * np.cross(pole, directions)).sum(axis=1)
        north_component = transported_north @ pole
        return np.exp(2j * np.arctan2(east_component, north_component))


def require_input_size(path: Path | str, pixel_count: float) -> None:
    """Raise ``InputError`` if a patch covers too many stored pixels to resample."""
    if pixel_count > MAX_INPUT_PIXEL_COUNT:
        raise InputError(
            f"{path}: the patch covers {pixel_count:.3g} stored pixels, and the limit for resampling is "
            f"{MAX_INPUT_PIXEL_COUNT:.3g}; reduce size_deg"
        )
