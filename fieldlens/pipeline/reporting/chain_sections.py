"""The report sections on posteriors: parameters, bandpowers, and the moments of the maps.

Figure numbers in captions refer to Millea et al. 2021.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fieldlens.fields import Field, Map
from fieldlens.inference import blackwell_rao, half_chain_spectra, posterior_maps
from fieldlens.inference.postprocessing.diagnostics import summarize_draws
from fieldlens.inference.postprocessing.map_statistics import collect_map_series
from fieldlens.instrument import Survey
from fieldlens.instrument.parameters import PARAMETERS
from fieldlens.lensing import kappa
from fieldlens.model import Posterior
from fieldlens.pipeline.loading.analysis import Analysis
from fieldlens.pipeline.reporting.fit_statistics import get_parameter_draws, sum_channel_chi_squared
from fieldlens.pipeline.reporting.formatting import format_pte
from fieldlens.pipeline.reporting.html_report import Section
from fieldlens.pipeline.reporting.map_sections import (
    build_kappa_section,
    build_kappa_spectrum_section,
    plot_observed_maps,
)
from fieldlens.plotting.symbols import MathText, typeset_mathtext
from fieldlens.theory.spectrum import SPECTRUM_NAMES

if TYPE_CHECKING:
    from xarray import DataTree

_BANDPOWER_PREFIXES = tuple(f"A_{name}[" for name in SPECTRUM_NAMES)
_BLACKWELL_RAO_POINT_COUNT = 120
_PLOTTED_MODE_COUNT = 2
_HALF_CHAIN_EDGE_COUNT = 25


class SimulationTruth(NamedTuple):
    """The inputs of a simulated survey: its convergence on the working grid, and its parameter values."""

    kappa: Field
    parameters: Mapping[str, float]


def build_chain_sections(
    analysis: Analysis, summary: Mapping[str, Any], chain: "DataTree", truth: SimulationTruth | None = None
) -> Iterator[Section]:
    """Yield the sections on an MCMC run, from the posterior mean of kappa to the convergence of the maps."""
    survey = analysis.survey
    mean_phi = Map(chain["posterior_mean"]["phi"].mean("chain").values, survey.grid)
    kappa_maps: dict[str, Field] = {"posterior mean": kappa(mean_phi)}
    if truth:
        kappa_maps["truth"] = truth.kappa
    yield build_kappa_section(survey.primary_channel.mask, kappa_maps)
    posterior_means = {
        name: chain["posterior"][name].mean(("chain", "draw")).values
        for name in PARAMETERS
        if name in chain["posterior"]
    }
    yield build_kappa_spectrum_section(
        analysis, "posterior mean", kappa_maps["posterior mean"], posterior_means
    )
    yield from build_bandpower_sections(analysis, summary)
    yield from _build_parameter_sections(analysis, summary, chain, truth.parameters if truth else {})
    yield from _build_mode_sections(analysis.posterior, chain)
    if "posterior_variance" in chain:
        yield from _build_moment_sections(survey, chain)
        if chain["sample_stats"].sizes["chain"] > 1:
            yield _build_half_chain_section(survey, chain)


def build_bandpower_sections(analysis: Analysis, summary: Mapping[str, Any]) -> Iterator[Section]:
    """Yield a plot of the bandpowers in ``summary["parameters"]``, if the survey has any."""
    from fieldlens.plotting.spectra import plot_amplitudes

    panels = {}
    for name, edges in analysis.survey.signal_prior.bandpowers.items():
        estimates = [summary["parameters"][f"A_{name}[{index}]"] for index in range(len(edges) - 1)]
        means = np.array([estimate["mean"] for estimate in estimates], float)
        sds = np.array([estimate["sd"] for estimate in estimates], float)
        panels[name] = edges, means, sds
    if panels:
        caption = "Each bandpower as a multiple of the unlensed theory."
        yield Section("Bandpowers", caption, plot_amplitudes(panels))


def _compute_blackwell_rao_curves(
    survey: Survey, chain: "DataTree", draws: Mapping[str, np.ndarray]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the Blackwell-Rao density of A_phi over its sampled range, if the chain has ``phi_power``."""
    statistics = chain["sample_stats"]
    if not ("A_phi" in draws and "phi_power" in statistics and survey.window_modes > 2):
        return {}
    phi_power = np.asarray(statistics["phi_power"])
    points = np.linspace(draws["A_phi"].min(), draws["A_phi"].max(), _BLACKWELL_RAO_POINT_COUNT)
    density = blackwell_rao(phi_power[np.isfinite(phi_power)], survey.window_modes, points)
    return {"A_phi": (points, density)}


def _build_parameter_sections(
    analysis: Analysis, summary: Mapping[str, Any], chain: "DataTree", truths: Mapping[str, float]
) -> Iterator[Section]:
    """Yield the traces, the chi-squared and the corner plots of all parameters except bandpowers."""
    from fieldlens.plotting.chains import plot_chi_squared, plot_parameters
    from fieldlens.plotting.corner import plot_corner

    draws = {
        name: values
        for name, values in get_parameter_draws(chain).items()
        if not name.startswith(_BANDPOWER_PREFIXES)
    }
    if draws:
        curves = _compute_blackwell_rao_curves(analysis.survey, chain, draws)
        caption = "The draws of each chain after warm-up, and the histogram of all chains (Figure 6)."
        yield Section("Parameter posteriors", caption, plot_parameters(draws, truths, curves))

    fit = summary["chi_squared"]
    mean_label = typeset_mathtext(f"mean chi-squared = {fit['value']:.0f} ({format_pte(fit['pte'])})")
    figure = plot_chi_squared(
        sum_channel_chi_squared(chain, analysis), fit["expected"], fit["sd"], mean_label
    )
    caption = "The chi-squared of the data for each draw. If the model is right, its mean lies in the bands."
    yield Section("Goodness of fit", caption, figure)

    sampled_draws = {name: values for name, values in draws.items() if name != "A_L"}  # A_L is derived
    if len(sampled_draws) > 1:
        caption = (
            "Contours contain 68% and 95% of the posterior. "
            "The two histograms are the halves of the chains (Figure 7)."
        )
        yield Section("Joint constraints", caption, plot_corner(sampled_draws, truths))
    if "A_L" in draws:
        figure = plot_corner({name: draws[name] for name in ("A_phi", "delta_A_L", "A_L")})
        caption = (
            "The lensing amplitude A_phi, the lensing-like power delta_A_L, and their sum A_L (Figure 11)."
        )
        yield Section("Lensing-like power", caption, figure)


def _format_series_label(name: str) -> MathText:
    """Label a series of ``collect_map_series``: ``"modes_phi[4]"`` is mode 4 of phi."""
    statistic, _, field_name = name.partition("_")
    field_name, _, index = field_name.removesuffix("]").partition("[")
    return typeset_mathtext(
        f"{field_name}, mode {index}" if statistic == "modes" else f"power of {field_name}"
    )


def _build_mode_sections(posterior: Posterior, chain: "DataTree") -> Iterator[Section]:
    """Yield the traces of the statistics of phi with the lowest ESS."""
    from fieldlens.plotting.chains import plot_parameters

    statistics = {str(name): variable.values for name, variable in chain["sample_stats"].data_vars.items()}
    series = collect_map_series(statistics, posterior)
    if not series:  # phi is zero where A_phi is fixed at 0 over all multipoles
        return
    names = sorted(series, key=lambda name: summarize_draws(series[name]).ess)[:_PLOTTED_MODE_COUNT]
    caption = "The statistics of phi with the lowest ESS. The chains should overlap and not drift."
    figure = plot_parameters({_format_series_label(name): series[name] for name in names})
    yield Section("Large-scale modes", caption, figure)


def _get_cmb_components(survey: Survey) -> tuple[str, ...]:
    """Return the components whose lensed maps are plotted. The first one is also plotted unlensed."""
    return ("E", "B") if survey.spin else ("T",)


def _build_moment_sections(survey: Survey, chain: "DataTree") -> Iterator[Section]:
    """Yield the maps of the posterior mean and standard deviation."""
    mean_phi, _ = posterior_maps(chain, "phi", survey.grid)
    mean_kappa, sd_kappa = posterior_maps(chain, "kappa", survey.grid)
    mean_panels = {"phi": (mean_phi, ""), "kappa": (mean_kappa, "")}
    sd_panels = {"kappa": (sd_kappa, "")}
    components = _get_cmb_components(survey)
    for component in components:
        mean, sd = posterior_maps(chain, f"lensed_{component}", survey.grid)
        mean_panels[f"lensed {component}"] = mean, "uK"
        sd_panels[f"lensed {component}"] = sd, "uK"
    component = components[0]
    mean_lensed, _ = mean_panels[f"lensed {component}"]
    mean_unlensed, _ = posterior_maps(chain, component, survey.grid)
    mean_panels[f"unlensed {component}"] = mean_unlensed, "uK"
    mean_panels[f"lensed minus unlensed {component}"] = mean_lensed - mean_unlensed, "uK"

    mask = survey.primary_channel.mask
    caption = "Each mean is a filtered map: modes that the data do not constrain tend to zero (Figure 8)."
    yield Section("Posterior means", caption, plot_observed_maps(mean_panels, mask))
    caption = "The posterior standard deviation of each pixel."
    yield Section("Posterior standard deviations", caption, plot_observed_maps(sd_panels, mask, signed=False))


def _build_half_chain_section(survey: Survey, chain: "DataTree") -> Section:
    """Plot the spectra of the mean maps from each half of the chains, and of their difference."""
    from fieldlens.plotting.spectra import plot_spectra_panels

    grid = survey.grid
    edges = np.geomspace(1.5 * grid.ell[grid.ell > 0].min(), 1.01 * grid.nyquist, _HALF_CHAIN_EDGE_COUNT)
    components = _get_cmb_components(survey)
    map_names_by_title = {
        "kappa": "kappa",
        f"unlensed {components[0]}": components[0],
        f"lensed {components[-1]}": f"lensed_{components[-1]}",
    }
    panels: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = {}
    for title, map_name in map_names_by_title.items():
        spectra = half_chain_spectra(chain, map_name, survey.primary_channel.mask, edges)
        panels[typeset_mathtext(title)] = {
            label: (spectrum.ell, spectrum.cl) for label, spectrum in spectra.items()
        }
    caption = (
        "Spectra of the mean maps of two halves of the chains, and of their difference. "
        "Where the difference lies well below the halves, the mean map has converged (Figure 9)."
    )
    return Section("MCMC convergence of the maps", caption, plot_spectra_panels(panels, "$C_\\ell$"))
