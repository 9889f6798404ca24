"""``fieldlens neural simulate``: a stored dataset of simulations."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from cyclopts import Parameter

from fieldlens.argument_checks import require_number_or_none
from fieldlens.io.paths import PathLike
from fieldlens.neural import SimulationDataset
from fieldlens.neural.data.datasets import format_chunk_name, split_into_chunks
from fieldlens.neural.settings import MAX_MAP_COUNT, PUBLISHED_MAP_COUNTS
from fieldlens.pipeline.commands.base import RunCommand, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.neural.inputs import (
    SIMULATE_COMMAND_NAME,
    DatasetSource,
    build_dataset_settings,
    build_recipe,
)
from fieldlens.pipeline.commands.options import ExecutionOptions, OutputDirectory, Quiet, expand_fields
from fieldlens.pipeline.output.run_directory import SIMULATIONS_DIRECTORY, RunDirectory
from fieldlens.runtime.array_store import ArrayStore
from fieldlens.runtime.task_runner import open_task_runner

_DEFAULT_COUNTS = (
    PUBLISHED_MAP_COUNTS["training"],
    PUBLISHED_MAP_COUNTS["validation"],
    PUBLISHED_MAP_COUNTS["test"],
)
_DEFAULT_SEED = 0
# Fewer chunks do not repay the start-up time of a worker.
_MIN_CHUNKS_PER_WORKER = 10


class NeuralSimulateCommand(RunCommand):
    """Store a dataset of simulations."""

    name = SIMULATE_COMMAND_NAME

    def __init__(self, source: DatasetSource, counts: Sequence[int], seed: int, progress: bool) -> None:
        super().__init__(ExecutionOptions(progress=progress))
        require_number_or_none("seed", seed, 0, 2**32 - 1)
        self._counts = dict(zip(PUBLISHED_MAP_COUNTS, counts, strict=True))
        self._tasks = {}
        for split, count in self._counts.items():
            require_number_or_none(f"the number of {split} maps", count, 1, MAX_MAP_COUNT)
            for chunk in split_into_chunks(split, count):
                self._tasks[format_chunk_name(split, chunk.start)] = chunk
        self._dataset = SimulationDataset(build_recipe(source), seed)
        self.result_names = [f"{SIMULATIONS_DIRECTORY}/{name}.npz" for name in self._tasks]

    def build_settings(self) -> dict[str, Any]:
        return build_dataset_settings(self._dataset) | self._counts

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        with open_task_runner(
            "simulations",
            task_count=sum(self._counts.values()),
            store=ArrayStore(directory.path / SIMULATIONS_DIRECTORY),
            max_workers=math.ceil(len(self._tasks) / _MIN_CHUNKS_PER_WORKER),
            show_progress=self.execution.progress,
        ) as runner:
            for _, arrays in runner.run_tasks(self._dataset, self._tasks, progress_step=0):
                runner.progress.update(len(arrays["kappa"]))
        summary = {
            "recipe": self._dataset.recipe.description,
            "seed": self._dataset.seed,
            "counts": self._counts,
        }
        return RunOutput(summary, core_count=runner.workers.core_count)

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        counts = ", ".join(f"{count} {split}" for split, count in summary["counts"].items())
        return [f"Stored {counts} simulations"]

    @classmethod
    def run_cli(
        cls,
        *,
        out: OutputDirectory,
        source: Annotated[DatasetSource, expand_fields(exclude=("data",))] = DatasetSource(),
        counts: Annotated[
            tuple[int, int, int],
            Parameter(metavar="TRAIN VALID TEST", help="The numbers of training, validation and test maps."),
        ] = _DEFAULT_COUNTS,
        seed: Annotated[int, Parameter(help="The random seed of the simulations.")] = _DEFAULT_SEED,
        quiet: Quiet = False,
    ) -> Iterator[str]:
        yield from cls.format_result(run_neural_simulate(out, source, counts, seed, progress=not quiet))


def run_neural_simulate(
    out: PathLike,
    source: DatasetSource = DatasetSource(),
    counts: Sequence[int] | None = None,
    seed: int = _DEFAULT_SEED,
    progress: bool = True,
) -> RunResult:
    """Store a dataset of simulations, as ``fieldlens neural simulate`` does.

    Args:
        out: The output directory. An interrupted run with the same settings is resumed there.
        source: The paper's maps or a survey.
        counts: The numbers of training, validation and test maps; by default those of Li et al. 2022.
        seed: The random seed of the simulations.
        progress: Whether to show a progress bar.

    Returns:
        The directory, which serves as a ``DatasetSource.data``, and the summary.

    Raises:
        InputError: If an argument is invalid, or ``out`` contains another run.
    """
    return NeuralSimulateCommand(source, counts or _DEFAULT_COUNTS, seed, progress).execute(out)
