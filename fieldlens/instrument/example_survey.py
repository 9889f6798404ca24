"""An example survey that resembles SPTpol's, for demonstrations and tests."""

import math

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Grid, Map
from fieldlens.instrument.masks import apodize_mask
from fieldlens.instrument.noise.covariance import Noise
from fieldlens.instrument.survey import Survey
from fieldlens.io import patch_wcs
from fieldlens.theory import Beam, Response, fiducial_spectra, gaussian_beam

DEFAULT_PIXEL_ARCMIN = 3.0
DEFAULT_NOISE_UK_ARCMIN = 5.8

_BEAM_FWHM_ARCMIN = 1.2
_ELL_KNEE = 200.0
_SCAN_FILTER_LX = 150
_BORDER_ARCMIN = 45.0
_BORDER_APODIZATION_ARCMIN = 18.0
_DEG2_PER_SOURCE = 8.0


def choose_multipole_range(nyquist: float) -> tuple[int, int]:
    """Return the default ``ell_min`` and ``ell_max`` for pixels whose Nyquist multipole is ``nyquist``."""
    ell_max = math.floor(min(3000, 0.85 * nyquist))
    return min(300, ell_max // 2), ell_max


def build_example_grid(shape: tuple[int, int], pixel: float) -> Grid:
    """Build a grid of ``shape`` square pixels with sides of ``pixel`` arcmin, without sky coordinates."""
    if not pixel > 0:
        raise InputError(f"pixel must be positive; got {pixel}")
    return Grid(shape, (pixel, -pixel))


def _build_mask(grid: Grid) -> Map:
    """Build an apodized rectangle with holes at random point sources."""
    pixel_arcmin = abs(grid.pixel_arcmin[0])
    border_width = math.ceil(_BORDER_ARCMIN / pixel_arcmin)
    y, x = np.ogrid[: grid.shape[0], : grid.shape[1]]
    is_inside = (np.minimum(y, y.max() - y) >= border_width) & (np.minimum(x, x.max() - x) >= border_width)
    if not is_inside.any():
        raise InputError(
            f"shape must exceed the {2 * border_width} pixels of the masked border; got {grid.shape}"
        )
    source_count = round(grid.size * (pixel_arcmin / 60) ** 2 / _DEG2_PER_SOURCE)
    source_rows, source_columns = np.random.default_rng(0).integers(grid.shape, size=(source_count, 2)).T
    is_source_free = np.ones(grid.shape, bool)
    is_source_free[source_rows, source_columns] = False
    is_outside_holes = apodize_mask(is_source_free, grid, 12.0) > 0.5
    border_mask = apodize_mask(is_inside, grid, _BORDER_APODIZATION_ARCMIN)
    return Map(border_mask * apodize_mask(is_outside_holes, grid, 9.0), grid)


def _add_error_modes(beam: Beam, grid: Grid) -> Beam:
    ell = np.arange(math.ceil(grid.ell.max()) + 2)
    scaled_ell = ell / 3000
    mode_shapes = [scaled_ell, np.sin(2 * scaled_ell) ** 2, np.sin(5 * scaled_ell) / 2]
    return Beam(ell, beam(ell), 0.005 * beam(ell) * mode_shapes)


def _build_inhomogeneous_noise(noise_level: float, grid: Grid) -> Noise:
    y, x = np.indices(grid.shape)
    depth = noise_level * (0.95 + 0.5 * (x / x.max() - 0.5) ** 2 + 0.2 * (y / y.max() - 0.5) ** 2)
    return Noise.with_knee(Map(depth, grid), _ELL_KNEE)


def _build_scan_filter(grid: Grid) -> Response:
    high_pass = 1 - 1 / (1 + (grid.lx / _SCAN_FILTER_LX) ** 4)
    return Response(np.broadcast_to(high_pass, grid.fourier_shape), grid)


def build_example_survey(
    shape: tuple[int, int],
    pixel: float = DEFAULT_PIXEL_ARCMIN,
    noise: float = DEFAULT_NOISE_UK_ARCMIN,
    systematics: bool = False,
    temperature: bool = False,
) -> Survey:
    """Build a polarization survey with an apodized border and point-source holes.

    Args:
        shape: The number of pixels, as ``(ny, nx)``.
        pixel: The side of a pixel, in arcmin.
        noise: The white noise level of each of Q and U, in uK arcmin.
        systematics: Whether to add inhomogeneous 1/f noise, a scan filter and three beam error modes.
        temperature: Whether to add the temperature channel ``d_T``, with half the noise power.

    Raises:
        InputError: If ``pixel`` or ``noise`` is not positive, or the masked border covers the whole patch.
    """
    if not 0 < noise < math.inf:
        raise InputError(f"noise must be positive and finite; got {noise}")
    grid = build_example_grid(shape, pixel)
    grid = grid.replace(wcs=patch_wcs(grid, centre_deg=(30.0, -50.0)))
    mask = _build_mask(grid)
    beam = gaussian_beam(_BEAM_FWHM_ARCMIN)
    noise_model: float | Noise = noise
    transfer = None
    if systematics:
        beam = _add_error_modes(beam, grid)
        noise_model = _build_inhomogeneous_noise(noise, grid)
        transfer = _build_scan_filter(grid)
    ell_min, ell_max = choose_multipole_range(grid.nyquist)
    survey = Survey(mask, beam, noise_model, ell_min, ell_max, fiducial_spectra(), transfer)
    if temperature:
        return survey.adding("d_T", sees="T", noise=round(noise / 2**0.5, 3))
    return survey
