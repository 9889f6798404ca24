"""The training loop: batches, validation, selection of the best weights, and checkpoints."""

import itertools
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from fieldlens.backends import thread_count
from fieldlens.errors import ConvergenceError, InputError
from fieldlens.fields import Map
from fieldlens.io.paths import PathLike, as_path
from fieldlens.neural.data.augmentation import SYMMETRIES, apply_symmetry
from fieldlens.neural.data.datasets import Chunk, ExampleBuilder, SimulationDataset
from fieldlens.neural.data.distribution_check import LogPowerStatistics
from fieldlens.neural.data.preprocessing import Preprocessor
from fieldlens.neural.data.simulator import Recipe
from fieldlens.neural.devices import find_device, to_device
from fieldlens.neural.evaluation.metrics import Scores
from fieldlens.neural.model import NeuralModel, Weights, get_weights, set_weights
from fieldlens.neural.settings import Training
from fieldlens.neural.training.lr_schedules import TrainingProgress, create_schedule
from fieldlens.neural.training.train_step import create_trainer
from fieldlens.runtime import (
    CheckpointStore,
    Workers,
    create_progress_bar,
    handle_interrupts,
    local_workers,
    lock_directory,
)
from fieldlens.runtime.fingerprint import Fingerprint, verify_fingerprint

SECONDS_PER_CHECKPOINT = 60.0
_NORMALIZATION_EXAMPLE_COUNT = 200
_MIN_MAPS_FOR_CPU_WORKERS = 2000
_VALIDATION_STATUS = "{seconds:.0f} s: correlation {correlation:.3f}, spectrum error {spectrum_error:.2f}"


def _compute_scales(examples: np.ndarray) -> np.ndarray:
    """Return the root mean square of each plane, whose mean is zero. Q and U share one value."""
    variances = np.square(examples).mean(axis=(0, 2, 3), dtype=float)
    variances[:2] = variances[:2].mean()
    return np.sqrt(variances)


def _iter_shuffled_batches(
    examples: np.ndarray, batch_size: int, seed: int, first_step: int
) -> Iterator[np.ndarray]:
    """Yield batches of ``examples`` indefinitely, in a new order for each epoch."""
    steps_per_epoch = len(examples) // batch_size
    first_epoch, first_batch = divmod(first_step, steps_per_epoch)
    for epoch in itertools.count(first_epoch):
        order = np.random.default_rng([seed, epoch]).permutation(len(examples))
        for batch_index in range(first_batch, steps_per_epoch):
            yield examples[order[batch_index * batch_size : (batch_index + 1) * batch_size]]
        first_batch = 0


def _create_batch_iterator(
    builder: ExampleBuilder, training: Training, first_step: int, workers: Workers, show_progress: bool
) -> Iterator[np.ndarray]:
    """Return the batches from ``first_step`` on. Each depends only on its step, so a training can resume."""
    batch_size = training.batch or 1
    if training.maps is None:
        starts = itertools.count(first_step * batch_size, batch_size)
        return workers.map_ordered(
            builder, (Chunk("training", start, start + batch_size) for start in starts)
        )
    examples = builder.build_in_memory("training", training.maps, workers, show_progress)
    return _iter_shuffled_batches(examples, batch_size, training.seed, first_step)


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} of the CPU's threads"


class _TrainingLoop:
    """Advances the weights of a model, validates them, and saves checkpoints."""

    def __init__(self, model: NeuralModel, fingerprint: Fingerprint, store: CheckpointStore | None) -> None:
        self.progress = TrainingProgress()
        self._model = model
        self._fingerprint = fingerprint
        self._store = store
        self._trainer = create_trainer(model)
        self._schedule = create_schedule(model.training)
        self._best_weights: Weights = {}

    def restore_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self._trainer.restore_state(checkpoint["learner"])
        self.progress = TrainingProgress(**checkpoint["progress"])
        self._best_weights = checkpoint["best"]

    def _save_checkpoint(self) -> None:
        if self._store is None:
            return
        checkpoint = {
            "learner": self._trainer.get_state(),
            "progress": asdict(self.progress),
            "best": self._best_weights,
            "identity": self._fingerprint,
        }
        self._store.save(checkpoint)

    def _run_step(self, examples: np.ndarray) -> None:
        training = self._model.training
        # Each step has its own seed, so a checkpoint needs no random state.
        rng = np.random.default_rng([training.seed, self.progress.steps, 1])
        if training.dropout:
            torch.manual_seed(int(rng.integers(2**63)))
        batch = to_device(examples, self._model.device)
        if training.symmetries:
            batch = apply_symmetry(batch, int(rng.choice(SYMMETRIES)))
        self._trainer.run_step(batch, self._schedule.compute_learning_rate(self.progress))
        self.progress.steps += 1

    def _validate_weights(self, examples: np.ndarray) -> bool:
        """Score the weights and record them if they are the best. Return False if the training diverged."""
        progress = self.progress
        grid = self._model.recipe.grid
        estimate = self._model.predict_from_planes(examples[:, :-1])
        if not np.isfinite(estimate).all():
            return False
        scores = Scores.from_maps(Map(examples[:, -1], grid), Map(estimate, grid))
        cost = self._trainer.compute_validation_cost(scores)
        if cost < min((validation["cost"] for validation in progress.history), default=math.inf):
            self._best_weights = get_weights(self._model.network)
        progress.history.append(
            {"steps": progress.steps, "seconds": progress.seconds, "cost": cost, **scores.summary()}
        )
        return True

    def _report_divergence(self) -> None:
        message = (
            f"the training diverged by step {self.progress.steps} with rate={self._model.training.rate:g}: "
            "lower the learning rate"
        )
        if not self._best_weights:
            raise ConvergenceError(message)
        warnings.warn(f"{message}. The model has the best weights before that step", stacklevel=2)

    def run_schedule(
        self, batches: Iterator[np.ndarray], validation_examples: np.ndarray, show_progress: bool
    ) -> None:
        """Train until the schedule ends or the weights diverge."""
        progress = self.progress
        schedule = self._schedule
        checkpoint_seconds = progress.seconds
        clock_origin: float | None = None
        with (
            create_progress_bar(
                "training", schedule.max_steps, show_progress, progress.steps
            ) as progress_bar,
            handle_interrupts() as raise_if_interrupted,
        ):
            while not schedule.is_finished(progress):
                wait_start = time.perf_counter()
                examples = next(batches)
                wait_seconds = time.perf_counter() - wait_start
                self._run_step(examples)
                if clock_origin is None:
                    # The first step starts the workers and tunes the kernels, which the budget excludes.
                    clock_origin = time.monotonic() - progress.seconds
                else:
                    progress.waiting += wait_seconds
                progress.seconds = time.monotonic() - clock_origin
                if schedule.is_validation_due(progress):
                    if not self._validate_weights(validation_examples):
                        self._report_divergence()
                        break
                    progress_bar.set_postfix_str(
                        _VALIDATION_STATUS.format(**progress.history[-1]), refresh=False
                    )
                is_checkpoint_due = progress.seconds >= checkpoint_seconds + SECONDS_PER_CHECKPOINT
                if is_checkpoint_due or schedule.is_finished(progress):
                    self._save_checkpoint()
                    checkpoint_seconds = progress.seconds
                progress_bar.update()
                raise_if_interrupted()

    def finalize_model(self) -> None:
        """Give the model its best weights and its training record."""
        model = self._model
        set_weights(model.network, self._best_weights)
        model.training_record = {
            **asdict(self.progress),
            "skies": self.progress.steps * (model.training.batch or 1),
            "device": _describe_device(model.device),
        }


def _choose_worker_count(training: Training, device: torch.device) -> int:
    """Return the number of processes that compute simulations."""
    if device.type == "cuda":
        return max(1, thread_count() - 1)
    # On the CPU a step takes far longer than its simulations and uses every core, so workers help only to
    # build a large set beforehand.
    return thread_count() if (training.maps or 0) >= _MIN_MAPS_FOR_CPU_WORKERS else 1


@contextmanager
def _configure_torch(device: torch.device, seed: int) -> Iterator[None]:
    """Seed PyTorch and let cuDNN tune its kernels, restoring the previous state afterwards."""
    with ExitStack() as stack:
        is_cuda = device.type == "cuda"
        stack.enter_context(torch.random.fork_rng([device] if is_cuda else []))
        if is_cuda:
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
        torch.manual_seed(seed)
        yield


def _initialize_model(
    builder: ExampleBuilder, training: Training, device: torch.device, workers: Workers
) -> NeuralModel:
    """Create an untrained model, normalized on the first training examples."""
    recipe = builder.dataset.recipe
    examples = builder.build_in_memory("training", _NORMALIZATION_EXAMPLE_COUNT, workers, show_progress=False)
    power_statistics = LogPowerStatistics.from_planes(recipe, examples)
    model = NeuralModel(recipe, training, _compute_scales(examples), power_statistics, device)
    model.preprocessor = builder.preprocessor  # another one would simulate any mean field again
    return model


def train(
    data: Recipe | SimulationDataset,
    training: Training = Training(),
    *,
    out: PathLike | None = None,
    device: str = "auto",
    progress: bool = True,
) -> NeuralModel:
    """Train a network to reconstruct the convergence from Q and U.

    Args:
        data: The simulations, or a recipe from which they are drawn with ``training.seed``.
        training: The network and its schedule.
        out: A directory for checkpoints, which are saved every minute. The same call resumes from them.
        device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU if there is one.
        progress: Whether to show progress bars.

    Returns:
        The model with the weights that had the lowest validation cost. If the training diverges after a
        validation, a warning is issued and the best weights until then are returned.

    Raises:
        InputError: If ``out`` is in use or contains a training with other settings, the device is
            unavailable, the examples or a batch do not fit in memory, or ``training.symmetries`` is set for
            the recipe of a survey.
        ConvergenceError: If the training diverges before its first validation.

    Example:
        >>> recipe = neural.Recipe.paper(noise=0.0, side=32)
        >>> model = neural.train(recipe, neural.Training("resunet", steps=300, batch=4, validation=8))
    """
    training = training.with_defaults()
    torch_device = find_device(device)
    dataset = data if isinstance(data, SimulationDataset) else SimulationDataset(data, training.seed)
    recipe = dataset.recipe
    if training.symmetries:
        recipe.require_symmetric()
    fingerprint = asdict(training) | recipe.description | {"skies": dataset.seed}
    with ExitStack() as stack:
        store = None
        if out is not None:
            stack.enter_context(lock_directory(as_path(out)))
            store = CheckpointStore(as_path(out))
        checkpoint = store.load() if store else None
        if checkpoint:
            verify_fingerprint(
                checkpoint.get("identity", {}),
                fingerprint,
                f"{out}: the stored training",
                descriptions={"skies": "the seed of the simulations"},
            )
        workers = stack.enter_context(local_workers(_choose_worker_count(training, torch_device)))
        stack.enter_context(_configure_torch(torch_device, training.seed))
        builder = ExampleBuilder(dataset, Preprocessor(recipe, bool(training.whiten), training.quadratic))
        model = _initialize_model(builder, training, torch_device, workers)
        loop = _TrainingLoop(model, fingerprint, store)
        if checkpoint:
            loop.restore_checkpoint(checkpoint)
        validation_examples = builder.build_in_memory(
            "validation", training.validation or 1, workers, progress
        )
        batches = _create_batch_iterator(builder, training, loop.progress.steps, workers, progress)
        try:
            loop.run_schedule(batches, validation_examples, progress)
        except torch.OutOfMemoryError as error:
            raise InputError(f"batch={training.batch} does not fit in the GPU's memory: lower it") from error
        loop.finalize_model()
    return model
