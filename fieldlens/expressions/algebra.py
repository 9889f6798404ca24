"""Sums, products, powers and inner products of expressions, with their gradients."""

from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np

from fieldlens import fields
from fieldlens.backends import AnyArray, Array, freeze_array
from fieldlens.errors import InputError
from fieldlens.expressions import rules
from fieldlens.expressions.graph import (
    Call,
    Expression,
    Operand,
    Pullback,
    Rule,
    Value,
    apply_rule,
    get_space,
)
from fieldlens.expressions.latex import Latex, format_latex, format_latex_name
from fieldlens.fields import Basis, Field, Map, Space, convert_quantity
from fieldlens.fields.arithmetic import SCALAR_TYPES, Scalar


def _infer_common_space(
    left: Operand, right: Operand, action: str, broadcast_spin_0: bool = False
) -> Space | None:
    """Return the space of the result of an elementwise operation, or None if neither operand is a field."""
    for operand in (left, right):
        if isinstance(operand, Expression) and operand.shape:
            raise InputError(
                f"cannot {action} the whole vector {operand!r}: index its entries, as in beta[0]"
            )
    left_space = get_space(left)
    right_space = get_space(right)
    if left_space is None or right_space is None:
        return left_space or right_space
    left_space.grid.require_same(right_space.grid, f"{action} fields")
    spins = (left_space.spin, right_space.spin)
    if left_space.spin != right_space.spin and not (broadcast_spin_0 and 0 in spins):
        raise InputError(f"cannot {action} fields of spins {left_space.spin} and {right_space.spin}")
    return right_space if left_space.spin == 0 else left_space


class Add(Rule):
    """The sum of two operands, or their difference if ``sign`` is -1."""

    def __init__(self, sign: int = 1) -> None:
        self.sign = sign

    def infer_space(self, left: Operand, right: Operand) -> Space | None:
        return _infer_common_space(left, right, "add")

    def evaluate(self, left: Value, right: Value) -> Value:
        are_fields = isinstance(left, Field) and isinstance(right, Field)
        if are_fields and not (left.caches_bases or right.caches_bases):
            # A sum is usually masked next, so the basis that is closer to pixels saves a transform.
            left = left.to(min(left.basis, right.basis))
        return left + right if self.sign > 0 else left - right

    def linearize(
        self, requires_gradient: Sequence[bool], left: Value, right: Value
    ) -> tuple[Value, Pullback]:
        def pull_back(gradient: Value) -> tuple[Value, Value]:
            left_gradient = right_gradient = None
            if requires_gradient[0]:
                left_gradient = rules.summand_gradient(left, gradient)
            if requires_gradient[1]:
                right_gradient = rules.summand_gradient(right, gradient if self.sign > 0 else -gradient)
            return left_gradient, right_gradient

        return self.evaluate(left, right), pull_back

    def format_call(self, left: Operand, right: Operand) -> Latex:
        right_term = format_latex(right)
        if self.sign < 0:
            right_term = Latex.from_factors(Latex("-1"), right_term)
        return Latex.from_terms(format_latex(left), right_term)


class Multiply(Rule):
    """The product of two operands. Fields are multiplied pixel by pixel."""

    def infer_space(self, left: Operand, right: Operand) -> Space | None:
        return _infer_common_space(left, right, "multiply", broadcast_spin_0=True)

    def evaluate(self, left: Value, right: Value) -> Value:
        return left * right

    def linearize(
        self, requires_gradient: Sequence[bool], left: Value, right: Value
    ) -> tuple[Value, Pullback]:
        def pull_back(gradient: Value) -> tuple[Value, Value]:
            return (
                rules.factor_gradient(left, gradient, right) if requires_gradient[0] else None,
                rules.factor_gradient(right, gradient, left) if requires_gradient[1] else None,
            )

        return left * right, pull_back

    def format_call(self, left: Operand, right: Operand) -> Latex:
        return Latex.from_factors(format_latex(left), format_latex(right))


class _ScaleTemplate(Multiply):
    """A product whose right factor is typeset as ``template_name``."""

    def __init__(self, template_name: str) -> None:
        self.template_name = template_name

    def format_call(self, left: Operand, right: Operand) -> Latex:
        return Latex.from_factors(format_latex(left), format_latex_name(self.template_name))


class Power(Rule):
    """An operand raised to a constant ``exponent``."""

    def __init__(self, exponent: float) -> None:
        self.exponent = exponent

    def infer_space(self, base: Operand) -> Space | None:
        return _infer_common_space(base, None, "take a power of")

    def evaluate(self, base: Value) -> Value:
        # A Python float would become complex or raise an exception where NumPy gives NaN or infinity.
        return (np.float64(base) if isinstance(base, Real) else base) ** self.exponent

    def linearize(self, requires_gradient: Sequence[bool], base: Value) -> tuple[Value, Pullback]:
        def pull_back(gradient: Value) -> tuple[Value]:
            return (gradient * Power(self.exponent - 1).evaluate(base) * self.exponent,)

        return self.evaluate(base), pull_back

    def format_call(self, base: Operand) -> Latex:
        return format_latex(base).with_superscript(format_latex(self.exponent))


class Log(Rule):
    """The natural logarithm of the absolute value of a number."""

    def evaluate(self, value: Scalar) -> Scalar:
        return np.log(abs(value))

    def linearize(self, requires_gradient: Sequence[bool], value: Scalar) -> tuple[Scalar, Pullback]:
        return self.evaluate(value), lambda gradient: (np.divide(gradient, value),)


class Entry(Rule):
    """The entry ``index`` of a vector, whose axis follows the batch axes."""

    def __init__(self, index: int) -> None:
        self.index = index

    def evaluate(self, vector: Array) -> Scalar:
        return vector[..., self.index]

    def linearize(self, requires_gradient: Sequence[bool], vector: Array) -> tuple[Scalar, Pullback]:
        def pull_back(gradient: Scalar) -> tuple[Array]:
            vector_gradient = np.zeros_like(vector, float, shape=(*np.shape(gradient), vector.shape[-1]))
            vector_gradient[..., self.index] = gradient
            return (vector_gradient,)

        return self.evaluate(vector), pull_back

    def format_call(self, vector: Operand) -> Latex:
        return Latex(f"{{{format_latex(vector)}}}_{{{self.index}}}")


class Dot(Rule):
    """The inner product of two fields."""

    def infer_space(self, left: Operand, right: Operand) -> None:
        if get_space(left) is None or get_space(right) is None:
            raise InputError(f"dot requires two fields; got {left!r:.80} and {right!r:.80}")
        _infer_common_space(left, right, "take the inner product of")

    def evaluate(self, left: Field, right: Field) -> Array:
        return fields.dot(left, right)

    def linearize(
        self, requires_gradient: Sequence[bool], left: Field, right: Field
    ) -> tuple[Array, Pullback]:
        def pull_back(gradient: Scalar) -> tuple[Field | None, Field | None]:
            return (
                right * gradient if requires_gradient[0] else None,
                left * gradient if requires_gradient[1] else None,
            )

        return fields.dot(left, right), pull_back

    def format_call(self, left: Operand, right: Operand) -> Latex:
        return Latex.from_factors(format_latex(left).with_superscript(r"\dagger"), format_latex(right))


def dot(left: Field | Expression, right: Field | Expression) -> Operand:
    """Compute the inner product of two fields: the sum of their product over pixels and components.

    The result is the same in every basis, and has no factor of pixel area.

    Args:
        left: A field or a field-valued expression.
        right: A field or expression of the same grid and spin, in any basis. The batch shapes broadcast.

    Returns:
        One float64 number per batch element, on the fields' device. If either argument is an expression,
        the result is an expression.

    Raises:
        InputError: If an argument is not a field, the grids or spins differ, or the batch shapes do not
            broadcast.
    """
    return apply_rule(Dot(), left, right)


def power(base: Operand, exponent: float) -> Operand:
    """Return ``base ** exponent``, with NaN where that is not a real number."""
    is_identity = exponent == 1 and get_space(base) is None  # any power converts a field to pixels
    return base if is_identity else apply_rule(Power(float(exponent)), base)


def scale_template(template: Field, name: str, amplitude: Operand) -> Operand:
    """Return ``amplitude * template``, in whose LaTeX the template appears as ``name``."""
    return apply_rule(_ScaleTemplate(name), amplitude, template)


def _build_call(rule: Rule, *operands: Operand) -> Call:
    """Build an arithmetic node with a private, dimensionless copy of each array among its operands."""
    constants = (convert_quantity(operand, "a number in an expression") for operand in operands)
    return Call(rule, *(_copy_array(constant) for constant in constants))


def _copy_array(operand: Operand) -> Operand:
    return freeze_array(operand.copy()) if isinstance(operand, AnyArray) else operand  # type: ignore[attr-defined]


def _build_sum(left: Operand, right: Operand) -> Operand:
    if isinstance(left, Real) and left == 0:  # the start value of sum()
        return right
    return _build_call(Add(), left, right)


def _build_difference(left: Operand, right: Operand) -> Call:
    return _build_call(Add(-1), left, right)


def _build_product(left: Operand, right: Operand) -> Call:
    return _build_call(Multiply(), left, right)


def _reject_operands(left: object, right: object) -> object:
    """Return ``NotImplemented``, so that Python tries the reflected method of the other operand."""
    return NotImplemented


def register_operand_types(*operand_types: type) -> None:
    """Allow values of these types in sums, differences and products with expressions."""
    for dispatcher, build_node in (
        (rules.add, _build_sum),
        (rules.subtract, _build_difference),
        (rules.multiply, _build_product),
    ):
        dispatcher.add((Expression, operand_types), build_node)
        dispatcher.add((operand_types, Expression), build_node)


register_operand_types(Expression, Field, *SCALAR_TYPES)
for _dispatcher in (rules.add, rules.subtract, rules.multiply, rules.power):
    _dispatcher.add((object, object), _reject_operands)
rules.power.add((Expression, Real), power)


@rules.entry.register(Expression, object)
def _build_entry(vector: Expression, index: object) -> Call:
    if not vector.shape or not isinstance(index, Integral):
        raise InputError(f"only a vector can be indexed, and only by an integer; got {vector!r}[{index!r}]")
    (length,) = vector.shape
    if not -length <= int(index) < length:
        # IndexError, not InputError, since it ends an iteration over the entries.
        raise IndexError(f"{vector!r} has {length} entries; index {index} is out of range")
    return Call(Entry(int(index) % length), vector)


@rules.summand_gradient.register(object, object)
def _propagate_gradient(summand: object, gradient: Value) -> Value:
    return gradient


@rules.summand_gradient.register(SCALAR_TYPES, Field)
def _sum_gradient_over_pixels(summand: Scalar, gradient: Field) -> Array:
    return gradient.to(Basis.STOKES_MAP).planes.sum(axis=(-3, -2, -1), dtype=np.float64)


@rules.factor_gradient.register(object, object, object)
def _compute_factor_gradient(factor: object, gradient: Value, other_factor: Value) -> Value:
    return gradient * other_factor


@rules.factor_gradient.register(SCALAR_TYPES, Field, Field)
def _compute_scalar_factor_gradient(factor: Scalar, gradient: Field, other_factor: Field) -> Array:
    return fields.dot(gradient, other_factor)


@rules.factor_gradient.register(Field, Field, Field)
def _compute_field_factor_gradient(factor: Field, gradient: Field, other_factor: Field) -> Field:
    product = gradient * other_factor
    if factor.spin == product.spin:
        return product
    return Map.wrap(product.planes.sum(axis=-3), product.grid)  # the factor multiplied every component
