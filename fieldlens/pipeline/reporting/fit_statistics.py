"""The entries of ``summary.json`` that several commands share, and the chain statistics behind them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fieldlens.inference.postprocessing.diagnostics import split_into_scalars
from fieldlens.inference.postprocessing.goodness_of_fit import (
    assess_goodness_of_fit,
    compute_transfer_residual,
)
from fieldlens.instrument.channel import Channel
from fieldlens.instrument.parameters import PARAMETERS
from fieldlens.pipeline.loading.analysis import Analysis

if TYPE_CHECKING:
    from xarray import DataTree

UPPER_LIMIT_CONFIDENCE = 0.95


def get_parameter_draws(chain: "DataTree") -> dict[str, np.ndarray]:
    """Return the draws of each scalar parameter, and of ``A_L`` if stored, with shape (chains, draws)."""
    posterior = chain["posterior"]
    draws = split_into_scalars({name: posterior[name] for name in PARAMETERS if name in posterior})
    if "A_L" in chain["sample_stats"]:
        draws["A_L"] = np.asarray(chain["sample_stats"]["A_L"])
    return draws


def sum_channel_chi_squared(chain: "DataTree", analysis: Analysis) -> np.ndarray:
    """Return the data's chi-squared summed over channels, with shape (chains, draws)."""
    return np.sum([chain["sample_stats"][f"chi2_{name}"].values for name in analysis.noise_fills], axis=0)


def summarize_chi_squared(
    analysis: Analysis, chi_squared: float, upper_bound: float | None = None
) -> dict[str, Any]:
    """Return the summary's ``chi_squared`` entry. See ``assess_goodness_of_fit`` for ``upper_bound``."""
    fit = assess_goodness_of_fit(analysis.survey, analysis.noise_fills, chi_squared, upper_bound)
    entry: dict[str, Any] = {
        "value": fit.chi_squared,
        "expected": round(fit.expected),
        "sd": fit.sd,
        "pte": fit.pte,
        "in_band": fit.is_within_tolerance,
    }
    if upper_bound is not None and upper_bound > chi_squared:
        entry["range"] = [chi_squared, upper_bound]
    return entry


def _summarize_fill_losses(channel: Channel) -> dict[str, float]:
    """Return the information that masks and noise fill cost, beyond the pixels and modes that they omit."""
    mode_count = channel.space.component_count * float((channel.mask.array**2).sum())
    return {
        "alpha": channel.alpha,
        "lost_mode_fraction": channel.whitening.count_lost_modes() / mode_count if channel.whitening else 0.0,
        "noise_floor": channel.noise_floor if channel.observable.uses_noise_floor else 0.0,
    }


def summarize_model_fit(
    analysis: Analysis, chi_squared: float, upper_bound: float | None = None
) -> dict[str, Any]:
    """Return the summary's entries on the goodness of fit, the noise fill and the transfer function."""
    survey = analysis.survey
    fill_losses = {name: _summarize_fill_losses(channel) for name, channel in survey.channels.items()}
    summary = {
        "chi_squared": summarize_chi_squared(analysis, chi_squared, upper_bound),
        "alpha": max(losses["alpha"] for losses in fill_losses.values()),
        "channels": fill_losses,
        "oversample": survey.oversampling,
    }
    if analysis.inputs.transfer_check is not None:
        residual_spectrum = analysis.inputs.transfer_check.residual
        summary["transfer_residual"] = compute_transfer_residual(survey.primary_channel, residual_spectrum)
    return summary
