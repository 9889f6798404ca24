"""Corner plots: the one- and two-dimensional marginal distributions of parameters."""

from collections.abc import Mapping

import numpy as np
from corner import hist2d  # type: ignore[import-untyped]
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fieldlens.errors import InputError
from fieldlens.plotting.figures import BLUE, DARK_GREY, ORANGE, create_figure
from fieldlens.plotting.symbols import format_parameter_label

MAX_PARAMETERS = 10
_CREDIBLE_LEVELS = (0.68, 0.95)
_HALF_WIDTH_SIGMAS = 4.0
_BIN_COUNT = 32
# A quarter of a standard deviation, which widens the contours of an uncorrelated Gaussian by 3%.
_SMOOTHING_BINS = 1.0

type Limits = tuple[float, float]


def plot_corner(draws: Mapping[str, np.ndarray], truths: Mapping[str, float] | None = None) -> Figure:
    """Plot the 68% and 95% contours of each pair of parameters, and a histogram of each parameter.

    Each diagonal panel has one histogram for each half of the chains, so that a lack of convergence shows.
    Every axis spans four standard deviations on either side of the mean.

    Args:
        draws: Finite draws by parameter name, each of shape ``(chains, draws)``. Only the first ten
            parameters are plotted.
        truths: True values by parameter name, drawn as dashed lines.

    Returns:
        A figure that pyplot does not manage.

    Raises:
        InputError: If ``draws`` is empty.
    """
    if not draws:
        raise InputError("draws must contain at least one parameter; got none")
    names = list(draws)[:MAX_PARAMETERS]
    truths = truths or {}
    samples = {name: np.asarray(draws[name], float).ravel() for name in names}
    limits = {name: _compute_limits(samples[name]) for name in names}
    side_inches = min(13, 2.3 * len(names) + 1)
    figure = create_figure(side_inches, side_inches)
    figure.set_layout_engine("none")  # constrained layout takes seconds for this many panels
    margin = 0.95 / side_inches
    # corner.corner would create the upper triangle too, and rejects fewer draws than parameters.
    cells = figure.add_gridspec(
        len(names), len(names), left=margin, bottom=margin, right=0.99, top=0.99, wspace=0.06, hspace=0.06
    )
    for row, y_name in enumerate(names):
        for column, x_name in enumerate(names[: row + 1]):
            axes = figure.add_subplot(cells[row, column])
            if row == column:
                _draw_half_histograms(axes, samples[x_name], limits[x_name])
            else:
                _draw_contours(axes, samples[x_name], samples[y_name], limits[x_name], limits[y_name])
                if y_name in truths:
                    axes.axhline(truths[y_name], color=DARK_GREY, linestyle="--", linewidth=0.8)
            if x_name in truths:
                axes.axvline(truths[x_name], color=DARK_GREY, linestyle="--", linewidth=0.8)
            x_label = x_name if row == len(names) - 1 else None
            y_label = y_name if column == 0 and row > 0 else None
            _label_axes(axes, x_label, y_label)
    return figure


def _compute_limits(samples: np.ndarray) -> Limits:
    mean = samples.mean()
    sd = samples.std()
    # The standard deviation of a stuck chain is a rounding error, which is too small to be binned.
    half_width = _HALF_WIDTH_SIGMAS * (sd if sd > 1e-12 * abs(mean) else 1)
    return mean - half_width, mean + half_width


def _draw_half_histograms(axes: Axes, samples: np.ndarray, limits: Limits) -> None:
    for half, colour in zip(np.array_split(samples, 2), (BLUE, ORANGE), strict=True):
        counts, edges = np.histogram(half, _BIN_COUNT, limits)
        axes.stairs(counts, edges, color=colour, linewidth=1.2)
    axes.set_xlim(limits)


def _draw_contours(axes: Axes, x: np.ndarray, y: np.ndarray, x_limits: Limits, y_limits: Limits) -> None:
    hist2d(
        x,
        y,
        ax=axes,
        bins=_BIN_COUNT,
        range=[x_limits, y_limits],
        levels=_CREDIBLE_LEVELS,
        smooth=_SMOOTHING_BINS,
        color=BLUE,
        fill_contours=True,
        quiet=True,
        contour_kwargs={"linewidths": 0.8},
        data_kwargs={"color": "0.6", "alpha": 1},
    )


def _label_axes(axes: Axes, x_label: str | None, y_label: str | None) -> None:
    """Give ticks only to an axis that has a label."""
    for axis, label in ((axes.xaxis, x_label), (axes.yaxis, y_label)):
        if label is None:
            axis.set_ticks([])
        else:
            axis.set(label_text=format_parameter_label(label), major_locator=MaxNLocator(3, prune="both"))
    axes.tick_params(labelsize=8)
    axes.tick_params("x", rotation=45)
