"""Coverage tests: the posteriors of many simulations, compared with their true values."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fieldlens.plotting.figures import BLUE, DARK_GREY, ORANGE, create_figure
from fieldlens.plotting.symbols import format_parameter_label

_MAX_COLUMNS = 4


def _create_panels(panel_count: int) -> tuple[Figure, list[Axes]]:
    column_count = min(panel_count, _MAX_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    figure = create_figure(3.2 * column_count + 0.6, 2.6 * row_count)
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def plot_posterior_products(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Plot the posterior of each simulation, and the product of all of them, for each parameter.

    ``curves`` maps a parameter name to offsets from the true value, of shape ``(points,)``, and the log
    densities at those offsets, of shape ``(simulations, points)``.
    """
    figure, panels = _create_panels(len(curves))
    for axes, (name, (offsets, log_densities)) in zip(panels, curves.items(), strict=True):
        densities = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
        axes.plot(offsets, densities.T, linewidth=0.6, alpha=0.5)
        log_product = log_densities.sum(axis=0)
        product = np.exp(log_product - log_product.max())
        axes.fill_between(offsets, product, color="black", alpha=0.75, zorder=3, linewidth=0)
        axes.axvline(0, color=ORANGE, linestyle="--", zorder=4)
        axes.set(xlabel=f"{format_parameter_label(name)} minus its true value", yticks=[], ylim=(0, 1.05))
        axes.locator_params(axis="x", nbins=4)
    return figure


def plot_pulls(pulls: Mapping[str, np.ndarray]) -> Figure:
    """Plot a histogram of the pulls of each parameter, with the standard normal density."""
    figure, panels = _create_panels(len(pulls))
    for axes, (name, values) in zip(panels, pulls.items(), strict=True):
        limit = max(4.0, 1.05 * abs(values).max())
        points = np.linspace(-limit, limit, 200)
        axes.hist(values, 16, range=(-limit, limit), density=True, color=BLUE, alpha=0.6)
        axes.plot(points, np.exp(-(points**2) / 2) / math.sqrt(2 * np.pi), color=DARK_GREY)
        axes.set(xlabel=f"pull of {format_parameter_label(name)}", yticks=[])
    return figure


def plot_ranks(ranks: Mapping[str, np.ndarray]) -> Figure:
    """Plot the empirical CDF of each parameter's ranks, over the 95% Kolmogorov-Smirnov band."""
    from scipy.stats import kstwo

    diagonal = np.array([0.0, 1.0])
    figure, panels = _create_panels(len(ranks))
    for axes, (name, values) in zip(panels, ranks.items(), strict=True):
        half_width = kstwo.ppf(0.95, len(values))
        axes.fill_between(diagonal, diagonal - half_width, diagonal + half_width, color="0.88", linewidth=0)
        axes.ecdf(values, color=BLUE)
        axes.set(xlabel=f"rank of the true {format_parameter_label(name)}", xlim=(0, 1), ylim=(0, 1))
        axes.set_ylabel("cumulative fraction")
    return figure
