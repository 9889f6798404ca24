"""Conversion of astropy quantities, and rejection of masked values, in user input."""

from typing import Any

import numpy as np

from fieldlens.errors import InputError

DIMENSIONLESS = ""


def convert_quantity(value: Any, name: str, *units: str) -> Any:
    """Return ``value`` without its astropy unit, in the first of ``units`` that it can be converted to.

    Lists and tuples are converted element by element. A value without a unit is returned unchanged.

    Args:
        value: A number, an array, a quantity or table column, or a nested sequence of these.
        name: The name of the parameter, for error messages.
        *units: Astropy unit strings. By default the value must be dimensionless.

    Raises:
        InputError: If the unit is not convertible, or if ``value`` contains masked elements.
    """
    if isinstance(value, list | tuple):
        elements = [convert_quantity(element, name, *units) for element in value]
        return elements if isinstance(value, list) else tuple(elements)
    if np.ma.is_masked(value):
        raise InputError(f"{name} must not contain masked values: fill them first, with array.filled(0)")
    if isinstance(value, np.ma.MaskedArray) and not hasattr(value, "unit"):
        value = value.data  # may be a quantity
    if getattr(value, "unit", None) is None:
        return value
    units = units or (DIMENSIONLESS,)
    # Astropy's own unit object does the conversion, so this module never imports astropy.
    for unit in units:
        if value.unit.is_equivalent(unit):
            return value.unit.to(unit, np.asarray(value))
    expected = " or ".join(f"convertible to {unit}" if unit else "dimensionless" for unit in units)
    raise InputError(f"{name} must be {expected}; got the unit '{value.unit}'")
