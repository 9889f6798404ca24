from dataclasses import replace

import numpy as np

from fieldlens.inference.mcmc.adaptive_hmc import AdaptiveHmcSampler
from fieldlens.inference.mcmc.chain_state import evaluate_state
from fieldlens.inference.mcmc.hmc import LEAPFROG, run_hmc_step
from tests.surveys import build_small_posterior, with_simulated_data


def test_hmc_step_to_singular_lensing_jacobian_rejects_only_that_batch_element(rng):
    posterior, _ = with_simulated_data(build_small_posterior((8, 8)), 1, batch=(2,))
    sampler = AdaptiveHmcSampler(posterior)
    target = sampler.target
    state = sampler.initialize_state(rng)
    schedules = target.flows.plan_schedules(state.position)
    state = replace(state, schedules=schedules, step_size=np.array([1e-4, 1e3]))
    start = evaluate_state(target, state, ["phi'"])
    _, info = run_hmc_step(target, state, start, LEAPFROG, step_count=2)
    assert info.is_divergent.tolist() == [False, True]
    assert (info.point.log_density == start.log_density).tolist() == [False, True]
    assert np.isfinite(info.point.values["phi"].array).all()
