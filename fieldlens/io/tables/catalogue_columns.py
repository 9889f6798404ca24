"""The names and units of a catalogue's position and radius columns."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fieldlens.errors import InputError

if TYPE_CHECKING:
    from astropy.table import Table

_NAME_PATTERNS = {
    "ra": r"(?:ra|rightascension)(?:j2000|icrs)?",
    "dec": r"(?:de|dec|decl|declination)(?:j2000|icrs)?",
    "radius": r"(?:mask)?radius",
}
# The spellings of each astropy unit.
_UNIT_PATTERNS = {
    "deg": r"deg(?:ree)?s?",
    "arcmin": r"arcmin(?:ute)?s?|amin",
    "arcsec": r"arcsec(?:ond)?s?|asec",
    "mas": r"mas",
    "rad": r"rad(?:ian)?s?",
    "hourangle": r"hour(?:s|angle)?",
}
_UNIT_SYMBOLS = {
    "arcsec": "\"+|''|\N{DOUBLE PRIME}|\N{RIGHT DOUBLE QUOTATION MARK}",
    "arcmin": "'|\N{PRIME}|\N{RIGHT SINGLE QUOTATION MARK}",
    "deg": "\N{DEGREE SIGN}|\N{MASCULINE ORDINAL INDICATOR}",
}
_MAX_DEGREES = {"ra": 360, "dec": 90}


def replace_unit_symbol(text: str) -> str:
    """Replace a trailing degree, arcminute or arcsecond symbol with the name of the unit."""
    for unit, symbols in _UNIT_SYMBOLS.items():
        text = re.sub(rf"(?:{symbols})(?=[\s\])]*$)", unit, text)
    return text


def is_column_name(quantity: str, name: str) -> bool:
    """Return whether ``name`` denotes "ra", "dec" or "radius", with or without a unit of angle."""
    return _parse_name_unit(quantity, name) is not None


def has_radius_column(table: "Table") -> bool:
    """Return True even if the unit is unknown, so that ``read_column`` rejects such a column."""
    return any(re.match(_NAME_PATTERNS["radius"], _normalize_name(name)) for name in table.colnames)


def read_column(path: Path, table: "Table", quantity: str, unit: str) -> np.ndarray:
    """Return the column of "ra", "dec" or "radius", converted to ``unit``, which is also its default."""
    from astropy.units import Unit

    name = _find_column(path, table, quantity, unit)
    values = np.ma.filled(np.ma.asarray(table[name]).astype(float), np.nan)
    if values.ndim != 1:
        raise InputError(f"{path}: {name} must contain one number per row; got shape {values.shape}")
    if not np.isfinite(values).all():
        raise InputError(f"{path}: {name} is missing in row {np.isfinite(values).argmin() + 1}")
    name_unit = _parse_name_unit(quantity, name)
    column_unit = _parse_unit(str(table[name].unit or ""))
    if name_unit and column_unit and name_unit != column_unit:
        raise InputError(f"{path}: the name of the column {name} contradicts its unit, {table[name].unit}")
    values = np.asarray(values) * Unit(name_unit or column_unit or unit).to(unit)
    limit = _MAX_DEGREES.get(quantity, np.inf)
    invalid_rows = np.flatnonzero(abs(values) > limit)
    if invalid_rows.size:
        row = invalid_rows[0]
        raise InputError(
            f"{path}: {name} in row {row + 1} must be in [-{limit}, {limit}] degrees; got {values[row]:g}"
        )
    return values


def _find_column(path: Path, table: "Table", quantity: str, unit: str) -> str:
    """Return the name of the only column of ``quantity``, preferring one in ``unit`` or without a unit."""
    names = [name for name in table.colnames if is_column_name(quantity, name)]
    # The same quantity may be repeated in another unit, such as hours.
    names = [name for name in names if _parse_name_unit(quantity, name) in ("", unit)] or names
    if len(names) != 1:
        raise InputError(
            f"{path}: must have one column for {quantity}, in a unit of angle; got {table.colnames!r:.200}"
        )
    return names[0]


def _parse_name_unit(quantity: str, name: str) -> str | None:
    """Return the unit in a column name, "" if it has none, or None if it denotes another quantity."""
    units = "|".join(_UNIT_PATTERNS.values())
    match = re.fullmatch(rf"{_NAME_PATTERNS[quantity]}(?:in)?({units})?", _normalize_name(name))
    return None if match is None else _parse_unit(match[1] or "")


def _normalize_name(name: str) -> str:
    unquoted = re.sub(r"""^(["'])(.*)\1$""", r"\2", name.strip())
    return re.sub(r"[^a-z0-9]", "", replace_unit_symbol(unquoted).lower())


def _parse_unit(text: str) -> str:
    """Return astropy's name for a spelling, or the text itself if the spelling is unknown."""
    spelling = _normalize_name(text)
    return next((unit for unit, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, spelling)), text)
