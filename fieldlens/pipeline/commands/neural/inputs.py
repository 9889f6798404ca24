"""The inputs that the neural commands share: the source of simulations, model files and the device."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fieldlens.errors import InputError, prefix_errors_with
from fieldlens.io.paths import PathLike, as_path
from fieldlens.neural import Recipe, SimulationDataset
from fieldlens.neural.data.simulator import PUBLISHED_SIDE
from fieldlens.neural.settings import DEVICES
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.loading.survey_loader import SurveyInputs, read_inputs
from fieldlens.pipeline.output.run_directory import SIMULATIONS_DIRECTORY
from fieldlens.pipeline.output.run_format import SUMMARY_FILE, read_summary
from fieldlens.runtime.array_store import ArrayStore

MODEL_FILE = "model.safetensors"
SIMULATE_COMMAND_NAME = "neural simulate"
DEFAULT_DEVICE = "auto"
_DEFAULT_NOISE = inspect.signature(Recipe.paper).parameters["noise"].default

Device = Annotated[str, Parameter(choices=DEVICES, help="The PyTorch device; auto is a GPU if there is one.")]


def resolve_model_path(path: PathLike) -> Path:
    """Return the model file in a training's output directory, or ``path`` itself if it is a file."""
    path = as_path(path)
    return path / MODEL_FILE if path.is_dir() else path


def read_survey_recipe(config: PathLike, additional_maps: Sequence[Path] = ()) -> tuple[Recipe, SurveyInputs]:
    """Read a configuration, and return the recipe that simulates its survey, with the inputs."""
    config_file = ConfigFile.read(config)
    inputs = read_inputs(config_file, additional_maps)
    with prefix_errors_with(config_file.path):
        return Recipe.of_survey(inputs.survey), inputs


@dataclass(frozen=True)
class DatasetSource:
    """The source of a network's simulations: by default the maps of Li et al. 2022, generated as needed.

    Attributes:
        noise: The temperature noise level of the paper's maps in uK arcmin. Q and U have sqrt(2) times more.
        side: The number of pixels per side of the paper's maps.
        config: The configuration of a survey, in place of the paper's maps.
        data: The output directory of fieldlens neural simulate, to read simulations from. If they are of a
            survey, its configuration is needed too.
    """

    noise: Annotated[float | None, Parameter(metavar="UK_ARCMIN", show_default=f"{_DEFAULT_NOISE:g}")] = None
    side: Annotated[int | None, Parameter(show_default=str(PUBLISHED_SIDE))] = None
    config: Annotated[PathLike | None, Parameter(metavar="analysis.toml")] = None
    data: Annotated[PathLike | None, Parameter(metavar="DIR")] = None


def build_recipe(source: DatasetSource) -> Recipe:
    """Return the recipe of ``source.config``, or else that of the paper's maps."""
    overrides: dict[str, Any] = {"noise": source.noise, "side": source.side}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if overrides and (source.config or source.data):
        raise InputError(
            f"{source.config or source.data}: sets the noise and the grid, so omit {', '.join(overrides)}"
        )
    if source.config:
        recipe, _ = read_survey_recipe(source.config)
        return recipe
    return Recipe.paper(**overrides)


def open_dataset(source: DatasetSource, seed: int) -> tuple[SimulationDataset, dict[str, int]]:
    """Return the dataset, and its stored simulation counts by split. A stored dataset has its own seed."""
    recipe = build_recipe(source)
    if source.data is None:
        return SimulationDataset(recipe, seed), {}
    directory = as_path(source.data)
    if not (directory / SUMMARY_FILE).exists() or read_summary(directory)["command"] != SIMULATE_COMMAND_NAME:
        raise InputError(f"{directory}: is not the directory of a finished run of fieldlens neural simulate")
    summary = read_summary(directory)
    recipe = Recipe.from_description(summary["recipe"], directory, recipe if source.config else None)
    store = ArrayStore(directory / SIMULATIONS_DIRECTORY)
    return SimulationDataset(recipe, summary["seed"], store), summary["counts"]


def build_dataset_settings(dataset: SimulationDataset) -> dict[str, Any]:
    """Return the settings of ``run.json`` that identify a dataset."""
    return {**dataset.recipe.description, "seed of the skies": dataset.seed}
