"""Validation of numeric arguments, named choices and file format versions."""

import math
from collections.abc import Collection
from numbers import Integral

from fieldlens.errors import InputError


def require_number_or_none(
    name: str, value: object, minimum: float, maximum: float = math.inf, number_type: type = Integral
) -> None:
    """Require that ``value`` is None or a number in ``[minimum, maximum]``.

    None selects a default. A caller whose parameter has no default must reject None itself.

    Args:
        name: The name of the parameter, with which the message starts.
        value: The argument to validate.
        minimum: The smallest valid value.
        maximum: The largest valid value.
        number_type: ``numbers.Integral`` or ``numbers.Real``.

    Raises:
        InputError: If ``value`` has another type, is NaN or is out of range.
    """
    if value is None or (isinstance(value, number_type) and minimum <= value <= maximum):  # type: ignore[operator]
        return
    type_name = "an integer" if number_type is Integral else "a number"
    bounds = f"from {minimum:,} to {maximum:,}" if math.isfinite(maximum) else f"of at least {minimum:,}"
    raise InputError(f"{name} must be {type_name} {bounds}; got {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise ``InputError`` unless ``value``, which may be unhashable, is one of ``choices``."""
    if value not in tuple(choices):
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def require_format_version(path: object, stored_version: object, supported_version: int) -> None:
    """Raise ``InputError`` unless the file at ``path`` has the format version that this release reads."""
    if stored_version != supported_version:
        raise InputError(
            f"{path}: has format {stored_version}, but this release reads format {supported_version}; "
            "upgrade fieldlens"
        )
