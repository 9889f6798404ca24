"""The identity, scalar multiples, sums and products, and their simplification on construction."""

from collections.abc import Iterable
from functools import cached_property, reduce
from numbers import Real
from operator import add
from typing import Any, NoReturn

import numpy as np

from fieldlens.errors import InputError
from fieldlens.expressions import Expression, Latex, Operand, format_latex, get_space
from fieldlens.fields import Field
from fieldlens.fields.arithmetic import SCALAR_TYPES
from fieldlens.operators import rules
from fieldlens.operators.base import Operator
from fieldlens.operators.broadcasting import broadcast_batch_shapes, freeze_scalar
from fieldlens.operators.diagonal import Diagonal, find_merged_layout


class Composite(Operator):
    """An operator built from others.

    ``apply`` also accepts expressions, so that each operand becomes a separate node of the graph.
    """

    def _set_common_input_space(self, operands: Iterable[Operator], action: str) -> None:
        """Set ``grid`` and ``spin`` from operands that must agree. ``action`` is a verb for the error."""
        grid = None
        spin = None
        for operand in operands:
            if grid is None:
                grid = operand.grid
            elif operand.grid is not None:
                grid.require_same(operand.grid, f"{action} operators")
            if spin is None:
                spin = operand.spin
            elif operand.spin not in (None, spin):
                raise InputError(f"cannot {action} operators on fields of spins {spin} and {operand.spin}")
        self.grid = grid
        self.spin = spin

    def apply_adjoint(self, field: Field) -> Field:
        return self.H @ field


class Identity(Composite):
    """The identity operator, which returns a field of any spin and grid unchanged."""

    self_adjoint = True
    positive = True
    orthogonal = True

    def apply(self, field: Operand) -> Operand:
        return field

    def format_default_latex(self) -> Latex:
        return Latex("1")


class Scaled(Composite):
    """``factor * inner``, where ``factor`` is a number, one number per batch element, or an expression."""

    def __init__(self, factor: Operand, inner: Operator) -> None:
        self.factor = factor
        self.inner = inner
        self._set_common_input_space([inner], "scale")
        self.self_adjoint = inner.self_adjoint
        self.result_space = inner.result_space

    @cached_property
    def positive(self) -> bool:  # type: ignore[override]
        if isinstance(self.factor, Expression):
            return False
        return self.inner.positive and bool(np.all(self.factor >= 0))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return broadcast_batch_shapes(getattr(self.factor, "shape", ()), self.inner.batch_shape)

    def apply(self, field: Operand) -> Operand:
        return self.factor * (self.inner @ field)

    def format_default_latex(self) -> Latex:
        if isinstance(self.inner, Identity):
            return format_latex(self.factor)
        return Latex.from_factors(format_latex(self.factor), self.inner.to_latex())


class Sum(Composite):
    """The sum of operators that have the same input and output spaces."""

    def __init__(self, *terms: Operator) -> None:
        self.terms = terms
        self._set_common_input_space(terms, "add")
        self.result_space = terms[0].result_space
        for term in terms:
            if term.result_space != self.result_space:
                raise InputError(
                    "cannot add operators that map to different spaces: "
                    f"result_space is {self.result_space} and {term.result_space}"
                )
        self.self_adjoint = all(term.self_adjoint for term in terms)

    @cached_property
    def positive(self) -> bool:  # type: ignore[override]
        return all(term.positive for term in self.terms)

    def apply(self, field: Operand) -> Operand:
        if isinstance(field, Field):
            field = field.remembering()  # the terms share each change of basis
        return reduce(add, (term @ field for term in self.terms))

    def format_default_latex(self) -> Latex:
        return Latex.from_terms(*(term.to_latex() for term in self.terms))


class Product(Composite):
    """The composition of ``factors``, which are applied from right to left.

    Attributes:
        has_single_space: Whether every factor has equal input and output spaces.
    """

    def __init__(self, *factors: Operator) -> None:
        self.factors = factors
        space_change_indices = [index for index, factor in enumerate(factors) if factor.result_space]
        self._set_common_input_space(factors[max(space_change_indices, default=0) :], "compose")
        self.orthogonal = all(factor.orthogonal for factor in factors)
        self.has_single_space = not space_change_indices
        if space_change_indices:
            input_space = self.resolve_input_space()
            output_space = input_space
            for factor in reversed(factors):
                output_space = factor.resolve_output_space(output_space)
            self.result_space = None if output_space == input_space else output_space

    @cached_property
    def sandwich(self) -> tuple[Operator, Operator] | None:
        """The pair (W, N) if the product has the form W N W†, otherwise None."""
        outer_count = len(self.factors) // 2
        outer_factors = self.factors[:outer_count]
        middle_factors = self.factors[outer_count : len(self.factors) - outer_count]
        for left, right in zip(outer_factors, reversed(self.factors), strict=False):
            if not (left.H.is_same(right) or left.is_same(right.H)):
                return None
        return compose_operators(*outer_factors), compose_operators(*middle_factors)

    @cached_property
    def self_adjoint(self) -> bool:  # type: ignore[override]
        return self.sandwich is not None and self.sandwich[1].self_adjoint

    @cached_property
    def positive(self) -> bool:  # type: ignore[override]
        return self.sandwich is not None and self.sandwich[1].positive

    def apply(self, field: Operand) -> Operand:
        for factor in reversed(self.factors):
            field = factor @ field
        return field

    def format_default_latex(self) -> Latex:
        return Latex.from_factors(*(factor.to_latex() for factor in self.factors))


def as_operator(value: Any) -> Operator:
    """Return an operator unchanged, and convert a scalar or scalar expression to a multiple of 1."""
    if isinstance(value, Operator):
        return value
    if isinstance(value, (Expression, *SCALAR_TYPES)) and get_space(value) is None:
        return Identity() * value
    raise InputError(
        f"expected an operator or a number; got {value!r}. To multiply by a field, use Diagonal(field)"
    )


def _split_scalar(operator: Operator) -> tuple[Operand, Operator]:
    """Return the scalar factor and the unscaled operator."""
    return (operator.factor, operator.inner) if isinstance(operator, Scaled) else (1.0, operator)


def _is_constant(scalar: object, value: float) -> bool:
    """Return whether ``scalar`` is the plain number ``value``, as opposed to an array or an expression."""
    return isinstance(scalar, Real) and scalar == value


def _multiply_unless_one(left: Operand, right: Operand) -> Operand:
    """Multiply, without adding a node to an expression for a factor of 1."""
    if _is_constant(left, 1):
        return right
    if _is_constant(right, 1):
        return left
    return left * right


def compose_operators(*operators: Operator) -> Operator:
    """Build the product, with scalars collected in front and adjacent factors merged by ``merge_factors``."""
    total_scalar: Operand = 1.0
    factors: list[Operator] = []
    for operator in operators:
        scalar, unscaled = _split_scalar(operator)
        total_scalar = _multiply_unless_one(total_scalar, scalar)
        new_factors = unscaled.factors if isinstance(unscaled, Product) else (unscaled,)
        for factor in new_factors:
            merged = rules.merge_factors(factors[-1], factor) if factors else None
            if merged is not None:
                factors[-1] = merged
            elif not isinstance(factor, Identity):
                factors.append(factor)
    if len(factors) > 1:
        return total_scalar * Product(*factors)
    return total_scalar * (factors[0] if factors else Identity())


@rules.apply.register(Composite, (Field, Expression))
def _apply_composite(composite: Composite, operand: Operand) -> Operand:
    space = get_space(operand)
    if space is None:  # a scalar acts as a multiple of the identity
        return composite * operand
    composite.resolve_input_space(space)
    return composite.apply(operand)


rules.apply.add((Operator, Operator), compose_operators)
rules.apply.add((Operator, Real), lambda operator, scalar: operator * scalar)


@rules.scale.register((Expression, *SCALAR_TYPES), Operator)
def _scale_operator(scalar: Operand, operator: Operator) -> Operator:
    if get_space(scalar) is not None:
        _reject_scale_factor(scalar, operator)
    existing_scalar, inner = _split_scalar(operator)
    scalar = freeze_scalar(_multiply_unless_one(scalar, existing_scalar), "the scale factor of an operator")
    if _is_constant(scalar, 1):
        return inner
    if inner.grid and getattr(scalar, "shape", ())[-2:] in (inner.grid.shape, inner.grid.fourier_shape):
        _reject_scale_factor(scalar, operator)
    scaled = Scaled(scalar, inner)
    # A symbolic scalar stays a separate factor, so that the diagonal can still be merged and reused.
    if isinstance(inner, Diagonal) and not scaled.expressions:
        return Diagonal.from_entries(inner.entries * scalar, label=scaled.to_latex())
    return scaled


@rules.scale.register(object, Operator)
def _reject_scale_factor(factor: object, operator: Operator) -> NoReturn:
    raise InputError(
        f"* multiplies an operator by real numbers only, one per batch element; got {type(factor).__name__}. "
        "Apply and compose with @, and use Diagonal(field) to multiply by a field"
    )


@rules.add.register(Operator, object)
def _add_operators(left: Operator, right: Operand) -> Operator:
    if _is_constant(right, 0):  # the start value of sum()
        return left
    terms = list(left.terms) if isinstance(left, Sum) else [left]
    new_terms = right.terms if isinstance(right, Sum) else (as_operator(right),)
    for new_term in new_terms:
        for index, term in enumerate(terms):
            merged = rules.merge_terms(term, new_term)
            if merged is not None:
                terms[index] = merged
                break
        else:
            terms.append(new_term)
    return Sum(*terms) if len(terms) > 1 else terms[0]


@rules.merge_factors.register(Operator, Operator)
@rules.merge_terms.register(Operator, Operator)
def _skip_merge(left: Operator, right: Operator) -> None:
    return None


@rules.merge_terms.register((Diagonal, Scaled, Identity), (Diagonal, Scaled, Identity))
def _add_diagonals(left: Operator, right: Operator) -> Operator | None:
    left_scalar, left_inner = _split_scalar(left)
    right_scalar, right_inner = _split_scalar(right)
    if isinstance(left_inner, Identity) and isinstance(right_inner, Identity):
        return (left_scalar + right_scalar) * left_inner
    if not all(isinstance(inner, Diagonal | Identity) for inner in (left_inner, right_inner)):
        return None
    diagonals = [inner for inner in (left_inner, right_inner) if isinstance(inner, Diagonal)]
    layout = find_merged_layout(diagonals[0], diagonals[-1])
    if layout is None:
        return None
    has_symbolic_scalar = isinstance(left_scalar, Expression) or isinstance(right_scalar, Expression)
    if has_symbolic_scalar and not (left.self_adjoint and right.self_adjoint):
        return None  # symbolic entries must be real
    left_entries = left_inner.entries if isinstance(left_inner, Diagonal) else 1.0
    right_entries = right_inner.entries if isinstance(right_inner, Diagonal) else 1.0
    left_term = _multiply_unless_one(left_scalar, left_entries)
    right_term = _multiply_unless_one(right_scalar, right_entries)
    label = Latex.from_terms(left.to_latex(), right.to_latex())
    return Diagonal.from_entries(left_term + right_term, layout, label)
