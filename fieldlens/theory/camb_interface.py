"""Spectra computed by CAMB."""

import math
from numbers import Real
from typing import Any

import numpy as np

from fieldlens.errors import InputError
from fieldlens.theory.extension import extend_spectra
from fieldlens.theory.fiducial import fiducial_spectra
from fieldlens.theory.spectrum import Spectra, Spectrum, compute_dl_factor

# The best fit to Planck 2018 TT, TE, EE, low-l and lensing data.
PLANCK_2018 = {
    "H0": 67.32117,
    "ombh2": 0.0223828,
    "omch2": 0.1201075,
    "tau": 0.05430842,
    "As": 2.100549e-9,
    "ns": 0.9660499,
    "mnu": 0.06,
}
MAX_LMAX = 20000
_LENSED_LMAX = 6000
_TENSOR_LMAX = 2500  # for r = 1, tensor BB is 0.1% of lensed BB at this multipole

# The default that each of these parameters replaces, since CAMB rejects the two together.
_REPLACED_DEFAULTS = {"cosmomc_theta": "H0", "thetastar": "H0", "zrei": "tau"}
_POSITIVE_PARAMETERS = ("H0", "ombh2", "As")
_NON_NEGATIVE_PARAMETERS = ("omch2", "tau", "mnu", "r")


def camb_spectra(*, lmax: int = 5000, lensed: bool = False, **parameters: Any) -> Spectra:
    """Run CAMB for TT, TE, EE, BB and the non-linear PP.

    Args:
        lmax: The last multipole, from 10 to 20000.
        lensed: Whether T, E and B include lensing.
        **parameters: Any argument of ``camb.set_params``, such as ``H0``, ``ombh2``, ``As`` or ``r``, and
            ``logA``, which is ln(1e10 As). The defaults are the Planck 2018 best fit.

    Returns:
        A mapping from each name to a callable raw C_l, for l from 2 to ``lmax``. The CMB spectra are in uK^2,
        and PP is dimensionless.

    Raises:
        InputError: If ``lmax`` is out of range, a parameter is unphysical, or CAMB fails.
    """
    if lmax not in range(10, MAX_LMAX + 1):
        raise InputError(f"lmax must be an integer from 10 to {MAX_LMAX}; got {lmax!r}")
    lmax = int(lmax)
    settings = _resolve_settings(parameters)
    if settings["WantTensors"]:
        settings = _get_tensor_limits(lmax) | settings

    import camb

    try:
        results = camb.get_results(camb.set_params(lmax=lmax, **settings))
        get_cmb_spectra = results.get_total_cls if lensed else results.get_unlensed_total_cls
        tt, ee, bb, te = get_cmb_spectra(lmax, CMB_unit="muK", raw_cl=True).T
        pp = results.get_lens_potential_cls(lmax, raw_cl=True)[:, 0]
    except (camb.CAMBError, camb.CAMBFortranError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"CAMB cannot use the parameters {parameters}: {error}") from error
    columns = {"TT": tt, "TE": te, "EE": ee, "BB": bb, "PP": pp}
    if not np.isfinite(list(columns.values())).all():
        raise InputError(f"CAMB's spectra are not finite for the parameters {parameters}")
    ell = np.arange(lmax + 1)
    return Spectra({name: Spectrum(ell, values) for name, values in columns.items()}, lensed, "CAMB")


def lensed_spectra(spectra: Spectra) -> Spectra:
    """Lens the spectra by their PP, with CAMB's curved-sky correlation functions.

    The input is continued by ``extend_spectra``, so the result is accurate up to its last multipole: the end
    of the input table, or l = 6000 if that is lower.

    Args:
        spectra: Spectra with PP, and with EE or TT. Spectra that are already lensed are returned unchanged.

    Returns:
        The nonzero lensed spectra as raw C_l in uK^2, and the same PP.

    Raises:
        InputError: If PP is absent, or both EE and TT are.
    """
    if spectra.lensed:
        return spectra
    if spectra.source == fiducial_spectra().source:
        return fiducial_spectra(lensed=True)
    from camb.correlations import lensed_cls

    names = ("TT", "EE", "BB", "TE")
    extended = extend_spectra(spectra)
    output_lmax = int(min(spectra["EE" if "EE" in spectra else "TT"].ell_max, _LENSED_LMAX))
    ell = np.arange(_LENSED_LMAX + 1)
    potential_ell = np.arange(int(fiducial_spectra()["PP"].ell_max) + 1)
    dl_factor = compute_dl_factor("EE", ell)
    table = lensed_cls(
        np.column_stack([extended[name](ell) * dl_factor if name in spectra else 0 * ell for name in names]),
        extended["PP"](potential_ell) * compute_dl_factor("PP", potential_ell),
        lmax_phi=potential_ell[-1],
    )
    rows = slice(2, output_lmax + 1)
    lensed = {
        name: Spectrum(ell[rows], cl)
        for name, cl in zip(names, table[rows].T / dl_factor[rows], strict=True)
        if cl.any()
    }
    return Spectra(lensed | {"PP": spectra["PP"]}, lensed=True, source=spectra.source)


def _get_tensor_limits(lmax: int) -> dict[str, float]:
    """Return CAMB's tensor limits. Its defaults stop at l = 600, and lose 10% of the power near that."""
    tensor_lmax = min(max(lmax + 100, 600), _TENSOR_LMAX)
    return {"max_l_tensor": tensor_lmax, "max_eta_k_tensor": 4 * tensor_lmax}


def _resolve_settings(parameters: dict[str, Any]) -> dict[str, Any]:
    overrides = {name: value for name, value in parameters.items() if value is not None}
    for name, value in overrides.items():
        _require_physical(name, value)
    if "logA" in overrides:
        overrides["As"] = 1e-10 * math.exp(overrides.pop("logA"))
    replaced = {default for name, default in _REPLACED_DEFAULTS.items() if name in overrides}
    defaults = {name: value for name, value in PLANCK_2018.items() if name not in replaced}
    # CAMB computes tensors only with WantTensors, regardless of r.
    return defaults | {"lens_potential_accuracy": 4, "WantTensors": overrides.get("r", 0) > 0} | overrides


def _require_physical(name: str, value: Any) -> None:
    """Reject values on which CAMB's Fortran code would hang or exit the process instead of raising."""
    must_be_number = name in PLANCK_2018 or name in _NON_NEGATIVE_PARAMETERS or isinstance(value, Real)
    if must_be_number and not (isinstance(value, Real) and math.isfinite(value)):
        raise InputError(f"{name} must be a finite number; got {value!r}")
    if name in _POSITIVE_PARAMETERS and value <= 0:
        raise InputError(f"{name} must be positive; got {value!r}")
    if name in _NON_NEGATIVE_PARAMETERS and value < 0:
        raise InputError(f"{name} must be non-negative; got {value!r}")
