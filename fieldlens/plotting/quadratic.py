"""Bandpowers of the quadratic estimator, comparisons of A_phi, and forecasts."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fieldlens.plotting.figures import (
    BLUE,
    DARK_GREY,
    ORANGE,
    create_figure,
    set_decimal_log_ticks,
)
from fieldlens.plotting.spectra import LENSING_MULTIPOLE_LABEL
from fieldlens.plotting.symbols import escape_mathtext

_A_PHI_LABEL = "$A_\\phi$"
_BANDPOWER_SCALE = 1e7
_NOISE_AXIS_MARGIN = 1.6  # a factor that leaves at least one tick on the axis

# One entry of "forecasts" in the summary of a forecast.
type ForecastCase = Mapping[str, Any]


class BandpowerData(Protocol):
    """The plotted attributes of ``fieldlens.inference.quadratic.Bandpowers``, which documents them."""

    @property
    def edges(self) -> np.ndarray: ...
    @property
    def ell(self) -> np.ndarray: ...
    @property
    def theory(self) -> np.ndarray: ...
    @property
    def values(self) -> np.ndarray: ...
    @property
    def covariance(self) -> np.ndarray: ...
    @property
    def biased(self) -> np.ndarray: ...
    @property
    def n0(self) -> np.ndarray: ...
    @property
    def n1(self) -> np.ndarray: ...
    @property
    def amplitude(self) -> float: ...


def _draw_bandpowers(axes: Axes, bandpowers: BandpowerData, label: str) -> None:
    ell = bandpowers.ell
    axes.errorbar(
        ell,
        _BANDPOWER_SCALE * bandpowers.values,
        yerr=_BANDPOWER_SCALE * np.sqrt(np.diag(bandpowers.covariance)),
        xerr=(ell - bandpowers.edges[:-1], bandpowers.edges[1:] - ell),
        fmt="o",
        color=BLUE,
        markersize=4,
        label=label,
    )
    axes.axhline(0, color=DARK_GREY, linewidth=0.8)


def plot_bandpowers(lensing: BandpowerData, curl: BandpowerData) -> Figure:
    """Plot the biased spectrum with RDN0, N1 (Eq. 36), the debiased bandpowers, and the curl null test."""
    figure = create_figure(9, 8)
    bias_axes, lensing_axes, curl_axes = figure.subplots(3, sharex=True, height_ratios=(3, 3, 2))
    spectra = {"QE, with biases": lensing.biased, "RDN0": lensing.n0, "$N^{(1)}$": lensing.n1}
    for label, values in spectra.items():
        positive_values = np.where(values > 0, values, np.nan)
        bias_axes.plot(lensing.ell, positive_values, marker="o", markersize=4, label=label)
    bias_axes.plot(lensing.ell, lensing.theory, "--", color=DARK_GREY, label="theory")
    bias_axes.set(xscale="log", yscale="log", ylabel="$C_L^{\\kappa\\kappa}$")

    scaled_theory = _BANDPOWER_SCALE * lensing.theory
    _draw_bandpowers(lensing_axes, lensing, "debiased bandpowers")
    lensing_axes.plot(lensing.ell, scaled_theory, "--", color=DARK_GREY, label="theory")
    lensing_axes.plot(lensing.ell, lensing.amplitude * scaled_theory, color=ORANGE, label="best fit")
    lensing_axes.set_ylabel("$10^7\\,C_L^{\\kappa\\kappa}$")

    _draw_bandpowers(curl_axes, curl, "curl")
    curl_axes.set(xlabel=LENSING_MULTIPOLE_LABEL, ylabel="$10^7\\,C_L^{\\omega\\omega}$")
    set_decimal_log_ticks(curl_axes.xaxis)
    for axes in figure.axes:
        axes.legend()
        axes.grid(alpha=0.3)
    return figure


def plot_densities(
    points: np.ndarray, densities: Mapping[str, np.ndarray], draws: np.ndarray | None
) -> Figure:
    """Plot labelled posteriors of A_phi at ``points``, over a histogram of any ``draws`` of the first one."""
    figure = create_figure(7.5, 4)
    axes = figure.subplots()
    lines = [axes.plot(points, density)[0] for density in densities.values()]
    if draws is not None:
        axes.hist(draws.ravel(), 25, density=True, color=lines[0].get_color(), alpha=0.25)
    axes.legend(lines, [escape_mathtext(label) for label in densities])
    axes.set(xlabel=_A_PHI_LABEL, ylabel="posterior density", ylim=0)
    return figure


def plot_estimates(estimates: Mapping[str, tuple[float, float]]) -> Figure:
    """Plot estimates of A_phi, given as ``{label: (mean, sd)}``, over the 1-sigma band of the first one."""
    figure = create_figure(7.5, 1.2 + 0.45 * len(estimates))
    axes = figure.subplots()
    first_mean, first_sd = next(iter(estimates.values()))
    axes.axvspan(first_mean - first_sd, first_mean + first_sd, color="C0", alpha=0.12)
    for row, (mean, sd) in enumerate(estimates.values()):
        axes.errorbar(mean, row, xerr=sd, fmt="o", capsize=3)
    axes.set_yticks(range(len(estimates)), [escape_mathtext(label) for label in estimates])
    axes.set(xlabel=_A_PHI_LABEL, ylim=(len(estimates) - 0.5, -0.5))
    return figure


def _draw_gains(axes: Axes, cases: Sequence[ForecastCase], key: str, label: str, colour: str) -> None:
    """Draw the analytic gain in ``key`` against the noise level, and the simulated gain if there is one."""
    is_single_case = len(cases) == 1
    noise_levels = [case["noise"] for case in cases]
    analytic_gains = [case["analytic_gain"][key] for case in cases]
    style = "D" if is_single_case else "-"
    axes.plot(noise_levels, analytic_gains, style, color=colour, fillstyle="none", label=label)
    if "gain" in cases[0]:
        gains = [case["gain"][key] for case in cases]
        errors = [case["gain"][f"{key}_error"] for case in cases]
        marker = "D" if is_single_case else "o"
        axes.errorbar(noise_levels, gains, errors, fmt=marker, color=colour, markersize=5)


def plot_forecast_gains(
    lines: Mapping[str, Sequence[ForecastCase]], points: Mapping[str, ForecastCase]
) -> Figure:
    """Plot the gain over the quadratic estimator against noise, for labelled series and single cases."""
    series = list(lines.items()) + [(label, [case]) for label, case in points.items()]
    quantity_labels = {"sd": f"$\\sigma$({_A_PHI_LABEL})", "noise_200": "$N_{L=200}^{\\kappa\\kappa}$"}
    figure = create_figure(8.5, 7)
    panels = figure.subplots(2, sharex=True)
    for axes, (key, quantity_label) in zip(panels, quantity_labels.items(), strict=True):
        for index, (label, cases) in enumerate(series):
            _draw_gains(axes, cases, key, escape_mathtext(label), f"C{index}")
        axes.set(xscale="log", ylabel=f"gain in {quantity_label}", ylim=0.95)
        axes.grid(alpha=0.3)
    # Automatic limits collapse if all cases have the same noise level.
    noise_levels = [case["noise"] for _, cases in series for case in cases]
    panels[1].set_xlim(min(noise_levels) / _NOISE_AXIS_MARGIN, max(noise_levels) * _NOISE_AXIS_MARGIN)
    set_decimal_log_ticks(panels[1].xaxis)
    panels[1].set_xlabel(r"noise in $Q$ and $U$ [$\mathrm{\mu K}$ arcmin]")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return figure
