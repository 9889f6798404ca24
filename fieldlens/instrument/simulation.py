"""Simulation of a survey's raw maps, which are neither periodic nor masked."""

from typing import Any, NamedTuple

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Field, Map, Space, TQUMap
from fieldlens.instrument.channel import PRIMARY_CHANNEL
from fieldlens.instrument.parameters import VectorParameter
from fieldlens.instrument.survey import Survey, SurveyMaps
from fieldlens.instrument.working_grid import build_padded_frame
from fieldlens.lensing import LenseFlow, kappa
from fieldlens.operators import Component, covariance, fourier_filter


class Simulation(NamedTuple):
    """One realization of a survey.

    Attributes:
        maps: The raw maps in uK: one field for a survey of one channel, and otherwise a dict by channel name.
            In a survey without a T channel, the primary channel's maps are T, Q and U.
        kappa: The true convergence, on the survey's grid.
        values: The value of every parameter.
    """

    maps: SurveyMaps
    kappa: Field
    values: dict[str, Any]


def _simulate_leakage_template(
    unlensed: Field, lensing: LenseFlow, survey: Survey, beta: VectorParameter, rng: np.random.Generator
) -> Field:
    """Draw a noise-free observed T map that is correlated with the E modes of ``unlensed``."""
    grid = unlensed.grid
    tt, te = survey.evaluate_temperature_spectra(grid)
    ee = survey.spectra["EE"](grid.multipole)
    regression_coefficient = te / np.where(ee > 0, ee, np.inf)
    residual_covariance = covariance(grid, TT=np.maximum(tt - regression_coefficient * te, 0))
    correlated = fourier_filter(grid, regression_coefficient) @ unlensed["E"]
    lensed = survey.on_data_pixels(lensing @ (correlated + residual_covariance.sample(rng)))
    channel = survey.primary_channel
    # T gets the beam and the transfer function of Q.
    observed = channel.build_beam_transfer_operator(beta) @ Component(channel.space, "Q").H @ lensed
    return observed["Q"].to(Map)


def simulate_survey(
    survey: Survey, rng: np.random.Generator | int | None, noise: Field | None = None, **values: Any
) -> Simulation:
    """Simulate the raw maps of a survey. The CMB is drawn on a padded grid, so the maps are not periodic.

    Args:
        survey: The instrument and the theory.
        rng: A random generator or a seed.
        noise: A noise map in uK for the primary channel, in place of a draw from its noise covariance.
        **values: Values of parameters, which replace their defaults.

    Returns:
        A named tuple of ``maps``, the true convergence ``kappa``, and the ``values`` of all parameters.
        ``maps`` is in uK on the survey's grid: one field for one channel, and otherwise a dict by channel
        name. Without a T channel, the primary channel's maps also have a noise-free T, for the leakage.

    Raises:
        InputError: If a parameter is unknown or outside its prior, or ``delta_A_L`` is not 0.
    """
    rng = np.random.default_rng(rng)
    values = survey.resolve_values(values)
    if values["delta_A_L"]:
        raise InputError(
            "delta_A_L must be 0 to simulate, since lensing-like power does not describe a physical sky; "
            f"got {values['delta_A_L']}"
        )
    frame = build_padded_frame(survey.grid)
    padded_survey = survey.framed(frame).replace(oversample=survey.padded_oversampling)

    C_f, C_phi = padded_survey.priors(values)
    unlensed = C_f.sample(rng)
    phi = C_phi.sample(rng)
    lensing = LenseFlow(phi)
    temperature = None
    if survey.spin == 2:
        temperature = _simulate_leakage_template(unlensed, lensing, padded_survey, values["beta"], rng)
    foreground = None
    if (C_g := padded_survey.build_foreground_covariance(values)) is not None:
        foreground = C_g.sample(rng, space=Space(frame.grid, survey.spin))
    signals = padded_survey.compute_signals(lensing @ unlensed, phi, values, foreground, temperature)

    maps = {}
    for name, channel in survey.channels.items():
        if noise is not None and name == PRIMARY_CHANNEL:
            channel_noise = channel.select_component(noise)
        else:
            channel_noise = channel.noise_covariance.sample(rng, space=channel.space)
        maps[name] = frame.leave(signals[name]) + channel_noise
    if temperature is not None:
        planes = np.concatenate([frame.leave(temperature).planes, maps[PRIMARY_CHANNEL].planes])
        maps[PRIMARY_CHANNEL] = TQUMap(planes, survey.grid)
    return Simulation(
        maps=maps if len(maps) > 1 else maps[PRIMARY_CHANNEL],
        kappa=frame.leave(kappa(padded_survey.on_data_pixels(phi))),
        values=values,
    )
