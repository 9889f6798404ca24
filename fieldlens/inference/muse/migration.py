"""The migration of stored MUSE runs from earlier layout versions."""

import numpy as np

from fieldlens.inference.muse.iteration import MuseIteration
from fieldlens.inference.muse.simulation_point import compute_rms_distance, select_next_point

# Layout 1 ran all simulations once the pilot's step was within this RMS distance, in standard deviations.
_LAYOUT_1_PILOT_DISTANCE = 0.5


def _replay_layout_1_step(iteration: MuseIteration) -> np.ndarray:
    """Return the next point by the rule of layout 1.

    That rule pooled all entries, and treated the scores as gradients in the values (a Jacobian of 1).
    """
    runner = iteration.runner
    bounds = runner.evaluator.free_layout.bounds
    is_pooled = np.ones(len(iteration.point), bool)
    jacobian = np.ones_like(iteration.point)
    fit = iteration.fit_scores(runner.pilot_count, is_warm=True, jacobian=jacobian)
    point = select_next_point(fit.linearization, fit.data_score, bounds, is_pooled)
    if compute_rms_distance(fit.linearization, point) <= _LAYOUT_1_PILOT_DISTANCE:
        simulation_count = max(runner.pilot_count, runner.store.count_cold_simulations(iteration.index))
        fit = iteration.fit_scores(simulation_count, is_warm=False, jacobian=jacobian)
        point = select_next_point(fit.linearization, fit.data_score, bounds, is_pooled)
    return point


def migrate_store(first_iteration: MuseIteration) -> None:
    """Upgrade a store of layout 1 to layout 2, by adding the point of each iteration that has results."""
    store = first_iteration.runner.store
    if store.get_layout_version() != 1:
        return
    iteration = first_iteration
    while store.has_iteration(iteration.index + 1):
        iteration = MuseIteration(iteration.runner, iteration.index + 1, _replay_layout_1_step(iteration))
        store.set_point(iteration.index, iteration.point)
    store.set_layout_version(2)
