"""A band-limited sky that can be evaluated on any WCS, and the FITS layout of spt3g_software."""

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from ducc0.sht import synthesis_general

LMAX = 80
CENTRE = (2.0, -50.0)


def make_alm():
    """Return T, E and B with a white spectrum, so that the smallest scales dominate."""
    size = (LMAX + 1) * (LMAX + 2) // 2
    real, imaginary = np.random.default_rng(5).standard_normal((2, 3, size)) / 30
    imaginary[:, : LMAX + 1] = 0
    alm = real + 1j * imaginary
    alm[:, [0, 1, LMAX + 1]] = 0
    return alm


def compute_sphere_positions(wcs, shape):
    """Return the colatitude and longitude of each pixel in radians, as ducc0 expects."""
    longitude, latitude = np.radians(wcs.pixel_to_world_values(*np.indices(shape)[::-1])).reshape(2, -1)
    return np.column_stack([np.pi / 2 - latitude, longitude % (2 * np.pi)])


def synthesize_tqu(wcs, shape, alm=None):
    """Return T, Q and U at the centre of each pixel, in COSMO and relative to local north."""
    alm = make_alm() if alm is None else alm
    positions = compute_sphere_positions(wcs, shape)
    temperature = synthesis_general(alm=alm[:1], spin=0, lmax=LMAX, loc=positions, epsilon=1e-10)
    polarization = synthesis_general(alm=alm[1:], spin=2, lmax=LMAX, loc=positions, epsilon=1e-10)
    return np.concatenate([temperature, polarization]).reshape(3, *shape)


def compute_max_relative_error(field, alm=None):
    """Return the largest error of any pixel, relative to the standard deviation of the exact maps."""
    expected = synthesize_tqu(field.grid.wcs, field.grid.shape, alm)
    return np.abs(field.array - expected).max() / expected.std()


def make_wcs(projection, shape, step_deg, mirrored=False, **cards):
    """Return a WCS centred on ``CENTRE``. Its reference point is on the equator unless it is zenithal."""
    ra, dec = CENTRE
    # The distance from the equator to the centre in the projection plane.
    y_offsets_deg = {"CAR": dec, "SFL": dec, "CEA": np.degrees(np.sin(np.radians(dec)))}
    header = {
        "CTYPE1": f"RA---{projection}",
        "CTYPE2": f"DEC--{projection}",
        "CRVAL1": ra,
        "CRVAL2": 0.0 if projection in y_offsets_deg else dec,
        "CRPIX1": (shape[1] + 1) / 2,
        "CRPIX2": (shape[0] + 1) / 2 - y_offsets_deg.get(projection, 0) / step_deg,
        "CDELT1": step_deg if mirrored else -step_deg,
        "CDELT2": step_deg,
    }
    return WCS(fits.Header(header | cards))


def make_weight_matrices(shape):
    """Return the TQU weight matrices of detectors at random angles, of shape ``(3, 3, *shape)``."""
    angles = np.random.default_rng(1).uniform(0, 2 * np.pi, (8, *shape))
    pointing = np.array([np.ones_like(angles), np.cos(angles), np.sin(angles)])
    return np.einsum("ia...,ja...->ij...", pointing, pointing)


def make_spt3g_hdus(values, wcs, weights=None, hdu_class=fits.ImageHDU, flattened=False, **cards):
    """Return one HDU per Stokes parameter and per weight. The maps are multiplied by any ``weights``."""
    is_weighted = weights is not None

    def make_hdu(plane, **plane_cards):
        header = wcs.to_header()
        header.update(MAPTYPE="FLAT", POLAR=True, UNITS="Tcmb", WEIGHTED=is_weighted, **cards, **plane_cards)
        return hdu_class(plane, header)

    stored = np.einsum("ij...,j...->i...", weights, values) if is_weighted else values
    hdus = [
        make_hdu(plane, ISWEIGHT=False, POLTYPE=name, FLATPOL=flattened and name != "T")
        for name, plane in zip("TQU", stored, strict=True)
    ]
    if is_weighted:
        for row, column in zip(*np.triu_indices(3), strict=True):
            hdus.append(make_hdu(weights[row, column], ISWEIGHT=True, WTYPE="TQU"[row] + "TQU"[column]))
    return fits.HDUList([fits.PrimaryHDU(), *hdus])
