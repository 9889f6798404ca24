"""The eight symmetries of the square, acting on Q, U and scalar planes.

A symmetry is an integer whose bits select a reflection of x, a reflection of y, and then a transposition.
"""

from torch import Tensor

SYMMETRIES = range(8)
IDENTITY = 0
_REFLECT_X = 1
_REFLECT_Y = 2
_TRANSPOSE = 4


def _get_reflected_axes(symmetry: int) -> list[int]:
    return [axis for axis, bit in ((-1, _REFLECT_X), (-2, _REFLECT_Y)) if symmetry & bit]


def apply_symmetry(planes: Tensor, symmetry: int) -> Tensor:
    """Transform planes of shape ``(..., planes, ny, nx)``, of which the first two are Q and U."""
    axes = _get_reflected_axes(symmetry)
    planes = planes.flip(axes)  # a copy, even without axes
    if len(axes) == 1:
        planes[..., 1, :, :].neg_()
    if symmetry & _TRANSPOSE:
        planes[..., 0, :, :].neg_()
        planes = planes.mT
    return planes


def invert_symmetry(scalar: Tensor, symmetry: int) -> Tensor:
    """Undo ``apply_symmetry`` for a scalar map."""
    if symmetry & _TRANSPOSE:
        scalar = scalar.mT
    return scalar.flip(_get_reflected_axes(symmetry))
