"""The Planck 2018 spectra that are distributed with the package."""

from functools import cache
from pathlib import Path

import numpy as np

from fieldlens.theory.spectrum import SPECTRUM_NAMES, Spectra, Spectrum, compute_dl_factor


def get_table_path(table_name: str) -> Path:
    """Return the path of a table that scripts/make_fiducial_spectra.py writes."""
    return Path(__file__).with_name(f"planck2018_{table_name}.dat")


def _read_spectra_table(table_name: str, source: str) -> Spectra:
    """Read a table whose columns are l and then the D_l of each of ``SPECTRUM_NAMES``."""
    table = np.loadtxt(get_table_path(table_name))
    ell = np.arange(table[0, 0], table[-1, 0] + 1)
    # The file skips multipoles to stay small, but few enough for linear interpolation to restore them.
    columns = [np.interp(ell, table[:, 0], column) for column in table.T[1:]]
    spectra = {
        name: Spectrum(ell, column / compute_dl_factor(name, ell))
        for name, column in zip(SPECTRUM_NAMES, columns, strict=True)
    }
    return Spectra(spectra, lensed=table_name == "lensed", source=source)


@cache
def fiducial_spectra(lensed: bool = False) -> Spectra:
    """Load the spectra of the Planck 2018 best fit, with r = 0.

    Args:
        lensed: Whether the T, E and B spectra include lensing.

    Returns:
        A mapping from TT, TE, EE, BB and PP to a callable raw C_l, for l from 2 to 8000. The CMB spectra are
        in uK^2, and PP is dimensionless.
    """
    return _read_spectra_table("lensed" if lensed else "unlensed", "the Planck 2018 best fit")


@cache
def load_tensor_spectra() -> Spectra:
    """Load the tensor spectra for r = 1, n_t = 0 and a pivot scale of 0.05 / Mpc, up to l = 2000."""
    return _read_spectra_table("tensors", "the tensor modes")
