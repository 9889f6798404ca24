"""Maps corrected for other values of the instrument's parameters (section 6.3 of Millea et al. 2021)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fieldlens.fields import Field
from fieldlens.instrument import Survey
from fieldlens.instrument.channel import Channel
from fieldlens.instrument.survey import SurveyMaps
from fieldlens.operators import Identity, Operator, Rotation


def _compute_leakage(channel: Channel, temperature: Field | None, values: Mapping[str, Any]) -> Field:
    """Return the masked Q and U that ``eps_Q`` and ``eps_U`` leak from the observed ``temperature``."""
    template = None if temperature is None else channel.zero_masked_pixels(temperature)
    return channel.apply_masks(
        channel.compute_signal(channel.space.zeros(), {**values, "beta": ()}, template)
    )


def subtract_leakage(survey: Survey, maps: SurveyMaps, values: Mapping[str, Any]) -> dict[str, Field]:
    """Return each CMB channel's masked maps, minus the temperature-to-polarization leakage."""
    raw_maps = survey.split_by_channel(maps)
    values = survey.resolve_values(values)
    has_leakage = bool(values["eps_Q"] or values["eps_U"])
    corrected = {}
    for name, channel in survey.cmb_channels.items():
        corrected[name] = channel.apply_masks(raw_maps[name])
        if has_leakage and channel.observable.is_polarization:
            temperature = survey.get_leakage_source(name, raw_maps)
            corrected[name] = corrected[name] - _compute_leakage(channel, temperature, values)
    return corrected


def _build_correction(survey: Survey, channel: Channel, name: str, value: Any, shift: Any) -> Operator:
    """Return the operator that converts maps observed at ``value + shift`` to maps at ``value``."""
    if name == "beta":
        nominal_beam = channel.build_beam_transfer_operator(survey.select_beam_errors(channel, value))
        shifted_beam = channel.build_beam_transfer_operator(survey.select_beam_errors(channel, value + shift))
        return nominal_beam @ shifted_beam.pinv
    if name == "A_f":
        return Identity() * (value / (value + shift)) ** 0.5
    if not channel.observable.is_polarization:
        return Identity()
    if name == "P_cal":
        return Identity() * (value / (value + shift))
    return Rotation(degrees=-shift)


def _list_shifts(name: str, error: Any) -> dict[str, Any]:
    """Return the shifts of a parameter by entry name. Each mode of the beam is shifted separately."""
    if name == "beta":
        return {f"beta[{index}]": shift for index, shift in enumerate(np.diag(error))}
    return {name: error}


def build_systematic_variants(
    survey: Survey, maps: SurveyMaps, values: Mapping[str, Any], errors: Mapping[str, Any]
) -> dict[str, dict[str, Field]]:
    """Return, for each entry of ``errors``, the masked maps corrected for a value higher by that error."""
    values = survey.resolve_values(values)
    nominal_maps = subtract_leakage(survey, maps, values)
    variants = {}
    for name, error in errors.items():
        for entry_name, shift in _list_shifts(name, error).items():
            if name in ("eps_Q", "eps_U"):
                variants[entry_name] = subtract_leakage(survey, maps, values | {name: values[name] + shift})
            else:
                variants[entry_name] = {
                    channel_name: _build_correction(survey, channel, name, values[name], shift)
                    @ nominal_maps[channel_name]
                    for channel_name, channel in survey.cmb_channels.items()
                }
    return variants
