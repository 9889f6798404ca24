"""Data sets of simulations, computed on demand or stored, and their conversion to training examples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fieldlens.backends.memory import read_machine_memory_limit
from fieldlens.errors import InputError
from fieldlens.fields import QUMap
from fieldlens.neural.data.preprocessing import Preprocessor
from fieldlens.neural.data.simulator import Recipe
from fieldlens.runtime import Workers, create_progress_bar

CHUNK_SIZE = 50
_MAX_MEMORY_FRACTION = 0.7


class Chunk(NamedTuple):
    """The simulations of ``stream`` with indices in ``range(start, stop)``."""

    stream: str
    start: int
    stop: int


def split_into_chunks(stream: str, count: int) -> list[Chunk]:
    """Split the first ``count`` simulations of a stream into the chunks in which they are stored."""
    return [Chunk(stream, start, min(start + CHUNK_SIZE, count)) for start in range(0, count, CHUNK_SIZE)]


def format_chunk_name(stream: str, start: int) -> str:
    """Return the name of a chunk in a store."""
    return f"{stream}-{start:07}"


@dataclass(frozen=True)
class SimulationDataset:
    """The simulations of a recipe and a seed, which are read from a store or else computed.

    Calling it as ``dataset(stream, start, stop, amplitude=None)`` returns the simulations with indices in
    ``range(start, stop)``, without the window, as a dict of arrays. ``"observed"`` is Q and U in uK, of shape
    ``(count, 2, ny, nx)``. ``"kappa"`` has the shape ``(count, ny, nx)``, and ``"amplitude"`` the shape
    ``(count,)``. ``stream`` and ``amplitude`` are as in ``Recipe.simulate``.

    Attributes:
        recipe: The configuration of the simulations.
        seed: The seed of all streams.
        store: Chunks of simulations by name, as ``fieldlens neural simulate`` writes them.
    """

    recipe: Recipe
    seed: int = 0
    store: Mapping[str, dict[str, np.ndarray]] = field(default_factory=dict)

    def __call__(
        self, stream: str, start: int, stop: int, amplitude: float | None = None
    ) -> dict[str, np.ndarray]:
        count = stop - start
        stored = self.store.get(format_chunk_name(stream, start))
        if stored is not None and amplitude is None and len(stored["kappa"]) >= count:
            return {name: array[:count] for name, array in stored.items()}
        simulations = [
            self.recipe.simulate(stream, index, self.seed, amplitude) for index in range(start, stop)
        ]
        return {
            "observed": np.stack([simulation.observed.array for simulation in simulations]),
            "kappa": np.stack([simulation.kappa.array for simulation in simulations]),
            "amplitude": np.array([simulation.amplitude for simulation in simulations]),
        }


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds arrays of shape ``(count, planes, ny, nx)``: the input planes, then the windowed kappa."""

    dataset: SimulationDataset
    preprocessor: Preprocessor

    def __call__(self, stream: str, start: int, stop: int) -> np.ndarray:
        recipe = self.dataset.recipe
        arrays = self.dataset(stream, start, stop)
        input_planes = self.preprocessor(QUMap.wrap(arrays["observed"], recipe.grid))
        target = recipe.window.array * arrays["kappa"]
        return np.concatenate([input_planes, target[:, None]], axis=1, dtype=np.float32)

    def build_in_memory(self, stream: str, count: int, workers: Workers, show_progress: bool) -> np.ndarray:
        """Build the first ``count`` examples of a stream as one array, if it fits in memory."""
        first_example = self(stream, 0, 1)[0]
        required_bytes = count * first_example.nbytes
        available_bytes = read_machine_memory_limit()
        if required_bytes > _MAX_MEMORY_FRACTION * available_bytes:
            raise InputError(
                f"{count} {stream} maps need {required_bytes / 1e9:.0f} GB of memory, which exceeds "
                f"{_MAX_MEMORY_FRACTION:.0%} of the available {available_bytes / 1e9:.0f} GB: use fewer maps"
            )
        chunks = split_into_chunks(stream, count)
        examples = np.empty((count, *first_example.shape), first_example.dtype)
        with create_progress_bar(f"{stream} maps", count, show_progress) as progress_bar:
            for chunk, chunk_examples in zip(chunks, workers.map_ordered(self, chunks), strict=True):
                examples[chunk.start : chunk.stop] = chunk_examples
                progress_bar.update(len(chunk_examples))
        return examples
