"""Application of an operator to a field or an expression, its gradients, and the generic adjoint."""

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from fieldlens.errors import InputError
from fieldlens.expressions import (
    Call,
    Expression,
    Latex,
    Operand,
    Program,
    Pullback,
    Rule,
    Symbol,
    Value,
    format_latex,
    get_space,
)
from fieldlens.fields import Field, Space
from fieldlens.operators import rules
from fieldlens.operators.base import Operator


class Apply(Rule):
    """The node ``operator @ field``. Its arguments are the field, then the operator's expressions."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    @property
    def key(self) -> Hashable:
        return Apply, self.operator.key

    def infer_space(self, field: Field | Expression, *arguments: Operand) -> Space:
        return self.operator.resolve_output_space(get_space(field))

    def evaluate(self, field: Field, *values: Value) -> Field:
        return self.operator.bind(iter(values)) @ field

    rebuild = evaluate

    def linearize(
        self, requires_gradient: Sequence[bool], field: Field, *values: Value
    ) -> tuple[Field, Pullback]:
        operator = self.operator.bind(iter(values))
        if not any(requires_gradient[1:]):
            no_gradients = [None for _ in values]
            return operator @ field, lambda gradient: (operator.H @ gradient, *no_gradients)
        if isinstance(self.operator, WrapperOperator):
            return self.operator.linearize_inner(field, values)

        names = [name for name, value in self.operator.arguments.items() if isinstance(value, Expression)]
        if len(names) != len(values):
            raise InputError(
                f"{type(operator).__name__} must store each expression directly as an attribute to be "
                f"differentiated; {len(values) - len(names)} of {len(values)} are in tuples or operators"
            )
        required_names = [
            name for name, is_required in zip(names, requires_gradient[1:], strict=True) if is_required
        ]
        result, operator_pullback = operator.linearize(field, required_names)

        def pull_back(gradient: Field) -> tuple[Value, ...]:
            field_gradient, gradients_by_name = operator_pullback(gradient)
            gradients = (gradients_by_name[name] if name in required_names else None for name in names)
            return field_gradient, *gradients

        return result, pull_back

    def format_call(self, field: Field | Expression, *arguments: Operand) -> Latex:
        return Latex.from_factors(self.operator.to_latex(), format_latex(field))


class WrapperOperator(Operator):
    """An operator that is a function of another one, ``inner``, and is differentiated through it."""

    def __init__(self, inner: Operator) -> None:
        if inner.result_space and not isinstance(self, Adjoint):
            raise InputError(
                f"{inner!r} maps to a different space, {inner.result_space}, so it has no inverse or root"
            )
        self.inner = inner
        self.grid = inner.result_space.grid if inner.result_space else inner.grid
        self.spin = inner.result_space.spin if inner.result_space else inner.spin

    def resolve_input_space(self, space: Space | None = None) -> Space:
        if self.result_space:
            return super().resolve_input_space(space)
        return self.inner.resolve_input_space(space)

    def linearize_inner(self, field: Field, values: Sequence[Value]) -> tuple[Field, Pullback]:
        """Compute the result and the pullback of an ``Apply`` node.

        Args:
            field: The input field.
            values: The values of ``expressions``.

        Returns:
            The result, and a function from its gradient to the gradients of ``field`` and ``values``.

        Raises:
            InputError: If the operator cannot be differentiated with respect to its symbols.
        """
        raise InputError(
            f"{type(self).__name__} has no closed form, so it has no gradient with respect to its symbols"
        )


def compute_bilinear_gradients(
    operator: Operator, values: Sequence[Value], left: Field, right: Field
) -> list[Any]:
    """Differentiate ``dot(left, operator @ right)`` with respect to ``operator.expressions``, at ``values``.

    The gradient is None for an expression on which the product does not depend.
    """
    placeholders = [Symbol(str(index), get_space(value)) for index, value in enumerate(values)]
    values_by_name = {symbol.name: value for symbol, value in zip(placeholders, values, strict=True)}
    program = Program(operator.bind(iter(placeholders)) @ right)
    _, pull_back = program.linearize(values_by_name, values_by_name.keys())
    gradients = pull_back(left)
    return [gradients.get(name) for name in values_by_name]


class Adjoint(WrapperOperator):
    """The adjoint of an operator that defines ``apply_adjoint``."""

    def __init__(self, inner: Operator) -> None:
        super().__init__(inner)
        self.orthogonal = inner.orthogonal
        self.result_space = inner.resolve_input_space() if inner.result_space else None

    def apply(self, field: Field) -> Field:
        return self.inner.apply_adjoint(field)

    def apply_adjoint(self, field: Field) -> Field:
        return self.inner @ field

    def linearize_inner(self, field: Field, values: Sequence[Value]) -> tuple[Field, Pullback]:
        inner = self.inner.bind(iter(values))

        def pull_back(gradient: Field) -> tuple[Value, ...]:
            return inner @ gradient, *compute_bilinear_gradients(self.inner, values, field, gradient)

        return inner.apply_adjoint(field), pull_back

    def format_default_latex(self) -> Latex:
        return self.inner.to_latex().with_superscript(r"\dagger")


@rules.apply.register(Operator, Field)
def _apply_to_field(operator: Operator, field: Field) -> Field | Expression | Operator:
    if operator.expressions:
        return _apply_to_expression(operator, field)
    operator.resolve_input_space(Space.from_field(field))
    result = operator.apply(field)
    if not isinstance(result, Field):
        raise InputError(f"{type(operator).__name__}.apply must return a field; got {type(result).__name__}")
    return result


@rules.apply.register(Operator, Expression)
def _apply_to_expression(operator: Operator, operand: Field | Expression) -> Expression | Operator:
    if get_space(operand) is None:  # a scalar acts as a multiple of the identity
        return operator * operand
    return Call(Apply(operator), operand, *operator.expressions)


@rules.apply.register(Operator, object)
def _reject_operand(operator: Operator, operand: object) -> NoReturn:
    raise InputError(
        f"the right operand of @ must be a field or an operator; got {type(operand).__name__}. "
        "Wrap an array in a field, as in Map(array, grid)"
    )


rules.adjoint.add((Operator,), Adjoint)
rules.adjoint.add((Adjoint,), lambda adjoint: adjoint.inner)
rules.inverse.add((Adjoint,), lambda adjoint: adjoint.inner.inv.H)
rules.pseudo_inverse.add((Adjoint,), lambda adjoint: adjoint.inner.pinv.H)
rules.log_determinant.add((Adjoint, Space), lambda adjoint, space: adjoint.inner.logdet(space))
rules.rank.add((Adjoint, Space), lambda adjoint, space: rules.rank(adjoint.inner, space))
rules.fourier_diagonal_approximation.add(
    (Adjoint, Space), lambda adjoint, space: rules.fourier_diagonal_approximation(adjoint.inner, space)
)
