"""``fieldlens neural train``: the training of one network."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

from cyclopts import Parameter

from fieldlens import neural
from fieldlens.backends import thread_count
from fieldlens.inference.mcmc.checkpointing import CHECKPOINT_DIRECTORY_NAME
from fieldlens.io.paths import PathLike
from fieldlens.neural import Training
from fieldlens.neural.settings import NETWORKS, SIZES
from fieldlens.pipeline.commands.base import Report, RunCommand, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.neural.inputs import (
    DEFAULT_DEVICE,
    MODEL_FILE,
    DatasetSource,
    Device,
    build_dataset_settings,
    open_dataset,
)
from fieldlens.pipeline.commands.neural.training_summary import (
    build_learning_curve_section,
    format_scores,
    format_training_cost,
    summarize_model,
)
from fieldlens.pipeline.commands.options import ExecutionOptions, OutputDirectory, Quiet, expand_fields
from fieldlens.pipeline.output.run_directory import RunDirectory


@dataclass(frozen=True)
class TrainingFlags(Training):
    """The fields of ``Training`` as flags."""

    size: Annotated[str, Parameter(choices=SIZES)] = Training.size
    whiten: Annotated[bool | None, Parameter(negative="--no-whiten")] = Training.whiten

    def __post_init__(self) -> None:
        """Validate nothing yet: the valid values depend on the network, which is not a flag."""

    def build_training(self, **overrides: Any) -> Training:
        return Training(**asdict(self) | overrides)


def _limit_to_stored_maps(training: Training, stored_counts: dict[str, int]) -> Training:
    """Default to all stored training maps, and to no more validation maps than are stored."""
    default_validation_count = min(stored_counts["validation"], training.with_defaults().validation or 1)
    return replace(
        training,
        maps=training.maps or stored_counts["training"],
        validation=training.validation or default_validation_count,
    )


class NeuralTrainCommand(RunCommand):
    """Train a network."""

    name = "neural train"
    result_names = (MODEL_FILE,)

    def __init__(self, source: DatasetSource, training: Training, device: str, progress: bool) -> None:
        super().__init__(ExecutionOptions(progress=progress))
        self._train = neural.train  # without PyTorch, this fails before the directory is created
        self._device = device
        self._dataset, stored_counts = open_dataset(source, training.seed)
        if stored_counts:
            training = _limit_to_stored_maps(training, stored_counts)
        self._training = training.with_defaults()
        if self._training.symmetries:
            self._dataset.recipe.require_symmetric()

    def build_settings(self) -> dict[str, Any]:
        return build_dataset_settings(self._dataset) | asdict(self._training)

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        model = self._train(
            self._dataset,
            self._training,
            out=directory.path / CHECKPOINT_DIRECTORY_NAME,
            device=self._device,
            progress=self.execution.progress,
        )
        model.save(directory.path / MODEL_FILE)
        summary: Summary = summarize_model(model) | {"recipe": self._dataset.recipe.description}
        summary["backend"] = model.device.type
        report = Report(
            f"Training of the {model.name}",
            [build_learning_curve_section({model.name: model})],
            tables={"Settings": summary["settings"], "Maps": model.recipe.description},
            legend="",
        )
        return RunOutput(summary, report, thread_count(), {"training": summary["seconds"]})

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        return [
            format_training_cost(summary),
            f"On the validation set: {format_scores(summary['validation'])}",
        ]

    @classmethod
    def run_cli(
        cls,
        network: Annotated[str, Parameter(choices=NETWORKS, help="The architecture.")],
        /,
        *,
        out: OutputDirectory,
        source: Annotated[DatasetSource, expand_fields()] = DatasetSource(),
        flags: Annotated[TrainingFlags, expand_fields(exclude=("network",))] = TrainingFlags(),
        device: Device = DEFAULT_DEVICE,
        quiet: Quiet = False,
    ) -> Iterator[str]:
        training = flags.build_training(network=network)
        yield from cls.format_result(run_neural_train(out, source, training, device, progress=not quiet))


def run_neural_train(
    out: PathLike,
    source: DatasetSource = DatasetSource(),
    training: Training = Training(),
    device: str = DEFAULT_DEVICE,
    progress: bool = True,
) -> RunResult:
    """Train a network and write ``model.safetensors``, as ``fieldlens neural train`` does.

    Args:
        out: The output directory. An interrupted training with the same settings is resumed there.
        source: The source of the training and validation maps.
        training: The network, its size and its schedule.
        device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU if there is one.
        progress: Whether to show a progress bar.

    Returns:
        The directory and the summary, which has the best validation scores.

    Raises:
        InputError: If PyTorch is not installed, an argument is invalid, or ``out`` contains another run.
    """
    return NeuralTrainCommand(source, training, device, progress).execute(out)
