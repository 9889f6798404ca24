"""The mapping from the loaded pixels of a file to the grid of the resulting field."""

import numpy as np

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.io.fits.read_options import ReadOptions
from fieldlens.io.fits.stokes_plane import StokesPlane
from fieldlens.projection.coordinates import get_wcs_frame
from fieldlens.projection.healpix_cutout import HealpixCutout
from fieldlens.projection.image_cutout import ImageCutout
from fieldlens.projection.reprojection import Reprojector
from fieldlens.projection.wcs import RESAMPLING_HINT, build_grid, compute_rotation_deg
from fieldlens.projection.zea_projection import ZeaProjection

MAX_ROTATION_DEG = 0.01


class GridMapping:
    """Resamples planes if the patch has ``pixel_arcmin``. It is reusable for the maps of a stack.

    Attributes:
        grid: The grid of the results: the patch's ZEA grid, or the stored pixels.
    """

    def __init__(
        self, planes: list[StokesPlane], options: ReadOptions, *, is_polarized: bool = False
    ) -> None:
        path = planes[0].path
        cutout = planes[0].cutout
        patch = options.patch
        self._path = path
        self._has_patch = patch is not None
        self._reprojector = None
        if patch is not None and patch.pixel_arcmin is not None:
            if is_polarized and len(planes) == 1:
                raise InputError(
                    f"{path}: resampling rotates Q into U, so it requires both; got only {planes[0].stokes}"
                )
            frame = cutout.frame if isinstance(cutout, HealpixCutout) else get_wcs_frame(path, cutout.wcs)
            self._reprojector = Reprojector(path, cutout, ZeaProjection(patch, frame, options.dtype))
            self.grid = self._reprojector.grid
        else:
            assert isinstance(cutout, ImageCutout)
            self.grid = build_grid(path, cutout.wcs, cutout.shape, options.dtype)
            rotation_deg = compute_rotation_deg(cutout.wcs)
            if is_polarized and rotation_deg > MAX_ROTATION_DEG:
                raise MissingOptionError(
                    f"{path}: the WCS rotates the pixel grid by {rotation_deg:.3g} degrees, which mixes "
                    f"E and B; {RESAMPLING_HINT}",
                    option_names=["patch"],
                )

    def convert_maps(self, values: np.ndarray) -> np.ndarray:
        """Return the result of ``UnitConversion.convert_planes`` on ``grid``. Missing pixels are NaN."""
        if self._reprojector is not None:
            values = self._reprojector.resample_maps(values)
        if self._has_patch and np.isnan(values).all():
            raise InputError(f"{self._path}: has no observed pixel in the patch; check centre_deg")
        return values

    def convert_weights(self, planes: list[StokesPlane]) -> np.ndarray:
        """Return masks or weights on ``grid``. Missing pixels are 0."""
        values = np.nan_to_num(np.stack([plane.values for plane in planes]), copy=False)
        return values if self._reprojector is None else self._reprojector.resample_weights(values)
