"""Reads the beam of one channel, and determines its pixel window."""

import math
from typing import TYPE_CHECKING

from fieldlens.errors import InputError
from fieldlens.io import read_beam, read_beam_covariance
from fieldlens.io.fits.healpix_reader import read_healpix_nside
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.theory import Beam, gaussian_beam
from fieldlens.theory.healpix_window import compute_healpix_side_arcmin, compute_healpix_window

if TYPE_CHECKING:
    from fieldlens.pipeline.config.schema import DataTable

_HEALPIX_SIDE_TOLERANCE = 0.1


def find_window_nside(config_file: ConfigFile, table: "DataTable") -> int | None:
    """Return the NSIDE of resampled maps if ``pixel_window`` refers to their original HEALPix pixels."""
    window = table.pixel_window
    if not (window and table.patch and table.patch.pixel_arcmin):
        return None
    nside = read_healpix_nside(config_file.resolve_path(table.maps[0]))
    if window is True and nside is None:
        raise InputError(
            f"{config_file.path}: pixel_window cannot be true for resampled images, which keep the window "
            "of their original pixels: give their side as pixel_window"
        )
    if window is True or nside is None:
        return nside
    is_healpix_side = math.isclose(
        window, compute_healpix_side_arcmin(nside), rel_tol=_HEALPIX_SIDE_TOLERANCE
    )
    return nside if is_healpix_side else None


def read_channel_beam(config_file: ConfigFile, table: "DataTable", window_nside: int | None) -> Beam:
    """Read a beam with its error modes, times any HEALPix pixel window, which is isotropic too."""
    if isinstance(table.beam, str):
        path = config_file.resolve_path(table.beam)
        beam = read_beam(path, table.column, normalize=table.normalize, angle_unit=table.angle_unit)
    else:
        beam = gaussian_beam(table.beam)
    if table.beam_covariance is not None:
        beam = read_beam_covariance(config_file.resolve_path(table.beam_covariance), beam, table.beam_modes)
    elif (table.beam_modes or 0) > len(beam.error_modes):
        raise InputError(
            f"{config_file.path}: beam_modes must be at most the beam's {len(beam.error_modes)} error modes; "
            f"got {table.beam_modes}"
        )
    else:
        beam = beam.with_error_modes(beam.error_modes[: table.beam_modes])
    return beam.multiply_window(compute_healpix_window(window_nside)) if window_nside else beam
