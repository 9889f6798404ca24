"""The Gaussian distribution of a field."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import InputError
from fieldlens.expressions import (
    Expression,
    Latex,
    Operand,
    Pullback,
    Rule,
    apply_rule,
    collect_symbols,
    dot,
    format_latex,
    get_space,
    substitute,
)
from fieldlens.fields import Field
from fieldlens.operators import Operator, as_operator, rules
from fieldlens.operators.composite_rules import compute_log_normalization, count_varying_modes


class _QuadraticForm(Rule):
    """x† A x for a constant, self-adjoint A. The value and the gradient share one application of A."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    def evaluate(self, field: Field) -> Array:
        return self.linearize([True], field)[0]

    def linearize(self, requires_gradient: Sequence[bool], field: Field) -> tuple[Array, Pullback]:
        field = field.remembering()
        weighted = self.operator @ field
        return dot(field.to(type(weighted)), weighted), lambda gradient: (weighted * (2 * gradient),)


class Normal:
    """The Gaussian distribution of one field, as a term of a ``Posterior``.

    If the covariance is singular, the density is defined on the modes that have nonzero variance.

    Args:
        variable: The ``Latent`` or ``Observed`` field that has this distribution.
        cov: The covariance: a self-adjoint operator, which may depend on symbols, or a number for white noise
            of that variance per pixel.
        mean: A field or field-valued expression in the space of ``variable``. The default is zero.

    Attributes:
        variable: The field that has this distribution.
        space: The ``Space`` of ``variable``.
        mean: The mean, or None if it is zero.
        cov: The covariance, as an operator.
        precision: The inverse of ``cov`` on the modes with nonzero variance.
        residual: The expression ``variable - mean``.

    Raises:
        InputError: If ``variable`` is not a field, ``mean`` or ``cov`` belongs to another space, or ``cov``
            is not known to be self-adjoint.

    Example:
        >>> fl.Normal(d, mean=B @ fl.LenseFlow(phi) @ f, cov=C_n)
    """

    def __init__(
        self, variable: Expression, *, cov: Operator | Expression | float, mean: Operand = None
    ) -> None:
        space = get_space(variable)
        if space is None:
            raise InputError(
                f"Normal: variable must be a field; got {variable!r}. A parameter takes prior=Gaussian(...)"
            )
        self.variable = variable
        self.space = space
        self.cov = as_operator(cov)
        self.mean: Operand = None if np.isscalar(mean) and mean == 0 else mean
        self.cov.resolve_input_space(space)
        if not self.cov.self_adjoint:
            raise InputError(
                f"the covariance of {variable!r} is not known to be self-adjoint: write it as W @ N @ W.H"
            )
        if self.mean is not None and get_space(self.mean) != space:
            actual = get_space(mean) or type(mean).__name__
            raise InputError(f"the mean of {variable!r} must be a field of {space}; got {actual}")
        self.precision: Operator = rules.precision(self.cov)
        self.residual = variable if self.mean is None else variable - self.mean

    @property
    def parents(self) -> set[str]:
        """The names of the symbols that the mean and the covariance depend on."""
        return set(collect_symbols([self.mean, *self.cov.expressions]))

    @cached_property
    def chi_squared(self) -> Operand:
        """The expression ``dot(residual, precision @ residual)``."""
        if self.precision.expressions:
            return dot(self.residual, self.precision @ self.residual)
        return apply_rule(_QuadraticForm(self.precision), self.residual)

    @cached_property
    def mode_count(self) -> Operand:
        """The number of real modes with nonzero variance, which is the expectation of ``chi_squared``."""
        return count_varying_modes(self.cov, self.space)

    @cached_property
    def log_density(self) -> Operand:
        """The expression for the normalized log density."""
        log_determinant = compute_log_normalization(self.cov, self.space)
        normalization = log_determinant + self.mode_count * math.log(2 * math.pi)
        return -0.5 * (self.chi_squared + normalization)

    def given(self, values: Mapping[str, Operand]) -> "Normal":
        """Substitute for some symbols in the variable, the mean and the covariance.

        Args:
            values: Values or expressions by symbol name. Unused names are ignored.

        Returns:
            A new distribution, in which the subexpressions that become constant are evaluated.
        """
        variable, mean, *cov_arguments = substitute([self.variable, self.mean, *self.cov.expressions], values)
        return Normal(variable, mean=mean, cov=self.cov.bind(iter(cov_arguments)))

    def to_latex(self) -> Latex:
        """Return the distribution as LaTeX, without math delimiters."""
        mean = "0" if self.mean is None else format_latex(self.mean)
        return Latex(rf"\mathcal{{N}}\left({mean},\; {self.cov.to_latex()}\right)")

    def _repr_latex_(self) -> str:
        return rf"${format_latex(self.variable)} \sim {self.to_latex()}$"

    def __repr__(self) -> str:
        condition = f" given {', '.join(sorted(self.parents))}" if self.parents else ""
        return f"<Normal: {getattr(self.variable, 'name', self.variable)}{condition}>"
