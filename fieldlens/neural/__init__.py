"""Neural reconstruction of the convergence, after Li et al. 2022. PyTorch is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fieldlens.errors import InputError
from fieldlens.neural.data.datasets import SimulationDataset
from fieldlens.neural.data.simulator import Recipe
from fieldlens.neural.evaluation.comparison import Comparison, compare
from fieldlens.neural.evaluation.metrics import Scores
from fieldlens.neural.settings import Evaluation, Training

if TYPE_CHECKING:
    from fieldlens.neural.model import NeuralModel, load_model
    from fieldlens.neural.training.loop import train

__all__ = [
    "Comparison",
    "Evaluation",
    "NeuralModel",
    "Recipe",
    "Scores",
    "SimulationDataset",
    "Training",
    "compare",
    "load_model",
    "train",
]

_TORCH_MODULES_BY_NAME = {"NeuralModel": "model", "load_model": "model", "train": "training.loop"}


def __getattr__(name: str) -> Any:
    if name not in _TORCH_MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for library in ("torch", "safetensors"):
        try:
            import_module(library)
        except ImportError as error:
            raise InputError(f"cannot load {library} ({error}): install fieldlens[neural]") from error
    module = import_module(f"{__name__}.{_TORCH_MODULES_BY_NAME[name]}")
    return getattr(module, name)
