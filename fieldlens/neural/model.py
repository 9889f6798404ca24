"""A trained network with its recipe and normalization: prediction, saving and loading."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialize_arrays
from torch import Tensor, nn

from fieldlens.argument_checks import require_format_version
from fieldlens.errors import InputError
from fieldlens.fields import Field, Grid, Map, QUMap
from fieldlens.instrument import observation_rotation
from fieldlens.io.paths import PathLike, as_path, require_existing_file
from fieldlens.neural.data.augmentation import IDENTITY, SYMMETRIES, apply_symmetry, invert_symmetry
from fieldlens.neural.data.distribution_check import LogPowerStatistics
from fieldlens.neural.data.preprocessing import Preprocessor
from fieldlens.neural.data.simulator import Recipe
from fieldlens.neural.devices import (
    choose_memory_format,
    copy_to_host,
    find_device,
    to_device,
    use_mixed_precision,
)
from fieldlens.neural.networks.gan import Generator
from fieldlens.neural.networks.resunet import ResUNet
from fieldlens.neural.settings import NETWORKS, Training
from fieldlens.runtime import write_atomically

FORMAT_VERSION = 1
_METADATA_KEY = "fieldlens"
_TRAINING_RECORD_KEYS = ("steps", "skies", "seconds", "waiting", "device", "history")
_PIXELS_PER_BATCH = {"cpu": 2**16, "cuda": 2**20}
_PIXEL_SIZE_TOLERANCE = 1e-3

type Weights = dict[str, np.ndarray]


def get_weights(network: nn.Module) -> Weights:
    """Return a copy of a network's parameters and buffers, on the host."""
    return {name: copy_to_host(tensor) for name, tensor in network.state_dict().items()}


def set_weights(network: nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})


def _build_network(recipe: Recipe, training: Training, input_count: int) -> nn.Module:
    width = training.width or 0
    if training.network == "gan":
        return Generator(torch.tensor(recipe.window.array, dtype=torch.float32), width, input_count)
    return ResUNet(width, input_count, training.dropout or 0.0)


class NeuralModel:
    """A network that reconstructs the convergence, as ``train`` and ``load_model`` return it.

    Attributes:
        recipe: The recipe of the training simulations.
        training: The settings of the training, with their defaults resolved.
        network: The PyTorch module.
        device: The PyTorch device of ``network``.
        memory_format: The PyTorch memory format of ``network``.
        scales: The divisor of each input plane and, last, of the convergence, of shape ``(planes, 1, 1)``.
        power_statistics: The distribution of E and B power in the training maps, which ``predict`` checks.
        training_record: The number of ``"steps"`` and of simulations (``"skies"``), the ``"seconds"`` in
            total and spent ``"waiting"`` for simulations, the ``"device"``, and the validation ``"history"``.
    """

    def __init__(
        self,
        recipe: Recipe,
        training: Training,
        scales: ArrayLike,
        power_statistics: LogPowerStatistics,
        device: torch.device,
    ) -> None:
        input_count = 3 if training.quadratic else 2
        self.recipe = recipe
        self.training = training
        self.device = device
        self.memory_format = choose_memory_format(training.network, device)
        self.scales = torch.tensor(scales, dtype=torch.float32, device=device).reshape(input_count + 1, 1, 1)
        self.network = _build_network(recipe, training, input_count).to(
            device, memory_format=self.memory_format
        )
        self.power_statistics = power_statistics
        self.training_record: dict[str, Any] = {}

    @property
    def name(self) -> str:
        """``"ResUNet"`` or ``"GAN"``, followed by ``" + QE"`` if the quadratic estimate is an input."""
        name = NETWORKS[self.training.network]
        return f"{name} + QE" if self.training.quadratic else name

    @cached_property
    def preprocessor(self) -> Preprocessor:
        """The conversion of a batch of observed maps to the input planes of the network."""
        return Preprocessor(self.recipe, bool(self.training.whiten), self.training.quadratic)

    def apply_network(self, planes: Tensor) -> Tensor:
        """Normalize input planes and apply the network, in its current mode and with gradients.

        Args:
            planes: The output of ``preprocessor`` on ``device``, of shape ``(batch, inputs, ny, nx)``.

        Returns:
            The convergence divided by ``scales[-1]``, in float32, of shape ``(batch, 1, ny, nx)``.
        """
        with use_mixed_precision(self.device):
            normalized = (planes / self.scales[:-1]).contiguous(memory_format=self.memory_format)
            return self.network(normalized).float()

    @torch.no_grad()
    def predict_from_planes(self, planes: np.ndarray, average: bool = False) -> np.ndarray:
        """Estimate the convergence from preprocessed maps.

        Args:
            planes: The output of ``preprocessor``, of shape ``(batch, inputs, ny, nx)``.
            average: Whether to average over the eight symmetries of the square.

        Returns:
            The convergence times the recipe's window, of shape ``(batch, ny, nx)``.

        Raises:
            InputError: If ``average`` is set for the recipe of a survey.
        """
        if average:
            self.recipe.require_symmetric()
        symmetries = SYMMETRIES if average else [IDENTITY]
        batch_size = max(1, _PIXELS_PER_BATCH[self.device.type] // self.recipe.grid.size)
        self.network.eval()
        estimates = []
        for start in range(0, len(planes), batch_size):
            batch = to_device(planes[start : start + batch_size], self.device)
            outputs = [
                invert_symmetry(self.apply_network(apply_symmetry(batch, symmetry)), symmetry)
                for symmetry in symmetries
            ]
            estimates.append(copy_to_host(torch.stack(outputs).mean(0)[:, 0] * self.scales[-1]))
        return np.concatenate(estimates) * (self.recipe.window.array > 0)

    def predict(self, maps: Field, *, average: bool = False, check: bool = True) -> Map:
        """Estimate the convergence from observed maps.

        Args:
            maps: Q and U in uK without apodization, with or without batch axes. Their grid must have the
                shape and pixel size of the recipe's grid, but may be reflected and lie anywhere on the sky.
            average: Whether to average over the symmetries of the square, at eight times the cost.
            check: Whether to reject maps whose E or B power is outside the range of the training maps.

        Returns:
            The convergence times the recipe's window, on the grid of ``maps`` and with their batch shape.

        Raises:
            InputError: If ``maps`` has no polarization, has another shape or pixel size, is not finite where
                the window is nonzero, or fails the check. Also if ``average`` is set for a survey's recipe.
        """
        if not isinstance(maps, Field) or maps.spin == 0:
            raise InputError(
                f"a network needs maps of Q and U, such as QUMap(array, grid); got {type(maps).__name__}"
            )
        input_grid = maps.grid.replace(backend="cpu")
        model_grid = self.recipe.grid
        reflected_axes = self._find_reflected_axes(input_grid)
        pixels = maps.to_backend("cpu")["P"].to(QUMap).array.reshape(-1, 2, *model_grid.shape)
        pixels = np.where(np.flip(self.recipe.window.array, reflected_axes) > 0, pixels, 0)
        if non_finite_count := np.count_nonzero(~np.isfinite(pixels).all(axis=1)):
            raise InputError(
                f"the maps are NaN or infinite at {non_finite_count} pixels where the window is not zero"
            )
        # Pixel sides are signed, so reflecting an array together with its grid leaves Q and U unchanged.
        flattened = (observation_rotation(input_grid).H @ QUMap(pixels, input_grid)).to(QUMap).array
        observed = observation_rotation(model_grid) @ QUMap(np.flip(flattened, reflected_axes), model_grid)
        planes = self.preprocessor(observed)
        if check:
            self.power_statistics.require_in_distribution(self.recipe, planes)
        estimate = np.flip(self.predict_from_planes(planes, average), reflected_axes)
        return Map(estimate.reshape(*maps.batch_shape, *model_grid.shape), maps.grid)

    def _find_reflected_axes(self, grid: Grid) -> tuple[int, ...]:
        """Return the axes along which ``grid`` is reversed. It must otherwise match the recipe's grid."""
        model_grid = self.recipe.grid
        side_ratios = np.divide(grid.pixel_arcmin, model_grid.pixel_arcmin)
        if grid.shape != model_grid.shape or abs(abs(side_ratios) - 1).max() > _PIXEL_SIZE_TOLERANCE:
            raise InputError(f"the model was trained on {model_grid}, but the maps are on {grid}")
        return tuple(axis for axis, ratio in zip((-2, -1), side_ratios, strict=True) if ratio < 0)

    def save(self, path: PathLike) -> None:
        """Write the model as a safetensors file, with everything except the weights in its metadata.

        Args:
            path: The file to write. An existing model of fieldlens is replaced.

        Raises:
            InputError: If ``path`` exists and is not a model of fieldlens, or cannot be written.
        """
        path = as_path(path)
        if os.path.lexists(path) and not _is_model_file(path):
            raise InputError(f"{path}: exists, and is not a model of fieldlens; choose another path")
        metadata = {
            "format": FORMAT_VERSION,
            "recipe": self.recipe.description,
            "training": asdict(self.training),
            "scales": self.scales.flatten().tolist(),
            "powers": np.stack(self.power_statistics).tolist(),
            "record": self.training_record,
        }
        content = serialize_arrays(get_weights(self.network), {_METADATA_KEY: json.dumps(metadata)})
        with write_atomically(path) as partial_path:
            partial_path.write_bytes(content)


def _is_model_file(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return _METADATA_KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def _read_model(path: Path, recipe: Recipe | None, device: torch.device) -> NeuralModel:
    with safe_open(path, "numpy") as file:
        metadata = json.loads(file.metadata()[_METADATA_KEY])
        require_format_version(path, metadata["format"], FORMAT_VERSION)
        recipe = Recipe.from_description(metadata["recipe"], path, recipe)
        mean, sd = np.array(metadata["powers"], float).reshape(2, 2, -1)
        training = Training(**metadata["training"]).with_defaults()
        model = NeuralModel(recipe, training, metadata["scales"], LogPowerStatistics(mean, sd), device)
        weights = {name: file.get_tensor(name) for name in model.network.state_dict()}
    for name, array in weights.items():
        if not np.isfinite(array).all():
            raise InputError(f"{path}: is corrupt: the weights {name} are not finite")
    set_weights(model.network, weights)
    model.training_record = {key: metadata["record"][key] for key in _TRAINING_RECORD_KEYS}
    return model


def load_model(path: PathLike, recipe: Recipe | None = None, device: str = "auto") -> NeuralModel:
    """Read a model that ``NeuralModel.save`` wrote. No code from the file is run.

    Args:
        path: The safetensors file.
        recipe: The recipe for which the model was trained, which is verified. It is required only if that is
            the recipe of a survey.
        device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU if there is one.

    Returns:
        The model, on ``device``.

    Raises:
        InputError: If the file is missing, corrupt or of a later format, ``recipe`` is missing or differs
            from that of the training, or the device is unavailable.
    """
    path = require_existing_file(path)
    torch_device = find_device(device)
    try:
        return _read_model(path, recipe, torch_device)
    except InputError:
        raise
    except Exception as error:  # a corrupt file can cause nearly any type of exception
        raise InputError(f"{path}: is corrupt, or is not a model of fieldlens ({error!r:.120})") from error
