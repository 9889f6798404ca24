from dataclasses import replace

import numpy as np
import pytest

from fieldlens.inference.mcmc.adaptive_hmc import AdaptiveHmcSampler
from fieldlens.inference.mcmc.settings import SAMPLERS_BY_METHOD
from tests.surveys import build_small_posterior, with_simulated_data


def run_warmup(sampler):
    state = sampler.initialize_state(np.random.default_rng(0))
    for _ in range(sampler.warmup):
        state, _ = sampler.run_iteration(state)
    return state


@pytest.mark.parametrize("method", SAMPLERS_BY_METHOD)
def test_tuning_is_constant_after_warmup(method, monkeypatch):
    # Four warm-up iterations underestimate the largest deflection of a grid with so few modes.
    monkeypatch.setattr("fieldlens.lensing.lenseflow.fixed_schedules._MAX_GROWTH_RATIO", 10)
    posterior, _ = with_simulated_data(build_small_posterior((8, 8), dtype="float32"), 1)
    sampler = SAMPLERS_BY_METHOD[method](posterior, warmup=4)
    tuned_state = run_warmup(sampler)
    state = tuned_state
    for _ in range(4):
        state, _ = sampler.run_iteration(state)
        assert state.schedules == tuned_state.schedules
        assert state.mass is tuned_state.mass
        assert state.step_size == tuned_state.step_size
        assert state.trajectory_length == tuned_state.trajectory_length


def test_too_short_flow_schedules_are_extended_after_warmup():
    posterior, _ = with_simulated_data(build_small_posterior((48, 48), noise=6.0), 1)
    sampler = AdaptiveHmcSampler(posterior, warmup=14)
    target = sampler.target
    state = run_warmup(sampler)
    state = replace(state, schedules=target.flows.plan_schedules(0.2 * state.position))
    for _ in range(4):
        state, info = sampler.run_iteration(state)
        expected = target.evaluate(state.position, target.flows.plan_schedules(state.position))
        assert info.point.log_density == pytest.approx(expected.log_density, abs=1)
