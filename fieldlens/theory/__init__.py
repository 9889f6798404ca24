"""Theory spectra, beams and other responses, as functions of the multipole."""

from fieldlens.theory.beam import Beam, gaussian_beam
from fieldlens.theory.camb_interface import camb_spectra, lensed_spectra
from fieldlens.theory.extension import extend_spectra
from fieldlens.theory.fiducial import fiducial_spectra
from fieldlens.theory.mode_response import Response
from fieldlens.theory.spectrum import Spectra, Spectrum, to_wavenumber_function

__all__ = [
    "Beam",
    "Response",
    "Spectra",
    "Spectrum",
    "camb_spectra",
    "extend_spectra",
    "fiducial_spectra",
    "gaussian_beam",
    "lensed_spectra",
    "to_wavenumber_function",
]
