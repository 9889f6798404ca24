"""Detection of lensing in the T, E and B spectra of a table."""

import math
import re
from collections.abc import Mapping

import numpy as np

from fieldlens.errors import MissingOptionError
from fieldlens.io.tables.text_parser import TextTable
from fieldlens.theory import Spectrum, fiducial_spectra

# Lensing lowers the contrast of the acoustic peaks in this range by 25%, far more than cosmology does.
_PEAK_RANGE = (1000, 2500)
_MIN_PEAK_SPAN = 800
_MAX_ROW_SPACING = 60
# Below this multipole, tensor B modes with r <= 1 can exceed a tenth of the lensing B modes.
_MIN_BB_ELL = 500


def detect_lensing(table: TextTable, spectra: Mapping[str, Spectrum]) -> bool:
    """Return whether the spectra are lensed. The title, BB and the acoustic peaks must not disagree."""
    bb = spectra.get("BB")
    has_lensing_bb = bb is not None and _has_lensing_amplitude(bb)
    has_conclusive_bb = bb is not None and has_lensing_bb and bb.ell[-1] >= _MIN_BB_ELL
    evidence = {
        "the title": _parse_title(table.preamble),
        "the amplitude of BB": True if has_conclusive_bb else None,
        "the contrast of the acoustic peaks": _detect_peak_smoothing(spectra),
    }
    lensed_evidence = [source for source, result in evidence.items() if result is True]
    unlensed_evidence = [source for source, result in evidence.items() if result is False]
    if lensed_evidence and unlensed_evidence:
        raise MissingOptionError(
            f"{table.path}: {lensed_evidence[0]} indicates lensed spectra, but {unlensed_evidence[0]} "
            "indicates unlensed spectra; check the file, and set lensed= to true or false",
            option_names=["lensed"],
        )
    return bool(lensed_evidence) or (has_lensing_bb and not unlensed_evidence)


def _parse_title(preamble: str) -> bool | None:
    """Return whether the text calls the spectra lensed, or None if it says neither or both."""
    prefixes = re.findall(r"(?<![a-z])(un-?|not |non-?)?lensed(?![a-z])", preamble.lower())
    statements = {not prefix for prefix in prefixes}
    return statements.pop() if len(statements) == 1 else None


def _has_lensing_amplitude(bb: Spectrum) -> bool:
    """Compare BB with the lensing B modes near their peak at l = 1000, where tensor modes are negligible."""
    ell = min(max(bb.ell_min, 1000), bb.ell[-1])
    return bool(bb(ell) > 0.1 * fiducial_spectra(lensed=True)["BB"](ell))


def _detect_peak_smoothing(spectra: Mapping[str, Spectrum]) -> bool | None:
    """Return None if the table resolves no acoustic peaks. EE is preferred: it depends least on cosmology."""
    name = next((name for name in ("EE", "TT") if name in spectra), None)
    return None if name is None else _classify_contrast(name, spectra[name])


def _classify_contrast(name: str, spectrum: Spectrum) -> bool | None:
    """Return whether the acoustic peaks have the lensed contrast, or None if that is inconclusive."""
    rows = (spectrum.ell >= _PEAK_RANGE[0]) & (spectrum.ell <= _PEAK_RANGE[1]) & (spectrum.values > 0)
    ell = spectrum.ell[rows]
    if ell.size < 2 or np.ptp(ell) < _MIN_PEAK_SPAN or np.diff(ell).max() > _MAX_ROW_SPACING:
        return None
    unlensed_contrast = _compute_contrast(ell, fiducial_spectra(lensed=False)[name](ell))
    lensed_contrast = _compute_contrast(ell, fiducial_spectra(lensed=True)[name](ell))
    contrast = _compute_contrast(ell, spectrum.values[rows])
    smoothing = (unlensed_contrast - contrast) / (unlensed_contrast - lensed_contrast)
    # In units of the fiducial smoothing. Intermediate and extreme values are inconclusive.
    if math.isclose(smoothing, 0, abs_tol=0.4):
        return False
    return True if 0.6 < smoothing < 2 else None


def _compute_contrast(ell: np.ndarray, values: np.ndarray) -> float:
    """Return the RMS of log C_l about a cubic polynomial."""
    log_values = np.log(values)
    return float(np.std(log_values - np.polynomial.Polynomial.fit(ell, log_values, 3)(ell)))
