"""The counterparts of Figures 5 to 9 of Li et al. 2022. Each function takes scores by method name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fieldlens.plotting.figures import DARK_GREY, create_figure
from fieldlens.plotting.symbols import escape_mathtext

_POWER_LABEL = "$C_L^{\\hat\\kappa\\hat\\kappa}$"
_RATIO_LABEL = f"{_POWER_LABEL} / $C_L^{{\\kappa\\kappa}}$"
# Indices along the first axis of ``sums`` and ``mean_spectra``.
_TRUTH, _CROSS, _ESTIMATE = range(3)


class ScoreData(Protocol):
    """The plotted attributes of ``fieldlens.neural.Scores``, which documents them."""

    @property
    def ell(self) -> np.ndarray: ...
    @property
    def sums(self) -> np.ndarray: ...
    @property
    def correlations(self) -> np.ndarray: ...
    @property
    def mean_spectra(self) -> np.ndarray: ...
    @property
    def spectrum_ratio(self) -> np.ndarray: ...
    @property
    def noise(self) -> np.ndarray: ...
    @property
    def signal_to_noise(self) -> np.ndarray: ...


def _add_grids_and_legend(figure: Figure, legend_source: Axes) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.legend(*legend_source.get_legend_handles_labels(), loc="outside right upper")


def _draw_curves(
    axes: Axes,
    methods: Mapping[str, ScoreData],
    get_values: Callable[[ScoreData], np.ndarray],
    divisor: float | np.ndarray = 1.0,
) -> None:
    """Draw one curve per method. Its position in ``methods`` sets its colour, alike in every figure."""
    for index, (name, scores) in enumerate(methods.items()):
        axes.plot(scores.ell, get_values(scores) / divisor, color=f"C{index}", label=escape_mathtext(name))


def plot_correlation_histograms(methods: Mapping[str, ScoreData]) -> Figure:
    """Plot histograms over the maps of the correlation, and of its two sums that involve the estimate."""
    values_by_label = {
        "correlation": [scores.correlations for scores in methods.values()],
        "$\\sum\\kappa\\hat\\kappa$": [scores.sums[_CROSS] for scores in methods.values()],
        "$\\sum\\hat\\kappa^2$": [scores.sums[_ESTIMATE] for scores in methods.values()],
    }
    figure = create_figure(8.5, 7)
    panels = figure.subplots(len(values_by_label))
    for axes, (label, values_by_method) in zip(panels, values_by_label.items(), strict=True):
        edges = np.histogram_bin_edges(values_by_method, 40)
        for name, values in zip(methods, values_by_method, strict=True):
            counts, _ = np.histogram(values, edges)
            axes.stairs(counts, edges, label=escape_mathtext(name), linewidth=1.5)
        axes.set(xlabel=label, ylabel="maps")
    _add_grids_and_legend(figure, panels[0])
    return figure


def plot_spectra(methods: Mapping[str, ScoreData], window_power: float) -> Figure:
    """Plot the spectra of the estimates, divided by the mean squared window, and their ratio to the truth."""
    figure = create_figure(8.5, 6)
    power_axes, ratio_axes = figure.subplots(2, sharex=True)
    _draw_curves(power_axes, methods, lambda scores: scores.mean_spectra[_ESTIMATE], window_power)
    first_scores = next(iter(methods.values()))
    true_power = first_scores.mean_spectra[_TRUTH] / window_power
    power_axes.plot(first_scores.ell, true_power, "--", color=DARK_GREY, label="Truth")
    power_axes.set(yscale="log", ylabel=_POWER_LABEL, ylim=(true_power.min() / 100, true_power.max() * 2))
    _draw_curves(ratio_axes, methods, lambda scores: scores.spectrum_ratio)
    ratio_axes.axhline(1, color=DARK_GREY, linestyle="--")
    ratio_axes.set(xlabel="$L$", ylabel=_RATIO_LABEL, ylim=0)
    _add_grids_and_legend(figure, power_axes)
    return figure


def plot_signal_to_noise(methods: Mapping[str, ScoreData], window_power: float) -> Figure:
    """Plot the square root of Eq. 15, and its signal and noise divided by the mean squared window."""
    figure = create_figure(8.5, 7.5)
    ratio_axes, signal_axes, noise_axes = figure.subplots(3, sharex=True)
    _draw_curves(ratio_axes, methods, lambda scores: scores.signal_to_noise)
    _draw_curves(signal_axes, methods, lambda scores: scores.mean_spectra[_CROSS], window_power)
    _draw_curves(noise_axes, methods, lambda scores: scores.noise, window_power)
    ratio_axes.set_ylabel("S/N in a bin")
    signal_axes.set_ylabel("signal, $C_L^{\\kappa\\hat\\kappa}$")
    signal_axes.set_yscale("log", nonpositive="mask")
    noise_axes.set(ylabel="noise", yscale="log", xlabel="$L$")
    _add_grids_and_legend(figure, ratio_axes)
    return figure


def plot_signal_to_noise_ratios(methods: Mapping[str, ScoreData], baselines: Sequence[str]) -> Figure:
    """Plot the S/N of every method relative to each baseline, where that exceeds a tenth of its peak."""
    figure = create_figure(8.5, 0.6 + 2.7 * len(baselines))
    panels = figure.subplots(len(baselines), sharex=True, squeeze=False)[:, 0]
    for axes, name in zip(panels, baselines, strict=True):
        baseline = methods[name].signal_to_noise
        divisor = np.where(baseline > 0.1 * abs(baseline).max(), baseline, np.nan)
        _draw_curves(axes, methods, lambda scores: scores.signal_to_noise, divisor)
        axes.set(ylabel=f"S/N relative to\n{escape_mathtext(name)}", ylim=0)
    panels[-1].set_xlabel("$L$")
    _add_grids_and_legend(figure, panels[0])
    return figure


def plot_robustness(methods: Mapping[str, Mapping[float, ScoreData]]) -> Figure:
    """Plot the estimates' spectrum at each lensing amplitude, relative to the truth at an amplitude of 1."""
    figure = create_figure(8.5, 0.6 + 2.3 * len(methods))
    panels = figure.subplots(len(methods), sharex=True, squeeze=False)[:, 0]
    for axes, (name, scores_by_amplitude) in zip(panels, methods.items(), strict=True):
        true_power = scores_by_amplitude[1.0].mean_spectra[_TRUTH]
        for index, (amplitude, scores) in enumerate(scores_by_amplitude.items()):
            label = f"{amplitude:g} $C_L^{{\\kappa\\kappa}}$"
            axes.plot(scores.ell, scores.mean_spectra[_ESTIMATE] / true_power, color=f"C{index}", label=label)
            axes.axhline(amplitude, color=f"C{index}", linestyle="--", linewidth=0.8)
        axes.set(title=escape_mathtext(name), ylabel=_RATIO_LABEL, ylim=0)
    panels[-1].set_xlabel("$L$")
    _add_grids_and_legend(figure, panels[0])
    return figure


def plot_learning_curves(histories: Mapping[str, Sequence[Mapping[str, float]]]) -> Figure:
    """Plot the validation scores against the training step, given the validation history of each model."""
    figure = create_figure(8.5, 5)
    correlation_axes, spectrum_axes = figure.subplots(2, sharex=True)
    for name, history in histories.items():
        steps = [entry["steps"] for entry in history]
        for axes, key in ((correlation_axes, "correlation"), (spectrum_axes, "spectrum_error")):
            axes.plot(steps, [entry[key] for entry in history], marker=".", label=escape_mathtext(name))
    correlation_axes.set_ylabel("correlation")
    spectrum_axes.set(xlabel="step", ylabel="error of the spectrum", ylim=(0, 1.5))
    _add_grids_and_legend(figure, correlation_axes)
    return figure
