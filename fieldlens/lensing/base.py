"""The base class of lensing operators."""

import math
from typing import ClassVar

from fieldlens.errors import InputError, LensError
from fieldlens.expressions import (
    Expression,
    Latex,
    Operand,
    apply_rule,
    format_latex,
    format_latex_name,
    get_space,
)
from fieldlens.fields import Field, Space
from fieldlens.lensing import rules as lensing_rules
from fieldlens.lensing.potential_derivatives import DifferentiatePotential, PotentialDerivatives
from fieldlens.operators import Operator, rules
from fieldlens.operators.composite_rules import build_unit_approximation

DEFAULT_TOLERANCE = 1e-4
_MIN_TOLERANCE = 1e-14
_MAX_TOLERANCE = 0.1


class LensingOperator(Operator):
    """An operator that deflects each pixel by the gradient of a lensing potential.

    Attributes:
        potential_derivatives: The ``PotentialDerivatives`` of ``phi``, or an expression for them.
        derivative_count: The number of derivatives that a subclass needs: 2 for the gradient, 5 with the
            Hessian.
        tolerance: The relative error allowed on white noise.
        has_explicit_tolerance: Whether the caller set ``tolerance``. If not, inference may choose it.
        inverted: Whether the operator undoes the lensing by ``phi``.
    """

    potential_derivatives: Operand
    derivative_count: ClassVar[int]
    inverted = False

    def __init__(self, phi: Field | Expression, tolerance: float | None = None) -> None:
        self.has_explicit_tolerance = tolerance is not None
        if tolerance is None:
            tolerance = DEFAULT_TOLERANCE
        space = get_space(phi)
        class_name = type(self).__name__
        if space is None or space.spin != 0:
            raise InputError(
                f"{class_name}: phi must be a spin-0 field, such as Map(array, grid); got {phi!r:.80}"
            )
        if not _MIN_TOLERANCE <= tolerance <= _MAX_TOLERANCE:
            raise InputError(
                f"{class_name}: tolerance must be in [{_MIN_TOLERANCE}, {_MAX_TOLERANCE}]; got {tolerance}"
            )
        self.grid = space.grid
        self.potential_derivatives = apply_rule(DifferentiatePotential(self.derivative_count), phi)
        self.tolerance = tolerance

    @property
    def phi(self) -> Operand:
        """The lensing potential in rad^2: a spin-0 field, or an expression for one."""
        if isinstance(self.potential_derivatives, PotentialDerivatives):
            return self.potential_derivatives.phi
        return self.potential_derivatives.arguments[0]

    def build_invertible_approximation(
        self, tolerance: float, *, phi: Field | Expression | None = None, first_order: bool = True
    ) -> Operator:
        """Build an invertible approximation of unit determinant, for mixed variables and preconditioners.

        Args:
            tolerance: The relative error of the result's own numerical integration, on white noise.
            phi: The potential to lens by, in rad^2. Defaults to ``self.phi``.
            first_order: Whether a cheap operator that agrees with lensing only to first order in ``phi``, and
                only well below the Nyquist frequency, is sufficient.

        Returns:
            A lensing operator in the same direction as this one: inverted if ``self.inverted``.
        """
        approximation = lensing_rules.invertible_approximation(
            self, self.phi if phi is None else phi, tolerance=tolerance, first_order=first_order
        )
        return approximation.inv if self.inverted else approximation

    def format_default_latex(self) -> Latex:
        is_symbolic = isinstance(self.phi, Expression)
        phi_latex = format_latex(self.phi) if is_symbolic else format_latex_name("phi")
        latex = Latex(rf"L\left({phi_latex}\right)")
        return latex.with_superscript("-1") if self.inverted else latex


def require_finite(statistic: float) -> None:
    """Raise ``LensError`` unless a statistic of the potential, such as its largest deflection, is finite."""
    if not math.isfinite(statistic):
        raise LensError("the lensing potential phi contains NaN or infinity")


rules.fourier_diagonal_approximation.add((LensingOperator, Space), build_unit_approximation)
