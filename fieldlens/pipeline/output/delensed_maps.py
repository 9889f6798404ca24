"""The delensed maps, lensing templates and B-mode spectra of a run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fieldlens.fields import Basis, Field
from fieldlens.inference import delens
from fieldlens.inference.delensing import BSpectra
from fieldlens.instrument.parameters import SYSTEMATICS
from fieldlens.io import write_map
from fieldlens.operators import Component
from fieldlens.pipeline.loading.analysis import Analysis
from fieldlens.pipeline.output.run_directory import DELENSED_DIRECTORY, RunDirectory, add_channel_suffix

if TYPE_CHECKING:
    from xarray import DataTree


def _write_b_spectra(directory: RunDirectory, spectra: BSpectra) -> None:
    columns = {
        "l_min": spectra.edges[:-1],
        "l_max": spectra.edges[1:],
        "ell": spectra.ell,
        "before": spectra.before,
        "after": spectra.after,
        "noise": spectra.noise,
        "independent": spectra.independent,
    }
    directory.write_table(
        f"{DELENSED_DIRECTORY}/BB.txt", np.transpose([*columns.values()]), " ".join(columns)
    )


def write_delensed_maps(
    directory: RunDirectory,
    analysis: Analysis,
    reconstruction: "Mapping[str, Field] | DataTree",
    best_fit_values: Mapping[str, Any],
) -> BSpectra | None:
    """Delens the input maps with a MAP estimate or a chain, and write the results.

    Returns:
        The B-mode spectra before and after delensing, or None if the survey has no polarization.
    """
    survey = analysis.survey
    values = {**analysis.config_file.config.model.values, **best_fit_values}
    systematics = {name: value for name, value in values.items() if name in SYSTEMATICS}
    template, maps, spectra = delens(survey, analysis.inputs.maps_by_channel, reconstruction, **systematics)
    fields_by_file = {add_channel_suffix("maps.fits", name): field for name, field in maps.items()}
    if survey.spin:
        channel = survey.primary_channel
        fields_by_file["template_B.fits"] = template["B"]
        fields_by_file["template_QU.fits"] = (
            channel.observation_rotation @ Component(channel.space, "B").H @ template["B"]
        )
    delensed_directory = directory.create_subdirectory(DELENSED_DIRECTORY)
    for name, field in fields_by_file.items():
        write_map(delensed_directory / name, analysis.frame.leave(field.to(Basis.STOKES_MAP)), overwrite=True)
    if spectra is not None:
        _write_b_spectra(directory, spectra)
    return spectra
