"""The rotation of T into E that diagonalizes their covariance, mode by mode."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fieldlens.backends import Array
from fieldlens.expressions import Latex, Operand, Pullback, Rule, Value
from fieldlens.fields import Field, Grid, TEBFourier
from fieldlens.operators.base import Operator
from fieldlens.operators.diagonal_entries import DiagonalEntries


class DecorrelationTangent(Rule):
    """The tangent of the smallest angle that decorrelates T and E, from TT - EE and TE."""

    def evaluate(self, tt_minus_ee: DiagonalEntries, te: DiagonalEntries) -> DiagonalEntries:
        numerator = np.where(tt_minus_ee.array >= 0, 2 * te.array, -2 * te.array)
        return te.with_array(np.tan(np.arctan2(numerator, abs(tt_minus_ee.array)) / 2))

    def linearize(
        self, requires_gradient: Sequence[bool], tt_minus_ee: DiagonalEntries, te: DiagonalEntries
    ) -> tuple[DiagonalEntries, Pullback]:
        tangent = self.evaluate(tt_minus_ee, te)
        scale = (1 + tangent * tangent) * (tt_minus_ee * tt_minus_ee + 4 * te * te) ** -1
        return tangent, lambda gradient: (gradient * scale * te * -1, gradient * scale * tt_minus_ee)


class TERotation(Operator):
    """Rotates T towards E in each Fourier mode, and leaves B unchanged.

    Args:
        tangent: The tangent of each mode's angle, as ``DiagonalEntries`` or an expression for them.
        grid: The grid of the fields.
    """

    orthogonal = True
    spin = (0, 2)

    def __init__(self, tangent: Operand, grid: Grid) -> None:
        self.tangent = tangent
        self.grid = grid

    @cached_property
    def _cos_and_sin(self) -> tuple[Array, Array]:
        tangent = self.tangent.array[..., 0, :, :]
        secant = np.sqrt(1 + tangent**2)
        dtype = self.resolve_input_space().grid.dtype
        return (1 / secant).astype(dtype), (tangent / secant).astype(dtype)

    def _rotate_modes(self, field: Field, cos: Array, sin: Array, zero_b_modes: bool = False) -> Field:
        modes = field.to(TEBFourier).array
        t, e, b = (modes[..., index, :, :] for index in range(3))
        planes = np.broadcast_arrays(cos * t - sin * e, sin * t + cos * e, 0 * b if zero_b_modes else b)
        return TEBFourier.wrap(np.stack(planes, -3), field.grid)

    def apply(self, field: Field) -> Field:
        cos, sin = self._cos_and_sin
        return self._rotate_modes(field, cos, sin)

    def apply_adjoint(self, field: Field) -> Field:
        cos, sin = self._cos_and_sin
        return self._rotate_modes(field, cos, -sin)

    def argument_gradients(self, field: Field, gradient: Field) -> dict[str, Value]:
        cos, sin = self._cos_and_sin
        derivative = self._rotate_modes(field, -sin * cos**2, cos**3, zero_b_modes=True)
        return {"tangent": self.tangent.compute_product_gradient(derivative, gradient)}

    def format_default_latex(self) -> Latex:
        return Latex("R_{TE}")
