"""Recompute the Planck 2018 tables of fieldlens/theory: scalar spectra, tensor spectra and derivatives.

The arguments name the tables to write: unlensed, lensed, tensors or derivatives. The default is all four.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from fieldlens.theory import camb_spectra
from fieldlens.theory.camb_interface import PLANCK_2018
from fieldlens.theory.fiducial import get_table_path
from fieldlens.theory.spectrum import SPECTRUM_NAMES, compute_dl_factor
from fieldlens.theory.spectrum_derivatives import (
    COSMOLOGICAL_PARAMETERS,
    LINEARIZED_SPECTRA,
    compute_linearized_quantities,
)

TABLE_ELL_MAX = 8000
# Lensing couples the last multipoles of the table to higher ones, so CAMB's lmax exceeds TABLE_ELL_MAX.
SCALAR_SETTINGS: dict[str, Any] = {"lmax": TABLE_ELL_MAX + 1000, "lens_potential_accuracy": 8}
TENSOR_SETTINGS: dict[str, Any] = {
    "lmax": 2500,
    "nt": 0.0,
    "pivot_tensor": 0.05,
    "max_l_tensor": 2500,
    "max_eta_k_tensor": 5000,
}
DERIVATIVE_SETTINGS: dict[str, Any] = {"lmax": 6200}
DL_COLUMN_DESCRIPTION = "T, E and B as l(l+1)C/2pi in uK^2; PP as [l(l+1)]^2 C/2pi"


def write_table(
    table_name: str,
    ell: np.ndarray,
    columns: Mapping[str, np.ndarray],
    *,
    title: str,
    camb_settings: Mapping[str, object],
    column_description: str,
    significant_digits: int,
) -> None:
    header_lines = [
        f"Planck 2018 best fit, {title}, from CAMB {version('camb')}",
        ", ".join(f"{key}={value}" for key, value in {**PLANCK_2018, **camb_settings}.items()),
        column_description,
        " ".join(["L", *columns]),
    ]
    table = np.column_stack([ell, *columns.values()])
    header = "\n".join(header_lines)
    np.savetxt(get_table_path(table_name), table, fmt=f"%.{significant_digits}g", header=header)


def write_scalar_spectra(is_lensed: bool) -> None:
    table_name = "lensed" if is_lensed else "unlensed"
    spectra = camb_spectra(lensed=is_lensed, **SCALAR_SETTINGS)
    ell = np.concatenate(
        [np.arange(2, 1000), np.arange(1000, 4000, 2), np.arange(4000, TABLE_ELL_MAX + 1, 4)]
    )
    columns = {name: spectra[name](ell) * compute_dl_factor(name, ell) for name in SPECTRUM_NAMES}
    write_table(
        table_name,
        ell,
        columns,
        title=table_name,
        camb_settings=SCALAR_SETTINGS,
        column_description=DL_COLUMN_DESCRIPTION,
        significant_digits=6,
    )


def write_tensor_spectra() -> None:
    """Write the difference between the spectra at tensor-to-scalar ratios r = 1 and r = 0."""
    scalar_spectra = camb_spectra(r=0.0, **TENSOR_SETTINGS)
    total_spectra = camb_spectra(r=1.0, **TENSOR_SETTINGS)
    ell = np.concatenate([np.arange(2, 100), np.arange(100, 2001, 4)])
    columns = {
        name: (total_spectra[name](ell) - scalar_spectra[name](ell)) * compute_dl_factor(name, ell)
        for name in SPECTRUM_NAMES
    }
    columns["PP"] = np.zeros(len(ell))
    write_table(
        "tensors",
        ell,
        columns,
        title="tensors at r = 1",
        camb_settings=TENSOR_SETTINGS,
        column_description=DL_COLUMN_DESCRIPTION,
        significant_digits=5,
    )


def write_derivatives() -> None:
    """Write central finite differences of the linearized quantities in each cosmological parameter."""
    ell = np.concatenate([np.arange(2, 30, 2), np.arange(30, 3000, 10), np.arange(3000, 6001, 20)])

    def compute_quantities(parameter_name: str, value: float) -> Mapping[str, np.ndarray]:
        camb_settings = {parameter_name: value, **DERIVATIVE_SETTINGS}
        return compute_linearized_quantities(camb_spectra(**camb_settings), ell)

    columns = {}
    for parameter_name, (fiducial_value, half_width) in COSMOLOGICAL_PARAMETERS.items():
        step = half_width / 3
        lower = compute_quantities(parameter_name, fiducial_value - step)
        upper = compute_quantities(parameter_name, fiducial_value + step)
        for spectrum_name in LINEARIZED_SPECTRA:
            derivative = (upper[spectrum_name] - lower[spectrum_name]) / (2 * step)
            columns[f"{spectrum_name}/{parameter_name}"] = derivative
    write_table(
        "derivatives",
        ell,
        columns,
        title="derivatives",
        camb_settings=DERIVATIVE_SETTINGS,
        column_description="Of log TT, log EE, log PP and TE / sqrt(TT EE)",
        significant_digits=4,
    )


TABLE_WRITERS: dict[str, Callable[[], None]] = {
    "unlensed": partial(write_scalar_spectra, is_lensed=False),
    "lensed": partial(write_scalar_spectra, is_lensed=True),
    "tensors": write_tensor_spectra,
    "derivatives": write_derivatives,
}


def main() -> None:
    for table_name in sys.argv[1:] or TABLE_WRITERS:
        TABLE_WRITERS[table_name]()


if __name__ == "__main__":
    main()
