"""The base class of linear operators."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import cached_property, wraps
from typing import Any, Self

import numpy as np

from fieldlens.errors import InputError
from fieldlens.expressions import (
    Expression,
    Latex,
    Operand,
    Value,
    collect_symbols,
    format_latex_name,
    rewrite_graph,
    substitute,
)
from fieldlens.expressions.graph import make_identity_key
from fieldlens.fields import Field, Grid, Space, Spin
from fieldlens.operators import rules
from fieldlens.operators.broadcasting import broadcast_batch_shapes

# Maps the gradient with respect to ``operator @ field`` to the gradient with respect to the field and
# the gradients with respect to the operator's arguments, by attribute name.
type OperatorPullback = Callable[[Field], tuple[Field, dict[str, Value]]]


def _seal_after_init(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wrap ``__init__`` so that the operator is immutable once the outermost ``__init__`` returns."""

    @wraps(initialize)
    def initialize_and_seal(self: "Operator", *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if type(self).__init__ is initialize_and_seal:  # false in a call through super()
            object.__setattr__(self, "_sealed", True)

    return initialize_and_seal


class Operator:
    """A linear map from fields to fields, by default of the same spin and grid.

    ``A @ field`` applies an operator and ``A @ B`` composes two. Operators can be added, and multiplied by
    real numbers. They are immutable: no attribute can be set after ``__init__`` returns.

    A subclass stores its arguments as attributes and defines ``apply``, and also ``apply_adjoint`` unless it
    is self-adjoint. An argument may be an expression. ``apply`` then runs on a copy of the operator that
    contains the expression's value, and ``argument_gradients`` supplies the gradient with respect to it.

    Attributes:
        grid: The grid of the input fields, or None if any grid is accepted.
        spin: The spin of the input fields, or None if any spin is accepted.
        result_space: The output space if it differs from the input space. Requires ``grid`` and ``spin``.
        self_adjoint: True only if the operator is known to equal its adjoint.
        positive: True only if the operator is known to be positive semi-definite.
        orthogonal: True only if the adjoint is known to be the inverse.
        label: The LaTeX that ``named`` assigned, or None.
    """

    __slots__ = ("__dict__", "__weakref__", "_sealed")
    __array_ufunc__ = None  # makes ``array * operator`` call ``__rmul__``

    grid: Grid | None = None
    spin: Spin | None = None
    result_space: Space | None = None
    self_adjoint: bool = False
    positive: bool = False
    orthogonal: bool = False
    label: Latex | None = None
    _sealed: bool

    @_seal_after_init
    def __init__(self) -> None:
        pass

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = _seal_after_init(cls.__init__)  # type: ignore[method-assign]

    def apply(self, field: Field) -> Field:
        """Compute the action on a field. Subclasses define this method; callers write ``self @ field``.

        Args:
            field: A field of the input space, in any basis and with any batch shape.

        Returns:
            The result, in any basis.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply")

    def apply_adjoint(self, field: Field) -> Field:
        """Compute the action of the adjoint. Callers write ``self.H @ field``.

        Args:
            field: A field of the output space, in any basis and with any batch shape.

        Returns:
            The result, in any basis.

        Raises:
            NotImplementedError: If the subclass neither overrides this method nor is ``self_adjoint``.
        """
        if self.self_adjoint:
            return self.apply(field)
        raise NotImplementedError(f"{type(self).__name__} must define apply_adjoint or set self_adjoint")

    def argument_gradients(self, field: Field, gradient: Field) -> dict[str, Value]:
        """Differentiate ``dot(gradient, self @ field)`` with respect to the operator's arguments.

        Args:
            field: The input field.
            gradient: The gradient with respect to ``self @ field``.

        Returns:
            The gradient with respect to each argument that may be an expression, by attribute name.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has a symbolic argument, so it must define argument_gradients"
        )

    def linearize(self, field: Field, requires_gradient: Collection[str]) -> tuple[Field, OperatorPullback]:
        """Compute ``self @ field`` and its pullback. Override this method if the two can share work.

        Args:
            field: The input field.
            requires_gradient: The attribute names of the arguments whose gradients are needed.

        Returns:
            The result, and a function that maps the gradient with respect to the result to a pair: the
            gradient with respect to ``field``, and a dict like the result of ``argument_gradients``.
        """

        def pull_back(gradient: Field) -> tuple[Field, dict[str, Value]]:
            return self.H @ gradient, self.argument_gradients(field, gradient)

        return self @ field, pull_back

    def __matmul__(self, other: Any) -> Any:
        return rules.apply(self, other)

    def __mul__(self, scalar: Operand) -> Any:
        return rules.scale(scalar, self)

    __rmul__ = __rmatmul__ = __mul__

    def __truediv__(self, scalar: Operand) -> Any:
        return self * (1.0 / scalar)

    def __neg__(self) -> "Operator":
        return self * -1.0

    def __add__(self, other: Any) -> Any:
        return rules.add(self, other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    @cached_property
    def H(self) -> "Operator":
        """The adjoint."""
        return self if self.self_adjoint else rules.adjoint(self)

    @cached_property
    def inv(self) -> "Operator":
        """The inverse.

        Without a closed form this is an ``Inverse``, which runs conjugate gradient each time it is applied.
        Known null modes raise ``SingularError``, here or when the inverse is applied.
        """
        return self.H if self.orthogonal else rules.inverse(self)

    @cached_property
    def pinv(self) -> "Operator":
        """The Moore-Penrose pseudo-inverse, which maps null modes to zero."""
        return self.H if self.orthogonal else rules.pseudo_inverse(self)

    @cached_property
    def sqrt(self) -> "Operator":
        """An operator S such that ``S @ S.H`` equals this operator, which must be positive."""
        return rules.square_root(self)

    def logdet(self, space: Space | None = None) -> Operand:
        """Compute the log of the absolute determinant, over the non-null modes.

        Without a closed form this is a stochastic estimate from seeded probes; see ``estimate_logdet``.

        Args:
            space: The input space. Defaults to the operator's own; see ``resolve_input_space``.

        Returns:
            One number per batch element, or an expression if the operator is symbolic.

        Raises:
            InputError: If ``space`` is incompatible, or is omitted and ``grid`` is None.
            SingularError: If the operator has null modes and no closed form.
        """
        return 0.0 if self.orthogonal else rules.log_determinant(self, self.resolve_input_space(space))

    def sample(
        self, rng: np.random.Generator | int | None, batch: tuple[int, ...] = (), space: Space | None = None
    ) -> Operand:
        """Draw a zero-mean Gaussian field whose covariance is this operator.

        Args:
            rng: A random generator, or a seed for ``numpy.random.default_rng``.
            batch: The batch shape, which is broadcast with ``batch_shape``. The elements are independent.
            space: The space of the field. Defaults to the operator's own; see ``resolve_input_space``.

        Returns:
            A field, or an expression if the operator is symbolic.

        Raises:
            InputError: If the operator is not a covariance, or ``batch`` or ``space`` is incompatible.
            ConvergenceError: If the iterative square root finds that the operator is not positive.
        """
        batch = broadcast_batch_shapes(batch, self.batch_shape)
        return rules.sample(self, self.resolve_input_space(space), np.random.default_rng(rng), batch)

    def fourier_approximation(self, space: Space | None = None) -> "Operator":
        """Approximate the operator by a positive Fourier diagonal, for use in preconditioners.

        Args:
            space: The input space. Defaults to the operator's own; see ``resolve_input_space``.

        Returns:
            A ``Diagonal`` whose entries approximate the operator's gain on each T, E and B mode.

        Raises:
            InputError: If the operator is symbolic or has a ``result_space``.
        """
        self.require_concrete()
        if self.result_space:
            raise InputError(
                f"fourier_approximation requires equal input and output spaces, but {self!r} maps to "
                f"{self.result_space}. Approximate A.H @ A instead"
            )
        return rules.fourier_diagonal_approximation(self, self.resolve_input_space(space))

    def require_concrete(self) -> None:
        """Check that no argument is an expression.

        Raises:
            InputError: If the operator is symbolic.
        """
        if self.expressions:
            symbol_names = ", ".join(collect_symbols(self.expressions))
            raise InputError(f"{self!r} is symbolic: substitute {symbol_names} first, with .given({{...}})")

    def resolve_input_space(self, space: Space | None = None) -> Space:
        """Validate an input space, or return the default one.

        Args:
            space: The space to validate, or None.

        Returns:
            ``space`` if given. Otherwise the space of ``grid`` and ``spin``, with ``min_spin`` in place of
            a ``spin`` of None.

        Raises:
            InputError: If the grid or spin of ``space`` is incompatible, or both ``space`` and ``grid`` are
                None.
        """
        if space is None:
            if self.grid is None:
                raise InputError(f"{self!r} acts on any grid, so space=Space(grid, spin) is required")
            return Space(self.grid, self.min_spin if self.spin is None else self.spin)
        if self.grid is not None:
            self.grid.require_same(space.grid, "apply an operator to a field")
        if self.spin is not None and self.spin != space.spin:
            raise InputError(f"{self!r} requires fields of spin {self.spin}; got spin {space.spin}")
        return space

    def resolve_output_space(self, space: Space | None = None) -> Space:
        """Return the space of the results.

        Args:
            space: The input space, which ``resolve_input_space`` validates or supplies.

        Returns:
            ``result_space`` if it is set, otherwise the input space.
        """
        space = self.resolve_input_space(space)
        return self.result_space or space

    @property
    def min_spin(self) -> int:
        """2 if this operator or a nested one rejects spin-0 fields, otherwise 0."""
        nested_operators = (value for value in self._iter_argument_values() if isinstance(value, Operator))
        return max((operator.min_spin for operator in nested_operators), default=0)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The broadcast of the batch shapes of the arguments."""
        shapes = (getattr(value, "batch_shape", ()) for value in self._iter_argument_values())
        return broadcast_batch_shapes(*shapes)

    def named(self, name: str) -> Self:
        """Return a copy with another LaTeX label.

        Args:
            name: A name such as ``"C_f"``. The text after an underscore becomes a subscript, and the
                operator's symbols are listed in parentheses.
        """
        return self.replace(label=format_latex_name(name, collect_symbols(self.expressions).values()))

    def to_latex(self) -> Latex:
        """Return the LaTeX of the operator: ``label`` if it is set, otherwise ``format_default_latex()``."""
        return self.label or self.format_default_latex()

    def format_default_latex(self) -> Latex:
        """Return the LaTeX to display if the operator has no ``label``. Subclasses may override this."""
        return format_latex_name(type(self).__name__, self.expressions)

    def _repr_latex_(self) -> str:
        return f"${self.to_latex()}$"

    def __repr__(self) -> str:
        grid_suffix = f" on {self.grid}" if self.grid else ""
        return f"<{type(self).__name__}{grid_suffix}>"

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, "_sealed"):
            raise AttributeError(
                f"cannot set {name}: operators are immutable. Use operator.replace({name}=...)"
            )
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"cannot delete {name}: operators are immutable")

    @property
    def arguments(self) -> dict[str, Any]:
        """The instance attributes by name, excluding the values of cached properties."""
        operator_class = type(self)
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(operator_class, name, None), cached_property)
        }

    def __getstate__(self) -> dict[str, Any]:
        return self.arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        self.__dict__.update(arguments)
        object.__setattr__(self, "_sealed", True)

    def replace(self, **arguments: Any) -> Self:
        """Return a copy with some attributes replaced. ``__init__`` is not run, so nothing is validated.

        Args:
            **arguments: The new values, by attribute name.
        """
        copy = object.__new__(type(self))
        copy.__setstate__(self.arguments | arguments)
        return copy

    def _iter_argument_values(self) -> Iterator[Any]:
        """Yield each argument, with tuples unpacked."""
        for argument in self.arguments.values():
            if type(argument) is tuple:
                yield from argument
            else:
                yield argument

    @cached_property
    def expressions(self) -> tuple[Expression, ...]:
        """The symbolic arguments of this operator and of nested ones. Empty for a concrete operator."""
        expressions: list[Expression] = []
        for value in self._iter_argument_values():
            if isinstance(value, Operator):
                expressions.extend(value.expressions)
            elif isinstance(value, Expression):
                expressions.append(value)
        return tuple(expressions)

    def bind(self, values: Iterator[Value]) -> Self:
        """Return a copy with each of ``expressions`` replaced by a value.

        Args:
            values: An iterator from which one value is consumed per expression, in order.
        """
        if not self.expressions:
            return self
        return self.replace(**{name: _bind_argument(value, values) for name, value in self.arguments.items()})

    def given(self, values: Mapping[str, Value]) -> Self:
        """Return a copy with values substituted for some or all of the symbols.

        Args:
            values: The values by symbol name. Names that the operator does not contain are ignored.
        """
        return self.bind(iter(substitute(self.expressions, values)))

    @property
    def key(self) -> Hashable:
        """A hashable value that is equal only for operators that agree whenever their expressions do."""
        argument_keys = (
            (name, _make_argument_key(value)) for name, value in self.arguments.items() if name != "label"
        )
        return type(self), *argument_keys

    def is_same(self, other: "Operator") -> bool:
        """Test for structural equality, ignoring labels.

        Args:
            other: The operator to compare with.

        Returns:
            True only if the two operators are certainly equal. Equal operators may give False.
        """
        arguments = self.arguments | {"label": None}
        other_arguments = other.arguments | {"label": None}
        return (
            type(self) is type(other)
            and arguments.keys() == other_arguments.keys()
            and all(_is_same_argument(arguments[name], other_arguments[name]) for name in arguments)
        )


def _bind_argument(argument: Any, values: Iterator[Value]) -> Any:
    if type(argument) is tuple:
        return tuple(_bind_argument(element, values) for element in argument)
    if isinstance(argument, Operator):
        return argument.bind(values)
    return next(values) if isinstance(argument, Expression) else argument


def _make_argument_key(argument: object) -> Hashable:
    if type(argument) is tuple:
        return tuple(map(_make_argument_key, argument))
    if isinstance(argument, Operator):
        return argument.key
    return Expression if isinstance(argument, Expression) else make_identity_key(argument)


def _is_same_argument(left: object, right: object) -> bool:
    if type(left) is tuple and type(right) is tuple:
        return len(left) == len(right) and all(map(_is_same_argument, left, right))
    if isinstance(left, Operator) and isinstance(right, Operator):
        return left.is_same(right)
    if isinstance(left, Expression) and isinstance(right, Expression):
        left, right = rewrite_graph([left, right], lambda node: node)  # merges equal nodes into one object
    return make_identity_key(left) == make_identity_key(right)
