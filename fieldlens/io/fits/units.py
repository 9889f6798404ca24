"""Parsing of the temperature units of maps."""

import re

_PREFIXES_IN_UK = {
    "": 1e6,
    "m": 1e3,
    "milli": 1e3,
    "u": 1.0,
    "mu": 1.0,
    "micro": 1.0,
    "\N{GREEK SMALL LETTER MU}": 1.0,
    "n": 1e-3,
}
_TEMPERATURE_UNIT = re.compile(f"({'|'.join(_PREFIXES_IN_UK)})(k|kelvin)(cmb|thermo|thermodynamic)?")
_UNCONVERTED_UNITS = ("", "raw", "1", "none", "dimensionless", "unitless")


def get_microkelvin_factor(unit: str) -> float | None:
    """Return the factor from ``unit`` to uK: 1 for raw or dimensionless values, and None if it is unknown."""
    spelling = re.sub(r"[\s_,()\[\]{}$\\-]", "", unit.casefold())
    if spelling in _UNCONVERTED_UNITS:
        return 1.0
    match = _TEMPERATURE_UNIT.fullmatch(spelling)
    return _PREFIXES_IN_UK[match[1]] if match else None
