"""Identification of the spectrum in each column of a table."""

import re

import numpy as np

from fieldlens.errors import InputError
from fieldlens.io.tables.text_parser import MULTIPOLE_NAMES, TextTable

_NAME_PATTERNS = {
    "TT": "tt|txt",
    "TE": "te|txe",
    "EE": "ee|exe",
    "BB": "bb|bxb",
    "PP": "pp|pxp|phiphi|phi|dd",
    "KK": "kk|kxk|kappakappa|kappa",
}

# The layouts of tables without a header, by column count and index of TE. A dash is an unused column.
_LAYOUTS = {
    (4, 3): "l TT EE TE",  # scalCls
    (6, 3): "l TT EE TE PP -",
    (7, 3): "l TT EE TE PP - -",
    (5, 4): "l TT EE BB TE",  # lensedCls, totCls and tensCls
    (6, 4): "l TT EE BB TE PP",
    (8, 4): "l TT EE BB TE PP - -",  # lenspotentialCls, and CLASS's camb format
    (6, 2): "l TT TE EE BB PP",  # Planck
    (8, 3): "l TT EE TE BB PP - -",  # CLASS
    (10, 2): "l TT TE - - EE - - - PP",  # scalCovCls
}


def find_columns(table: TextTable) -> dict[str, int]:
    """Return the index of each of TT, TE, EE, BB, PP and KK (the convergence) that the table contains."""
    return find_named_columns(table) or _infer_columns(table)


def find_named_columns(table: TextTable) -> dict[str, int]:
    """Return the index of each spectrum that the header names."""
    columns: dict[str, int] = {}
    for index, label in enumerate(table.names):
        letters = re.sub("[^a-z]", "", label)
        for name, pattern in _NAME_PATTERNS.items():
            if not re.fullmatch(f"([cd](l|ell)?)?({pattern})", letters):
                continue
            if name in columns:
                raise InputError(f"{table.path}: the header names two columns {name}; remove one")
            columns[name] = index
    if columns and not MULTIPOLE_NAMES.intersection(table.names):
        raise InputError(
            f"{table.path}: none of the columns ({', '.join(table.names)}) is named l or ell; "
            "a theory spectrum must be tabulated by multipole, not in bins"
        )
    return columns


def _infer_columns(table: TextTable) -> dict[str, int]:
    """Return the indices of the standard layout that matches the values."""
    column_count = table.rows.shape[1]
    layout = _LAYOUTS.get((column_count, _find_te_column(table.rows)), "")
    columns = {name: index for index, name in enumerate(layout.split()) if name in _NAME_PATTERNS}
    if not columns or not _is_plausible_cmb(table.rows, columns):
        raise InputError(
            f"{table.path}: no header names the {column_count} columns, and they match no layout of CAMB, "
            "CLASS or Planck; add a header line, such as '# l TT EE BB TE'"
        )
    return columns


def _find_te_column(rows: np.ndarray) -> int:
    """Return the first column with negative values, which TE has from about l = 55, or 0 if none fits."""
    negative_columns = np.flatnonzero(rows.min(axis=0) < -1e-6 * np.abs(rows).max(axis=0))
    if negative_columns.size:
        return int(negative_columns[0])
    # In a shorter table, TE is the largest spectrum below TT. Column 4 may be the PP of scalCls, near 1e6.
    first_row = rows[0]
    candidates = [index for index in (2, 3, 4) if index < len(first_row) and first_row[index] < first_row[1]]
    return max(candidates, key=lambda index: first_row[index], default=0)


def _is_plausible_cmb(rows: np.ndarray, columns: dict[str, int]) -> bool:
    """Return whether EE is below TT, and TE satisfies the Cauchy-Schwarz inequality."""
    tt = rows[:, columns["TT"]]
    te = rows[:, columns["TE"]]
    ee = rows[:, columns["EE"]]
    if 0.5 < tt[0] < 2 and np.ptp(tt[:10]) < 0.01:
        return False  # flat and near 1: a beam, followed by its error modes
    return bool(ee.sum() < tt.sum() and np.abs(te).sum() <= np.sqrt(np.abs(tt)) @ np.sqrt(np.abs(ee)))
