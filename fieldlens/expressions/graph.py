"""The nodes of an expression graph: symbols, and rules applied to other nodes and to constants."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from fieldlens.errors import InputError
from fieldlens.expressions import rules
from fieldlens.expressions.latex import Latex, format_latex_name
from fieldlens.fields import Field, Space

# The value of a node: a field, a number, an array, or any type that a layer above adds rules for.
type Value = Any
# An expression or a value. Arithmetic gives an expression if any operand is one, and a value otherwise.
type Operand = Any
# Maps the gradient with respect to a rule's result to the gradients with respect to its arguments. An entry
# is None if that gradient is not required.
type Pullback = Callable[[Value], Sequence[Value]]


class Expression:
    """A node of the graph, whose value is determined by the values of its symbols.

    Attributes:
        space: The space of a field-valued expression, or None.
        shape: The shape of a vector-valued expression, without batch axes.
        symbols: The symbols that the expression depends on, by name.
    """

    __array_ufunc__ = None  # an array on the left of an operator defers to this class

    space: Space | None
    shape: tuple[int, ...] = ()
    symbols: Mapping[str, "Symbol"]

    def __add__(self, other: Operand) -> Operand:
        return rules.add(self, other)

    def __radd__(self, other: Operand) -> Operand:
        return rules.add(other, self)

    def __sub__(self, other: Operand) -> Operand:
        return rules.subtract(self, other)

    def __rsub__(self, other: Operand) -> Operand:
        return rules.subtract(other, self)

    def __mul__(self, other: Operand) -> Operand:
        return rules.multiply(self, other)

    def __rmul__(self, other: Operand) -> Operand:
        return rules.multiply(other, self)

    def __rmatmul__(self, other: Operand) -> Operand:
        """Treat a number as that multiple of the identity operator."""
        return self.__rmul__(other) if np.isscalar(other) else NotImplemented

    def __matmul__(self, other: Operand) -> Operand:
        """Treat a number-valued expression as that multiple of the identity operator."""
        return self * other if self.space is None else NotImplemented

    def __truediv__(self, other: Operand) -> Operand:
        return self * other**-1.0

    def __rtruediv__(self, other: Operand) -> Operand:
        return other * self**-1

    def __pow__(self, exponent: float) -> Operand:
        return rules.power(self, exponent)

    def __neg__(self) -> Operand:
        return -1.0 * self

    def __getitem__(self, index: int | str) -> Operand:
        """Select an entry of a vector by index, or a component of a field by name."""
        return rules.entry(self, index)

    def __bool__(self) -> bool:
        raise InputError(f"{self!r} has no truth value until it is evaluated")

    def __repr__(self) -> str:
        return f"<expression in {', '.join(self.symbols)}>"

    def _repr_latex_(self) -> str:
        return f"${self.to_latex()}$"

    def to_latex(self) -> Latex:
        """Return the expression as LaTeX, without math delimiters."""
        raise NotImplementedError


class Rule:
    """A differentiable operation. It defines how a ``Call`` node is evaluated, differentiated and typeset."""

    @property
    def key(self) -> Hashable:
        """A value that is equal for rules that compute the same function."""
        return make_identity_key((type(self), *vars(self).values()))

    def infer_space(self, *arguments: Operand) -> Space | None:
        """Return the space of a field-valued result. Raises ``InputError`` for incompatible arguments."""
        return None

    def infer_shape(self, *arguments: Operand) -> tuple[int, ...]:
        """Return the shape of a vector-valued result."""
        return ()

    def evaluate(self, *values: Value) -> Value:
        """Compute the result from the values of the arguments."""
        raise NotImplementedError

    def linearize(self, requires_gradient: Sequence[bool], *values: Value) -> tuple[Value, Pullback]:
        """Compute the result and its pullback. ``requires_gradient`` has one flag per argument."""
        raise NotImplementedError

    def format_call(self, *arguments: Operand) -> Latex:
        """Format the application of this rule to ``arguments`` as LaTeX."""
        return format_latex_name(type(self).__name__, arguments)

    def rebuild(self, *arguments: Operand) -> Operand:
        """Apply this rule to new arguments when a graph is rewritten."""
        return apply_rule(self, *arguments)


class Symbol(Expression):
    """A named variable: a field of ``space``, a number, or a vector of ``shape``."""

    def __init__(self, name: str, space: Space | None = None, shape: tuple[int, ...] = ()) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"name, the first argument, must be a non-empty string; got {name!r}")
        self.name = name
        self.space = space
        self.shape = shape

    @property
    def symbols(self) -> Mapping[str, "Symbol"]:  # type: ignore[override]
        return {self.name: self}

    def get_example_value(self) -> Value:
        """Return a value that is valid as a factor, a divisor and a lensing potential: all ones."""
        return np.ones(self.shape)[()] if self.space is None else self.space.zeros() + 1.0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def to_latex(self) -> Latex:
        return format_latex_name(self.name)


class Call(Expression):
    """A rule applied to arguments, at least one of which is an expression."""

    def __init__(self, rule: Rule, *arguments: Operand) -> None:
        self.rule = rule
        self.space = rule.infer_space(*arguments)
        self.symbols = collect_symbols(arguments)
        self.shape = rule.infer_shape(*arguments)
        # A constant field is converted to each basis at most once.
        self.arguments: tuple[Operand, ...] = tuple(
            argument.remembering() if isinstance(argument, Field) else argument for argument in arguments
        )

    def to_latex(self) -> Latex:
        return self.rule.format_call(*self.arguments)


def apply_rule(rule: Rule, *arguments: Operand) -> Operand:
    """Build a ``Call`` if any argument is an expression, and otherwise evaluate the rule."""
    if any(isinstance(argument, Expression) for argument in arguments):
        return Call(rule, *arguments)
    return rule.evaluate(*arguments)


def collect_symbols(operands: Iterable[Operand]) -> dict[str, Symbol]:
    """Return the symbols in ``operands`` by name. Raises ``InputError`` if two symbols have one name."""
    symbols: dict[str, Symbol] = {}
    for operand in operands:
        if not isinstance(operand, Expression):
            continue
        for name, symbol in operand.symbols.items():
            if symbols.setdefault(name, symbol) is not symbol:
                raise InputError(f"two different symbols are named {name!r}: create one symbol and reuse it")
    return symbols


def get_space(operand: Operand) -> Space | None:
    """Return the space of a field or a field-valued expression, and None for any other operand."""
    if isinstance(operand, Field):
        return Space.from_field(operand)
    return operand.space if isinstance(operand, Expression) else None


def make_identity_key(constant: object) -> Any:
    """Return a hashable key that compares numbers, strings and tuples by value, and the rest by identity."""
    if isinstance(constant, tuple):
        return tuple(map(make_identity_key, constant))
    if isinstance(constant, Field):
        return type(constant), id(constant.array)
    if constant is None or isinstance(constant, Real | str):
        return constant
    return type(constant), id(constant)
