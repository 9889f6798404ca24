"""Continuation of theory spectra beyond the last multipole of their table."""

import math

import numpy as np

from fieldlens.theory.fiducial import fiducial_spectra, load_tensor_spectra
from fieldlens.theory.spectrum import Spectra, Spectrum

# The number of multipoles, at the end of a table, that set the scale of the continuation. Spectra with
# acoustic peaks need a full period, since their peaks may be shifted relative to the fiducial ones.
_FIT_WIDTHS = {"TT": 300, "TE": 300, "EE": 300, "BB": 100, "PP": 100}


def extend_spectra(spectra: Spectra) -> Spectra:
    """Continue each spectrum beyond its last nonzero multipole with the scaled fiducial spectrum.

    Lensing couples the analysed band to higher multipoles, so a truncated table underestimates lensed power.
    TT, EE and PP are continued to l = 8000, and unlensed BB as tensor modes to l = 2000. TE takes the
    fiducial correlation coefficient, which keeps the covariance positive definite. A spectrum that is zero
    throughout stays zero.

    Args:
        spectra: Lensed or unlensed spectra.

    Returns:
        Spectra with the same ``source`` and ``lensed``; ``spectra`` itself if no spectrum needs extending.
    """
    templates = dict(fiducial_spectra(spectra.lensed))
    if not spectra.lensed:
        templates["BB"] = load_tensor_spectra()["BB"]
    nonzero = {name: spectrum for name, spectrum in spectra.items() if spectrum.values.any()}
    extended = {
        name: _extend_with_template(spectrum, templates[name], _FIT_WIDTHS[name])
        for name, spectrum in nonzero.items()
    }
    if {"TT", "TE", "EE"} <= nonzero.keys():
        last_ell = min(nonzero[name].ell_max for name in ("TT", "TE", "EE"))
        ell = _get_tail_multipoles(last_ell, templates["TE"])
        correlation = templates["TE"](ell) / np.sqrt(templates["TT"](ell) * templates["EE"](ell))
        tail = correlation * np.sqrt(extended["TT"](ell) * extended["EE"](ell))
        extended["TE"] = _replace_tail(nonzero["TE"], last_ell, ell, tail)
    if all(extended[name] is spectra[name] for name in extended):
        return spectra
    return Spectra(dict(spectra) | extended, spectra.lensed, spectra.source, spectra.tabulated)


def _extend_with_template(spectrum: Spectrum, template: Spectrum, fit_width: int) -> Spectrum:
    """Append ``template``, scaled by the median ratio, which is robust to bad last rows and zeros of TE."""
    ell = _get_tail_multipoles(spectrum.ell_max, template)
    if not ell.size:
        return spectrum
    fit_rows = (spectrum.ell > spectrum.ell_max - fit_width) & (spectrum.values != 0)
    scale = np.median(spectrum.values[fit_rows] / template(spectrum.ell[fit_rows]))
    return _replace_tail(spectrum, spectrum.ell_max, ell, scale * template(ell))


def _get_tail_multipoles(last_ell: float, template: Spectrum) -> np.ndarray:
    return np.arange(math.floor(last_ell) + 1, template.ell_max + 1)


def _replace_tail(spectrum: Spectrum, last_ell: float, ell: np.ndarray, tail: np.ndarray) -> Spectrum:
    if not tail.any():
        return spectrum
    head_ell = np.append(spectrum.ell[spectrum.ell < last_ell], last_ell)
    return Spectrum(np.concatenate([head_ell, ell]), np.concatenate([spectrum(head_ell), tail]))
