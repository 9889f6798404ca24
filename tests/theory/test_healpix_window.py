import healpy
import numpy as np
import pytest
from scipy.special import eval_legendre

from fieldlens.theory import Beam
from fieldlens.theory.healpix_window import compute_healpix_window


@pytest.mark.parametrize("nside", [64, 2048])
def test_healpix_window_matches_monte_carlo_pairs_on_the_sphere(nside, rng):
    """By the addition theorem, w_l^2 is the mean of P_l(cos d) over pairs of points in one pixel."""
    subdivisions = 256
    pair_count = 100_000
    pixels = rng.integers(12 * nside**2, size=pair_count)
    subpixels = pixels * subdivisions**2 + rng.integers(subdivisions**2, size=(2, pair_count))
    vectors = np.array(healpy.pix2vec(nside * subdivisions, subpixels, nest=True))
    counts, edges = np.histogram(np.linalg.norm(vectors[:, 0] - vectors[:, 1], axis=0), 300)
    cosines = 1 - ((edges[1:] + edges[:-1]) / 2) ** 2 / 2
    ell = nside * np.array([1, 2, 3])
    expected = np.sqrt(np.average(eval_legendre(ell[:, None], cosines), axis=1, weights=counts))
    np.testing.assert_allclose(compute_healpix_window(nside)(ell), expected, rtol=3e-3)


def test_multiply_window_scales_the_beam_and_its_error_modes():
    product = Beam([0, 100.5], [1, 1], [[0.1, 0.1]]).multiply_window(Beam([0, 200], [1, 0]))
    assert (product(50), product.error_modes[0](50), product.ell_max) == pytest.approx((0.75, 0.075, 100.5))
