"""Reads the files that a configuration names, and builds the survey and its maps on the working grid."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fieldlens.errors import InputError, prefix_errors_with
from fieldlens.fields import Field, Map
from fieldlens.instrument import PRIMARY_CHANNEL, Frame, Survey
from fieldlens.instrument.survey import SurveyMaps
from fieldlens.io import read_spectra
from fieldlens.io.paths import PathLike, as_path
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.loading.channel_reader import ChannelReader, TransferCheck
from fieldlens.pipeline.loading.memory_estimate import require_memory
from fieldlens.theory import Spectra, fiducial_spectra

MAX_ADDITIONAL_MAPS = 200


@dataclass(frozen=True)
class SurveyInputs:
    """The content of a configuration's files. All fields are on the working grid.

    Attributes:
        frame: Converts between the working grid and the grid of the files, after any downgrading.
        survey: The masks, beams, noise models and theory.
        maps_by_channel: The raw maps of each channel. Polarization maps include T if their file has it.
        noise_maps: The maps from which the primary channel's noise was estimated, if any.
        transfer_check: The spectra of the held-out transfer simulations, if any.
        additional_maps: Additional data sets with the layout of the primary channel's maps.
    """

    frame: Frame
    survey: Survey
    maps_by_channel: dict[str, Field]
    noise_maps: Field | None
    transfer_check: TransferCheck | None
    additional_maps: Sequence[Field] = ()

    def with_maps(self, maps: SurveyMaps) -> Self:
        """Return a copy with other raw maps, such as simulated maps."""
        return replace(self, maps_by_channel=self.survey.split_by_channel(maps))

    def compute_model_fingerprint(self, fitted_parameters: Collection[str] = ()) -> dict[str, Any]:
        """Return the entries of a run's fingerprint that its configuration does not determine.

        These are ``oversample``, if it exceeds 1, and ``corrections``: the differences from the model of a
        run in format 1, which include the fit of ``fitted_parameters``. ``run.json`` stores their text.
        """
        survey = self.survey
        corrections = [f"the fit of {name}" for name in sorted(fitted_parameters)]
        if any(channel.whitening for channel in survey.channels.values()):
            corrections.append("the noise fill")
        if _uses_extrapolated_spectra(survey):
            corrections.append("the spectra beyond the end of their table")
        fingerprint: dict[str, Any] = {}
        if survey.oversampling > 1:
            fingerprint["oversample"] = survey.oversampling
        if corrections:
            fingerprint["corrections"] = corrections
        return fingerprint


def _uses_extrapolated_spectra(survey: Survey) -> bool:
    spectra = survey.spectra
    max_wavenumber = survey.sky_grid.ell.max()
    return any(
        spectra.tabulated[name].ell_max < min(spectra[name].ell_max, max_wavenumber) for name in spectra
    )


def parse_additional_map_paths(names: Sequence[PathLike]) -> list[Path]:
    """Convert the values of ``--more-maps`` to paths, and enforce their maximum count."""
    if len(names) > MAX_ADDITIONAL_MAPS:
        raise InputError(f"more_maps must name at most {MAX_ADDITIONAL_MAPS} files; got {len(names)}")
    return [as_path(name) for name in names]


def _read_theory(config_file: ConfigFile) -> Spectra:
    theory = config_file.config.theory
    if theory.spectra is None:
        return fiducial_spectra()
    return read_spectra(config_file.resolve_path(theory.spectra), **theory.get_options())


def _read_foreground(config_file: ConfigFile) -> Spectra | None:
    foreground = config_file.config.foreground
    if foreground is None:
        return None
    # The model never lenses a foreground, so a table with B modes needs no key "lensed".
    options: dict[str, Any] = {"lensed": False} | foreground.get_options()
    return read_spectra(config_file.resolve_path(foreground.spectra), **options)


def _open_readers(config_file: ConfigFile) -> dict[str, ChannelReader]:
    readers: dict[str, ChannelReader] = {}
    for name, spec in config_file.config.channel_specs.items():
        readers[name] = ChannelReader(config_file, spec, readers.get(PRIMARY_CHANNEL))
    return readers


def _choose_working_grid(readers: Iterable[ChannelReader]) -> Frame:
    """Return the working grid that encloses the masks of all channels."""
    masks = [reader.downgraded_mask for reader in readers]
    union = Map(np.max([mask.array for mask in masks], axis=0), masks[0].grid)
    frame = Frame.around(union)
    require_memory(frame.grid, plane_count=1)
    return frame


def _add_secondary_channels(
    survey: Survey, config_file: ConfigFile, readers: dict[str, ChannelReader], frame: Frame
) -> Survey:
    """Add every channel except the primary one, whose beam and fitted transfer function they may share."""
    primary_reader = readers[PRIMARY_CHANNEL]
    primary_channel = survey.primary_channel
    for name, reader in readers.items():
        if reader is primary_reader:
            continue
        arguments, _ = reader.build_channel_arguments(frame)
        beam = primary_channel.beam if reader.has_same_beam(primary_reader) else reader.read_beam()
        if primary_reader.table.transfer_simulations and reader.observable.is_cmb:
            arguments["transfer"] = arguments["transfer"] or primary_channel.transfer
        table_name = config_file.config.channel_specs[name].table_name
        with prefix_errors_with(f"{config_file.path}, [{table_name}]"):
            survey = survey.adding(name, beam=beam, **arguments)
    return survey


def read_inputs(config_file: ConfigFile, additional_paths: Sequence[Path] = ()) -> SurveyInputs:
    """Read every file of a configuration, and the additional data sets in ``additional_paths``."""
    config = config_file.config
    map_file_lists = {tuple(spec.table.maps) for spec in config.channel_specs.values()}
    if additional_paths and len(map_file_lists) > 1:
        raise InputError(
            f"{config_file.path}: additional maps require that all channels read the same file, "
            "but this configuration takes its maps from several files"
        )
    config_file.require_files_exist()
    readers = _open_readers(config_file)
    primary_reader = readers[PRIMARY_CHANNEL]
    beam = primary_reader.read_beam()
    spectra = _read_theory(config_file)
    with prefix_errors_with(config_file.path):
        frame = _choose_working_grid(readers.values())
    channel_arguments, noise_maps = primary_reader.build_channel_arguments(frame)
    foreground = _read_foreground(config_file)
    with prefix_errors_with(config_file.path):
        survey = Survey(
            beam=beam,
            spectra=spectra,
            a_phi_window=(config.model.a_phi_window[0], config.model.a_phi_window[1]),
            lensing_like=config.model.lensing_like,
            bandpowers={str(name): edges for name, edges in config.bandpowers.items()},
            foreground=foreground,
            oversample=config.model.oversample,
            **channel_arguments,
        )
    transfer_check = None
    if primary_reader.table.transfer_simulations:
        survey, transfer_check = primary_reader.fit_transfer(survey, frame)
    survey = _add_secondary_channels(survey, config_file, readers, frame)
    additional_maps = [
        primary_reader.to_working_grid(frame, primary_reader.read_additional_maps(path))
        for path in additional_paths
    ]
    maps_by_channel = {name: reader.to_working_grid(frame, reader.maps) for name, reader in readers.items()}
    return SurveyInputs(frame, survey, maps_by_channel, noise_maps, transfer_check, additional_maps)
