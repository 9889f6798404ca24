"""Validation of the arguments of a ``Channel``."""

from typing import TYPE_CHECKING

from fieldlens.errors import InputError
from fieldlens.fields import Map
from fieldlens.instrument.polarization_angle import require_flat_projection

if TYPE_CHECKING:
    from fieldlens.instrument.channel import Channel


def validate_channel(channel: "Channel") -> None:
    """Raise ``InputError`` unless the mask, noise, band, spectra, beam and projection are consistent."""
    if channel.noise_covariance.spin not in (None, channel.space.spin):
        raise InputError(f"the noise of {channel.observable.name} must have one plane; got Q and U planes")
    _validate_mask(channel.mask)
    if not 0 <= channel.noise_floor <= 1:
        raise InputError(f"noise_floor must be in [0, 1]; got {channel.noise_floor}")
    _validate_band(channel)
    _validate_table_ranges(channel)
    require_flat_projection(channel.mask)


def _validate_mask(mask: Map) -> None:
    minimum = float(mask.array.min())
    maximum = float(mask.array.max())
    if not (minimum >= 0 and maximum <= 1):
        raise InputError(f"mask values must be between 0 and 1; got the range [{minimum:g}, {maximum:g}]")
    if maximum == 0:
        raise InputError(f"the mask cannot be zero everywhere; all {mask.grid.size} pixels are 0")


def _validate_band(channel: "Channel") -> None:
    ell_min = channel.ell_min
    ell_max = channel.ell_max
    nyquist = channel.mask.grid.nyquist
    if not 0 <= ell_min < ell_max:
        raise InputError(
            f"ell_min must be at least 0 and below ell_max; got ell_min={ell_min:g} and ell_max={ell_max:g}"
        )
    if ell_max > nyquist:
        raise InputError(f"ell_max is {ell_max:g}, but must not exceed the Nyquist multipole {nyquist:.0f}")
    if not channel.band_modes.any():
        raise InputError(f"the grid has no mode between ell_min={ell_min:g} and ell_max={ell_max:g}")
    if not channel.analysed_modes.any():
        raise InputError(
            f"the transfer function is below least_transfer={channel.least_transfer:g} throughout the band"
        )
    if not 0 <= channel.b_ell_min < ell_max:
        raise InputError(
            f"b_ell_min must be at least 0 and below ell_max={ell_max:g}; got {channel.b_ell_min:g}"
        )


def _validate_table_ranges(channel: "Channel") -> None:
    """Check that the spectra are unlensed, and that their tables and the beam cover the band."""
    spectra = channel.spectra
    if spectra.lensed:
        raise InputError(
            f"{spectra.source} contains lensed spectra; the model needs unlensed spectra, as in "
            "lenspotentialCls. If they are unlensed, set lensed = false"
        )
    tables = {
        f"{name} of {spectra.source}": spectra.tabulated[name] for name in channel.observable.required_spectra
    }
    last_multipoles = {label: table.ell_max for label, table in tables.items()}
    last_multipoles["the beam"] = channel.beam.ell_max
    for label, last_ell in last_multipoles.items():
        if last_ell < channel.ell_max:
            raise InputError(
                f"{label} ends at l = {last_ell:g}, inside the band up to ell_max = {channel.ell_max:g}"
            )
    for label, table in tables.items():
        if table.ell_min > max(channel.ell_min, 2) or not table.values.any():
            raise InputError(
                f"{label} is zero or missing at the start of the band, ell_min = {channel.ell_min:g}"
            )
