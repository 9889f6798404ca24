"""The Hamiltonian Monte Carlo (HMC) transition, for every element of a batch at once."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldlens.backends import Array
from fieldlens.inference.mcmc.chain_state import ChainState, Statistics
from fieldlens.inference.mixed_space.log_density import EvaluatedPoint, Evaluator, TargetDensity
from fieldlens.inference.mixed_space.mass_matrix import MassMatrix
from fieldlens.inference.mixed_space.state_vector import StateVector

_DIVERGENCE_THRESHOLD = 1000.0  # of the energy error


class Integrator(NamedTuple):
    """A symmetric splitting, in fractions of a step. Kicks alternate with drifts, which cost one gradient."""

    kicks: tuple[float, ...]
    drifts: tuple[float, ...]


LEAPFROG = Integrator((0.5, 0.5), (1.0,))
# McLachlan's minimum-error splitting. At equal cost its energy error is several times smaller.
TWO_STAGE = Integrator((0.1932, 1 - 2 * 0.1932, 0.1932), (0.5, 0.5))


class HmcInfo(NamedTuple):
    """The point after the Metropolis test, and the diagnostics of the transition for each batch element."""

    point: EvaluatedPoint
    acceptance_probability: Array
    is_divergent: Array
    step_size: Array
    step_count: int

    @property
    def statistics(self) -> Statistics:
        """The diagnostics under the names that ArviZ uses."""
        return {
            "acceptance_rate": self.acceptance_probability,
            "diverging": self.is_divergent,
            "step_size": self.step_size,
            "n_steps": np.full(self.point.position.batch_shape, self.step_count),
        }


def run_hmc_step(
    target: TargetDensity, state: ChainState, start: EvaluatedPoint, integrator: Integrator, step_count: int
) -> tuple[ChainState, HmcInfo]:
    """Draw a momentum, integrate one trajectory, and accept or reject each batch element separately.

    Args:
        target: The density to sample.
        state: Supplies the mass matrix, the step size, the schedules and the random generator.
        start: ``target`` evaluated at ``state.position``. Only the blocks of its gradient are updated.
        integrator: The splitting of each step.
        step_count: The number of integrator steps.

    Returns:
        The new state, and diagnostics. A proposal whose energy is not finite is rejected.
    """
    evaluate = target.build_evaluator(start, state.schedules)
    momentum = state.mass.draw_momentum(start.position, start.gradient, state.rng)
    proposal, energy_error = integrate_trajectory(
        evaluate, start, momentum, state.mass, integrator, state.step_size, step_count
    )
    energy_error = np.where(np.isfinite(energy_error), energy_error, np.inf)
    probability = np.exp(-np.maximum(energy_error, 0))
    is_accepted = target.device.asarray(state.rng.random(probability.shape)) < probability
    point = proposal.where(is_accepted, start)
    info = HmcInfo(point, probability, energy_error > _DIVERGENCE_THRESHOLD, state.step_size, step_count)
    return replace(state, position=point.position), info


def integrate_trajectory(
    evaluate: Evaluator,
    start: EvaluatedPoint,
    momentum: StateVector,
    mass: MassMatrix,
    integrator: Integrator,
    step_size: Array,
    step_count: int,
) -> tuple[EvaluatedPoint, Array]:
    """Return the end point of a trajectory and its energy error, without synchronizing with the device."""
    coupling = mass.coupling
    initial_energy = _compute_energy(start, momentum, mass)
    point = start
    pending_kick = 0.0  # the last kick of a step is merged with the first kick of the next
    with np.errstate(all="ignore"):
        for _ in range(step_count):
            for kick, drift in zip(integrator.kicks, integrator.drifts, strict=False):
                force = coupling.transform_gradient(point.gradient, point.position)
                momentum = momentum + ((pending_kick + kick) * step_size) * force
                pending_kick = 0.0
                displacement = (drift * step_size) * mass.compute_velocity(momentum)
                point = evaluate(coupling.displace(point.position, displacement))
            pending_kick = integrator.kicks[-1]
        force = coupling.transform_gradient(point.gradient, point.position)
        momentum = momentum + (pending_kick * step_size) * force
        return point, _compute_energy(point, momentum, mass) - initial_energy


def _compute_energy(point: EvaluatedPoint, momentum: StateVector, mass: MassMatrix) -> Array:
    return momentum.dot(mass.compute_velocity(momentum)) / 2 - point.log_density
