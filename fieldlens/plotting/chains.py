"""Traces and histograms of MCMC chains, and the convergence of optimizers."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.plotting.figures import BLUE, DARK_GREY, ORANGE, create_figure
from fieldlens.plotting.symbols import escape_mathtext, format_parameter_label

_ONE_SIGMA_PERCENTILES = (15.87, 84.13)


def plot_parameters(
    draws: Mapping[str, ArrayLike],
    truths: Mapping[str, float] | None = None,
    blackwell_rao: Mapping[str, tuple[np.ndarray, np.ndarray]] | None = None,
) -> Figure:
    """Plot the traces of each parameter beside a histogram of its draws, with their mean and 68% interval.

    Args:
        draws: The draws by parameter name, each of shape ``(chains, draws)``. Non-finite values are omitted.
            The names of a survey's parameters are typeset, and other names are plain text.
        truths: True values by parameter name, drawn as dashed lines.
        blackwell_rao: Curves ``(values, densities)`` by parameter name, drawn over the histograms.

    Returns:
        A figure with one row per parameter, which pyplot does not manage.

    Raises:
        InputError: If ``draws`` is empty, or an entry is not two-dimensional or has no finite value.
    """
    if not draws:
        raise InputError("draws must contain at least one parameter; got none")
    figure = create_figure(10, 2.3 * len(draws) + 0.2)
    rows = figure.subplots(len(draws), 2, squeeze=False, width_ratios=(3, 2))
    for (trace_axes, histogram_axes), (name, values) in zip(rows, draws.items(), strict=True):
        chains = _validate_draws(values, name)
        _draw_traces(trace_axes, chains)
        trace_axes.set_ylabel(format_parameter_label(name))
        _draw_histogram(histogram_axes, chains[np.isfinite(chains)])
        histogram_axes.set_xlabel(format_parameter_label(name))
        if truths and name in truths:
            trace_axes.axhline(truths[name], color=DARK_GREY, linestyle="--", linewidth=1)
            histogram_axes.axvline(truths[name], color=DARK_GREY, linestyle="--", label="truth")
        if blackwell_rao and name in blackwell_rao:
            histogram_axes.plot(*blackwell_rao[name], color=DARK_GREY, linewidth=1, label="Blackwell-Rao")
        _add_legend_above(histogram_axes)
    return figure


def plot_chi_squared(values: ArrayLike, expected: float, sd: float, mean_label: str = "mean") -> Figure:
    """Plot traces of shape ``(chains, draws)`` over bands of one and three ``sd`` around ``expected``.

    A line marks the mean of all draws, with ``mean_label`` in the legend.
    """
    chains = _validate_draws(values, "chi-squared")
    figure = create_figure(10, 3.2)
    axes = figure.subplots()
    for sigmas, shade in ((3, "0.92"), (1, "0.78")):
        label = rf"expected $\pm\,{sigmas}\sigma$"
        half_width = sigmas * sd
        axes.axhspan(
            expected - half_width, expected + half_width, color=shade, linewidth=0, zorder=0, label=label
        )
    _draw_traces(axes, chains)
    axes.axhline(np.nanmean(chains), color=DARK_GREY, linewidth=1.2, label=escape_mathtext(mean_label))
    axes.set_ylabel(r"$\chi^2$")
    _add_legend_above(axes)
    return figure


def plot_convergence(log_densities: ArrayLike) -> Figure:
    """Plot the final log density minus that of each iteration, where the difference is positive."""
    values = np.asarray(log_densities, float)
    if values.ndim != 1 or values.size == 0:
        raise InputError(f"log_densities must contain one number per iteration; got shape {values.shape}")
    differences = values[-1] - values
    iterations = np.flatnonzero(np.isfinite(differences) & (differences > 0))
    figure = create_figure(7, 3.4)
    axes = figure.subplots()
    axes.set(yscale="log", xlabel="L-BFGS iteration", ylabel=r"$\ln P_\mathrm{final} - \ln P$")
    axes.plot(iterations, differences[iterations], color=BLUE, marker="o", markersize=4)
    if iterations.size == 0:
        axes.text(0.5, 0.5, "no increase in the log density", ha="center", transform=axes.transAxes)
    axes.set_xlim(-0.5, len(values) - 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    return figure


def _validate_draws(values: ArrayLike, name: str) -> np.ndarray:
    chains = np.asarray(values, float)
    if chains.ndim != 2:
        raise InputError(f"the draws of {name} must have shape (chains, draws); got {chains.shape}")
    if not np.isfinite(chains).any():
        raise InputError(f"the draws of {name} must include a finite value; got none among {chains.size}")
    return chains


def _draw_traces(axes: Axes, chains: np.ndarray) -> None:
    axes.plot(chains.T, linewidth=0.7, alpha=0.85, marker="." if chains.shape[1] < 20 else "")
    axes.set_xlabel("draw")
    axes.margins(x=0.01)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False)


def _draw_histogram(axes: Axes, values: np.ndarray) -> None:
    low, high = np.percentile(values, _ONE_SIGMA_PERCENTILES)
    mean = values.mean()
    # The draws of a stuck chain may span too few floating-point values to be binned.
    is_stuck = np.ptp(values) <= 1e-12 * abs(mean)
    margin = 0.05 * abs(mean) if is_stuck else 0
    bin_count = min(max(math.isqrt(values.size), 5), 40)
    limits = (values.min() - margin, values.max() + margin)
    axes.hist(values, bin_count, range=limits, density=True, color=BLUE, alpha=0.6)
    axes.axvline(mean, color=ORANGE, label=f"mean {_format_mean(mean, values.std())}")
    axes.axvspan(low, high, color=ORANGE, alpha=0.18, linewidth=0, label="68%")
    axes.set_yticks([])
    axes.locator_params(axis="x", nbins=6)


def _format_mean(mean: float, sd: float) -> str:
    """Format ``mean`` to the second significant digit of ``sd``."""
    decimals = 1 - math.floor(math.log10(sd)) if sd > 0 else math.inf
    return f"{mean:.{decimals}f}" if 0 <= decimals <= 6 else f"{mean:.4g}"


def _add_legend_above(axes: Axes) -> None:
    """Place the legend outside the panel, where it cannot hide data."""
    axes.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=4,
        fontsize=9,
        columnspacing=1,
        handlelength=1.2,
        frameon=False,
        borderaxespad=0,
    )
