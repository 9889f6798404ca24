"""Conversion of the T, E and B columns of a table to raw C_l in uK^2.

Headers seldom state the unit or the factors of l. The conventions in use differ by more than cosmologies do,
so a comparison with the fiducial spectra identifies them for the CMB. Other tables follow the header.
"""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fieldlens.errors import MissingOptionError
from fieldlens.io.tables.text_parser import TextTable
from fieldlens.theory import fiducial_spectra
from fieldlens.theory.spectrum import compute_dl_factor

T_CMB_UK = 2.7255e6
UNITS_IN_UK2 = {"uK^2": 1.0, "mK^2": 1e6, "K^2": 1e12, "dimensionless": T_CMB_UK**2}
SCALINGS = ("Dl", "Cl")

_SQUARED_SUFFIX = r"(_?cmb)?[\])]?(\^|\*\*)?[2\u00b2]"
# In order of precedence: a header with a temperature unit may call the potential dimensionless.
_UNIT_PATTERNS = {
    "uK^2": rf"(\bu|mu|micro|[\u00b5\u03bc])[ $]*k{_SQUARED_SUFFIX}",
    "mK^2": rf"\bmk{_SQUARED_SUFFIX}",
    "K^2": rf"\b(k|kelvin){_SQUARED_SUFFIX}",
    "dimensionless": r"\b(dimensionless|unitless)",
}
# K^2 and dimensionless differ by 7.43, so both fit a table that is over a factor of 2 from the nearer one.
_MAX_AMPLITUDE_RATIO = 3.7
_MAX_LOG_SCATTER = 0.5
# TT peaks near 6e-9 K^2, so a table with larger values is neither in K^2 nor dimensionless.
_MAX_KELVIN_VALUE = 1e-7
# A foreground's raw C_l at l > 300 is below this value in uK^2, and any significant D_l is above it.
_MIN_DL_UK2 = 1e-3


class FiducialFit(NamedTuple):
    """The median ratio of a column to the fiducial spectrum, and the scatter of the ratio's logarithm."""

    amplitude: float
    log_scatter: float


def convert_cmb_columns(
    table: TextTable,
    ell: np.ndarray,
    columns: Mapping[str, np.ndarray],
    unit: str | None,
    scaling: str | None,
) -> tuple[dict[str, np.ndarray], str]:
    """Return the columns as C_l in uK^2, and their scaling. A ``unit`` or ``scaling`` of None is inferred."""
    if not any(values.any() for values in columns.values()):
        return dict(columns), scaling or "Dl"
    fits = {name: _fit_fiducial(ell, _remove_scaling(ell, columns, name)) for name in SCALINGS}
    best_scaling = scaling or min(fits, key=lambda name: fits[name].log_scatter)
    has_cmb_shape = fits[best_scaling].log_scatter < _MAX_LOG_SCATTER
    cmb_amplitude = fits[best_scaling].amplitude if has_cmb_shape else math.nan
    unit_in_uk2 = UNITS_IN_UK2[unit or _infer_unit(table, columns, cmb_amplitude)]
    columns = {name: values * unit_in_uk2 for name, values in columns.items()}
    if scaling is None and not _is_near_fiducial(cmb_amplitude * unit_in_uk2):
        _require_dl_magnitude(table, ell, columns, fits["Cl"].amplitude * unit_in_uk2)
        best_scaling = "Dl"
    return _remove_scaling(ell, columns, best_scaling), best_scaling


def estimate_cmb_amplitude(ell: np.ndarray, raw_columns: Mapping[str, np.ndarray]) -> float:
    """Return the ratio to the fiducial spectra, or 1 if the columns do not have the shape of the CMB."""
    fit = _fit_fiducial(ell, raw_columns)
    return fit.amplitude if fit.log_scatter < _MAX_LOG_SCATTER else 1.0


def _fit_fiducial(ell: np.ndarray, raw_columns: Mapping[str, np.ndarray]) -> FiducialFit:
    """Compare TT, or else the next nonzero spectrum, with the fiducial one below the damping tail."""
    if _has_strong_b_modes(raw_columns):
        return FiducialFit(math.nan, math.inf)
    for name in ("TT", "EE", "TE", "BB"):
        raw = raw_columns.get(name, np.zeros_like(ell))
        fiducial = fiducial_spectra(lensed=True)[name](ell)
        # The reionization bump depends on tau, so it is used only in a table that ends there.
        in_range = (ell >= (30 if ell[-1] > 100 else 2)) & (ell <= max(2500, 2 * ell[0]))
        rows = in_range & (raw != 0) & (fiducial != 0)
        if rows.any():
            log_ratio = np.log(np.abs(raw[rows] / fiducial[rows]))
            median = np.median(log_ratio)
            return FiducialFit(math.exp(median), float(np.quantile(np.abs(log_ratio - median), 0.8)))
    return FiducialFit(math.nan, math.inf)


def _has_strong_b_modes(columns: Mapping[str, np.ndarray]) -> bool:
    """Return True for tensor modes alone and for foregrounds, whose amplitude is arbitrary."""
    if "BB" not in columns or "EE" not in columns:
        return False
    return bool(np.mean(columns["BB"] > 0.3 * columns["EE"]) > 0.9)


def _remove_scaling(
    ell: np.ndarray, columns: Mapping[str, np.ndarray], scaling: str
) -> dict[str, np.ndarray]:
    factor = compute_dl_factor("TT", ell) if scaling == "Dl" else 1.0
    return {name: values / factor for name, values in columns.items()}


def _is_near_fiducial(amplitude: float) -> bool:
    return 1 / _MAX_AMPLITUDE_RATIO < amplitude < _MAX_AMPLITUDE_RATIO


def _infer_unit(table: TextTable, columns: Mapping[str, np.ndarray], cmb_amplitude: float) -> str:
    """Return a key of ``UNITS_IN_UK2``. ``cmb_amplitude`` is NaN if the spectra lack the CMB's shape."""
    matches = [unit for unit, factor in UNITS_IN_UK2.items() if _is_near_fiducial(cmb_amplitude * factor)]
    header_unit = _parse_header_unit(table.preamble)
    is_large = max(np.abs(values).max() for values in columns.values()) > _MAX_KELVIN_VALUE
    if is_large and header_unit in ("K^2", "dimensionless"):
        header_unit = None  # it describes another column, such as PP
    if header_unit and (header_unit in matches or not matches):
        return header_unit
    if header_unit:
        cause = f"the header states {header_unit}, but the values match {' or '.join(matches)}"
    elif len(matches) == 1:
        return matches[0]
    elif not is_large:
        cause = "the header states no unit, and the values could be in K^2 or dimensionless"
    elif cmb_amplitude > _MAX_AMPLITUDE_RATIO:
        cause = f"in uK^2, the spectra are {cmb_amplitude:.3g} times the fiducial ones (is 1/2pi missing?)"
    else:
        return "uK^2"
    raise MissingOptionError(
        f"{table.path}: {cause}; set unit= to one of {', '.join(map(repr, UNITS_IN_UK2))}",
        option_names=["unit"],
    )


def _parse_header_unit(preamble: str) -> str | None:
    for unit, pattern in _UNIT_PATTERNS.items():
        if re.search(pattern, preamble, re.IGNORECASE):
            return unit
    return None


def _require_dl_magnitude(
    table: TextTable, ell: np.ndarray, columns: Mapping[str, np.ndarray], cl_amplitude: float
) -> None:
    """Raise if a table without the CMB's shape, which is D_l by default, has the magnitude of a raw C_l."""
    max_value = max(np.abs(values[ell >= min(300, ell[-1])]).max() for values in columns.values())
    if 0 < max_value < _MIN_DL_UK2 or 0.1 < cl_amplitude < 10:
        raise MissingOptionError(
            f"{table.path}: the values could be D_l = l(l+1)C_l/2pi or raw C_l; set scaling= to 'Dl' or 'Cl'",
            option_names=["scaling"],
        )
