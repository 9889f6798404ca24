"""Distributions and the posterior. This package contains no astronomy."""

from fieldlens.model.normal import Normal
from fieldlens.model.posterior import Posterior
from fieldlens.model.priors import Gaussian, Prior, Uniform
from fieldlens.model.variables import Latent, Observed, Parameter

__all__ = ["Gaussian", "Latent", "Normal", "Observed", "Parameter", "Posterior", "Prior", "Uniform"]
