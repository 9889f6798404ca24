"""``fieldlens neural predict``: a network's estimate of the convergence of FITS maps."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fieldlens import neural
from fieldlens.errors import InputError, prefix_errors_with
from fieldlens.fields import Field
from fieldlens.instrument import PRIMARY_CHANNEL
from fieldlens.io import read_map, write_map
from fieldlens.io.paths import PathLike, as_path
from fieldlens.pipeline.commands.base import Command
from fieldlens.pipeline.commands.neural.inputs import (
    DEFAULT_DEVICE,
    Device,
    read_survey_recipe,
    resolve_model_path,
)


class NeuralPredictCommand(Command):
    """Reconstruct the convergence of FITS maps."""

    name = "neural predict"

    @classmethod
    def run_cli(
        cls,
        model: str,
        maps: Sequence[str] = (),
        /,
        *,
        out: Annotated[str, Parameter(metavar="FITS")],
        config: Annotated[str | None, Parameter(metavar="analysis.toml")] = None,
        average: bool = False,
        unchecked: bool = False,
        overwrite: bool = False,
        device: Device = DEFAULT_DEVICE,
    ) -> Iterator[str]:
        """Run the command.

        Args:
            model: The output directory of a training, or its model.safetensors.
            maps: Q and U without apodization, as a FITS cube or two files.
            out: The file for the convergence.
            config: The configuration of the survey that the model was trained for.
            average: Average over the eight symmetries of the square.
            unchecked: Accept maps whose power differs from that of the training maps.
            overwrite: Replace the output file if it exists.
        """
        path = run_neural_predict(
            model,
            maps,
            out,
            config=config,
            average=average,
            check=not unchecked,
            overwrite=overwrite,
            device=device,
        )
        yield f"Wrote {path}"


def run_neural_predict(
    model: PathLike,
    maps: Sequence[PathLike],
    out: PathLike,
    *,
    config: PathLike | None = None,
    average: bool = False,
    check: bool = True,
    overwrite: bool = False,
    device: str = DEFAULT_DEVICE,
) -> Path:
    """Write a network's estimate of the convergence, as ``fieldlens neural predict`` does.

    Args:
        model: The output directory of a training, or its ``model.safetensors``.
        maps: One FITS cube, or one file for each Stokes parameter. With ``config``, one cube, or none for the
            configuration's own maps.
        out: The FITS file to write.
        config: The configuration of the survey that the model was trained for. The maps are read with its
            settings.
        average: Whether to average the estimate over the eight symmetries of the square.
        check: Whether to reject maps whose power differs from that of the training maps.
        overwrite: Whether to replace ``out`` if it exists.
        device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU if there is one.

    Returns:
        The path of the written file.

    Raises:
        InputError: If PyTorch is not installed, ``out`` exists, or the maps do not match the model.
    """
    load_model = neural.load_model  # without PyTorch, this fails before any file is read
    output_path = as_path(out)
    map_paths = [as_path(path) for path in maps]
    if output_path.exists() and not overwrite:
        raise InputError(f"{output_path}: already exists; choose another name, or give --overwrite")
    if config and len(map_paths) > 1:
        raise InputError(f"with --config, maps must be one FITS cube or none; got {len(map_paths)} files")
    if not config and not map_paths:
        raise InputError("without --config, the FITS maps of Q and U are required")
    recipe, inputs = read_survey_recipe(config, map_paths) if config else (None, None)
    network = load_model(resolve_model_path(model), recipe, device)
    observed: Field
    if inputs is None:
        observed = read_map(map_paths)
    elif map_paths:
        observed = inputs.additional_maps[0]
    else:
        observed = inputs.maps_by_channel[PRIMARY_CHANNEL]
    with prefix_errors_with(", ".join(map(str, map_paths)) or config):
        kappa_map: Field = network.predict(observed, average=average, check=check)
    if inputs is not None:
        kappa_map = inputs.frame.leave(kappa_map)
    write_map(output_path, kappa_map, None, overwrite=overwrite, QUANTITY="kappa", ESTIMATE=network.name)
    return output_path
