"""``fieldlens neural reproduce``: the trainings and comparisons of Li et al. 2022."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from cyclopts import Parameter

from fieldlens.io.paths import PathLike, as_path
from fieldlens.neural import Evaluation, Training
from fieldlens.neural.data.simulator import PUBLISHED_NOISE_LEVELS
from fieldlens.neural.settings import NETWORKS, SIZES
from fieldlens.pipeline.commands.base import Command, RunResult
from fieldlens.pipeline.commands.neural.evaluate import NeuralEvaluateCommand, run_neural_evaluate
from fieldlens.pipeline.commands.neural.inputs import DEFAULT_DEVICE, DatasetSource, Device, build_recipe
from fieldlens.pipeline.commands.neural.train import NeuralTrainCommand, TrainingFlags, run_neural_train
from fieldlens.pipeline.commands.options import (
    OutputDirectory,
    Quiet,
    accept_list,
    expand_fields,
    format_default,
)

_DEFAULT_TRAINING = Training(size="paper")
# These fields of Training suit only one network. The seed is shared with Evaluation.
_EXCLUDED_FIELDS = ("network", "width", "rate", "discriminator_rate", "dropout", "fourier_weight", "seed")
_STEP_COMMANDS = {command.name: command for command in (NeuralTrainCommand, NeuralEvaluateCommand)}


@dataclass(frozen=True)
class _ReproduceTrainingFlags(TrainingFlags):
    """The flags of ``neural train``, with the published size as the default."""

    size: Annotated[str, Parameter(choices=SIZES)] = _DEFAULT_TRAINING.size


class NeuralReproduceCommand(Command):
    """Train both networks and compare them, at each noise level."""

    name = "neural reproduce"

    @classmethod
    def run_cli(
        cls,
        *,
        out: OutputDirectory,
        noise: Annotated[
            Sequence[float],
            accept_list("UK_ARCMIN"),
            Parameter(
                help="The temperature noise levels of the paper's maps.",
                show_default=format_default(PUBLISHED_NOISE_LEVELS),
            ),
        ] = (),
        source: Annotated[DatasetSource, expand_fields(exclude=("noise", "data"))] = DatasetSource(),
        flags: Annotated[
            _ReproduceTrainingFlags, expand_fields(exclude=_EXCLUDED_FIELDS)
        ] = _ReproduceTrainingFlags(),
        evaluation: Annotated[Evaluation, expand_fields()] = Evaluation(),
        device: Device = DEFAULT_DEVICE,
        quiet: Quiet = False,
    ) -> Iterator[str]:
        if source.config and not noise:
            sources = [source]
        else:
            sources = [replace(source, noise=level) for level in noise or PUBLISHED_NOISE_LEVELS]
        training = flags.build_training(seed=evaluation.seed)
        for result in run_neural_reproduce(out, sources, training, evaluation, device, progress=not quiet):
            yield from _STEP_COMMANDS[result.summary["command"]].format_result(result)


def run_neural_reproduce(
    out: PathLike,
    sources: Sequence[DatasetSource],
    training: Training = _DEFAULT_TRAINING,
    evaluation: Evaluation = Evaluation(),
    device: str = DEFAULT_DEVICE,
    progress: bool = True,
) -> Iterator[RunResult]:
    """Train both networks and compare them for each source, as ``fieldlens neural reproduce`` does.

    Args:
        out: The output directory. Each source has a subdirectory ``noise-LEVEL`` or ``survey``, with the runs
            ``resunet``, ``gan`` and ``comparison``.
        sources: One source of simulations per noise level.
        training: The size and the schedule of both networks; its ``network`` is ignored.
        evaluation: The numbers of test maps and of posterior draws.
        device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU if there is one.
        progress: Whether to show progress bars.

    Yields:
        The result of each run as it finishes. Nothing is computed until the iterator is consumed.

    Raises:
        InputError: If PyTorch is not installed, a source is invalid, or a subdirectory contains another run.
    """
    recipes = [build_recipe(source) for source in sources]  # an invalid source fails before any training
    for source, recipe in zip(sources, recipes, strict=True):
        root = as_path(out) / (f"noise-{recipe.noise_level:g}" if recipe.is_paper else "survey")
        for network in NETWORKS:
            yield run_neural_train(
                root / network, source, replace(training, network=network), device, progress
            )
        model_directories = [root / network for network in NETWORKS]
        yield run_neural_evaluate(
            model_directories, root / "comparison", source, evaluation, device, progress
        )
