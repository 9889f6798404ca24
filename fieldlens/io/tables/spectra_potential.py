"""Conversion of the lensing column of a table to the raw C_L of the potential."""

import math
from collections.abc import Callable

import numpy as np

from fieldlens.errors import MissingOptionError
from fieldlens.io.tables.spectra_units import T_CMB_UK
from fieldlens.io.tables.text_parser import TextTable
from fieldlens.theory import fiducial_spectra

# The factor by which each convention multiplies the potential's C_L.
POTENTIAL_CONVENTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Cl_phi": np.ones_like,
    "Dl_phi": lambda ell: ell * (ell + 1) / (2 * np.pi),
    "Cl_deflection": lambda ell: ell * (ell + 1),
    "Dl_deflection": lambda ell: (ell * (ell + 1)) ** 2 / (2 * np.pi),
    "1e7_Dl_deflection": lambda ell: 1e7 * (ell * (ell + 1)) ** 2 / (2 * np.pi),
    "LL_Cl_deflection": lambda ell: (ell * (ell + 1)) ** 2,
    "L4_Cl_phi": lambda ell: ell**4,
    "scalCls": lambda ell: T_CMB_UK**2 * ell**4,
    "Cl_kappa": lambda ell: (ell * (ell + 1)) ** 2 / 4,
    "L_Cl_kappa": lambda ell: ell * (ell * (ell + 1)) ** 2 / 4,
    "Dl_kappa": lambda ell: (ell * (ell + 1)) ** 3 / (8 * np.pi),
}
# These two converge at high L, so they are distinguished by shape and not by amplitude.
_EQUAL_AMPLITUDE_PAIR = ("LL_Cl_deflection", "L4_Cl_phi")

# A convention fits closely if it gives the expected amplitude within this factor, as for typical cosmologies.
_CLOSE_RATIO = 1.35
_LOOSE_RATIO = 4.0
# The potential is linear below this multipole, and Boltzmann codes are accurate at any setting.
_MAX_FIT_ELL = 100


def convert_potential_column(
    table: TextTable,
    ell: np.ndarray,
    values: np.ndarray,
    *,
    convention: str | None,
    is_kappa: bool | None,
    cmb_amplitude: float,
) -> np.ndarray:
    """Return the column as the potential's C_L.

    Args:
        table: The source of the column, for messages.
        ell: The multipole of each row.
        values: The column.
        convention: A key of ``POTENTIAL_CONVENTIONS``, or None to infer it.
        is_kappa: Whether the header or the layout identifies the column as the convergence; None if unknown.
        cmb_amplitude: The ratio of the table's CMB spectra to the fiducial ones. PP may share it.
    """
    if not values.any():
        return values
    convention = convention or _infer_convention(table, ell, values, is_kappa, cmb_amplitude)
    return values / POTENTIAL_CONVENTIONS[convention](ell)


def _infer_convention(
    table: TextTable, ell: np.ndarray, values: np.ndarray, is_kappa: bool | None, cmb_amplitude: float
) -> str:
    log_amplitudes = _fit_log_amplitudes(ell[values != 0], values[values != 0])
    lower, upper = sorted([0.0, math.log(cmb_amplitude)])

    def select_conventions(ratio: float) -> list[str]:
        margin = math.log(ratio)
        return [name for name, value in log_amplitudes.items() if lower - margin < value < upper + margin]

    loose_matches = select_conventions(_LOOSE_RATIO)
    candidates = select_conventions(_CLOSE_RATIO) or loose_matches
    if is_kappa is not None:
        candidates = [name for name in candidates if name.endswith("kappa") == is_kappa]
    if len(candidates) == 1:
        return candidates[0]
    if not loose_matches:
        names = ", ".join(map(repr, POTENTIAL_CONVENTIONS))
        raise MissingOptionError(
            f"{table.path}, line {table.line_numbers[0]}: PP = {values[0]:g} at l = {ell[0]:g} fits no "
            f"known scaling of the lensing potential; set potential= to one of {names}",
            option_names=["potential"],
        )
    choices = " or ".join(f"{name!r} ({math.exp(log_amplitudes[name]):.2f})" for name in loose_matches)
    raise MissingOptionError(
        f"{table.path}: the convention of the lensing column is ambiguous; set potential= to {choices}, "
        "where each number is the resulting amplitude relative to the fiducial spectrum",
        option_names=["potential"],
    )


def _fit_log_amplitudes(ell: np.ndarray, values: np.ndarray) -> dict[str, float]:
    """Return the median log ratio of the resulting C_L to the fiducial spectrum, for each convention."""
    fiducial = fiducial_spectra()["PP"](ell)
    rows = (ell <= max(_MAX_FIT_ELL, 2 * ell[0])) & (fiducial > 0)
    if not rows.any():
        return {}
    log_ratios = {
        name: np.log(values[rows] / (factor(ell[rows]) * fiducial[rows]))
        for name, factor in POTENTIAL_CONVENTIONS.items()
    }
    worse_fit = max(_EQUAL_AMPLITUDE_PAIR, key=lambda name: log_ratios[name].std())
    del log_ratios[worse_fit]
    return {name: float(np.median(log_ratio)) for name, log_ratio in log_ratios.items()}
