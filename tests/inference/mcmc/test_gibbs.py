import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.mcmc.gibbs import GibbsSampler, draw_parameters
from tests.surveys import build_small_posterior, with_simulated_data


@pytest.fixture
def sampler():
    posterior, _ = with_simulated_data(build_small_posterior((8, 8), ("P_cal",)), 1)
    return GibbsSampler(posterior, warmup=0)


def test_calibration_draw_lenses_once_for_all_grid_nodes(sampler, rng):
    state, _ = sampler.run_iteration(sampler.initialize_state(rng))
    with fl.count_operations() as counts:
        draw_parameters(sampler.target, state)
    assert counts["flow"] == 2  # the inverse flow of the mixed variables, and the forward flow


def test_reversed_passes_report_the_point_after_the_last_pass(sampler, rng):
    sampler.passes = sampler.passes[::-1]
    initial_state = sampler.initialize_state(rng)
    state, info = sampler.run_iteration(initial_state)
    assert info.statistics["lp"] == sampler.target.evaluate(state.position, state.schedules).log_density
    assert info.statistics["n_steps"] == 25
    assert not np.array_equal(state.position["f'"].array, initial_state.position["f'"].array)
    assert initial_state.iteration_count == 0
    assert state.iteration_count == 1
