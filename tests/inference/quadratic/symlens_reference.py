"""Equivalent configurations of fieldlens's and symlens's quadratic estimators."""

import numpy as np

import fieldlens as fl
from fieldlens.theory import Spectra

LENSED = fl.fiducial_spectra(lensed=True)
ELL_MIN = 300
ELL_MAX = 3000
NOISE_POWER = (5.8 * np.pi / 10800) ** 2  # 5.8 uK arcmin in Q and U


def build_estimator(grid, pairs, **options):
    """Return an estimator in which lensing B modes are noise, since symlens omits BB from its weights."""
    spectra = {name: LENSED[name] for name in ("TT", "TE", "EE")} | {"BB": fl.fiducial_spectra()["BB"]}
    noise = fl.covariance(
        grid, TT=NOISE_POWER / 2, EE=NOISE_POWER, BB=lambda ell: NOISE_POWER + LENSED["BB"](ell)
    )
    return fl.QuadraticEstimator(
        grid, noise, ELL_MIN, ELL_MAX, pairs, spectra=Spectra(spectra, True), **options
    )


def build_symlens_arguments(grid):
    """Return symlens's positional arguments (shape, WCS and spectra), and its Fourier masks by keyword."""
    from pixell import enmap

    shape, wcs = enmap.geometry(pos=(0, 0), shape=grid.shape, res=abs(grid.dx), proj="plain")
    ell = enmap.modlmap(shape, wcs)
    feed = {}
    for name, noise in {"TT": NOISE_POWER / 2, "TE": 0, "EE": NOISE_POWER, "BB": NOISE_POWER}.items():
        feed[f"uC_{name[0]}_{name[1]}"] = LENSED[name](ell)
        feed[f"tC_{name[0]}_{name[1]}"] = np.where(ell < 2, 1, LENSED[name](ell) + noise)
    feed |= {"tC_E_T": feed["tC_T_E"], "tC_T_B": 0 * ell, "tC_E_B": 0 * ell}
    fourier_mask = enmap.ndmap(1.0 * ((ell > ELL_MIN) & (ell < ELL_MAX)), wcs)
    return (shape, wcs, feed), {"xmask": fourier_mask, "ymask": fourier_mask}
