"""The entries of a diagonal operator, as a value type that expressions can compute with and differentiate."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np

from fieldlens.backends import Array, as_real_view, freeze_array
from fieldlens.expressions import Operand, Pullback, Rule, rules
from fieldlens.expressions.algebra import register_operand_types
from fieldlens.fields import Basis, Field, Grid, Spin
from fieldlens.fields.arithmetic import SCALAR_TYPES
from fieldlens.fields.field import get_field_class
from fieldlens.operators.broadcasting import broadcast_batch_shapes

# The relative rounding error that a few products of entries can accumulate.
_ROUNDING_TOLERANCE = 1e-14


class DiagonalLayout(NamedTuple):
    """The grid, basis and spin of a diagonal.

    A spin of None means that a single plane of entries multiplies every component of a field of any spin.
    """

    grid: Grid
    basis: Basis
    spin: Spin | None

    @classmethod
    def from_field(cls, field: Field) -> "DiagonalLayout":
        return cls(field.grid, field.basis, field.spin or None)

    def find_common(self, other: "DiagonalLayout") -> "DiagonalLayout | None":
        """Return a layout in which operators of both layouts are diagonal, or None if there is none."""
        if self.spin is not None and other.spin is None:
            return other.find_common(self)
        if self.grid != other.grid or self.spin not in (None, other.spin):
            return None
        # An entry that is the same for the Q and U modes is also the same for the E and B modes.
        fits_any_fourier_basis = self.spin in (None, 0) and self.basis.is_fourier
        if self.basis == other.basis or (fits_any_fourier_basis and other.basis.is_fourier):
            return other
        return None


def _find_real_entries(array: Array) -> Array:
    """Return a boolean array that is true where the imaginary part is a rounding error."""
    return abs(array.imag) <= _ROUNDING_TOLERANCE * abs(array.real)


def _cast_to_real_if_close(array: Array) -> Array:
    """Drop a negligible imaginary part, so that a product such as D D† is known to be self-adjoint."""
    if array.dtype.kind == "c" and _find_real_entries(array).all():
        return array.real
    return array


@lru_cache(maxsize=8)
def _get_device_multiplicity(grid: Grid) -> Array:
    return grid.device.asarray(grid.multiplicity)


class DiagonalEntries:
    """A read-only array of shape ``(..., components, ny, columns)`` and its layout.

    The array is in double precision on any grid, since spectra span too many decades for their products and
    gradients to be computed in single precision.
    """

    __array_ufunc__ = None

    def __init__(self, array: Array, layout: DiagonalLayout) -> None:
        self.array = freeze_array(array)
        self.layout = layout

    @classmethod
    def from_field(cls, field: Field) -> "DiagonalEntries":
        planes = _cast_to_real_if_close(field.planes)
        return cls(planes.astype(np.result_type(planes.dtype, np.float64)), DiagonalLayout.from_field(field))

    def __reduce__(self) -> tuple[type["DiagonalEntries"], tuple[Array, DiagonalLayout]]:
        return DiagonalEntries, (self.array, self.layout)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.array.shape[:-3]

    @property
    def is_real(self) -> bool:
        return self.array.dtype.kind != "c"

    def with_array(self, array: Array) -> "DiagonalEntries":
        """Return entries with the same layout and another array."""
        return DiagonalEntries(array, self.layout)

    def is_close(self, other: "DiagonalEntries") -> bool:
        """Return whether both define the same operator, up to rounding."""
        return (
            self.layout.find_common(other.layout) is not None
            and self.array.shape == other.array.shape
            and bool((abs(self.array - other.array) <= _ROUNDING_TOLERANCE * abs(self.array)).all())
        )

    def convert_basis(self, field: Field) -> Field:
        """Convert ``field`` to the nearest basis in which these entries are diagonal."""
        if self.layout.spin is None and self.layout.basis.is_fourier:
            return field.to_fourier()
        return field.to(self.layout.basis)

    @cached_property
    def _multipliers(self) -> Array:
        """The entries in the grid's precision. Real entries match the shape of a field's real view."""
        grid, basis, _ = self.layout
        if not self.is_real:
            return self.array.astype(grid.complex_dtype)
        if not basis.is_fourier:
            return self.array.astype(grid.dtype)
        duplicated = grid.device.xp.empty(self.array.shape, grid.complex_dtype)
        duplicated.real = self.array
        duplicated.imag = self.array
        return as_real_view(duplicated)

    def multiply_field(self, field: Field) -> Field:
        field = self.convert_basis(field)
        if self.batch_shape:
            broadcast_batch_shapes(self.batch_shape, field.batch_shape)
        planes = as_real_view(field.planes) if self.is_real else field.planes
        return field.from_planes((planes * self._multipliers).view(field.array.dtype), field.grid)

    def compute_product_gradient(self, field: Field, gradient: Field) -> "DiagonalEntries":
        """Differentiate ``dot(gradient, self.multiply_field(field))`` with respect to the entries.

        The gradient is defined for the inner product ``(a * b).sum_entries()``.
        """
        field = self.convert_basis(field)
        gradient = gradient.to(type(field))
        product = np.multiply(as_real_view(field.planes), as_real_view(gradient.planes), dtype=np.float64)
        if field.basis.is_fourier:
            product = (product[..., ::2] + product[..., 1::2]) * (1 / field.grid.size)
        return self.reduce_components(product)

    def reduce_components(self, array: Array) -> "DiagonalEntries":
        """Wrap ``array`` in this layout, summing over its components if the layout has a single plane."""
        if array.shape[-3] != self.array.shape[-3]:
            array = array.sum(axis=-3, keepdims=True)
        return self.with_array(array)

    @property
    def multiplicity_weighted(self) -> Array:
        """Each entry times the number of modes of the full Fourier plane that it represents."""
        return self.array * _get_device_multiplicity(self.layout.grid)

    def sum_entries(self) -> Array:
        """Sum over the components and the full Fourier plane or map: one number per batch element."""
        column_sums = self.array.sum(axis=(-3, -2))
        if self.layout.basis.is_fourier:
            column_sums = column_sums * _get_device_multiplicity(self.layout.grid)
        return column_sums.sum(axis=-1)

    def _apply_elementwise(self, other: Any, operation: Callable[[Array, Array], Array]) -> Any:
        """Apply an elementwise ``operation`` with other entries, or with one scalar per batch element."""
        if isinstance(other, DiagonalEntries):
            layout = self.layout.find_common(other.layout)
            assert layout is not None
            broadcast_batch_shapes(self.batch_shape, other.batch_shape)
            return DiagonalEntries(_cast_to_real_if_close(operation(self.array, other.array)), layout)
        if not isinstance(other, SCALAR_TYPES):
            return NotImplemented
        scalars = self.layout.grid.device.asarray(other)[..., None, None, None]
        return self.with_array(operation(self.array, scalars))

    def __add__(self, other: Any) -> Any:
        return self._apply_elementwise(other, add)

    def __mul__(self, other: Any) -> Any:
        return self._apply_elementwise(other, mul)

    __radd__ = __add__
    __rmul__ = __mul__

    def __pow__(self, exponent: float) -> "DiagonalEntries":
        """Raise each entry to a power. Zeros stay zero for any exponent."""
        is_zero = self.array == 0
        powers = (self.array + is_zero) ** exponent
        np.copyto(powers, 0, where=is_zero)
        return self.with_array(powers)


class FieldToEntries(Rule):
    """Converts a field to the entries of a real diagonal in ``basis``. A complex entry becomes NaN."""

    def __init__(self, basis: Basis) -> None:
        self.basis = basis

    def evaluate(self, field: Field) -> DiagonalEntries:
        field = field.to(self.basis)
        if self.basis.is_fourier:
            # NaN flags the entry without reading a value from the device.
            real_planes = np.where(_find_real_entries(field.planes), field.planes.real, np.nan)
            return DiagonalEntries(real_planes.astype(np.float64), DiagonalLayout.from_field(field))
        return DiagonalEntries.from_field(field)

    def linearize(self, requires_gradient: Sequence[bool], field: Field) -> tuple[DiagonalEntries, Pullback]:
        gradient_class = get_field_class(field.spin, self.basis)
        grid = field.grid

        def pull_back(gradient: DiagonalEntries) -> tuple[Field]:
            if self.basis.is_fourier:  # the inner product of Fourier fields has a factor of 1 / grid.size
                planes = (gradient.array * grid.size).astype(grid.complex_dtype)
            else:
                planes = gradient.array.astype(grid.dtype)
            return (gradient_class.from_planes(planes, grid),)

        return self.evaluate(field), pull_back


class StackComponents(Rule):
    """Stacks single-plane entries as the components of one diagonal."""

    def __init__(self, layout: DiagonalLayout) -> None:
        self.layout = layout

    def evaluate(self, *planes: DiagonalEntries) -> DiagonalEntries:
        arrays = np.broadcast_arrays(*(plane.array for plane in planes))
        return DiagonalEntries(np.concatenate(arrays, axis=-3), self.layout)

    def linearize(
        self, requires_gradient: Sequence[bool], *planes: DiagonalEntries
    ) -> tuple[DiagonalEntries, Pullback]:
        def pull_back(gradient: DiagonalEntries) -> list[DiagonalEntries]:
            return [
                plane.with_array(gradient.array[..., index : index + 1, :, :])
                for index, plane in enumerate(planes)
            ]

        return self.evaluate(*planes), pull_back


class Exponential(Rule):
    """The exponential of each entry."""

    def evaluate(self, entries: DiagonalEntries) -> DiagonalEntries:
        return entries.with_array(np.exp(entries.array))

    def linearize(
        self, requires_gradient: Sequence[bool], entries: DiagonalEntries
    ) -> tuple[DiagonalEntries, Pullback]:
        result = self.evaluate(entries)
        return result, lambda gradient: (gradient * result,)


class LogProduct(Rule):
    """The log of the absolute product of the nonzero entries."""

    def evaluate(self, entries: DiagonalEntries) -> Array:
        return entries.with_array(np.log(abs(entries.array) + (entries.array == 0))).sum_entries()

    def linearize(
        self, requires_gradient: Sequence[bool], entries: DiagonalEntries
    ) -> tuple[Array, Pullback]:
        return self.evaluate(entries), lambda gradient: (entries**-1 * gradient,)


class CountNonZero(Rule):
    """The number of nonzero entries, which has no gradient."""

    def evaluate(self, entries: DiagonalEntries) -> Array:
        return entries.with_array(entries.array != 0).sum_entries()

    def linearize(
        self, requires_gradient: Sequence[bool], entries: DiagonalEntries
    ) -> tuple[Array, Pullback]:
        return self.evaluate(entries), lambda gradient: (None,)


register_operand_types(DiagonalEntries)


@rules.summand_gradient.register(SCALAR_TYPES, DiagonalEntries)
def _sum_over_entries(summand: object, gradient: DiagonalEntries) -> Array:
    return gradient.sum_entries()


@rules.summand_gradient.register(DiagonalEntries, DiagonalEntries)
def _sum_over_components(summand: DiagonalEntries, gradient: DiagonalEntries) -> DiagonalEntries:
    return summand.reduce_components(gradient.array)


@rules.factor_gradient.register((DiagonalEntries, *SCALAR_TYPES), DiagonalEntries, DiagonalEntries)
def _compute_factor_gradient(
    factor: object, gradient: DiagonalEntries, other_factor: DiagonalEntries
) -> Operand:
    return rules.summand_gradient(factor, gradient * other_factor)
