"""A Gaussian Cobaya likelihood for the bandpowers of `fieldlens muse`. It needs only NumPy and Cobaya.

The option `folder` is the output directory of the run, with its bandpowers, covariance and window functions.
"""

from pathlib import Path

import numpy as np
from cobaya.likelihood import Likelihood


class Bandpowers(Likelihood):
    folder: str

    def initialize(self):
        directory = Path(self.folder)
        self.table = np.genfromtxt(directory / "bandpowers.txt", names=True, dtype=None, ndmin=1)
        self.precision = np.linalg.inv(np.loadtxt(directory / "covariance.txt", ndmin=2))
        self.windows = {
            path.stem[-2:].lower(): np.loadtxt(path)[:, 1:] for path in directory.glob("windows_*.txt")
        }

    def get_requirements(self):
        ell_max = {name: len(window) - 1 for name, window in self.windows.items()}
        return {"Cl": {"pp": ell_max.pop("pp")}, "unlensed_Cl": ell_max}

    def logp(self, **_):
        spectra = self.provider.get_unlensed_Cl(ell_factor=False, units="muK2")
        spectra["pp"] = self.provider.get_Cl(ell_factor=False)["pp"]
        predicted = self.table["offset"] + sum(
            spectra[name][: len(window)] @ window for name, window in self.windows.items()
        )
        residuals = self.table["amplitude"] - predicted
        return -residuals @ self.precision @ residuals / 2
