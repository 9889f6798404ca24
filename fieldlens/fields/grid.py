"""The flat, periodic pixelization of fields."""

import copy
import math
import operator
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fieldlens.backends import Array, Backend, get_backend
from fieldlens.errors import InputError
from fieldlens.fields.basis import Basis
from fieldlens.fields.binning import AnnularBins, validate_bin_edges
from fieldlens.fields.multipoles import to_multipole, to_wavenumber
from fieldlens.fields.units import convert_quantity

if TYPE_CHECKING:
    from astropy.wcs import WCS

    from fieldlens.fields.geometry import Geometry

ARCMIN = math.pi / 10800  # in radians
MAX_SIDE_PIXELS = 16384


def _validate_shape(shape: int | tuple[int, int]) -> tuple[int, int]:
    try:
        ny, nx = map(operator.index, np.broadcast_to(shape, 2))
    except (TypeError, ValueError) as error:
        raise InputError(f"the grid's shape must be one or two integers; got {shape!r}") from error
    if min(ny, nx) < 2 or max(ny, nx) > MAX_SIDE_PIXELS:
        raise InputError(f"the grid's shape must be 2 to {MAX_SIDE_PIXELS} pixels a side; got {ny} x {nx}")
    return ny, nx


def _validate_pixel_sides(pixel_arcmin: float | tuple[float, float]) -> tuple[float, float]:
    sides = convert_quantity(pixel_arcmin, "pixel_arcmin", "arcmin")
    try:
        dy, dx = map(float, np.broadcast_to(sides, 2))
    except (TypeError, ValueError) as error:
        raise InputError(f"pixel_arcmin must be one or two numbers; got {sides!r}") from error
    if not all(math.isfinite(side) and side != 0 for side in (dy, dx)):
        raise InputError(f"pixel_arcmin must be finite and nonzero; got {sides}")
    return dy, dx


def _validate_dtype(dtype: DTypeLike) -> np.dtype:
    try:
        native_dtype = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError) as error:
        raise InputError(f"dtype must be float32 or float64; got {dtype!r}") from error
    if native_dtype not in (np.float32, np.float64):
        raise InputError(f"dtype must be float32 or float64; got {native_dtype}")
    return native_dtype


class Grid:
    """A flat, periodic patch of sky, with the precision and device of its fields.

    Grids are immutable and hashable. Two grids are equal if they have the same shape, dtype and backend, and
    their pixel sides agree to nine significant digits.

    Args:
        shape: The numbers of rows and columns ``(ny, nx)``, each from 2 to 16384. One number gives a square.
        pixel_arcmin: The side of a pixel in arcminutes, or ``(dy, dx)``, or an astropy angle. The sides are
            signed: dx is negative if right ascension decreases with x.
        dtype: ``"float32"`` or ``"float64"``.
        backend: The device that stores the arrays, ``"cpu"`` or ``"cuda"``.
        wcs: An astropy WCS that locates the pixels on the sky, or None. It is copied, and is ignored in
            comparisons.

    Attributes:
        shape: ``(ny, nx)``.
        pixel_arcmin: ``(dy, dx)`` in arcminutes.
        dtype: The NumPy dtype of pixels.
        backend: The name of the device.
        device: The object that implements the backend.
        wcs: The WCS, or None.

    Raises:
        InputError: If an argument is invalid, or the backend is unavailable.
    """

    shape: tuple[int, int]
    pixel_arcmin: tuple[float, float]
    dtype: np.dtype
    backend: str
    device: Backend
    wcs: "WCS | None"

    def __init__(
        self,
        shape: int | tuple[int, int],
        pixel_arcmin: float | tuple[float, float],
        dtype: DTypeLike = "float32",
        backend: str = "cpu",
        wcs: "WCS | None" = None,
    ) -> None:
        set_attribute = super().__setattr__
        set_attribute("shape", _validate_shape(shape))
        set_attribute("pixel_arcmin", _validate_pixel_sides(pixel_arcmin))
        set_attribute("dtype", _validate_dtype(dtype))
        set_attribute("backend", backend)
        set_attribute("device", get_backend(backend))
        set_attribute("wcs", copy.deepcopy(wcs))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name}: a Grid is immutable. Use grid.replace({name}=...)")

    def __reduce__(self) -> tuple[type["Grid"], tuple[object, ...]]:
        return Grid, (self.shape, self.pixel_arcmin, self.dtype.name, self.backend, self.wcs)

    def replace(self, **changes: Any) -> "Grid":
        """Return a copy with some of the constructor's arguments changed.

        Args:
            **changes: New values of ``shape``, ``pixel_arcmin``, ``dtype``, ``backend`` or ``wcs``.

        Returns:
            The new grid. The WCS is not adjusted to a new shape or pixel size.

        Raises:
            InputError: If a value is invalid.
        """
        names = ("shape", "pixel_arcmin", "dtype", "backend", "wcs")
        return Grid(**{name: getattr(self, name) for name in names} | changes)

    @cached_property
    def _equality_key(self) -> tuple[object, ...]:
        # FITS headers have limited precision, so the sides are compared to nine digits.
        rounded_sides = tuple(float(f"{side:.9g}") for side in self.pixel_arcmin)
        return self.shape, rounded_sides, self.dtype, self.backend

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Grid) and self._equality_key == other._equality_key)

    def __hash__(self) -> int:
        return hash(self._equality_key)

    def __repr__(self) -> str:
        dy, dx = self.pixel_arcmin
        sides = f"{dx:.9g}" if dx == dy else f"({dy:.9g}, {dx:.9g})"
        return (
            f"Grid(shape={self.shape}, pixel_arcmin={sides}, dtype='{self.dtype}', backend='{self.backend}')"
        )

    def require_same(self, other: "Grid", action: str) -> None:
        """Require that another grid equals this one.

        Args:
            other: The grid to compare.
            action: The operation, such as ``"add fields"``, to name in the message.

        Raises:
            InputError: If the grids differ.
        """
        if self != other:
            raise InputError(f"cannot {action} on different grids: {self} and {other}")

    @property
    def dy(self) -> float:
        """The signed pixel height in radians."""
        return self.pixel_arcmin[0] * ARCMIN

    @property
    def dx(self) -> float:
        """The signed pixel width in radians."""
        return self.pixel_arcmin[1] * ARCMIN

    @property
    def pixel_area(self) -> float:
        """The solid angle of a pixel in steradians."""
        return abs(self.dx * self.dy)

    @property
    def size(self) -> int:
        """The number of pixels."""
        return self.shape[0] * self.shape[1]

    @property
    def fourier_shape(self) -> tuple[int, int]:
        """The shape ``(ny, nx // 2 + 1)`` of the stored half of the Fourier plane."""
        return self.shape[0], self.shape[1] // 2 + 1

    @cached_property
    def complex_dtype(self) -> np.dtype:
        """The dtype of Fourier modes, complex64 or complex128."""
        return np.result_type(self.dtype, 1j)

    @property
    def nyquist(self) -> float:
        """The Nyquist wavenumber of the coarser axis, in inverse radians."""
        return math.pi / max(abs(self.dx), abs(self.dy))

    @property
    def ly(self) -> np.ndarray:
        """The y wavenumber of each row of modes, in inverse radians, of shape ``(ny, 1)``."""
        return 2 * np.pi * np.fft.fftfreq(self.shape[0], self.dy)[:, None]

    @property
    def lx(self) -> np.ndarray:
        """The x wavenumber of each column of modes, in inverse radians, of shape ``(1, nx // 2 + 1)``."""
        return 2 * np.pi * np.fft.rfftfreq(self.shape[1], self.dx)[None, :]

    @property
    def ell(self) -> np.ndarray:
        """The length of each mode's wave vector, in inverse radians, of shape ``fourier_shape``."""
        return np.hypot(self.lx, self.ly)

    @property
    def multiplicity(self) -> np.ndarray:
        """The number of columns of the full Fourier plane, 1 or 2, that each stored column represents."""
        column = np.arange(self.fourier_shape[1])
        return np.where((column == 0) | (2 * column == self.shape[1]), 1.0, 2.0)

    @property
    def harmonic_basis(self) -> Basis:
        """The basis in which isotropic covariances are diagonal."""
        return Basis.EB_FOURIER

    @property
    def multipole(self) -> np.ndarray:
        """The multipole ``ell - 1/2`` at which spectra are evaluated, of shape ``fourier_shape``."""
        return to_multipole(self.ell)

    @property
    def ell_max(self) -> float:
        """The largest multipole of any mode, in the corner of the Fourier plane."""
        return float(self.multipole.max())

    @property
    def mode_weights(self) -> np.ndarray:
        """The real degrees of freedom that each stored mode represents, of shape ``fourier_shape``."""
        return np.broadcast_to(self.multiplicity, self.fourier_shape)

    @property
    def spectrum_normalization(self) -> float:
        """The ratio of a raw C_l to the eigenvalue of its covariance operator: the pixel area."""
        return self.pixel_area

    def build_multipole_bins(self, edges: ArrayLike | None = None) -> AnnularBins:
        """Group the Fourier modes by multipole.

        Args:
            edges: Increasing multipoles. By default the bins cover every mode, with about 50 or more in each.

        Returns:
            Bins with the methods ``sum``, ``mean`` and ``expand``, for arrays whose last axes have the shape
            ``fourier_shape``.

        Raises:
            InputError: If ``edges`` are not at least two increasing, non-negative numbers.
        """
        if edges is None:
            return AnnularBins.cover_all_modes(self.ell, self.mode_weights)
        return AnnularBins(self.ell, self.mode_weights, to_wavenumber(validate_bin_edges(edges)))

    def find_independent_modes(self) -> np.ndarray:
        """Return the flat indices of the modes whose real and imaginary parts are all independent."""
        is_independent = (self.lx > 0) | (self.ly > 0)
        is_complex = self.multiplicity + (self.lx == 0) == 2  # all columns but the Nyquist one
        return np.flatnonzero(is_independent & is_complex)

    def describe(self) -> str:
        """Return the shape and the pixel size in one phrase."""
        ny, nx = self.shape
        dy, dx = self.pixel_arcmin
        return f"{ny} x {nx} pixels of {abs(dy):.3g} x {abs(dx):.3g} arcmin"


if TYPE_CHECKING:
    _GEOMETRY_IMPLEMENTATION: type[Geometry] = Grid  # mypy verifies that Grid satisfies the protocol


def symmetrize_modes(modes: Array, grid: Grid) -> None:
    """Impose Hermitian symmetry, in place, on the columns that store both a mode and its conjugate."""
    for column in np.flatnonzero(grid.multiplicity == 1).tolist():
        values = modes[..., column]
        modes[..., column] = values / 2 + np.roll(values[..., ::-1], 1, axis=-1).conj() / 2


def compute_overlap(
    corner: Sequence[int], shape: Sequence[int], image_shape: Sequence[int]
) -> tuple[list[slice], list[slice]]:
    """Return the overlap of a rectangle with an image, as slices of the rectangle and of the image.

    The rectangle has ``shape``, and its first pixel has the index ``corner`` in the image.
    """
    rectangle_slices = []
    image_slices = []
    for offset, length, image_length in zip(corner, shape, image_shape, strict=True):
        start = max(offset, 0)
        stop = min(offset + length, image_length)
        rectangle_slices.append(slice(start - offset, stop - offset))
        image_slices.append(slice(start, stop))
    return rectangle_slices, image_slices


@lru_cache(maxsize=16)
def get_dot_weights(grid: Grid, is_fourier: bool) -> Array:
    """Return the weight of each real number in a row that makes the inner product independent of basis."""
    weights = np.repeat(grid.multiplicity / grid.size, 2) if is_fourier else np.ones(grid.shape[1])
    return grid.device.asarray(weights, np.float64)
