"""Warm-up: its schedule, and the adaptation of the step size, mass matrix, trajectory length and flows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldlens.backends import Array
from fieldlens.inference.mcmc.chain_state import INITIAL_TRAJECTORY_LENGTH, ChainState
from fieldlens.inference.mixed_space.hessian import FiniteDifferenceHessian
from fieldlens.inference.mixed_space.log_density import EvaluatedPoint, TargetDensity
from fieldlens.inference.mixed_space.parameter_coupling import fit_parameter_coupling
from fieldlens.inference.mixed_space.reparametrization import to_mixed_name

# The angular frequency of a parameter at fixed fields; the fields' modes have a frequency of about 1.
# One parameter can oscillate much faster than they do, since the energy error is a sum over all modes.
PARAMETER_FREQUENCY = 2.5
MIN_TRAJECTORY_LENGTH = 1.6
_MAX_TRAJECTORY_LENGTH = 20.0
_MIN_WARMUP_DRAWS = 10  # to estimate the trajectory length
_TARGET_ACCEPTANCE = 0.8
_MAX_STEP_SIZE = 1.2
_MASS_FIT_REPETITIONS = 2  # the second fit corrects for the changes of the first
# Fractions of the warm-up: when the mass matrix is fitted, and until when the parameters are fixed.
_MASS_FIT_FRACTIONS = (0.0, 0.06, 0.14, 0.3)
_FIXED_PARAMETER_FRACTION = 0.14


@dataclass(frozen=True)
class WarmupSchedule:
    """The iterations at which each adaptation runs, in a warm-up of ``length`` iterations."""

    length: int

    @property
    def last_mass_fit(self) -> int:
        """The iteration after which the mass matrix is constant."""
        return round(_MASS_FIT_FRACTIONS[-1] * self.length)

    def is_warmup(self, iteration: int) -> bool:
        return iteration < self.length

    def should_fix_parameters(self, iteration: int) -> bool:
        """Return whether the parameters are still fixed, while the fields converge."""
        return iteration < round(_FIXED_PARAMETER_FRACTION * self.length)

    def should_fit_mass_matrix(self, iteration: int) -> bool:
        fit_iterations = [round(fraction * self.length) for fraction in _MASS_FIT_FRACTIONS]
        return self.is_warmup(iteration) and iteration in fit_iterations

    def should_refit_coupling(self, iteration: int) -> bool:
        """Return whether to repeat the fit of the parameter coupling, which initialization first makes."""
        return iteration > 0 and iteration == self.last_mass_fit


def build_hessian(target: TargetDensity, state: ChainState, point: EvaluatedPoint) -> FiniteDifferenceHessian:
    """Return the Hessian at ``point``, with a row for each block of its gradient."""
    evaluate = target.build_evaluator(point, state.schedules)
    return FiniteDifferenceHessian(
        lambda position: evaluate(position).gradient, point.position, point.gradient
    )


def adapt_mass_matrix(target: TargetDensity, state: ChainState, point: EvaluatedPoint) -> ChainState:
    """Fit the mass matrix to the Hessian at ``point``, in the blocks of its gradient."""
    hessian = build_hessian(target, state, point)
    mass = state.mass
    for _ in range(_MASS_FIT_REPETITIONS):
        mass = mass.fit_field_blocks(hessian, state.rng)
        mass = mass.fit_parameter_blocks(hessian, PARAMETER_FREQUENCY)
    return replace(state, mass=mass)


def adapt_parameter_coupling(target: TargetDensity, state: ChainState) -> ChainState:
    """Fit the coupling of the first linear field, usually the CMB, to the instrument's parameters."""
    name = next(iter(target.variables.conditionals))
    mixed_name = to_mixed_name(name)
    conditional_mean = target.solve_conditional(target.evaluate(state.position, state.schedules), name, None)
    hessian = build_hessian(target, state, target.evaluate(conditional_mean, state.schedules, [mixed_name]))
    field_mass = state.mass.blocks[mixed_name]
    coupling = fit_parameter_coupling(hessian, target.instrument_priors, mixed_name, field_mass)
    return replace(state, mass=replace(state.mass, coupling=coupling))


def adapt_step_size(state: ChainState, acceptance_probability: Array, schedule: WarmupSchedule) -> ChainState:
    """Take a Robbins-Monro step towards the target acceptance. Its gain decays after the last mass fit."""
    iterations_since_fit = max(0, state.iteration_count - schedule.last_mass_fit)
    gain = 0.7 / (1 + iterations_since_fit / 4)
    factor = np.exp(gain * (acceptance_probability - _TARGET_ACCEPTANCE))
    return replace(state, step_size=np.minimum(state.step_size * factor, _MAX_STEP_SIZE))


def adapt_trajectory_length(target: TargetDensity, state: ChainState, schedule: WarmupSchedule) -> ChainState:
    """Record the parameters after the last mass fit, and match the trajectory to the slowest of them."""
    if state.iteration_count <= schedule.last_mass_fit or not target.parameter_names:
        return state
    draw = {name: target.device.to_host(state.position[name]) for name in target.parameter_names}
    state = replace(state, warmup_draws=(*state.warmup_draws, draw))
    if len(state.warmup_draws) < _MIN_WARMUP_DRAWS:
        return state
    estimate = max(_estimate_trajectory_length(target, state, name) for name in target.parameter_names)
    # A short chain underestimates the width of a slow parameter, and a model with lensing always has one.
    has_lensing = bool(target.flows.flows_by_schedule_name)
    minimum = INITIAL_TRAJECTORY_LENGTH if has_lensing else MIN_TRAJECTORY_LENGTH
    return replace(state, trajectory_length=float(np.clip(1.1 * estimate, minimum, _MAX_TRAJECTORY_LENGTH)))


def _estimate_trajectory_length(target: TargetDensity, state: ChainState, parameter_name: str) -> float:
    """Return a parameter's ratio of marginal to conditional standard deviation.

    The fields must move with the parameter, which slows it by that ratio.
    """
    marginal_sd = np.std([draw[parameter_name] for draw in state.warmup_draws], axis=0)
    mass = target.device.to_host(state.mass.blocks[parameter_name])
    sd_ratios = marginal_sd * np.sqrt(mass) * PARAMETER_FREQUENCY
    return float(np.median(sd_ratios.reshape(*target.batch_shape, -1).max(axis=-1)))


def adapt_flow_schedules(target: TargetDensity, state: ChainState, schedule: WarmupSchedule) -> ChainState:
    """Update the schedules of the lensing flows for ``state.position``.

    They track the potential in the first half of the warm-up, and can only grow in the second half. After
    warm-up a schedule is replaced only if the deflection exceeds its margin.
    """
    if state.schedules and not schedule.is_warmup(state.iteration_count):
        return replace(state, schedules=target.flows.extend_schedules(state.position, state.schedules))
    is_first_half = 2 * state.iteration_count <= schedule.length
    flow_schedules = dict(state.schedules)
    for name, planned in target.flows.plan_schedules(state.position).items():
        if is_first_half or planned.deflection_norm > flow_schedules[name].deflection_norm:
            flow_schedules[name] = planned
    return replace(state, schedules=flow_schedules)


def pool_tuning(states: Sequence[ChainState], chain_axis_count: int) -> list[ChainState]:
    """Give all chains the same step size, trajectory length and flow schedules, at the end of warm-up.

    The pooled values are less noisy than each chain's, and make the chains advance at the same rate. The
    first ``chain_axis_count`` batch axes of each state index chains.
    """
    log_step_sizes = np.stack([np.log(state.step_size) for state in states])
    chain_axes = tuple(range(1 + chain_axis_count))
    step_size = np.exp(log_step_sizes.mean(axis=chain_axes)) * np.ones_like(log_step_sizes[0])
    trajectory_length = float(np.mean([state.trajectory_length for state in states]))
    schedules = {}
    for name in states[0].schedules:
        candidates = [state.schedules[name] for state in states]
        schedules[name] = sorted(candidates, key=lambda candidate: candidate.deflection_norm)[-1]
    return [
        replace(state, step_size=step_size, trajectory_length=trajectory_length, schedules=schedules)
        for state in states
    ]
