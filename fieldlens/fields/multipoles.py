"""The flat-sky convention that a wavenumber k represents the multipole l = k - 1/2."""

import numpy as np
from numpy.typing import ArrayLike

_WAVENUMBER_OFFSET = 0.5


def to_multipole(wavenumber: ArrayLike) -> np.ndarray:
    """Convert flat-sky wavenumbers to multipoles. The wavenumber 0 is the monopole."""
    return np.maximum(np.asarray(wavenumber) - _WAVENUMBER_OFFSET, 0)


def to_wavenumber(multipole: ArrayLike) -> np.ndarray:
    """Convert multipoles to flat-sky wavenumbers."""
    return np.asarray(multipole) + _WAVENUMBER_OFFSET
