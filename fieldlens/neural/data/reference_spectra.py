"""The spectra of the simulations of Li et al. 2022: their cosmology, and patchy reionization."""

from functools import cache
from pathlib import Path

import numpy as np

from fieldlens.theory import Spectra
from fieldlens.theory.spectrum import Spectrum, compute_dl_factor

COSMOLOGY = {"H0": 67.9, "ombh2": 0.0222, "omch2": 0.118, "ns": 0.962, "tau": 0.0943, "As": 2.21e-9}
SPECTRA_TABLE_PATH = Path(__file__).with_name("li2022.dat")

# L(L+1) C_L / 2 pi of the optical depth in units of 1e-6, as Guzman & Meyers 2021 simulate it.
_OPTICAL_DEPTH_ELL = (2, *range(70, 2000, 100), 2500, 3000, 4000, 4500, *range(5000, 10001, 1000))
_OPTICAL_DEPTH_DL = (
    0.0002, 1.3, 4.9, 7.2, 8.5, 8.9, 8.6, 8.2, 7.9, 7.4, 6.8, 6.1, 5.7, 5.1, 4.8, 4.3,
    4.0, 3.7, 3.4, 3.0, 2.8, 1.8, 1.2, 0.5, 0.33, 0.22, 0.09, 0.04, 0.017, 0.007, 0.003,
)  # fmt: skip


@cache
def load_published_spectra(lensed: bool = False) -> Spectra:
    """Load EE, BB and PP for ``COSMOLOGY``, with r = 0."""
    ell, unlensed_ee, pp, lensed_ee, lensed_bb = np.loadtxt(SPECTRA_TABLE_PATH).T
    if lensed:
        columns = {"EE": lensed_ee, "BB": lensed_bb, "PP": pp}
    else:
        columns = {"EE": unlensed_ee, "BB": np.zeros_like(ell), "PP": pp}
    return Spectra({name: Spectrum(ell, cl) for name, cl in columns.items()}, lensed, "Li et al. 2022")


def compute_optical_depth_spectrum() -> Spectrum:
    """Interpolate the raw C_L of the fluctuations of the optical depth."""
    from scipy.interpolate import make_interp_spline

    ell = np.arange(2, 9000)
    dl = np.maximum(make_interp_spline(_OPTICAL_DEPTH_ELL, _OPTICAL_DEPTH_DL, k=2)(ell), 0)
    return Spectrum(ell, 1e-6 * dl / compute_dl_factor("TT", ell))
