"""Quadratic estimators (QE), and the debiased bandpowers of a masked survey: mean field, RDN0 and N1."""

from fieldlens.inference.quadratic.driver import quadratic_spectra
from fieldlens.inference.quadratic.estimator import QuadraticEstimator
from fieldlens.inference.quadratic.result import Bandpowers, QuadraticSpectrum

__all__ = ["Bandpowers", "QuadraticEstimator", "QuadraticSpectrum", "quadratic_spectra"]
