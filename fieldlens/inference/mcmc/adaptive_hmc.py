"""The default sampler (``method="auto"``): adaptive HMC in all fields and parameters jointly."""

import math

import numpy as np

from fieldlens.inference.mcmc import adaptation
from fieldlens.inference.mcmc.chain_state import ChainState, evaluate_state
from fieldlens.inference.mcmc.gibbs import draw_linear_fields
from fieldlens.inference.mcmc.hmc import TWO_STAGE, run_hmc_step
from fieldlens.inference.mcmc.initialization import initialize_near_map
from fieldlens.inference.mcmc.sampler import IterationInfo, Sampler
from fieldlens.inference.mixed_space.reparametrization import Mixing

_MAX_STEP_COUNT = 100
# The iterations between constrained realizations: in general, and while the parameters are fixed.
_LINEAR_DRAW_INTERVAL = 8
_INITIAL_LINEAR_DRAW_INTERVAL = 2


class AdaptiveHmcSampler(Sampler):
    """HMC whose mass matrix, step size and trajectory length are adapted in warm-up.

    In masked regions the CMB has a far larger variance than a harmonic-diagonal mass matrix represents, so
    every few iterations also draw a constrained realization of it.
    """

    default_warmup = 40
    default_mixing = Mixing()

    @property
    def initial_step_size(self) -> float:
        return min(1.0, 2.0 * self.target.dimension ** (-1 / 6))

    def _update_state(self, state: ChainState) -> tuple[ChainState, IterationInfo]:
        target = self.target
        schedule = self.warmup_schedule
        iteration = state.iteration_count
        if iteration == 0 and schedule.is_warmup(iteration) and target.field_names:
            state = initialize_near_map(target, state)
        state = adaptation.adapt_flow_schedules(target, state, schedule)

        interval = (
            _INITIAL_LINEAR_DRAW_INTERVAL if self._should_fix_parameters(state) else _LINEAR_DRAW_INTERVAL
        )
        if iteration % interval == 0:
            state, _ = draw_linear_fields(target, state)

        if schedule.should_refit_coupling(iteration) and state.mass.coupling.directions:
            state = adaptation.adapt_parameter_coupling(target, state)
        start = evaluate_state(target, state, self._list_active_names(state))
        if schedule.should_fit_mass_matrix(iteration):
            state = adaptation.adapt_mass_matrix(target, state, start)

        state, info = run_hmc_step(target, state, start, TWO_STAGE, self._draw_step_count(state))

        if schedule.is_warmup(iteration):
            state = adaptation.adapt_step_size(state, info.acceptance_probability, schedule)
            state = adaptation.adapt_trajectory_length(target, state, schedule)
        return state, IterationInfo(info.point, info.statistics)

    def _should_fix_parameters(self, state: ChainState) -> bool:
        return bool(self.target.field_names) and self.warmup_schedule.should_fix_parameters(
            state.iteration_count
        )

    def _list_active_names(self, state: ChainState) -> list[str]:
        """Return the blocks that HMC updates. Parameters with a coupling to the CMB are never fixed."""
        target = self.target
        if not self._should_fix_parameters(state):
            return target.field_names + target.parameter_names
        if state.mass.coupling.directions:
            return [*target.field_names, *target.instrument_priors]
        return target.field_names

    def _draw_step_count(self, state: ChainState) -> int:
        """Draw the number of integrator steps. A constant would let a mode return to its start every time."""
        if self._should_fix_parameters(state) or not self.target.parameter_names:
            mean_length = adaptation.MIN_TRAJECTORY_LENGTH
        else:
            mean_length = state.trajectory_length
        length = state.rng.uniform(0.5, 1.5) * mean_length
        step_size = np.median(self.target.device.to_host(state.step_size))
        return min(math.ceil(length / step_size), _MAX_STEP_COUNT)
