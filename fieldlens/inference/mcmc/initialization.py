"""Starts a chain near the joint MAP estimate, which shortens the warm-up."""

import contextlib
import itertools
from dataclasses import replace

import numpy as np

from fieldlens.errors import ConvergenceError
from fieldlens.inference.map_estimation.lbfgs import LbfgsOptimizer
from fieldlens.inference.map_estimation.preconditioner import HessianPreconditioner
from fieldlens.inference.mcmc.adaptation import adapt_parameter_coupling, build_hessian
from fieldlens.inference.mcmc.chain_state import ChainState, evaluate_state
from fieldlens.inference.mcmc.gibbs import draw_linear_fields
from fieldlens.inference.mixed_space.log_density import TargetDensity
from fieldlens.inference.mixed_space.state_vector import StateVector

_LBFGS_ITERATION_COUNT = 8
_NEWTON_STEP_COUNT = 2


def initialize_near_map(target: TargetDensity, state: ChainState) -> ChainState:
    """Run a few L-BFGS iterations from zero fields, and add noise of about the posterior's covariance.

    The instrument's parameters are fitted first, so that the potential does not absorb their errors. If a
    solve does not converge, the chain starts from the last position that was reached.
    """
    position = target.build_origin()
    with contextlib.suppress(ConvergenceError):
        if target.instrument_priors and target.variables.conditionals:
            state = replace(state, position=position, schedules=target.flows.plan_schedules(position))
            state = adapt_parameter_coupling(target, state)
            for _ in range(_NEWTON_STEP_COUNT):
                state = _fit_instrument_parameters(target, state)
            position = position.with_blocks(state.position.select_blocks(target.instrument_priors))
        optimizer = LbfgsOptimizer(target, HessianPreconditioner(target, position))
        iterates = optimizer.iterate(optimizer.apply_wiener_filters(position))
        for point, _ in itertools.islice(iterates, _LBFGS_ITERATION_COUNT):
            position = point.position
    momentum = state.mass.draw_momentum(position, target.field_names, state.rng)
    return replace(state, position=position + state.mass.compute_velocity(momentum))


def _fit_instrument_parameters(target: TargetDensity, state: ChainState) -> ChainState:
    """Draw the linear fields, and take one Newton step of at most 1 in each instrument coordinate."""
    names = list(target.instrument_priors)
    state, _ = draw_linear_fields(target, state)
    point = evaluate_state(target, state, target.field_names + names)
    # At a frequency of 1 the mass equals the curvature.
    mass = state.mass.fit_parameter_blocks(build_hessian(target, state, point), frequency=1.0)
    gradient = mass.coupling.transform_gradient(point.gradient, point.position)
    step = {name: np.clip(gradient[name] / mass.blocks[name], -1, 1) for name in names}
    position = mass.coupling.displace(state.position, StateVector(step, target.batch_shape))
    return replace(state, position=position, mass=mass)
