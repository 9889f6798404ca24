"""Operators that are diagonal in some basis, and their closed forms."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from fieldlens.errors import InputError, SingularError
from fieldlens.expressions import (
    Expression,
    Latex,
    Operand,
    Value,
    apply_rule,
    evaluate_example,
    format_latex,
    get_space,
    power,
)
from fieldlens.expressions.algebra import Power
from fieldlens.fields import Basis, Field, Space
from fieldlens.fields.field import get_field_class
from fieldlens.operators import rules
from fieldlens.operators.base import Operator, OperatorPullback
from fieldlens.operators.diagonal_entries import (
    CountNonZero,
    DiagonalEntries,
    DiagonalLayout,
    FieldToEntries,
    LogProduct,
)


class Diagonal(Operator):
    """Elementwise multiplication by a field, in that field's basis.

    A spin-0 field multiplies every component of a field of any spin. The result of applying the operator is
    in the operator's basis.

    Args:
        field: The diagonal entries, optionally batched. An expression is in the basis that the same
            arithmetic on fields would give, with each ``Latent`` in Stokes pixels. In a Fourier basis an
            expression must be real and may depend on parameters only.
        basis: The basis to convert ``field`` to first: a class such as ``Map``, or a ``Basis``.

    Attributes:
        entries: The entries as ``DiagonalEntries``, or an expression for them. ``entries.array`` is in
            double precision, with shape ``(..., components, ny, columns)``.
        layout: The grid, basis and spin in which the operator is diagonal.

    Raises:
        InputError: If ``field`` is not a field, is not finite, or is an unsupported Fourier expression.
    """

    entries: Operand
    layout: DiagonalLayout

    def __init__(self, field: Field | Expression, basis: type[Field] | Basis | None = None) -> None:
        space = get_space(field)
        if space is None:
            raise InputError(
                f"Diagonal requires a field, such as Map(array, grid); got {type(field).__name__}"
            )
        if isinstance(field, Expression):
            layout = _infer_layout(field, space, basis)
            self._set_entries(apply_rule(FieldToEntries(layout.basis), field), layout)
            self.label = Latex(rf"\mathrm{{diag}}\left({format_latex(field)}\right)")
        elif not np.isfinite(field.array).all():
            raise InputError(f"Diagonal requires a finite field; {field!r} contains NaN or infinity")
        else:
            entries = DiagonalEntries.from_field(field if basis is None else field.to(basis))
            self._set_entries(entries, entries.layout)

    @classmethod
    def from_entries(
        cls, entries: Operand, layout: DiagonalLayout | None = None, label: Latex | None = None
    ) -> "Diagonal":
        """Build a diagonal from its entries, without validation.

        Args:
            entries: ``DiagonalEntries``, or an expression for real ones.
            layout: The layout of the entries. Required for an expression; defaults to ``entries.layout``.
            label: The LaTeX to display.

        Returns:
            The operator, which shares its array with ``entries``.
        """
        diagonal = object.__new__(cls)
        diagonal._set_entries(entries, layout or entries.layout)
        diagonal.__setstate__({"label": label})
        return diagonal

    def _set_entries(self, entries: DiagonalEntries | Expression, layout: DiagonalLayout) -> None:
        self.entries = entries
        self.layout = layout
        self.grid = layout.grid
        self.spin = layout.spin
        self.self_adjoint = isinstance(entries, Expression) or entries.is_real

    @cached_property
    def positive(self) -> bool:  # type: ignore[override]
        """Whether the entries are concrete, real and non-negative."""
        return self.self_adjoint and not self.expressions and bool((self.entries.array >= 0).all())

    @property
    def diagonal(self) -> Field:
        """The entries as a field in the operator's basis. Raises ``InputError`` if they are symbolic."""
        self.require_concrete()
        array = self.entries.array if self.spin else self.entries.array[..., 0, :, :]
        return self._field_class(array, self.layout.grid)

    @property
    def _field_class(self) -> type[Field]:
        return get_field_class(self.spin or 0, self.layout.basis)

    def apply(self, field: Field) -> Field:
        return self.entries.multiply_field(field)

    def linearize(self, field: Field, requires_gradient: Collection[str]) -> tuple[Field, OperatorPullback]:
        field = self.entries.convert_basis(field)

        def pull_back(gradient: Field) -> tuple[Field, dict[str, Value]]:
            gradient = gradient.to(type(field))
            return self.apply(gradient), {"entries": self.entries.compute_product_gradient(field, gradient)}

        return self.apply(field), pull_back

    def is_same(self, other: Operator) -> bool:
        # The two ends of A B N B† A† are merged separately, so they are equal by value and not by identity.
        if isinstance(other, Diagonal) and not (self.expressions or other.expressions):
            return self.spin == other.spin and self.entries.is_close(other.entries)
        return super().is_same(other)

    def power(self, exponent: float) -> "Diagonal":
        """Raise each entry to a power.

        Args:
            exponent: Any real number. Zeros stay zero, even for an exponent of 0 or below.

        Returns:
            A diagonal with the same layout.
        """
        label = self.to_latex().with_superscript(format_latex(exponent))
        return self.from_entries(power(self.entries, exponent), self.layout, label)

    def format_default_latex(self) -> Latex:
        return Latex("D" if self.layout.basis.is_fourier else "W")

    def __repr__(self) -> str:
        return f"<Diagonal in {self._field_class.__name__} on {self.grid}>"


def _infer_layout(expression: Expression, space: Space, basis: type[Field] | Basis | None) -> DiagonalLayout:
    """Return the layout that a concrete value of ``expression`` would have, or reject the expression."""
    if basis is None:
        basis = evaluate_example(expression).basis
    layout = DiagonalLayout.from_field(space.zeros().to(basis))
    if not layout.basis.is_fourier:
        return layout
    pixel_class = get_field_class(space.spin, Basis.STOKES_MAP).__name__
    pixel_hint = f"To multiply pixels, pass basis={pixel_class}"
    if field_names := [name for name, symbol in expression.symbols.items() if symbol.space is not None]:
        raise InputError(
            f"a Diagonal in a Fourier basis cannot depend on the field {', '.join(field_names)}. {pixel_hint}"
        )
    if not DiagonalEntries.from_field(evaluate_example(expression).to(basis)).is_real:
        raise InputError(
            "a symbolic Diagonal in a Fourier basis must have real entries: for complex modes g, write "
            f"A * Diagonal(g). {pixel_hint}"
        )
    return layout


class _Reciprocal(Power):
    """The reciprocal of each entry. Unlike a power of -1, it rejects zeros."""

    def __init__(self) -> None:
        super().__init__(-1.0)

    def evaluate(self, entries: DiagonalEntries) -> DiagonalEntries:
        zero_count = int(np.max(entries.with_array(entries.array == 0).sum_entries()))
        if zero_count:
            raise SingularError(
                f"a Diagonal with {zero_count} zero entries has no inverse; use .pinv to keep them at zero"
            )
        return entries**-1


def find_merged_layout(left: Diagonal, right: Diagonal) -> DiagonalLayout | None:
    """Return the layout of the sum or product of two diagonals, or None if it is not a single diagonal."""
    if (left.expressions or right.expressions) and not (left.self_adjoint and right.self_adjoint):
        return None  # symbolic entries must be real
    return left.layout.find_common(right.layout)


@rules.merge_factors.register(Diagonal, Diagonal)
def _multiply_diagonals(left: Diagonal, right: Diagonal) -> Diagonal | None:
    layout = find_merged_layout(left, right)
    if layout is None:
        return None
    label = Latex.from_factors(left.to_latex(), right.to_latex())
    return Diagonal.from_entries(left.entries * right.entries, layout, label)


@rules.adjoint.register(Diagonal)
def _transpose_diagonal(diagonal: Diagonal) -> Diagonal:
    conjugate = diagonal.entries.with_array(diagonal.entries.array.conj())
    return Diagonal.from_entries(conjugate, label=diagonal.to_latex().with_superscript(r"\dagger"))


@rules.inverse.register(Diagonal)
def _invert_diagonal(diagonal: Diagonal) -> Diagonal:
    reciprocal = apply_rule(_Reciprocal(), diagonal.entries)
    return Diagonal.from_entries(reciprocal, diagonal.layout, diagonal.to_latex().with_superscript("-1"))


@rules.pseudo_inverse.register(Diagonal)
def _invert_nonzero_entries(diagonal: Diagonal) -> Diagonal:
    return diagonal.power(-1)


@rules.square_root.register(Diagonal)
def _compute_diagonal_root(diagonal: Diagonal) -> Diagonal:
    if not (diagonal.positive or diagonal.expressions):
        raise InputError(f"{diagonal!r} has negative or complex entries, so it is not a covariance")
    return diagonal.power(0.5)


@rules.precision.register(Diagonal)
def _compute_diagonal_precision(diagonal: Diagonal) -> Diagonal:
    # Taking the root first turns a negative variance into an error or NaN, never into a finite density.
    return _compute_diagonal_root(diagonal).power(-2)


def _count_entry_repeats(diagonal: Diagonal, space: Space) -> int:
    """Return the number of components of ``space`` that each stored entry multiplies."""
    return space.component_count if diagonal.spin is None else 1


@rules.log_determinant.register(Diagonal, Space)
def _compute_diagonal_logdet(diagonal: Diagonal, space: Space) -> Operand:
    return apply_rule(LogProduct(), diagonal.entries) * _count_entry_repeats(diagonal, space)


@rules.rank.register(Diagonal, Space)
def _count_nonzero_entries(diagonal: Diagonal, space: Space) -> Operand:
    return apply_rule(CountNonZero(), diagonal.entries) * _count_entry_repeats(diagonal, space)


@rules.fourier_diagonal_approximation.register(Diagonal, Space)
def _approximate_diagonal(diagonal: Diagonal, space: Space) -> Diagonal:
    """Take the RMS of the entries over the pixels, and over Q and U, which a change of basis mixes."""
    grid, basis, spin = diagonal.layout
    squares = abs(diagonal.entries.array) ** 2
    if not basis.is_fourier:
        squares = squares.mean(axis=(-2, -1), keepdims=True) * grid.device.xp.ones(grid.fourier_shape)
    if spin not in (None, 0) and basis < Basis.EB_FOURIER:
        squares[..., -2:, :, :] = squares[..., -2:, :, :].mean(axis=-3, keepdims=True)
    layout = DiagonalLayout(grid, grid.harmonic_basis, spin)
    return Diagonal.from_entries(DiagonalEntries(np.sqrt(squares), layout))
