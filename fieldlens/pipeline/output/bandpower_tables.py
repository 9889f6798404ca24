"""Bandpowers, their covariance and their window functions, as text tables for a likelihood code."""

import numpy as np

from fieldlens.inference.muse.window_functions import BandpowerWindows
from fieldlens.inference.quadratic import QuadraticSpectrum
from fieldlens.pipeline.output.run_directory import RunDirectory
from fieldlens.theory.spectrum import SPECTRUM_NAMES

BANDPOWERS_FILE = "bandpowers.txt"
COVARIANCE_FILE = "covariance.txt"
WINDOW_FILES = {name: f"windows_{name}.txt" for name in SPECTRUM_NAMES}


def write_muse_tables(directory: RunDirectory, bandpowers: BandpowerWindows) -> None:
    """Write MUSE's bandpowers. A theory predicts ``offset + sum(windows.T @ C_l)`` over unlensed spectra."""
    for name, windows in bandpowers.windows.items():
        header = f"l, and the derivative of each amplitude with respect to the raw unlensed {name} spectrum"
        directory.write_table(WINDOW_FILES[name], np.column_stack([np.arange(len(windows)), windows]), header)
    columns = {
        "l_min": bandpowers.ell_min,
        "l_max": bandpowers.ell_max,
        "amplitude": bandpowers.amplitudes,
        "sd": bandpowers.sd,
        "offset": bandpowers.offsets,
        "theory": bandpowers.theory,
        "spectrum": bandpowers.spectrum_names,
    }
    rows = np.array([*columns.values()], object).T
    directory.write_table(BANDPOWERS_FILE, rows, " ".join(columns), ["%.8g"] * 6 + ["%s"])
    header = f"The covariance of the amplitudes in {BANDPOWERS_FILE}"
    directory.write_table(COVARIANCE_FILE, bandpowers.covariance, header)


def write_quadratic_tables(directory: RunDirectory, spectrum: QuadraticSpectrum) -> None:
    """Write the quadratic estimator's bandpowers, with their RDN0 and N1 biases and the curl."""
    lensing = spectrum.lensing
    columns = {
        "L_min": lensing.edges[:-1],
        "L_max": lensing.edges[1:],
        "L": lensing.ell,
        "C_L": lensing.values,
        "sd": np.sqrt(np.diag(lensing.covariance)),
        "theory": lensing.theory,
        "biased": lensing.biased,
        "n0": lensing.n0,
        "n1": lensing.n1,
        "response": lensing.response,
        "f_ps": lensing.f_ps,
        "curl": spectrum.curl.values,
        "curl_sd": np.sqrt(np.diag(spectrum.curl.covariance)),
    }
    directory.write_table(BANDPOWERS_FILE, np.transpose([*columns.values()]), " ".join(columns))
    directory.write_table(COVARIANCE_FILE, lensing.covariance, f"The covariance of C_L in {BANDPOWERS_FILE}")
