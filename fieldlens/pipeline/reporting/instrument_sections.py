"""The report sections on the primary channel: its data, its operators, and the checks of its model.

Figure numbers in captions refer to Millea et al. 2021.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from fieldlens.fields import Field, Map, power_spectrum
from fieldlens.fields.spectra import BinnedSpectrum
from fieldlens.inference.postprocessing.goodness_of_fit import compute_masked_noise_spectrum
from fieldlens.instrument import PRIMARY_CHANNEL
from fieldlens.instrument.channel import Channel
from fieldlens.pipeline.loading.analysis import Analysis
from fieldlens.pipeline.loading.channel_reader import TransferCheck
from fieldlens.pipeline.reporting.html_report import Section
from fieldlens.pipeline.reporting.map_sections import CMB_SPECTRUM_LABEL, plot_observed_maps
from fieldlens.plotting.symbols import typeset_mathtext
from fieldlens.theory import Response

_MAX_NOISE_MAPS = 40
_NOISE_BIN_COUNT = 30


def describe_grids(analysis: Analysis) -> dict[str, str]:
    """Describe the geometry of the data and that of the latent fields, for the table of a run."""
    survey = analysis.survey
    return {"working grid": survey.grid.describe(), "sky": survey.sky_grid.describe()}


def build_instrument_sections(analysis: Analysis) -> Iterator[Section]:
    """Yield the sections on the data and the operators, and on any fitted noise or transfer function."""
    inputs = analysis.inputs
    yield _build_data_section(analysis)
    yield _build_operator_section(analysis.survey.primary_channel)
    if inputs.noise_maps is not None:
        yield _build_noise_section(analysis, inputs.noise_maps)
    if inputs.transfer_check is not None:
        yield _build_transfer_section(analysis, inputs.transfer_check)


def _get_plotted_component(channel: Channel) -> str:
    return "Q" if channel.observable.is_polarization else "T"


def _build_data_section(analysis: Analysis) -> Section:
    channel = analysis.survey.primary_channel
    component = _get_plotted_component(channel)
    masked_maps = channel.apply_masks(analysis.inputs.maps_by_channel[PRIMARY_CHANNEL])
    noise_fill = analysis.noise_fills[PRIMARY_CHANNEL]
    fields = {
        f"masked {component}": masked_maps,
        "with the noise fill": masked_maps + noise_fill,
        "noise fill": noise_fill,
        "noise fill in the analysed band": channel.fourier_mask @ noise_fill,
    }
    panels = {title: (field[component], "uK") for title, field in fields.items()}
    figure = plot_observed_maps(panels, channel.mask, hides_masked_pixels=False, columns=2)
    caption = (
        f"The second panel is the model's data. Its noise is {channel.alpha:.3f} times that of the maps, "
        "and the fill vanishes for the pixels and modes that are not masked (Figure 4)."
    )
    return Section("Data", caption, figure)


def _build_operator_section(channel: Channel) -> Section:
    from fieldlens.plotting.operators import plot_diagonals

    grid = channel.mask.grid

    def evaluate_response(response: Response | None) -> np.ndarray:
        return np.ones(grid.fourier_shape) if response is None else response.interpolate_to_grid(grid)[0]

    depth = np.where(channel.mask.array > 0, channel.noise.depth.planes[0], np.nan)
    diagonals: dict[str, Field | np.ndarray] = {
        "beam": channel.beam(grid.multipole),
        typeset_mathtext("depth [uK arcmin]"): Map(depth, grid),
        "pixel mask": channel.mask,
        "transfer function": evaluate_response(channel.transfer),
        "relative noise power": evaluate_response(channel.noise.relative_power),
        "Fourier mask": channel.analysed_modes,
    }
    caption = f"The operators of the model, as they act on {_get_plotted_component(channel)} (Figure 1)."
    return Section("Instrument", caption, plot_diagonals(diagonals, channel.mask))


def _build_spectrum_panels(
    channel: Channel, spectra: Mapping[str, BinnedSpectrum]
) -> dict[str, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Return a panel for each auto-spectrum, with the batch mean of each spectrum in the analysed band."""
    panels: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = {}
    for name in channel.observable.auto_spectra:
        panels[name] = {}
        for label, spectrum in spectra.items():
            is_analysed = (spectrum.ell > channel.ell_min) & (spectrum.ell < channel.ell_max)
            panels[name][label] = spectrum.ell[is_analysed], spectrum[name].mean(axis=0)[is_analysed]
    return panels


def _build_noise_section(analysis: Analysis, noise_maps: Field) -> Section:
    from fieldlens.plotting.spectra import plot_spectra_panels

    channel = analysis.survey.primary_channel
    spectra = {
        "noise maps": power_spectrum(
            channel.apply_masks(noise_maps[:_MAX_NOISE_MAPS]), bins=_NOISE_BIN_COUNT
        ),
        "model": compute_masked_noise_spectrum(channel, _NOISE_BIN_COUNT, _MAX_NOISE_MAPS),
    }
    figure = plot_spectra_panels(_build_spectrum_panels(channel, spectra), CMB_SPECTRUM_LABEL, ratio=True)
    caption = "Masked spectra of the noise maps, and of draws from the covariance fitted to them (Figure 3)."
    return Section("Noise", caption, figure)


def _build_transfer_section(analysis: Analysis, transfer_check: TransferCheck) -> Section:
    from fieldlens.plotting.spectra import plot_spectra_panels

    channel = analysis.survey.primary_channel
    spectra = {
        "signal": transfer_check.signal,
        "noise": compute_masked_noise_spectrum(channel, transfer_check.residual.edges),
        "residual": transfer_check.residual,
    }
    figure = plot_spectra_panels(_build_spectrum_panels(channel, spectra), CMB_SPECTRUM_LABEL)
    caption = "The residual of the transfer function in held-out simulations (Figure 2)."
    return Section("Transfer function", caption, figure)
