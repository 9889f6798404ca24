"""Broadcasting of batch shapes, and validation of an operator's scalar arguments."""

from typing import cast

import numpy as np

from fieldlens.backends import AnyArray, Array, freeze_array
from fieldlens.errors import InputError
from fieldlens.expressions import Expression, Operand
from fieldlens.fields import convert_quantity


def broadcast_batch_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the broadcast of ``shapes``, or raise ``InputError`` if there is none."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        distinct_shapes = " and ".join(str(shape) for shape in dict.fromkeys(shapes) if shape != ())
        raise InputError(f"batch shapes {distinct_shapes} do not broadcast") from None


def freeze_scalar(scalar: Operand, name: str) -> Operand:
    """Validate a number, an array of one number per batch element, or a scalar expression.

    An array is returned as a read-only float64 copy, so that the caller cannot modify the operator later.
    ``name`` identifies the argument in error messages.
    """
    if isinstance(scalar, Expression) and scalar.shape:
        raise InputError(f"{name} must be a scalar; got the vector {scalar!r}. Index it, as in beta[0]")
    scalar = convert_quantity(scalar, name)
    if not isinstance(scalar, AnyArray):
        return scalar
    array = cast(Array, scalar)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be real; got dtype {array.dtype}")
    return freeze_array(array.astype(np.float64))
