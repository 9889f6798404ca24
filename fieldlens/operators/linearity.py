"""Extraction of the linear operator from an expression that is affine in a field."""

from functools import reduce
from operator import add

from fieldlens.expressions import Call, Operand, Symbol, collect_symbols, get_space
from fieldlens.expressions.algebra import Add, Multiply
from fieldlens.fields import Basis
from fieldlens.operators.application import Apply
from fieldlens.operators.base import Operator
from fieldlens.operators.composite import Identity, as_operator
from fieldlens.operators.diagonal import Diagonal


class NotLinearError(Exception):
    """The expression does not have the form ``A @ field + offset``."""


def depends_on(value: object, symbol: Symbol) -> bool:
    """Return whether an expression or an operator contains ``symbol``."""
    expressions = value.expressions if isinstance(value, Operator) else [value]
    return symbol.name in collect_symbols(expressions)


def extract_linear_operator(expression: Operand, field: Symbol) -> Operator:
    """Return A such that ``expression`` is ``A @ field + offset``, with A and offset independent of field.

    Raises:
        NotLinearError: If ``expression`` has another form, or does not contain ``field``.
    """
    if expression is field:
        return Identity()
    if not isinstance(expression, Call) or expression.space is None:
        raise NotLinearError
    rule = expression.rule
    arguments = expression.arguments
    dependent_arguments = [argument for argument in arguments if depends_on(argument, field)]

    if isinstance(rule, Apply) and not depends_on(rule.operator, field):
        return rule.operator @ extract_linear_operator(arguments[0], field)
    if isinstance(rule, Add) and dependent_arguments:
        terms = [
            sign * extract_linear_operator(summand, field)
            for sign, summand in zip((1, rule.sign), arguments, strict=True)
            if depends_on(summand, field)
        ]
        return reduce(add, terms)
    if isinstance(rule, Multiply) and len(dependent_arguments) == 1:
        (dependent,) = dependent_arguments
        if dependent.space == expression.space:
            coefficient = arguments[1] if arguments[0] is dependent else arguments[0]
            is_scalar = get_space(coefficient) is None
            factor = as_operator(coefficient) if is_scalar else Diagonal(coefficient, Basis.STOKES_MAP)
            return factor @ extract_linear_operator(dependent, field)
    raise NotLinearError
