"""Arithmetic between fields and with scalars, the inner product, and operations on batches."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from fieldlens.backends import AnyArray, Array, as_real_view
from fieldlens.errors import InputError
from fieldlens.fields import rules
from fieldlens.fields.basis import Basis
from fieldlens.fields.field import Field
from fieldlens.fields.grid import get_dot_weights
from fieldlens.fields.units import convert_quantity

# A scalar is a number, or an array of one number per batch element.
SCALAR_TYPES = (Real, AnyArray)
type Scalar = float | Array


def _require_broadcastable(left: tuple[int, ...], right: tuple[int, ...], action: str) -> None:
    if left == right:
        return
    for sizes in zip(reversed(left), reversed(right), strict=False):
        if sizes[0] != sizes[1] and 1 not in sizes:
            raise InputError(f"cannot {action} fields: the batch shapes {left} and {right} do not broadcast")


def _describe_types(left: object, right: object) -> str:
    return f"{type(left).__name__} and {type(right).__name__}"


def _to_common_basis(left: Field, right: Field, action: str) -> tuple[Field, Field]:
    """Convert both fields to ``left.basis``, or to ``right.basis`` if only ``left`` caches bases."""
    if not (isinstance(left, Field) and isinstance(right, Field)):
        raise InputError(f"cannot {action} {_describe_types(left, right)}: both operands must be fields")
    left.grid.require_same(right.grid, f"{action} fields")
    _require_broadcastable(left.batch_shape, right.batch_shape, action)
    if left.spin != right.spin:
        raise InputError(f"cannot {action} {_describe_types(left, right)}: the spins must be equal")
    if left.caches_bases and not right.caches_bases:
        return left.to(type(right)), right
    return left, right.to(type(left))


def broadcast_to_field(scalar: Any, field: Field) -> Array:
    """Reshape a number, or an array of one number per batch element, to broadcast against ``field.array``."""
    if not isinstance(scalar, Real):
        scalar = convert_quantity(scalar, "a number that is combined with a field")
    if isinstance(scalar, Real):
        return float(scalar)
    grid = field.grid
    if scalar.dtype.kind == "c":
        raise InputError(f"an array that is combined with a field must be real; got dtype {scalar.dtype}")
    if scalar.shape[-2:] in (grid.shape, grid.fourier_shape) and scalar.shape != field.batch_shape:
        raise InputError(
            "an array that is combined with a field must have one number per batch element; got the map "
            f"shape {scalar.shape}: make it a field first, with Map(array, grid) or Fourier(array, grid)"
        )
    _require_broadcastable(field.batch_shape, scalar.shape, "combine an array with")
    core_axes = (1,) * (field.array.ndim - len(field.batch_shape))
    return grid.device.asarray(scalar, grid.dtype).reshape(scalar.shape + core_axes)


@rules.add.register(Field, Field)
def _add_fields(left: Field, right: Field) -> Field:
    left, right = _to_common_basis(left, right, "add")
    return left.wrap(left.array + right.array, left.grid)


@rules.subtract.register(Field, Field)
def _subtract_fields(left: Field, right: Field) -> Field:
    left, right = _to_common_basis(left, right, "subtract")
    return left.wrap(left.array - right.array, left.grid)


@rules.add.register(Field, SCALAR_TYPES)
def _add_scalar(field: Field, scalar: Scalar) -> Field:
    if isinstance(scalar, Real) and scalar == 0:  # so that sum() converts no basis
        return field
    field = field.to(Basis.STOKES_MAP)
    return field.wrap(field.array + broadcast_to_field(scalar, field), field.grid)


@rules.subtract.register(Field, SCALAR_TYPES)
def _subtract_scalar(field: Field, scalar: Scalar) -> Field:
    return field + -1.0 * scalar


@rules.multiply.register(Field, SCALAR_TYPES)
def _multiply_by_scalar(field: Field, scalar: Scalar) -> Field:
    scaled = as_real_view(field.array) * broadcast_to_field(scalar, field)
    return field.wrap(scaled.view(field.array.dtype), field.grid)


@rules.multiply.register(Field, Field)
def _multiply_fields(left: Field, right: Field) -> Field:
    """Multiply pixel by pixel. A spin-0 factor multiplies every component of the other factor."""
    left.grid.require_same(right.grid, "multiply fields")
    _require_broadcastable(left.batch_shape, right.batch_shape, "multiply")
    if left.spin != right.spin and 0 not in (left.spin, right.spin):
        raise InputError(
            f"cannot multiply {_describe_types(left, right)}: the spins must be equal, or one must be 0"
        )
    left = left.to(Basis.STOKES_MAP)
    right = right.to(Basis.STOKES_MAP)
    result_class = type(right if left.spin == 0 else left)
    return result_class.from_planes(left.planes * right.planes, left.grid)


@rules.divide.register(Field, SCALAR_TYPES)
def _divide_by_scalar(field: Field, divisor: Scalar) -> Field:
    scaled = as_real_view(field.array) / broadcast_to_field(divisor, field)
    return field.wrap(scaled.view(field.array.dtype), field.grid)


@rules.divide.register(Field, Field)
def _divide_fields(field: Field, divisor: Field) -> Field:
    return field * divisor**-1


@rules.add.register(Field, object)
@rules.subtract.register(Field, object)
@rules.multiply.register(Field, object)
@rules.divide.register(Field, object)
def _reject_operand(field: Field, other: object) -> object:
    """Return ``NotImplemented``, so that Python tries the reflected method of ``other``."""
    return NotImplemented


def dot(left: Field, right: Field) -> Array:
    """Sum the product over pixels and components in float64. The result has one number per batch element."""
    left, right = _to_common_basis(left, right, "take the inner product of")
    grid = left.grid
    return grid.device.dot(left.planes, right.planes, get_dot_weights(grid, left.basis.is_fourier))


def where(condition: Array, if_true: Field, if_false: Field) -> Field:
    """Select each batch element from one of two fields, as ``numpy.where`` does."""
    if_true, if_false = _to_common_basis(if_true, if_false, "select between")
    device = if_true.grid.device
    condition = device.asarray(condition)[..., None, None, None]
    return if_true.from_planes(device.xp.where(condition, if_true.planes, if_false.planes), if_true.grid)


def stack(fields: Sequence[Field]) -> Field:
    """Combine fields into one batch along a new leading axis.

    Args:
        fields: One or more fields with the same grid, spin and batch shape, in any bases.

    Returns:
        A field in the basis of the first, with the batch shape ``(len(fields), *batch_shape)``.

    Raises:
        InputError: If ``fields`` is empty or contains another type, or the grids, spins or batch shapes
            differ.
    """
    if len(fields) == 0 or not all(isinstance(field, Field) for field in fields):
        type_names = sorted({type(field).__name__ for field in fields})
        raise InputError(f"fields must contain one or more fields, and nothing else; got types {type_names}")
    batch_shapes = {field.batch_shape for field in fields}
    if len(batch_shapes) > 1:
        raise InputError(f"cannot stack fields with different batch shapes: {sorted(batch_shapes)}")
    first = fields[0].wrap(fields[0].array, fields[0].grid)  # has no basis cache, so it sets the basis
    arrays = [_to_common_basis(first, field, "stack")[1].array for field in fields]
    return first.wrap(first.grid.device.xp.stack(arrays), first.grid)
