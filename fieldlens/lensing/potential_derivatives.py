"""The gradient and Hessian of a lensing potential, which all operators that lens by it share."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fieldlens.backends import Array
from fieldlens.expressions import Expression, Latex, Pullback, Rule, format_latex
from fieldlens.fields import Field, Fourier, Grid


class PotentialDerivatives:
    """A potential and its derivatives in pixel space.

    Attributes:
        phi: The potential.
        array: The first n of the derivatives x, y, xx, xy and yy, of shape ``(..., ny, n, nx)``.
    """

    def __init__(self, phi: Field, array: Array) -> None:
        self.phi = phi
        self.array = array

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.array.shape[:-3]

    def flatten_batch(self) -> Array:
        """Return ``array`` with exactly one batch axis."""
        return self.array.reshape(-1, *self.array.shape[-3:])

    def compute_pixel_deflections(self) -> Array:
        """Compute the sum of the absolute deflections along x and y in pixels, of shape ``(..., ny, nx)``."""
        grid = self.phi.grid
        return abs(self.array[..., 0, :] / grid.dx) + abs(self.array[..., 1, :] / grid.dy)

    @property
    def deflection_norm(self) -> float:
        """The 8th-power mean of the deflection in pixels, maximized over the batch.

        The high power weights the peaks of the deflection, as the truncation error does.
        """
        squares = self.compute_pixel_deflections() ** 2
        return float(((squares**2) ** 2).mean(axis=(-2, -1)).max()) ** 0.125

    def __mul__(self, factor: float) -> "PotentialDerivatives":
        return PotentialDerivatives(self.phi * factor, self.array * factor)


@lru_cache(maxsize=4)
def _build_derivative_factors(grid: Grid, adjoint: bool) -> Array:
    """Return the Fourier multipliers of the five derivatives. A Nyquist wavenumber counts as 0."""
    ny, nx = grid.shape
    d_dy = 1j * np.where(2 * np.arange(ny)[:, None] == ny, 0, grid.ly)
    d_dx = 1j * np.where(2 * np.arange(nx // 2 + 1) == nx, 0, grid.lx)
    factors = np.stack(np.broadcast_arrays(d_dx, d_dy, d_dx * d_dx, d_dx * d_dy, d_dy * d_dy))
    return grid.device.asarray(factors.conj() if adjoint else factors, grid.complex_dtype)


def _compute_accurate_modes(phi: Field) -> Array:
    if phi.basis.is_fourier:
        return phi.planes
    # In a float32 FFT, rounding errors from the large scales would exceed the small scales, which the
    # derivatives amplify.
    device = phi.grid.device
    return device.asarray(device.rfft2(device.asarray(phi.planes, np.float64)), phi.grid.complex_dtype)


class DifferentiatePotential(Rule):
    """Maps a potential to its first ``derivative_count`` ``PotentialDerivatives``.

    A gradient with respect to the result is an array of the shape of ``PotentialDerivatives.array``.
    """

    def __init__(self, derivative_count: int) -> None:
        self.derivative_count = derivative_count

    def evaluate(self, phi: Field) -> PotentialDerivatives:
        grid = phi.grid
        factors = _build_derivative_factors(grid, adjoint=False)[: self.derivative_count]
        with np.errstate(invalid="ignore"):  # the lensing operator reports a non-finite potential
            maps = grid.device.irfft2(_compute_accurate_modes(phi) * factors, grid.shape)
        return PotentialDerivatives(phi, grid.device.asarray(maps.swapaxes(-3, -2), grid.dtype))

    def linearize(
        self, requires_gradient: Sequence[bool], phi: Field
    ) -> tuple[PotentialDerivatives, Pullback]:
        grid = phi.grid

        def pull_back(gradient: Array) -> tuple[Field]:
            modes = grid.device.rfft2(gradient.swapaxes(-3, -2))
            modes *= _build_derivative_factors(grid, adjoint=True)[: self.derivative_count]
            return (Fourier.wrap(modes.sum(axis=-3), grid),)

        return self.evaluate(phi), pull_back

    def format_call(self, phi: Field | Expression) -> Latex:
        return format_latex(phi)
