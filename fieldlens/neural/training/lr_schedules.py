"""Training schedules: the learning rate of each step, when to validate, and when to stop."""

import math
from dataclasses import dataclass, field
from typing import Protocol

from fieldlens.neural.settings import Training

# Fractions of the budget.
_WARMUP_FRACTION = 0.03
_DECAY_FRACTION = 0.5
_VALIDATIONS_PER_BUDGET = 20
# Epochs without an improvement.
_EPOCHS_PER_HALVING = 3
_EARLY_STOPPING_EPOCHS = 10
_MAX_EPOCHS = {"resunet": 500, "gan": 30}
_GAN_STEPS_PER_VALIDATION = 100


@dataclass
class TrainingProgress:
    """The step count, time and history of a training. The field names are keys of checkpoints and models.

    Attributes:
        steps: The number of completed steps.
        seconds: The time since the first step.
        waiting: The seconds of that time that were spent waiting for simulations.
        history: The ``"steps"``, ``"seconds"``, ``"cost"`` and scores of each validation.
    """

    steps: int = 0
    seconds: float = 0.0
    waiting: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)


class Schedule(Protocol):
    """A schedule has no state of its own, so that a checkpoint needs only the ``TrainingProgress``."""

    @property
    def max_steps(self) -> int | None:
        """The limit on the number of steps, if there is one."""

    def compute_learning_rate(self, progress: TrainingProgress) -> float:
        """Return the learning rate of the next step."""

    def is_validation_due(self, progress: TrainingProgress) -> bool:
        """Return whether to validate after the step that was just completed."""

    def is_finished(self, progress: TrainingProgress) -> bool:
        """Return whether the training has ended."""


class BudgetSchedule:
    """A linear warm-up, a plateau, and a linear decay that reaches zero at the limit of steps or minutes."""

    def __init__(self, training: Training) -> None:
        self.max_steps = training.steps
        self._max_seconds = 60 * (training.minutes or math.inf)
        self._peak_rate = training.rate or 0.0

    def _compute_used_fraction(self, steps: float, seconds: float) -> float:
        return max(steps / (self.max_steps or math.inf), seconds / self._max_seconds)

    def _compute_validated_fraction(self, progress: TrainingProgress) -> float:
        """Return the fraction of the budget that was used at the last validation."""
        if not progress.history:
            return 0.0
        last_validation = progress.history[-1]
        return self._compute_used_fraction(last_validation["steps"], last_validation["seconds"])

    def compute_learning_rate(self, progress: TrainingProgress) -> float:
        fraction = self._compute_used_fraction(progress.steps, progress.seconds)
        warmup_factor = 0.1 + fraction / _WARMUP_FRACTION
        decay_factor = max(1 - fraction, 0) / _DECAY_FRACTION
        return self._peak_rate * min(warmup_factor, 1, decay_factor)

    def is_validation_due(self, progress: TrainingProgress) -> bool:
        fraction = self._compute_used_fraction(progress.steps, progress.seconds)
        validated_interval = math.floor(_VALIDATIONS_PER_BUDGET * self._compute_validated_fraction(progress))
        return math.floor(_VALIDATIONS_PER_BUDGET * fraction) > validated_interval

    def is_finished(self, progress: TrainingProgress) -> bool:
        # Only a validation ends the training, so the final weights are always validated.
        return self._compute_validated_fraction(progress) >= 1


class PublishedSchedule:
    """For the GAN, 30 epochs at a constant rate. For the ResUNet, halving on plateaus and early stopping."""

    def __init__(self, training: Training) -> None:
        steps_per_epoch = (training.maps or 0) // (training.batch or 1)
        self.max_steps = _MAX_EPOCHS[training.network] * steps_per_epoch
        self._initial_rate = training.rate or 0.0
        self._uses_early_stopping = training.network == "resunet"
        self._validation_interval = (
            steps_per_epoch if self._uses_early_stopping else _GAN_STEPS_PER_VALIDATION
        )

    def _count_plateaus(self, progress: TrainingProgress) -> tuple[int, int]:
        """Return the number of halvings so far, and the number of epochs since the last improvement."""
        if not self._uses_early_stopping:
            return 0, 0
        best_cost = math.inf
        halving_count = 0
        epochs_without_improvement = 0
        for validation in progress.history:
            if validation["cost"] < best_cost:
                best_cost = validation["cost"]
                epochs_without_improvement = 0
            else:
                epochs_without_improvement += 1
                if epochs_without_improvement % _EPOCHS_PER_HALVING == 0:
                    halving_count += 1
        return halving_count, epochs_without_improvement

    def compute_learning_rate(self, progress: TrainingProgress) -> float:
        halving_count, _ = self._count_plateaus(progress)
        return self._initial_rate / 2**halving_count

    def is_validation_due(self, progress: TrainingProgress) -> bool:
        return progress.steps % self._validation_interval == 0 or progress.steps == self.max_steps

    def is_finished(self, progress: TrainingProgress) -> bool:
        _, epochs_without_improvement = self._count_plateaus(progress)
        return progress.steps >= self.max_steps or epochs_without_improvement >= _EARLY_STOPPING_EPOCHS


def create_schedule(training: Training) -> Schedule:
    return PublishedSchedule(training) if training.is_published else BudgetSchedule(training)
