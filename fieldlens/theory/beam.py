"""Beam window functions B_l and their error modes."""

import copy
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import convert_quantity
from fieldlens.fields.grid import ARCMIN
from fieldlens.theory.tabulated import Immutable, validate_table

MAX_ERROR_MODES = 50
_DEFAULT_VARIANCE_FRACTION = 0.99
_MIN_RELATIVE_ERROR = 1e-6
_MAX_RELATIVE_ERROR = 0.5


class Beam(Immutable):
    """A callable B_l: linear between the rows of a table, constant before the table and zero beyond it.

    Args:
        ell: Increasing, non-negative multipoles.
        values: The dimensionless B_l at each multipole. It is not normalized.
        error_modes: One array of the shape of ``values`` for each mode of the beam's uncertainty.

    Attributes:
        ell_min: The first multipole of the table.
        ell_max: The last multipole of the table. Trailing zeros count, because a beam can fall to zero.
        error_modes: The B_i of B = B_0 + sum beta_i B_i, each as a ``Beam``.

    Raises:
        InputError: If the columns differ in length or are not finite, or ``ell`` is not increasing.
    """

    ell_min: float
    ell_max: float
    error_modes: tuple["Beam", ...]
    _ell: np.ndarray
    _values: np.ndarray

    def __init__(self, ell: ArrayLike, values: ArrayLike, error_modes: Iterable[ArrayLike] = ()) -> None:
        ell, values = validate_table(ell, values, "a beam")
        self._set_attributes(
            _ell=ell,
            _values=values,
            ell_min=float(ell[0]),
            ell_max=float(ell[-1]),
            error_modes=tuple(Beam(ell, mode) for mode in error_modes),
        )

    def __call__(self, ell: ArrayLike) -> np.ndarray:
        """Return B_l at the multipoles ``ell``, in their shape."""
        return np.interp(np.asarray(ell, np.float64), self._ell, self._values, right=0.0)

    def with_covariance(self, ell: ArrayLike, covariance: ArrayLike, modes: int | None = None) -> "Beam":
        """Return a copy whose error modes are the leading eigenvectors of a covariance of B_l.

        Args:
            ell: The increasing multipoles of the rows of ``covariance``.
            covariance: A symmetric matrix of shape ``(len(ell), len(ell))``, in the beam's normalization.
            modes: The number of error modes, at most 50. By default they contain 99% of the variance.

        Raises:
            InputError: If ``covariance`` has another shape, is not symmetric or positive, implies a relative
                error outside (1e-6, 0.5), or needs more than 50 modes.
        """
        matrix = np.asarray(convert_quantity(covariance, "a beam covariance"), np.float64)
        ell, _ = validate_table(ell, ell, "a beam covariance")
        _require_symmetric(matrix, len(ell))
        weights = np.sqrt(np.gradient(ell))  # makes the result independent of the spacing of the rows
        eigenvalues, eigenvectors = np.linalg.eigh(weights[:, None] * matrix * weights)
        variances = eigenvalues[::-1]
        eigenvectors = eigenvectors[:, ::-1]
        if not variances[0] > 0 or variances[-1] < -1e-3 * variances[0]:
            raise InputError(
                "a beam covariance must be positive semidefinite and nonzero; "
                f"got eigenvalues from {variances[-1]:.3g} to {variances[0]:.3g}"
            )
        target_variance = _DEFAULT_VARIANCE_FRACTION * variances.sum()
        mode_count = modes or 1 + int(np.searchsorted(np.cumsum(variances), target_variance))
        if mode_count > MAX_ERROR_MODES:
            raise InputError(
                f"a beam must have at most {MAX_ERROR_MODES} error modes; got {mode_count}: "
                "set a lower number of modes"
            )
        relative_error = np.sqrt(np.diag(matrix).max()) / self(ell).max()
        if not _MIN_RELATIVE_ERROR < relative_error < _MAX_RELATIVE_ERROR:
            raise InputError(
                f"the beam covariance must imply a relative error in ({_MIN_RELATIVE_ERROR:g}, "
                f"{_MAX_RELATIVE_ERROR:g}); got {relative_error:.2g}: scale it to a beam that peaks near 1"
            )
        error_modes = (eigenvectors * np.sqrt(np.maximum(variances, 0))).T[:mode_count] / weights
        signs = np.sign(error_modes[np.arange(len(error_modes)), abs(error_modes).argmax(axis=1)])
        return self.with_error_modes(Beam(ell, mode) for mode in signs[:, None] * error_modes)

    def with_error_modes(self, modes: Iterable["Beam"]) -> "Beam":
        """Return a copy whose ``error_modes`` are ``modes``."""
        beam = copy.copy(self)
        beam._set_attributes(error_modes=tuple(modes))
        return beam

    def multiply_window(self, window: "Beam") -> "Beam":
        """Return the product of the beam, and of each error mode, with the tabulated function ``window``."""
        last_ell = min(self.ell_max, window.ell_max)
        ell = np.append(np.arange(last_ell), last_ell)
        product = Beam(ell, self(ell) * window(ell))
        return product.with_error_modes(mode.multiply_window(window) for mode in self.error_modes)

    def __repr__(self) -> str:
        return f"<Beam: {self.ell_min:g} <= l <= {self.ell_max:g}, {len(self.error_modes)} error modes>"


def _require_symmetric(matrix: np.ndarray, size: int) -> None:
    requirement = f"a beam covariance at {size} multipoles must be a symmetric matrix of shape {size, size}"
    if matrix.shape != (size, size):
        raise InputError(f"{requirement}; got the shape {matrix.shape}")
    if not np.allclose(matrix, matrix.T, rtol=0, atol=1e-4 * abs(matrix).max()):
        raise InputError(f"{requirement}; got an asymmetry of {abs(matrix - matrix.T).max():.3g}")


class _GaussianBeam(Beam):
    """A Gaussian beam, evaluated in closed form at every multipole."""

    fwhm_arcmin: float

    def __init__(self, fwhm_arcmin: float) -> None:
        self._set_attributes(fwhm_arcmin=fwhm_arcmin, ell_min=0.0, ell_max=math.inf, error_modes=())

    def __call__(self, ell: ArrayLike) -> np.ndarray:
        ell = np.maximum(np.asarray(ell, np.float64), 0)
        return np.exp(-ell * (ell + 1) * (self.fwhm_arcmin * ARCMIN) ** 2 / (16 * math.log(2)))

    def __repr__(self) -> str:
        return f"gaussian_beam({self.fwhm_arcmin:g})"


def gaussian_beam(fwhm_arcmin: float) -> Beam:
    """Create the Gaussian beam B_l = exp(-l(l+1) sigma^2 / 2).

    Args:
        fwhm_arcmin: The full width at half maximum, in arcmin or as an angle quantity. 0 gives B_l = 1.

    Returns:
        A callable ``Beam`` that is defined at every multipole and has no error modes.

    Raises:
        InputError: If ``fwhm_arcmin`` is not one finite, non-negative number.
    """
    fwhm = np.asarray(convert_quantity(fwhm_arcmin, "fwhm_arcmin", "arcmin"))
    if fwhm.ndim != 0 or fwhm.dtype.kind not in "iuf" or not 0 <= fwhm < math.inf:
        raise InputError(
            f"a beam's FWHM must be a finite, non-negative number of arcmin; got {fwhm_arcmin!r}"
        )
    return _GaussianBeam(float(fwhm))
