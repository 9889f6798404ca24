"""Griddy Gibbs: draws a scalar from its conditional by inverting the cumulative distribution on a grid."""

from collections.abc import Callable

import numpy as np

type LogDensity = Callable[[np.ndarray], np.ndarray]

_NODE_COUNT = 9
_CELL_COUNT = 256
_INITIAL_HALF_WIDTH = 12.0  # in an unbounded coordinate, whose prior has a width of order 1
_MAX_LOG_DENSITY_DROP = 12.5  # five standard deviations from the mode
_MAX_REFINEMENTS = 12


def _refine_grid(log_density: LogDensity, batch_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes that span the bulk of the density, and its log at them, as (nodes, *batch_shape)."""
    lower = np.full(batch_shape, -_INITIAL_HALF_WIDTH)
    upper = np.full(batch_shape, _INITIAL_HALF_WIDTH)
    for _ in range(_MAX_REFINEMENTS):
        nodes = np.linspace(lower, upper, _NODE_COUNT)
        log_densities = np.stack([log_density(node) for node in nodes])
        log_densities = np.nan_to_num(log_densities, nan=-1e300, neginf=-1e300)
        is_in_bulk = log_densities >= log_densities.max(axis=0) - _MAX_LOG_DENSITY_DROP
        first_index = np.maximum(is_in_bulk.argmax(axis=0) - 1, 0)
        last_index = np.minimum(_NODE_COUNT - is_in_bulk[::-1].argmax(axis=0), _NODE_COUNT - 1)
        needs_refinement = last_index - first_index <= _NODE_COUNT // 2
        if not needs_refinement.any():
            break
        spacing = (upper - lower) / (_NODE_COUNT - 1)
        upper = np.where(needs_refinement, lower + last_index * spacing, upper)
        lower = np.where(needs_refinement, lower + first_index * spacing, lower)
    return nodes, log_densities


def draw_griddy_gibbs(log_density: LogDensity, current: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a new value for each batch element of ``current``.

    The grid does not depend on ``current``, so it gives an independence proposal. A Metropolis test then
    removes the discretization error.
    """
    from scipy.interpolate import CubicSpline

    nodes, log_densities = _refine_grid(log_density, current.shape)
    relative_log_densities = np.maximum(
        log_densities - log_densities.max(axis=0), -10 * _MAX_LOG_DENSITY_DROP
    )
    spline = CubicSpline(np.linspace(0, 1, _NODE_COUNT), relative_log_densities)
    cell_log_densities = spline((np.arange(_CELL_COUNT) + 0.5) / _CELL_COUNT)
    cumulative = np.cumsum(np.exp(cell_log_densities - cell_log_densities.max(axis=0)), axis=0)
    proposed_cell = np.sum(cumulative < rng.random(current.shape) * cumulative[-1], axis=0)
    cell_width = (nodes[-1] - nodes[0]) / _CELL_COUNT
    proposal = nodes[0] + (proposed_cell + rng.random(current.shape)) * cell_width

    def compute_log_weight(value: np.ndarray) -> np.ndarray:
        """Return the log of the ratio of the target density to the proposal density."""
        cell = np.floor((value - nodes[0]) / cell_width).astype(int)
        nearest_cell = np.clip(cell, 0, _CELL_COUNT - 1)
        log_proposal = np.take_along_axis(cell_log_densities, nearest_cell[None], axis=0)[0]
        return log_density(value) - np.where(cell == nearest_cell, log_proposal, -np.inf)

    with np.errstate(invalid="ignore"):
        log_ratio = compute_log_weight(proposal) - compute_log_weight(current)
        is_accepted = np.log(rng.random(current.shape)) < log_ratio
    return np.where(is_accepted, proposal, current)
