"""Immutability and table validation, which spectra, beams and responses share."""

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import convert_quantity


class Immutable:
    """A base class whose attributes are set only during construction, through ``_set_attributes``."""

    def _set_attributes(self, **attributes: object) -> None:
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name}: a {type(self).__name__} is immutable, so create a new one")


def validate_table(
    ell: ArrayLike, values: ArrayLike, description: str, *units: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return read-only float64 copies of two columns, after checking that they can be interpolated.

    Args:
        ell: Increasing, non-negative multipoles.
        values: One value for each multipole.
        description: The name of the table in error messages, such as ``"a beam"``.
        *units: The units to which ``values`` may be converted if it is a quantity.
    """
    ell = convert_quantity(ell, f"ell of {description}")
    values = convert_quantity(values, description, *units)
    try:
        ell = np.array(ell, np.float64)
        values = np.array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"ell and values of {description} must be arrays of numbers: {error}") from error
    if ell.ndim != 1 or ell.shape != values.shape or len(ell) < 2:
        raise InputError(
            f"ell and values of {description} must be vectors of equal length, at least 2; "
            f"got the shapes {ell.shape} and {values.shape}"
        )
    if nonfinite_count := np.count_nonzero(~np.isfinite([ell, values])):
        raise InputError(
            f"ell and values of {description} must be finite; got {nonfinite_count} NaN or infinite entries"
        )
    if ell[0] < 0 or np.any(np.diff(ell) <= 0):
        raise InputError(
            f"ell of {description} must be non-negative and strictly increasing; "
            f"got {np.array2string(ell, threshold=8)}"
        )
    ell.flags.writeable = False
    values.flags.writeable = False
    return ell, values
