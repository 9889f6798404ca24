"""The pixel window function of HEALPix maps."""

import math
from functools import cache

import numpy as np

from fieldlens.fields import to_wavenumber
from fieldlens.fields.grid import ARCMIN
from fieldlens.theory.beam import Beam

# Pixel shapes converge with NSIDE, so the window at this NSIDE, as a function of l / NSIDE, is universal.
_REFERENCE_NSIDE = 32
_SUBDIVISIONS = 4
_MAX_ELL_PER_NSIDE = 4
_MAX_ELL = 100_000


def compute_healpix_side_arcmin(nside: int) -> float:
    """Return the square root of the pixel area, in arcmin."""
    return math.sqrt(math.pi / 3) / nside / ARCMIN


def compute_healpix_window(nside: int) -> Beam:
    """Return the window w_l, whose square is the mean over pixels and over m of |w_lm|^2, to l = 4 NSIDE."""
    ell = np.arange(min(_MAX_ELL_PER_NSIDE * nside, _MAX_ELL) + 1)
    wavenumbers, window = _tabulate_subpixel_window()
    # The mean over a pixel is the mean over its subpixels' centres, smoothed by the window of a subpixel.
    factors = [
        np.interp(to_wavenumber(ell) / nside / _SUBDIVISIONS**level, wavenumbers, window)
        for level in range(3)
    ]
    return Beam(ell, np.prod(factors, axis=0))


@cache
def _tabulate_subpixel_window() -> tuple[np.ndarray, np.ndarray]:
    """Return k / NSIDE and the root of the mean of J0(k d), for the distances d between subpixel centres."""
    from ducc0.healpix import Healpix_Base
    from scipy.special import j0

    base = Healpix_Base(_REFERENCE_NSIDE * _SUBDIVISIONS, "NEST")
    # One northern, one equatorial and one southern face represent all twelve.
    indices = np.arange(base.npix()).reshape(12, -1, _SUBDIVISIONS**2)[::4]
    vectors = base.pix2vec(np.ascontiguousarray(indices))
    distances = _REFERENCE_NSIDE * np.linalg.norm(
        vectors[..., :, None, :] - vectors[..., None, :, :], axis=-1
    )
    counts, edges = np.histogram(distances, 2000)
    wavenumbers = np.linspace(0, 1.1 * _MAX_ELL_PER_NSIDE, 500)
    power = np.average(j0(np.outer(wavenumbers, (edges[:-1] + edges[1:]) / 2)), axis=1, weights=counts)
    return wavenumbers, np.sqrt(power)
