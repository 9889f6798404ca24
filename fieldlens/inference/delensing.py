"""Delensing: the subtraction from maps of the lensing that a MAP estimate or an MCMC chain has inferred."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.backends import Array
from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, Map, validate_bin_edges
from fieldlens.fields.field import get_field_class
from fieldlens.inference.postprocessing.map_moments import posterior_maps
from fieldlens.instrument import PRIMARY_CHANNEL, Survey
from fieldlens.instrument.channel import Channel
from fieldlens.instrument.survey import SurveyMaps
from fieldlens.operators import Identity, Rotation, fourier_filter

if TYPE_CHECKING:
    from xarray import DataTree

_NOISE_DRAW_COUNT = 16
_DEFAULT_BIN_COUNT = 14


class BSpectra(NamedTuple):
    """Raw BB spectra in uK^2, with the beam deconvolved. Each array but ``edges`` has one value per bin.

    Attributes:
        edges: The bin edges.
        ell: The mean multipole of each bin.
        before: The spectrum of the maps, including ``noise``.
        after: The spectrum of the delensed maps, including ``noise``.
        noise: The spectrum of the noise.
        independent: Whether the reconstruction excluded the B modes of the bin. If not, it has fitted some of
            their noise and of any tensor modes, and ``after`` is biased low.
    """

    edges: np.ndarray
    ell: np.ndarray
    before: np.ndarray
    after: np.ndarray
    noise: np.ndarray
    independent: np.ndarray


class DelensingResult(NamedTuple):
    """The result of ``delens``.

    Attributes:
        lensing: The lensed minus the unlensed CMB, in uK. Its B component is the lensing template.
        maps: Each CMB channel's raw maps, minus the signal of ``lensing``.
        spectra: The BB spectra of the primary channel, or None if it is a temperature channel.
    """

    lensing: Field
    maps: dict[str, Field]
    spectra: BSpectra | None


def _extract_cmb_fields(survey: Survey, result: "DataTree | Mapping[str, Field]") -> tuple[Field, Field]:
    """Return the lensed and the unlensed CMB on the grid of the data."""
    grid = survey.grid
    field_class = get_field_class(survey.spin, Basis.EB_MAP)
    lensed_names = [f"lensed_{name}" for name in field_class.components]
    unlensed_names = list(field_class.components)
    if hasattr(result, "children"):
        chain = cast("DataTree", result)
        maps = {name: posterior_maps(chain, name, grid)[0] for name in lensed_names + unlensed_names}
    elif isinstance(result, Mapping) and {"f", "phi"} <= result.keys():
        maps = survey.products({name: result[name].to_backend(grid.backend) for name in ("f", "phi")})
    else:
        raise InputError(
            f"result must be a chain, or a MAP estimate with f and phi; got a {type(result).__name__}"
        )

    def stack_components(names: list[str]) -> Field:
        return field_class.from_planes(np.stack([maps[name].to(Map).array for name in names]), grid)

    return stack_components(lensed_names), stack_components(unlensed_names)


def _build_default_edges(channel: Channel) -> np.ndarray:
    """Return logarithmic edges over the channel's multipole range, one of which is any ``b_ell_min``."""
    # In the grid's lowest modes, E from outside the patch leaks through the mask and exceeds B.
    lowest_reliable = min(2 * channel.mask.grid.ell[1, 0], channel.ell_max / 2)
    lower = max(channel.ell_min, lowest_reliable)
    edges = np.geomspace(lower, channel.ell_max, _DEFAULT_BIN_COUNT + 1).round()
    if channel.b_ell_min > edges[0]:
        edges[1 + np.argmin(abs(edges[1:] - channel.b_ell_min))] = channel.b_ell_min
    return np.unique(edges)


def _compute_b_spectra(
    channel: Channel, before: Field, after: Field, values: Mapping[str, Any], edges: np.ndarray
) -> BSpectra:
    """Return the BB spectra of two sets of the channel's maps and of its noise, without the empty bins."""
    grid = channel.mask.grid
    is_analysed = channel.analysed_modes
    deconvolution = (
        fourier_filter(grid, is_analysed / values["P_cal"])
        @ channel.build_beam_transfer_operator(values["beta"]).pinv
        @ Rotation(degrees=-values["psi_pol_deg"])
        @ channel.observation_rotation.H
        @ channel.build_masks(Identity())
    )
    bins = grid.build_multipole_bins(edges)
    mode_counts = bins.sum(1.0 * is_analysed)
    has_modes = mode_counts > 0
    normalization = grid.spectrum_normalization / grid.size / float((channel.mask.array**2).mean())

    def compute_spectrum(maps: Field) -> np.ndarray:
        b_modes = grid.device.to_host((deconvolution @ maps).to(grid.harmonic_basis)["B"].array)
        power = (abs(b_modes) ** 2).astype(float)
        return normalization * bins.sum(power)[..., has_modes] / mode_counts[has_modes]

    noise_spectra = [
        compute_spectrum(channel.noise_covariance.sample(seed, (), channel.space))
        for seed in range(_NOISE_DRAW_COUNT)
    ]
    lower_edges = edges[:-1][has_modes]
    upper_edges = edges[1:][has_modes]
    return BSpectra(
        edges=np.concatenate([lower_edges, upper_edges[-1:]]),
        ell=bins.sum(is_analysed * grid.multipole)[has_modes] / mode_counts[has_modes],
        before=compute_spectrum(before),
        after=compute_spectrum(after),
        noise=np.mean(noise_spectra, axis=0),
        independent=upper_edges <= channel.b_ell_min,
    )


def _subtract_non_b_signal(channel: Channel, maps: Field, lensed: Field, values: Mapping[str, Any]) -> Field:
    """Subtract the model's signal without its B modes, since the mask would convert E modes to B."""
    temperature = None
    if maps.spin == (0, 2) and lensed.spin == 2:
        temperature = channel.zero_masked_pixels(maps["T"])
    is_b = _build_b_plane_mask(lensed)
    mean_of_b_plane = lensed.array.mean(axis=(-2, -1), keepdims=True) * is_b  # the mean of U is not a B mode
    without_b = lensed.wrap(lensed.array * ~is_b + mean_of_b_plane, lensed.grid)
    polarization = channel.zero_masked_pixels(channel.select_component(maps))
    return polarization - channel.compute_signal(without_b, values, temperature)


def _build_b_plane_mask(field: Field) -> Array:
    """Return a boolean array that broadcasts against ``field.array``, and is true in its B component."""
    return field.grid.device.asarray([name == "B" for name in field.components])[:, None, None]


def delens(
    survey: Survey,
    maps: SurveyMaps,
    result: "DataTree | Mapping[str, Field]",
    bins: ArrayLike | None = None,
    **values: ArrayLike,
) -> DelensingResult:
    """Delens raw maps, by subtracting the signal that the inferred lensing adds to them.

    Args:
        survey: The survey that observed the maps.
        maps: The raw maps in uK, as ``survey.prepare`` takes them.
        result: A MAP estimate, or a chain that was sampled with ``derived=survey.products``.
        bins: The multipole edges of the BB spectra. By default there are up to 14 logarithmic bins.
        **values: Values of the instrument's parameters, in place of their defaults.

    Returns:
        The named tuple ``(lensing, maps, spectra)``. ``lensing`` is the lensed minus unlensed CMB in uK on
        ``survey.grid``, whose B component is the lensing template. ``maps`` has the delensed maps by channel
        name. ``spectra`` has the raw BB spectra ``before`` and ``after`` delensing and of the ``noise``, in
        uK^2 at the multipoles ``ell``; it is None if the primary channel is not polarization.

    Raises:
        InputError: If ``result`` lacks the fields that delensing needs, ``maps`` lacks a channel, or ``bins``
            or ``values`` is invalid.
    """
    parameters = survey.resolve_values(values)
    parameters_without_leakage = parameters | {"eps_Q": 0.0, "eps_U": 0.0}
    raw_maps = survey.split_by_channel(maps)
    lensed, unlensed = _extract_cmb_fields(survey, result)
    lensing = lensed - unlensed
    lensing_signals = survey.compute_signals(lensing, None, parameters_without_leakage)
    delensed_maps = {
        name: channel.select_component(raw_maps[name]).to(Basis.STOKES_MAP) - lensing_signals[name]
        for name, channel in survey.cmb_channels.items()
    }
    channel = survey.primary_channel
    if not channel.observable.is_polarization:
        return DelensingResult(lensing, delensed_maps, None)
    template = lensed.wrap(lensing.array * _build_b_plane_mask(lensed), lensed.grid)
    before = _subtract_non_b_signal(channel, raw_maps[PRIMARY_CHANNEL], lensed, parameters)
    after = before - channel.compute_signal(template, parameters_without_leakage)
    edges = _build_default_edges(channel) if bins is None else validate_bin_edges(bins)
    spectra = _compute_b_spectra(channel, before, after, parameters, edges)
    return DelensingResult(lensing, delensed_maps, spectra)
