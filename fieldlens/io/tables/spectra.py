"""Readers of theory spectra, as CAMB, CLASS and Planck write them, and of noise spectra."""

from collections.abc import Collection

import numpy as np

from fieldlens.errors import InputError
from fieldlens.io.paths import PathLike
from fieldlens.io.tables.spectra_columns import find_columns, find_named_columns
from fieldlens.io.tables.spectra_lensing import detect_lensing
from fieldlens.io.tables.spectra_potential import POTENTIAL_CONVENTIONS, convert_potential_column
from fieldlens.io.tables.spectra_units import (
    SCALINGS,
    UNITS_IN_UK2,
    convert_cmb_columns,
    estimate_cmb_amplitude,
)
from fieldlens.io.tables.text_parser import TextTable, read_table
from fieldlens.theory import Spectra, Spectrum


def read_spectra(
    path: PathLike,
    *,
    unit: str | None = None,
    scaling: str | None = None,
    potential: str | None = None,
    lensed: bool | None = None,
) -> Spectra:
    """Read theory spectra from a text table, such as the output of CAMB or CLASS.

    Columns are identified by name or, without a header, by their count and signs. An option that is None is
    inferred from the header and from a comparison with the fiducial spectra. The manual's page on files lists
    the layouts and conventions.

    Args:
        path: A text table of at most 32 MB, with one row per multipole. Rows with l < 2 are ignored.
        unit: The unit of the T, E and B columns: ``"uK^2"``, ``"mK^2"``, ``"K^2"`` or ``"dimensionless"``.
        scaling: ``"Dl"`` if the T, E and B columns are l(l+1)C_l/2pi, or ``"Cl"`` if they are raw C_l.
        potential: The convention of the lensing column, such as ``"Dl_deflection"`` (CAMB), ``"Dl_phi"``
            (CLASS), ``"Cl_phi"`` or ``"Cl_kappa"``.
        lensed: Whether the T, E and B spectra include lensing.

    Returns:
        A mapping from those of ``"TT"``, ``"TE"``, ``"EE"``, ``"BB"`` and ``"PP"`` that the table contains to
        functions of l, as in ``spectra["EE"](1000)``. Each is a raw C_l, in uK^2 for T, E and B and
        dimensionless for the lensing potential PP, and is zero outside the table. An unlensed table with EE
        and no BB gets a BB of zero. The attribute ``lensed`` has the given or inferred value.

    Raises:
        MissingOptionError: If ``unit``, ``scaling``, ``potential`` or ``lensed`` cannot be inferred.
        InputError: If the file is missing or is not a numeric table, an option is invalid, the columns cannot
            be identified, or a spectrum other than TE is negative.
    """
    unit = _match_option("unit", unit, UNITS_IN_UK2)
    scaling = _match_option("scaling", scaling, SCALINGS)
    potential = _match_option("potential", potential, POTENTIAL_CONVENTIONS)
    if lensed not in (None, True, False):
        raise InputError(f"lensed must be True, False or None; got {lensed!r}")
    table = read_table(path).sort_by_multipole()
    table = table.select_rows(table.rows[:, table.multipole_column] >= 2)
    if len(table.rows) < 2:
        raise InputError(f"{table.path}: fewer than two rows have l >= 2; is the first column the multipole?")
    ell = table.rows[:, table.multipole_column]
    raw_columns = _convert_columns(table, ell, unit, scaling, potential)
    spectra = {name: Spectrum(ell, values) for name, values in raw_columns.items()}
    if lensed is None:
        lensed = detect_lensing(table, spectra)
    if not lensed and "EE" in spectra:
        spectra.setdefault("BB", Spectrum(ell, np.zeros_like(ell)))
    return Spectra(spectra, lensed, str(table.path))


def _match_option(name: str, value: str | None, choices: Collection[str]) -> str | None:
    """Return the choice that equals ``value``, ignoring letter case, underscores and carets."""
    if value is None:
        return None
    ignored = str.maketrans("", "", "_^ ")
    for choice in choices:
        if choice.lower().translate(ignored) == str(value).lower().translate(ignored):
            return choice
    raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def _convert_columns(
    table: TextTable, ell: np.ndarray, unit: str | None, scaling: str | None, potential: str | None
) -> dict[str, np.ndarray]:
    """Return each spectrum of the table as raw C_l."""
    indices = find_columns(table)
    columns = {name: _extract_spectrum(table, name, index) for name, index in indices.items()}
    kappa_column = columns.pop("KK", None)
    lensing_column = columns.pop("PP", kappa_column)
    raw_columns, scaling = convert_cmb_columns(table, ell, columns, unit, scaling)
    if lensing_column is None:
        return raw_columns
    # The standard layouts have D_l and never kappa. A headerless table of C_l may have either.
    is_custom_layout = scaling == "Cl" and not find_named_columns(table)
    raw_columns["PP"] = convert_potential_column(
        table,
        ell,
        lensing_column,
        convention=potential,
        is_kappa=None if is_custom_layout else "PP" not in indices,
        cmb_amplitude=estimate_cmb_amplitude(ell, raw_columns),
    )
    return raw_columns


def _extract_spectrum(table: TextTable, name: str, index: int) -> np.ndarray:
    """Return a column, clipping the small negative values that Boltzmann codes leave in the damping tail."""
    values = table.rows[:, index]
    if name == "TE":
        return values
    negative_rows = np.flatnonzero(values < -1e-6 * np.abs(values).max())
    if negative_rows.size:
        row = negative_rows[0]
        raise InputError(
            f"{table.path}, line {table.line_numbers[row]}: {name} is {values[row]:g}, but only TE can be "
            "negative; the table must contain theory spectra, in the column order of its header"
        )
    return np.maximum(values, 0)


def read_noise_spectrum(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """Read a noise power spectrum.

    Args:
        path: A text table with two columns, l and the raw N_l. A header may put them in either order.

    Returns:
        The multipoles in increasing order and N_l in the stored unit, each of shape ``(rows,)``.

    Raises:
        InputError: If the file is missing, or is not a numeric table with two columns and distinct l.
    """
    table = read_table(path).sort_by_multipole()
    if table.rows.shape[1] != 2:
        raise InputError(f"{table.path}: must have two columns, l and the raw N_l; got {table.rows.shape[1]}")
    return table.rows[:, table.multipole_column], table.rows[:, 1 - table.multipole_column]
