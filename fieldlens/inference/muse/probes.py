"""The probes from which H is estimated: weights on the scores, whose sum one simulation differentiates."""

import math

import numpy as np

from fieldlens.inference.muse.covariance import compute_whitening_matrix, estimate_shrunk_covariance

# The first simulations have no probe. The scatter of their scores scales the probes of the others.
SCALING_SIMULATION_COUNT = 8
_MIN_PROBE_COUNT = 32
_MIN_PROBES_PER_ENTRY = 3


def _count_design_rows(entry_count: int) -> int:
    """Return the order of a Hadamard matrix with spare rows, whose residuals give the error of H."""
    return max(8, 2 ** math.ceil(math.log2(1.25 * (entry_count + 1))))


def count_pilot_simulations(entry_count: int) -> int:
    """Return the smallest number of simulations that includes one complete design of probes."""
    return SCALING_SIMULATION_COUNT + _count_design_rows(entry_count)


def count_probes(entry_count: int) -> int:
    """Return the target number of probes, in complete designs.

    It grows with ``entry_count``, since the noise in the response of each score contributes to all others.
    """
    row_count = _count_design_rows(entry_count)
    return row_count * math.ceil(max(_MIN_PROBE_COUNT, _MIN_PROBES_PER_ENTRY * entry_count) / row_count)


def build_probes(scaling_scores: np.ndarray, simulation_count: int) -> np.ndarray:
    """Return repeated designs of orthogonal signs, scaled by the scatter of ``scaling_scores``.

    Args:
        scaling_scores: The scores of the scaling simulations, of shape ``(8, entry_count)``.
        simulation_count: The number of simulations, including those.

    Returns:
        One row for each of the simulations that follow, of shape ``(probe_count, entry_count)``.
    """
    from scipy.linalg import hadamard

    entry_count = scaling_scores.shape[1]
    design = hadamard(_count_design_rows(entry_count))[:, 1 : entry_count + 1]
    max_probe_count = min(count_probes(entry_count), simulation_count - SCALING_SIMULATION_COUNT)
    # A probe is also a step in the unbounded coordinates. The identity limits it to about a prior's width.
    scale = compute_whitening_matrix(estimate_shrunk_covariance(scaling_scores) + np.eye(entry_count))
    return np.tile(design, (max_probe_count // len(design), 1)) @ scale
