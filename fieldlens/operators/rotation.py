"""Rotation of the polarization angle."""

import math
from functools import cached_property

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import InputError
from fieldlens.expressions import Expression, Latex, Operand, Value, format_latex, get_space
from fieldlens.expressions.rules import factor_gradient
from fieldlens.fields import Basis, Field, Space, convert_quantity
from fieldlens.fields.arithmetic import SCALAR_TYPES, broadcast_to_field
from fieldlens.fields.bases import rotate_polarization
from fieldlens.operators import rules
from fieldlens.operators.base import Operator
from fieldlens.operators.broadcasting import broadcast_batch_shapes, freeze_scalar
from fieldlens.operators.composite_rules import build_unit_approximation

_PHASE_PER_DEGREE = math.pi / 90  # the phase is twice the angle, in radians


class Rotation(Operator):
    """Rotates the polarization angle by psi: multiplies Q + iU by exp(2i psi), and leaves T unchanged.

    A uniform angle is applied in the basis of the input field. A map of angles is applied in pixel space.

    Args:
        degrees: The angle psi in degrees, or as a quantity with units: a number, one number per batch
            element, a spin-0 field, or an expression for any of these.

    Raises:
        InputError: If ``degrees`` has another type, or is complex or not finite. Applying the operator to a
            spin-0 field also raises ``InputError``.
    """

    orthogonal = True
    min_spin = 2

    def __init__(self, *, degrees: Operand) -> None:
        degrees = convert_quantity(degrees, "degrees", "deg")
        space = get_space(degrees)
        has_valid_type = isinstance(degrees, (Expression, Field, *SCALAR_TYPES))
        if not has_valid_type or (space is not None and space.spin != 0):
            raise InputError(f"degrees must be a number or a spin-0 field; got {degrees!r}")
        self.degrees = freeze_scalar(degrees, "degrees")
        self.grid = space.grid if space else None
        values = degrees.array if isinstance(degrees, Field) else self.degrees
        if not isinstance(values, Expression) and not np.isfinite(values).all():
            raise InputError(f"degrees must be finite; got NaN or infinity in {degrees!r:.80}")

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch shape of ``degrees``."""
        if isinstance(self.degrees, Field):
            return self.degrees.batch_shape
        return getattr(self.degrees, "shape", ())

    @cached_property
    def _cos_and_sin(self) -> tuple[Array, Array]:
        if isinstance(self.degrees, Field):
            phase = self.degrees.to(Basis.STOKES_MAP).array * _PHASE_PER_DEGREE
        else:
            phase = self.degrees * np.float64(_PHASE_PER_DEGREE)
        return np.cos(phase), np.sin(phase)

    def resolve_input_space(self, space: Space | None = None) -> Space:
        if space is not None and space.spin == 0:
            raise InputError("Rotation requires a field with polarization, of spin 2 or (0, 2); got spin 0")
        return super().resolve_input_space(space)

    def _rotate_field(self, field: Field, cos: Array, sin: Array) -> Field:
        """Multiply Q + iU by cos + i sin."""
        grid = field.grid
        cos = grid.device.asarray(cos, grid.dtype)
        sin = grid.device.asarray(sin, grid.dtype)
        if isinstance(self.degrees, Field):
            broadcast_batch_shapes(self.batch_shape, field.batch_shape)
            field = field.to(Basis.STOKES_MAP)
        else:
            broadcast_to_field(self.degrees, field)  # rejects a map-shaped array and a mismatched batch
            cos = cos[..., None, None]
            sin = sin[..., None, None]
        return field.wrap(rotate_polarization(field.array, cos, sin, grid), grid)

    def apply(self, field: Field) -> Field:
        cos, sin = self._cos_and_sin
        return self._rotate_field(field, cos, sin)

    def apply_adjoint(self, field: Field) -> Field:
        cos, sin = self._cos_and_sin
        return self._rotate_field(field, cos, -sin)

    def argument_gradients(self, field: Field, gradient: Field) -> dict[str, Value]:
        cos, sin = self._cos_and_sin
        derivative = self._rotate_field(field["P"], -_PHASE_PER_DEGREE * sin, _PHASE_PER_DEGREE * cos)
        return {"degrees": factor_gradient(self.degrees, gradient["P"], derivative)}

    def format_default_latex(self) -> Latex:
        return Latex(rf"R\left({format_latex(self.degrees)}\right)")


rules.fourier_diagonal_approximation.add((Rotation, Space), build_unit_approximation)
