"""The report sections on reconstructed maps: the convergence, its optimization, and delensing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from fieldlens.fields import Field
from fieldlens.inference.delensing import BSpectra
from fieldlens.inference.postprocessing.kappa_spectrum import compute_kappa_spectrum
from fieldlens.instrument import Survey
from fieldlens.operators import fourier_filter
from fieldlens.pipeline.loading.analysis import Analysis
from fieldlens.pipeline.reporting.html_report import Section
from fieldlens.plotting.symbols import typeset_mathtext

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CMB_SPECTRUM_LABEL = "$C_\\ell$ [$\\mu$K$^2$]"
# Higher multipoles contain most of the variance of kappa, but few of its measured modes.
_MAX_PLOTTED_MULTIPOLE = 700


def plot_observed_maps(
    maps: Mapping[str, tuple[Field, str]], mask: Field, hides_masked_pixels: bool = True, **options: Any
) -> "Figure":
    """Call ``plot_maps`` with its ``options``, typeset titles and units, and panels cropped to ``mask``."""
    from fieldlens.plotting.maps import plot_maps

    panels: dict[str, tuple[Field, str]] = {
        typeset_mathtext(title): (field, typeset_mathtext(unit)) for title, (field, unit) in maps.items()
    }
    return plot_maps(panels, mask if hides_masked_pixels else None, crop_to=mask, **options)


def build_kappa_section(mask: Field, kappa_maps: Mapping[str, Field]) -> Section:
    """Plot low-pass filtered convergence maps, given by the name of their estimator, on one colour scale."""
    low_pass = fourier_filter(mask.grid, lambda ell: ell < _MAX_PLOTTED_MULTIPOLE)
    maps = {f"kappa, {name}": (low_pass @ kappa, "") for name, kappa in kappa_maps.items()}
    caption = (
        f"The convergence kappa at L < {_MAX_PLOTTED_MULTIPOLE}; kappa.fits has smaller scales too. "
        "Masked pixels are grey."
    )
    return Section("Lensing convergence", caption, plot_observed_maps(maps, mask, one_scale=True))


def build_kappa_spectrum_section(
    analysis: Analysis, estimate_name: str, kappa_map: Field, parameter_values: Mapping[str, Any]
) -> Section:
    """Plot the spectrum of a map that was estimated at ``parameter_values``, with its theory and noise."""
    from fieldlens.plotting.spectra import plot_kappa_spectrum

    values = {**analysis.config_file.config.model.values, **parameter_values}
    spectrum = compute_kappa_spectrum(analysis.survey, kappa_map, values)
    caption = (
        f"The spectrum of kappa ({estimate_name}), corrected for the mask's area. The map is filtered, "
        "so the points are not bandpowers: they fall below the theory where the noise dominates. "
        "The band is the expectation and its standard deviation for a Wiener filter at this run's parameter "
        "values, convolved with the mask. It omits the higher noise at the mask's edges, which lowers the "
        "points, and any mean field or Monte Carlo noise, which raise them."
    )
    return Section("Convergence spectrum", caption, plot_kappa_spectrum(spectrum, estimate_name))


def build_optimization_section(log_densities: ArrayLike) -> Section:
    """Plot the convergence of L-BFGS from the log posterior at each iteration."""
    from fieldlens.plotting.chains import plot_convergence

    caption = "The convergence of L-BFGS to the joint MAP estimate."
    return Section("Optimization", caption, plot_convergence(log_densities))


def build_delensing_sections(survey: Survey, spectra: BSpectra | None) -> list[Section]:
    """Plot the B-mode spectra before and after delensing. A survey without polarization has none."""
    from fieldlens.plotting.spectra import plot_spectra_panels

    if spectra is None:
        return []
    caption = "B-mode power, with noise. The reconstruction absorbs noise, so the delensed power is too low "
    if spectra.independent.any():
        caption += f"above b_ell_min = {survey.primary_channel.b_ell_min:g}, where B modes were fitted."
    else:
        caption += "here; set b_ell_min to keep the B modes below it out of the fit."
    curves = {
        "before delensing": (spectra.ell, spectra.before),
        "after delensing": (spectra.ell, spectra.after),
        "noise": (spectra.ell, spectra.noise),
    }
    return [Section("Delensing", caption, plot_spectra_panels({"BB": curves}, CMB_SPECTRUM_LABEL))]
