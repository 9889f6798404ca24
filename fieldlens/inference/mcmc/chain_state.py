"""The state of an MCMC chain, which kernels and adaptation map to a new state."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import LensError
from fieldlens.inference.mixed_space.log_density import EvaluatedPoint, TargetDensity
from fieldlens.inference.mixed_space.mass_matrix import MassMatrix
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.lensing import Schedule

# Suits A_phi at the noise level of Millea et al. 2021. Warm-up adapts it to other data.
INITIAL_TRAJECTORY_LENGTH = 3.5

# Sampler statistics by their names in ``sample_stats``, each with one value per batch element.
type Statistics = dict[str, Array]


@dataclass(frozen=True)
class ChainState:
    """Everything that the next iteration of a chain, or of a batch of chains, depends on.

    Attributes:
        position: The mixed variables.
        rng: The random generator. It is the only mutable attribute, and successive states share it.
        mass: The HMC mass matrix.
        step_size: The HMC step size of each batch element.
        iteration_count: The number of completed iterations, including warm-up.
        trajectory_length: The mean integration time of an HMC trajectory.
        warmup_draws: The unbounded parameters at each warm-up iteration after the last fit of ``mass``.
        schedules: The schedule of each lensing flow.
    """

    position: StateVector
    rng: np.random.Generator
    mass: MassMatrix
    step_size: Array
    iteration_count: int = 0
    trajectory_length: float = INITIAL_TRAJECTORY_LENGTH
    warmup_draws: tuple[Mapping[str, np.ndarray], ...] = ()
    schedules: Mapping[str, Schedule] = field(default_factory=dict)


def evaluate_state(
    target: TargetDensity, state: ChainState, active_names: Collection[str] = ()
) -> EvaluatedPoint:
    """Evaluate ``target`` at ``state.position``. Raises ``LensError`` if the log density is not finite."""
    point = target.evaluate(state.position, state.schedules, active_names)
    if not np.all(np.isfinite(point.log_density)):
        raise LensError(
            f"the log density must be finite at the position of the chain; got {point.log_density} at "
            f"iteration {state.iteration_count}. Check the priors and the data"
        )
    return point
