"""The effects of a map projection: the polarization rotation R_obs, and the distortion of the pixels."""

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Grid, Map
from fieldlens.operators import Identity, Operator, Rotation
from fieldlens.projection.wcs import compute_flattening_angle, compute_pixel_jacobian

# A 3% error of scale shifts the acoustic peaks of the model against those of the data by a tenth of their
# spacing at l = 1000. The limit applies to the root mean square over the mask.
MAX_RMS_DISTORTION = 0.03


def compute_observation_angle(grid: Grid) -> Map:
    """Return the angle -chi / 2, in degrees, that rotates Q and U from the array's axes to local north."""
    return Map(-np.rad2deg(compute_flattening_angle(grid.wcs, grid.shape)) / 2, grid)


def observation_rotation(grid: Grid) -> Operator:
    """Build the rotation R_obs of Q and U from the array's axes to local north.

    Args:
        grid: The grid whose WCS defines local north.

    Returns:
        An orthogonal operator on spin-2 fields. For a grid without a WCS it is the identity, so Q and U are
        assumed to refer to the array's axes.
    """
    if grid.wcs is None:
        return Identity()
    return Rotation(degrees=compute_observation_angle(grid)).named("R_obs")


def require_flat_projection(mask: Map) -> None:
    """Reject a mask whose unmasked pixels differ too much in size or shape for the flat-sky approximation."""
    grid = mask.grid
    if grid.wcs is None:
        return
    y, x = np.indices(grid.shape)
    east, north = np.moveaxis(compute_pixel_jacobian(grid.wcs, x, y), -2, 0)
    x_step, y_step = np.moveaxis(north + 1j * east, -1, 0)
    y_stretch = abs(y_step / grid.pixel_arcmin[0]) - 1
    x_stretch = abs(x_step / grid.pixel_arcmin[1]) - 1
    shear = np.cos(np.angle(x_step / y_step))
    squared_distortion = np.nan_to_num((y_stretch**2 + x_stretch**2 + shear**2 / 2) / 2, nan=1.0)
    rms_distortion = np.sqrt(np.average(squared_distortion, weights=grid.device.to_host(mask.array) ** 2))
    if rms_distortion > MAX_RMS_DISTORTION:
        raise InputError(
            f"the projection distorts the unmasked pixels by {rms_distortion:.1%} in root mean square, "
            f"and the flat-sky limit is {MAX_RMS_DISTORTION:.0%}: "
            "reproject the maps to ZEA with a patch that has pixel_arcmin, or use a smaller patch"
        )
