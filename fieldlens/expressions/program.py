"""Evaluation and reverse-mode differentiation of expressions, with common subexpressions computed once."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from fieldlens.errors import InputError
from fieldlens.expressions.graph import (
    Call,
    Expression,
    Operand,
    Pullback,
    Rule,
    Symbol,
    Value,
    collect_symbols,
)
from fieldlens.expressions.rewriting import make_node_key, walk_graph
from fieldlens.fields import Field


class _Instruction(NamedTuple):
    """Applies ``rule`` to the values in the slots ``sources``, and stores the result in ``target``."""

    target: int
    rule: Rule
    sources: tuple[int, ...]


# The target slot, pullback and source slots of each differentiated instruction.
type _Tape = list[tuple[int, Pullback, tuple[int, ...]]]


class Program:
    """Expressions compiled to a sequence of instructions, for repeated evaluation.

    Each input, constant and intermediate result has a numbered slot. An operation whose result is not a real
    number gives NaN, without a warning.
    """

    def __init__(self, *outputs: Operand) -> None:
        self.symbols = collect_symbols(outputs)
        self._initial_slots: list[Value] = []  # None for inputs and intermediate results
        self._input_slots: dict[str, int] = {}
        self._instructions: list[_Instruction] = []
        slots_by_id: dict[int, int] = {}
        slots_by_key: dict[Hashable, int] = {}

        def resolve_slot(operand: Operand) -> int:
            return slots_by_id[id(operand)] if isinstance(operand, Expression) else self._add_slot(operand)

        for node in walk_graph(*outputs):
            if isinstance(node, Symbol):
                slots_by_id[id(node)] = self._input_slots[node.name] = self._add_slot(None)
            elif isinstance(node, Call):
                key = make_node_key(node, slots_by_id)
                if key not in slots_by_key:
                    slots_by_key[key] = self._add_slot(None)
                    sources = tuple(map(resolve_slot, node.arguments))
                    self._instructions.append(_Instruction(slots_by_key[key], node.rule, sources))
                slots_by_id[id(node)] = slots_by_key[key]
        self._output_slots = [resolve_slot(output) for output in outputs]
        use_counts = Counter(source for _, _, sources in self._instructions for source in sources)
        self._reused_slots = {source for source, count in use_counts.items() if count > 1}
        self._last_consumers = {
            source: target for target, _, sources in self._instructions for source in sources
        }

    def _add_slot(self, constant: Value) -> int:
        self._initial_slots.append(constant)
        return len(self._initial_slots) - 1

    def _cache_bases_if_reused(self, slot: int, value: Value) -> Value:
        return value.remembering() if slot in self._reused_slots and isinstance(value, Field) else value

    def evaluate(self, values: Mapping[str, Value]) -> list[Value]:
        """Return the value of each output, given the ``values`` of the symbols by name."""
        return self.linearize(values, ())[0]

    def linearize(
        self, values: Mapping[str, Value], names: Collection[str]
    ) -> tuple[list[Value], Callable[[Value], dict[str, Value]]]:
        """Evaluate the outputs, and record a tape for the gradients of the first output.

        Args:
            values: The value of every symbol, by name.
            names: The symbols with respect to which gradients are required.

        Returns:
            The value of each output, and a function that can be called once. It maps a gradient with respect
            to the first output to the gradients with respect to ``names``, and omits the symbols that the
            first output does not depend on.

        Raises:
            InputError: If ``values`` lacks a symbol.
        """
        if missing_names := [name for name in self._input_slots if name not in values]:
            raise InputError(f"no value was given for {', '.join(missing_names)}")
        slots = list(self._initial_slots)
        for name, slot in self._input_slots.items():
            slots[slot] = self._cache_bases_if_reused(slot, values[name])
        # A slot is active if it depends on one of ``names``.
        active_types = {slot: type(slots[slot]) for name, slot in self._input_slots.items() if name in names}
        tape: _Tape = []
        with np.errstate(all="ignore"):
            for target, rule, sources in self._instructions:
                requires_gradient = [source in active_types for source in sources]
                if any(requires_gradient):
                    value, pullback = rule.linearize(
                        requires_gradient, *(slots[source] for source in sources)
                    )
                    tape.append((target, pullback, sources))
                    active_types[target] = type(value)
                else:
                    value = rule.evaluate(*(slots[source] for source in sources))
                slots[target] = self._cache_bases_if_reused(target, value)
                for source in sources:
                    if self._last_consumers[source] == target and source not in self._output_slots:
                        slots[source] = None  # frees its memory
        outputs = [slots[slot] for slot in self._output_slots]
        return outputs, partial(self._backpropagate, tape, active_types)

    def _backpropagate(
        self, tape: _Tape, active_types: Mapping[int, type], output_gradient: Value
    ) -> dict[str, Value]:
        """Consume ``tape``, and return the gradients with respect to the active inputs."""
        contributions: dict[int, list[Value]] = {self._output_slots[0]: [output_gradient]}
        with np.errstate(all="ignore"):
            while tape:
                target, pullback, sources = tape.pop()
                if target not in contributions:
                    continue
                source_gradients = pullback(_sum_gradients(contributions.pop(target), active_types[target]))
                for source, source_gradient in zip(sources, source_gradients, strict=True):
                    if source_gradient is not None and source in active_types:
                        contributions.setdefault(source, []).append(source_gradient)
        return {
            name: _sum_gradients(contributions[slot], active_types[slot])
            for name, slot in self._input_slots.items()
            if slot in active_types and slot in contributions
        }


def _sum_gradients(gradients: list[Value], value_type: type) -> Value:
    """Sum the gradients with respect to one value. Fields in mixed bases are summed in that value's basis."""
    if not issubclass(value_type, Field) or len({type(term) for term in gradients}) == 1:
        return reduce(add, gradients)
    field_classes = dict.fromkeys(type(term) for term in gradients)
    sums_by_basis = (
        reduce(add, (term for term in gradients if type(term) is field_class))
        for field_class in field_classes
    )
    return reduce(add, (basis_sum.to(value_type) for basis_sum in sums_by_basis))


def evaluate(expression: Operand, /, **values: Value) -> Value:
    """Evaluate an expression.

    Args:
        expression: An expression of symbols such as ``Latent`` and ``Parameter``. A constant is returned
            unchanged.
        **values: The value of every symbol by name: a field, a number or an array. Defaults of parameters are
            not applied, and unused names are ignored. Leading axes are a batch.

    Returns:
        A field, or an array of one number per batch element. A result that is not a real number is NaN.

    Raises:
        InputError: If a symbol has no value.

    Example:
        >>> A = fl.Parameter("A", 1.0)
        >>> fl.evaluate(2 * A + 1, A=3.0)
        7.0
    """
    return Program(expression).evaluate(values)[0]


def gradient(expression: Expression, /, **values: Value) -> dict[str, Value]:
    """Compute the gradient of a number-valued expression by reverse-mode automatic differentiation.

    Args:
        expression: An expression whose value is one number per batch element, such as ``dot(a, b)``.
        **values: The value of every symbol by name, as in ``evaluate``.

    Returns:
        The gradient with respect to each symbol by name, for each batch element separately. For a field
        ``f`` it is the field ``g`` such that a change ``df`` changes the expression by ``dot(g, df)``.

    Raises:
        InputError: If ``expression`` is a constant or is field-valued, or a symbol has no value.
    """
    if not isinstance(expression, Expression) or expression.space is not None:
        raise InputError(f"expression must be number-valued, such as dot(a, b); got {expression!r:.80}")
    (value,), compute_gradients = Program(expression).linearize(values, values)
    return compute_gradients(np.ones_like(value))
