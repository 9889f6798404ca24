"""Wiener filters, MAP estimates, MCMC, MUSE, quadratic estimators and the statistics of their results."""

from fieldlens.inference.delensing import delens
from fieldlens.inference.forecast import Experiment
from fieldlens.inference.linear.wiener import constrained_draw, wiener_filter
from fieldlens.inference.map_estimation.joint import joint_map
from fieldlens.inference.map_estimation.marginal import marginal_map
from fieldlens.inference.mcmc.driver import sample
from fieldlens.inference.mixed_space.reparametrization import Mixing
from fieldlens.inference.postprocessing.chain_statistics import (
    blackwell_rao,
    bootstrap,
    nested_shift,
    systematic_budget,
)
from fieldlens.inference.postprocessing.coverage import Calibration
from fieldlens.inference.postprocessing.diagnostics import summarize
from fieldlens.inference.postprocessing.map_moments import half_chain_spectra, posterior_maps
from fieldlens.inference.quadratic import QuadraticEstimator, quadratic_spectra

__all__ = [
    "Calibration",
    "Experiment",
    "Mixing",
    "QuadraticEstimator",
    "blackwell_rao",
    "bootstrap",
    "constrained_draw",
    "delens",
    "half_chain_spectra",
    "joint_map",
    "marginal_map",
    "nested_shift",
    "posterior_maps",
    "quadratic_spectra",
    "sample",
    "summarize",
    "systematic_budget",
    "wiener_filter",
]
