"""Example values of expressions, which determine the basis of a field-valued expression."""

import numpy as np

from fieldlens.expressions.algebra import Add
from fieldlens.expressions.graph import Call, Expression, Value
from fieldlens.expressions.rewriting import walk_graph
from fieldlens.fields import Basis, Field


def evaluate_example(expression: Expression) -> Value:
    """Evaluate ``expression`` at its symbols' example values, in the basis that concrete arithmetic gives."""
    values: dict[int, Value] = {}
    for node in walk_graph(expression):
        if not isinstance(node, Call):
            values[id(node)] = node.get_example_value()  # type: ignore[attr-defined]
            continue
        arguments = [
            values[id(argument)] if isinstance(argument, Expression) else argument
            for argument in node.arguments
        ]
        with np.errstate(all="ignore"):
            value = node.rule.evaluate(*arguments)
        if isinstance(node.rule, Add) and isinstance(value, Field):
            # The rule picks the cheapest basis, whereas a concrete sum is in its left operand's.
            is_sum_of_fields = all(isinstance(argument, Field) for argument in arguments)
            value = value.to(arguments[0].basis if is_sum_of_fields else Basis.STOKES_MAP)
        values[id(node)] = value
    return values[id(expression)]
