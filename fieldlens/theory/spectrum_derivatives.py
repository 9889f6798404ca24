"""The derivatives of the unlensed spectra with respect to cosmological parameters, at Planck 2018's fit."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from fieldlens.theory.camb_interface import PLANCK_2018
from fieldlens.theory.fiducial import get_table_path
from fieldlens.theory.spectrum import Spectra


class ExpansionRange(NamedTuple):
    """The interval of a parameter in which the first-order expansion is used."""

    fiducial: float
    half_width: float


COSMOLOGICAL_PARAMETERS = {
    "H0": ExpansionRange(PLANCK_2018["H0"], 4.0),
    "ombh2": ExpansionRange(PLANCK_2018["ombh2"], 0.003),
    "omch2": ExpansionRange(PLANCK_2018["omch2"], 0.012),
    "ns": ExpansionRange(PLANCK_2018["ns"], 0.2),
    "logA": ExpansionRange(math.log(1e10 * PLANCK_2018["As"]), 0.6),
    "tau": ExpansionRange(PLANCK_2018["tau"], 0.03),
    "mnu": ExpansionRange(PLANCK_2018["mnu"], 0.06),
    "nnu": ExpansionRange(3.044, 0.4),
}
LINEARIZED_SPECTRA = ("TT", "EE", "PP", "TE")


def compute_linearized_quantities(spectra: Spectra, ell: np.ndarray) -> dict[str, np.ndarray]:
    """Return log C_l for the auto-spectra, which keeps them positive, and TE's correlation coefficient."""
    logs = {name: np.log(spectra[name](ell)) for name in ("TT", "EE", "PP")}
    return logs | {"TE": spectra["TE"](ell) * np.exp(-(logs["TT"] + logs["EE"]) / 2)}


@cache
def _load_derivative_table() -> np.ndarray:
    return np.loadtxt(get_table_path("derivatives"))


def interpolate_derivative(spectrum_name: str, parameter_name: str, ell: np.ndarray) -> np.ndarray:
    """Return the derivative of a linearized quantity at ``ell``. It is constant beyond l = 6000."""
    parameter_index = list(COSMOLOGICAL_PARAMETERS).index(parameter_name)
    column_index = 1 + len(LINEARIZED_SPECTRA) * parameter_index + LINEARIZED_SPECTRA.index(spectrum_name)
    table = _load_derivative_table()
    return np.interp(ell, table[:, 0], table[:, column_index])
