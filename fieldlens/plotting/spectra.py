"""Power spectra on logarithmic axes, and bandpowers relative to a theory."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.plotting.figures import BLUE, DARK_GREY, ORANGE, create_figure, set_decimal_log_ticks
from fieldlens.plotting.symbols import escape_mathtext, format_parameter_label

Curve = tuple[ArrayLike, ArrayLike]
_MAX_MARKERS = 60
_MULTIPOLE_LABEL = r"multipole $\ell$"
LENSING_MULTIPOLE_LABEL = "multipole $L$"


class KappaSpectrumData(Protocol):
    """The attributes of ``inference.postprocessing.kappa_spectrum.KappaSpectrum``, which documents them."""

    @property
    def ell(self) -> np.ndarray: ...
    @property
    def measured(self) -> np.ndarray: ...
    @property
    def expected(self) -> np.ndarray: ...
    @property
    def expected_sd(self) -> np.ndarray: ...
    @property
    def theory(self) -> np.ndarray: ...
    @property
    def noise(self) -> np.ndarray: ...


def plot_spectra(spectra: Mapping[str, Curve], ylabel: str, theory: Curve | None = None) -> Figure:
    """Plot spectra on logarithmic axes. A value that is not positive leaves a gap.

    Args:
        spectra: ``{label: (ell, values)}``, with one-dimensional arrays of equal length. Labels are plain
            text.
        ylabel: The label of the vertical axis, which may contain a formula between dollar signs.
        theory: A curve ``(ell, values)`` that is drawn dashed, over the multipole range of ``spectra``.

    Returns:
        A figure that pyplot does not manage.

    Raises:
        InputError: If ``spectra`` is empty, or a curve does not have one value per multipole.
    """
    if not spectra:
        raise InputError("spectra must contain at least one curve; got none")
    figure = create_figure(7, 4.2)
    _draw_spectra(figure.subplots(), spectra, ylabel, theory)
    return figure


def plot_spectra_panels(
    panels: Mapping[str, Mapping[str, Curve]],
    ylabel: str,
    ratio: bool = False,
    xlabel: str = _MULTIPOLE_LABEL,
) -> Figure:
    """Plot several groups of spectra side by side, on logarithmic axes.

    Args:
        panels: ``{title: {label: (ell, values)}}``, with at least one panel. The curves are as in
            ``plot_spectra``.
        ylabel: The label of the vertical axes, which may contain a formula between dollar signs.
        ratio: Whether to add, below each panel, the difference of its first curve from its second, in
            percent. These two curves must have the same multipoles.
        xlabel: The label of the horizontal axes, which may also contain a formula.

    Returns:
        A figure that pyplot does not manage.

    Raises:
        InputError: If a curve does not have one value per multipole.
    """
    height_ratios = (5, 2) if ratio else (5,)
    figure = create_figure(max(4.5 * len(panels), 7), 5.0 if ratio else 3.6)
    axes_grid = figure.subplots(
        len(height_ratios), len(panels), squeeze=False, sharex="col", height_ratios=height_ratios
    )
    for (title, spectra), column in zip(panels.items(), axes_grid.T, strict=True):
        _draw_spectra(column[0], spectra, ylabel)
        column[0].set_title(escape_mathtext(title))
        if ratio:
            column[0].set_xlabel("")
            _draw_relative_difference(column[1], spectra)
        column[-1].set_xlabel(xlabel)
    return figure


def plot_amplitudes(panels: Mapping[str, tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Figure:
    """Plot bandpowers as multiples of a theory spectrum, with their errors.

    Args:
        panels: ``{title: (edges, means, sds)}``, with at least one panel. ``edges`` are the multipoles that
            bound the bands, of shape ``(bands + 1,)``. ``means`` and ``sds`` are dimensionless, of shape
            ``(bands,)``.

    Returns:
        A figure with one row per panel, which pyplot does not manage.
    """
    figure = create_figure(8, 0.6 + 2.3 * len(panels))
    rows = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (title, (edges, means, sds)) in zip(rows, panels.items(), strict=True):
        centres = (edges[1:] + edges[:-1]) / 2
        axes.axhline(1, color=DARK_GREY, linestyle="--", linewidth=1.2)
        axes.errorbar(centres, means, yerr=sds, xerr=np.diff(edges) / 2, fmt="o", markersize=4)
        xlabel = LENSING_MULTIPOLE_LABEL if title == "PP" else _MULTIPOLE_LABEL
        axes.set(xlabel=xlabel, ylabel=f"{format_parameter_label(title)} / theory")
        axes.grid(alpha=0.3)
    return figure


def plot_kappa_spectrum(spectrum: KappaSpectrumData, estimate_name: str) -> Figure:
    """Plot the spectrum of a filtered convergence map with its expectation, the theory and the noise."""
    figure = create_figure(8, 4.6)
    axes = figure.subplots()
    axes.set(xscale="log", xlabel=LENSING_MULTIPOLE_LABEL, ylabel=r"$C_L^{\kappa\kappa}$")
    axes.set_yscale("log", nonpositive="mask")
    ell = spectrum.ell
    axes.plot(ell, spectrum.theory, "--", color=DARK_GREY, label=r"theory $C_L^{\kappa\kappa}$")
    axes.plot(ell, spectrum.noise, color=ORANGE, label=r"noise $N_L^{\kappa\kappa}$ (iterated $N^{(0)}$)")
    axes.plot(ell, spectrum.expected, color=BLUE, linewidth=1, label=r"expected $C_L^2/(C_L+N_L)$")
    lower_limits = np.maximum(spectrum.expected - spectrum.expected_sd, spectrum.expected / 10)
    upper_limits = spectrum.expected + spectrum.expected_sd
    axes.fill_between(ell, lower_limits, upper_limits, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(ell, spectrum.measured, "o", color=BLUE, label=f"{escape_mathtext(estimate_name)} (filtered)")
    set_decimal_log_ticks(axes.xaxis)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _draw_spectra(axes: Axes, spectra: Mapping[str, Curve], ylabel: str, theory: Curve | None = None) -> None:
    axes.set(xscale="log", yscale="log", xlabel=_MULTIPOLE_LABEL, ylabel=ylabel)
    labels = [escape_mathtext(label) for label in spectra]
    for label, curve in spectra.items():
        ell, values = _prepare_log_curve(curve, label)
        axes.plot(ell, values, marker="o" if len(ell) <= _MAX_MARKERS else "", markersize=4)
    if theory is not None:
        _draw_theory(axes, theory)
        labels.append("theory")
    ell_min, ell_max = axes.get_xlim()
    if 4 < ell_max / ell_min < 1000:  # powers of ten alone would be too few ticks
        set_decimal_log_ticks(axes.xaxis)
    axes.legend(axes.get_lines(), labels)
    axes.grid(alpha=0.3)


def _draw_theory(axes: Axes, theory: Curve) -> None:
    """Draw a curve without widening the axes, since a table often extends far beyond the measurements."""
    ell, values = _prepare_log_curve(theory, "theory")
    if np.isfinite(axes.dataLim.intervalx).all():
        ell_min, ell_max = axes.set_xlim(axes.get_xlim())
        is_inside = (ell_min <= ell) & (ell <= ell_max)
        is_inside_or_adjacent = np.convolve(is_inside, np.ones(3))[1:-1] > 0
        values = np.where(is_inside_or_adjacent, values, np.nan)
    axes.plot(ell, values, color=DARK_GREY, linestyle="--", linewidth=1.2, zorder=1.9)


def _draw_relative_difference(axes: Axes, spectra: Mapping[str, Curve]) -> None:
    first_label, second_label = list(spectra)[:2]
    ell, first_values = _prepare_log_curve(spectra[first_label], first_label)
    _, second_values = _prepare_log_curve(spectra[second_label], second_label)
    axes.plot(ell, 100 * (first_values / second_values - 1), marker="o", markersize=4)
    axes.axhline(0, color=DARK_GREY, linewidth=1)
    axes.set_ylabel("difference [%]")


def _prepare_log_curve(curve: Curve, label: str) -> tuple[np.ndarray, np.ndarray]:
    """Drop the points without a positive multipole, and replace non-positive values by NaN."""
    ell, values = (np.asarray(array, float) for array in curve)
    if ell.ndim != 1 or ell.size == 0 or ell.shape != values.shape:
        raise InputError(
            f"the curve {label!r} must have one value per multipole; "
            f"got shape {values.shape} for multipoles of shape {ell.shape}"
        )
    # The multipole of an empty bin is NaN, and the line continues across that bin.
    has_multipole = ell > 0
    values = values[has_multipole]
    return ell[has_multipole], np.where(values > 0, values, np.nan)
