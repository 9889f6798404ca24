"""The Gibbs sampler of Millea et al. 2021 (``method="paper"``), as a sequence of passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fieldlens.backends import Array
from fieldlens.expressions import Program, substitute
from fieldlens.inference.mcmc.adaptation import adapt_flow_schedules
from fieldlens.inference.mcmc.chain_state import ChainState, Statistics, evaluate_state
from fieldlens.inference.mcmc.griddy_gibbs import draw_griddy_gibbs
from fieldlens.inference.mcmc.hmc import LEAPFROG, run_hmc_step
from fieldlens.inference.mcmc.sampler import IterationInfo, Sampler
from fieldlens.inference.mixed_space.log_density import TargetDensity
from fieldlens.inference.mixed_space.reparametrization import Mixing, to_mixed_name

_LEAPFROG_STEP_SIZE = 0.02
_LEAPFROG_STEP_COUNT = 25


class GibbsPass(NamedTuple):
    """An update of some variables given the others.

    Attributes:
        update: Returns the new state and any sampler statistics. It must leave the target invariant.
        start_fraction: The fraction of the warm-up during which the pass is skipped.
    """

    update: Callable[[TargetDensity, ChainState], tuple[ChainState, Statistics]]
    start_fraction: float = 0.0


def draw_linear_fields(target: TargetDensity, state: ChainState) -> tuple[ChainState, Statistics]:
    """Draw a constrained realization of each field with a Gaussian conditional, such as the CMB."""
    position = state.position
    for name in target.variables.conditionals:
        position = target.solve_conditional(target.evaluate(position, state.schedules), name, state.rng)
    return replace(state, position=position), {}


def draw_nonlinear_fields(target: TargetDensity, state: ChainState) -> tuple[ChainState, Statistics]:
    """Update the fields without a Gaussian conditional, such as the potential, by one HMC step."""
    linear_names = {to_mixed_name(name) for name in target.variables.conditionals}
    active_names = [name for name in target.field_names if name not in linear_names]
    step_count = _LEAPFROG_STEP_COUNT if active_names else 0
    start = evaluate_state(target, state, active_names)
    state, info = run_hmc_step(target, state, start, LEAPFROG, step_count)
    return state, info.statistics


def draw_parameters(target: TargetDensity, state: ChainState) -> tuple[ChainState, Statistics]:
    """Update each entry of each parameter in turn, by griddy Gibbs."""
    for name in target.parameter_names:
        state = _draw_parameter(target, state, name)
    return state, {}


def _draw_parameter(target: TargetDensity, state: ChainState, name: str) -> ChainState:
    # Every subexpression that is independent of this parameter, such as the lensed CMB, is evaluated once.
    fixed_values = {key: value for key, value in state.position.items() if key != name}
    program = Program(*substitute([target.log_density], {**fixed_values, **state.schedules}))
    device = target.device
    coordinates: Array = device.to_host(state.position[name]).copy()

    def compute_log_density(entry: tuple[int, ...], value: np.ndarray) -> np.ndarray:
        trial_coordinates = coordinates.copy()
        trial_coordinates[..., *entry] = value
        (log_density,) = program.evaluate({name: device.asarray(trial_coordinates)})
        return device.to_host(log_density)

    for entry in np.ndindex(coordinates.shape[len(target.batch_shape) :]):
        log_conditional = partial(compute_log_density, entry)
        coordinates[..., *entry] = draw_griddy_gibbs(log_conditional, coordinates[..., *entry], state.rng)
    return replace(state, position=state.position.with_blocks({name: device.asarray(coordinates)}))


class GibbsSampler(Sampler):
    """The sampler of Millea et al. 2021, which is the reference for the default sampler.

    Attributes:
        passes: The passes of one iteration. Any order samples the same posterior.
    """

    default_warmup = 200
    default_mixing = Mixing(smooth=False)
    passes: Sequence[GibbsPass] = (
        GibbsPass(draw_linear_fields),
        GibbsPass(draw_nonlinear_fields),
        GibbsPass(draw_parameters, start_fraction=0.5),  # the fields converge first
    )

    @property
    def initial_step_size(self) -> float:
        return _LEAPFROG_STEP_SIZE

    def _update_state(self, state: ChainState) -> tuple[ChainState, IterationInfo]:
        state = adapt_flow_schedules(self.target, state, self.warmup_schedule)
        statistics: Statistics = {}
        for gibbs_pass in self.passes:
            if state.iteration_count >= gibbs_pass.start_fraction * self.warmup:
                state, pass_statistics = gibbs_pass.update(self.target, state)
                statistics |= pass_statistics
        return state, IterationInfo(evaluate_state(self.target, state), statistics)
