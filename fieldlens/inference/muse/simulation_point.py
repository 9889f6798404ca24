"""The choice of the parameter values at which MUSE simulates."""

import math

import numpy as np

from fieldlens.inference.muse.covariance import ScoreLinearization


def clip_to_priors(point: np.ndarray, linearization: ScoreLinearization, bounds: np.ndarray) -> np.ndarray:
    """Move ``point`` inside ``bounds``, by half a standard deviation or a quarter of the prior's width."""
    lower, upper = bounds
    margin = np.minimum(linearization.sd / 2, (upper - lower) / 4)
    return np.clip(point, lower + margin, upper - margin)


def select_next_point(
    linearization: ScoreLinearization, score: np.ndarray, bounds: np.ndarray, is_pooled: np.ndarray
) -> np.ndarray:
    """Return the estimate for ``score``, with James-Stein shrinkage of the step of the pooled entries.

    Among many bandpowers most of a step is noise, and a covariance that followed it would bias a fit to them.
    """
    step = linearization.compute_step(score)
    chi_squared = linearization.compute_marginal_chi_squared(step, is_pooled)
    shrinkage = max(0.0, 1 - max(is_pooled.sum() - 2, 0) / (chi_squared or 1.0))
    point = linearization.point + np.where(is_pooled, shrinkage * step, step)
    return clip_to_priors(point, linearization, bounds)


def compute_rms_distance(linearization: ScoreLinearization, point: np.ndarray) -> float:
    """Return the distance from ``linearization.point`` to ``point``, in standard deviations per entry."""
    step = point - linearization.point
    # The marginal term caps the distance where a bound has clipped one of several correlated entries.
    marginal_chi_squared = ((step / linearization.sd) ** 2).sum()
    return math.sqrt(min(linearization.compute_chi_squared(step) / len(step), marginal_chi_squared))


def compute_distance(linearization: ScoreLinearization, point: np.ndarray, is_pooled: np.ndarray) -> float:
    """Return the largest of the RMS distance and the distances of the entries that are not pooled."""
    distances = abs(point - linearization.point) / linearization.sd
    return float(distances[~is_pooled].max(initial=compute_rms_distance(linearization, point)))


def select_displaced_point(
    linearization: ScoreLinearization, score: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Return a point one standard deviation per entry towards the estimate, or away if a bound is near."""
    step = linearization.compute_step(score)
    displacement = linearization.sd
    if step.any():
        displacement = step * math.sqrt(len(step) / linearization.compute_chi_squared(step))
    forward = clip_to_priors(linearization.point + displacement, linearization, bounds)
    backward = clip_to_priors(linearization.point - displacement, linearization, bounds)
    if compute_rms_distance(linearization, forward) < compute_rms_distance(linearization, backward) / 2:
        return backward
    return forward
