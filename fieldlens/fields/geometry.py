"""The interface through which optimizers, MUSE, mass matrices and reports read the geometry of fields.

``Grid`` implements it for the flat sky. Arrays of one value per mode have the shape of one component of a
field in ``harmonic_basis``, written ``mode_shape`` below.
"""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.backends import Backend
from fieldlens.fields.basis import Basis
from fieldlens.fields.binning import AnnularBins


class Geometry(Protocol):
    """The harmonic modes of a domain: their multipoles, weights and bins."""

    @property
    def device(self) -> Backend:
        """The backend that stores the arrays."""

    @property
    def size(self) -> int:
        """The number of real degrees of freedom in one component of a field."""

    @property
    def harmonic_basis(self) -> Basis:
        """The basis in which isotropic covariances are diagonal."""

    @property
    def ell(self) -> np.ndarray:
        """The wavenumber of each mode, about ``multipole + 1/2``, of shape ``mode_shape``."""

    @property
    def multipole(self) -> np.ndarray:
        """The multipole at which spectra and beams are evaluated for each mode, of shape ``mode_shape``."""

    @property
    def ell_max(self) -> float:
        """The largest multipole of any mode."""

    @property
    def mode_weights(self) -> np.ndarray:
        """The number of real degrees of freedom that each stored mode represents, of shape ``mode_shape``."""

    @property
    def spectrum_normalization(self) -> float:
        """The ratio of a raw C_l to the eigenvalue of its covariance operator."""

    def build_multipole_bins(self, edges: ArrayLike | None = None) -> AnnularBins:
        """Group the modes by multipole: between ``edges``, or by default into bins that cover every mode."""

    def find_independent_modes(self) -> np.ndarray:
        """Return the flat indices of the modes whose real and imaginary parts are all independent."""

    def describe(self) -> str:
        """Return the resolution and extent in one phrase, for reports."""
