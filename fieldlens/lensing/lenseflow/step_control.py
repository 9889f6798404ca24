"""Chooses a schedule that meets a tolerance on white noise, from the potential alone.

The error of a single forward step can be predicted. The error of any other flow is measured on seeded white
noise, which costs more than one application of the flow but finds the shortest series.
"""

import math
from collections import deque
from collections.abc import Callable

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import LensError
from fieldlens.lensing.base import require_finite
from fieldlens.lensing.lenseflow.integrator import FlowIntegrator
from fieldlens.lensing.lenseflow.schedule import Schedule, Step
from fieldlens.lensing.lenseflow.taylor_series import TaylorIntegrator
from fieldlens.lensing.lenseflow.truncation_error import TruncationErrorModel
from fieldlens.lensing.potential_derivatives import PotentialDerivatives

_MAX_STEP_ATTEMPTS = 1000
_MAX_TERM_COUNT = 33
# One noise realization can underestimate the error, above all if a few pixels dominate it.
_PROBE_SAFETY_FACTOR = 0.4
# A small grid gets several probes per potential, to reach this many pixels.
_TARGET_PROBE_PIXELS = 2**14
_MAX_PROBE_COUNT = 8
# Weights on the last terms of a step compensate for several dropped terms.
_MAX_WEIGHTED_TERMS = 6
_MAX_DROPPED_TERMS = 6
# The first terms keep a weight of 1, which makes the flow far more accurate on smooth maps than on noise.
_MIN_UNWEIGHTED_TERMS = 3


def plan_schedule(
    derivatives: PotentialDerivatives, tolerance: float, inverted: bool, measure: bool
) -> Schedule:
    """Plan the schedule of a ``LenseFlow`` or its inverse; see ``LenseFlow.plan_schedule``."""
    error_model = TruncationErrorModel(derivatives)
    require_finite(error_model.min_eigenvalue + error_model.max_deflection)
    if error_model.min_eigenvalue <= -1:
        raise LensError(
            f"the Hessian of phi must have eigenvalues above -1; got {error_model.min_eigenvalue:.3g}. At -1 "
            "the Jacobian is singular (a caustic). "
            "Check that phi is the potential in rad^2, and not kappa or a deflection"
        )
    if not (inverted or measure):
        step = error_model.predict_single_step(tolerance)
        if step is not None:
            return Schedule((step,))
    return measure_schedule(TaylorIntegrator, derivatives, tolerance, inverted, error_model.compute_max_step)


def measure_schedule(
    integrator_class: type[FlowIntegrator],
    derivatives: PotentialDerivatives,
    tolerance: float,
    inverted: bool,
    compute_max_step: Callable[[float], float],
) -> Schedule:
    """Build a schedule by measuring the error of each step, and halving a step that fails.

    ``compute_max_step(t)`` is the largest step size to try from the time ``t``.
    """
    probe = _ErrorProbe(integrator_class, derivatives)
    t, end_time = (1.0, 0.0) if inverted else (0.0, 1.0)
    steps: list[Step] = []
    step_limit = 1.0
    for _ in range(_MAX_STEP_ATTEMPTS):
        # Dividing the remaining interval evenly avoids a very short last step.
        remaining_step_count = math.ceil(abs(end_time - t) / min(compute_max_step(t), step_limit) - 1e-9)
        h = (end_time - t) / remaining_step_count
        step = probe.find_shortest_series(t, h, _PROBE_SAFETY_FACTOR * tolerance * abs(h))
        if step is None:
            step_limit = abs(h) * 0.5
            continue
        step_limit = abs(h) * 2
        steps.append(step)
        t += h
        if abs(t - end_time) < 1e-9:
            return Schedule(tuple(steps))
    raise LensError(
        f"lensing to tolerance={tolerance:g} would take over {_MAX_STEP_ATTEMPTS} steps: "
        "phi is too large or too close to a caustic"
    )


class _ErrorProbe:
    """Measures the terms of a series on seeded white noise, for each potential of a batch."""

    def __init__(self, integrator_class: type[FlowIntegrator], derivatives: PotentialDerivatives) -> None:
        grid = derivatives.phi.grid
        self._grid = grid
        self._probe_count = min(math.ceil(_TARGET_PROBE_PIXELS / grid.size), _MAX_PROBE_COUNT)
        derivative_maps = derivatives.flatten_batch()
        if self._probe_count > 1:
            derivative_maps = grid.device.xp.repeat(derivative_maps, self._probe_count, axis=0)
        noise_shape = (len(derivative_maps), 2, *grid.shape)
        self._noise = grid.device.standard_normal(np.random.default_rng(0), noise_shape, grid.dtype)
        self._integrator = integrator_class(derivative_maps, grid, plane_count=2)
        self._column_weights = grid.device.xp.full(2 * grid.shape[1], 0.5 / grid.size)

    def _compute_mean_products(self, pairs: list[tuple[Array, Array]]) -> np.ndarray:
        """Average the product of each pair of terms over pixels and probes: shape ``(pairs, batch_size)``."""
        device = self._grid.device
        products = device.xp.stack([device.dot(left, right, self._column_weights) for left, right in pairs])
        return device.to_host(products).reshape(len(pairs), -1, self._probe_count).mean(axis=2)

    def _compute_gram_matrices(self, terms: deque[Array]) -> np.ndarray:
        """Return the mean products of all pairs of ``terms``, of shape ``(batch_size, terms, terms)``."""
        rows, columns = np.triu_indices(len(terms))
        products = self._compute_mean_products(
            [(terms[i], terms[j]) for i, j in zip(rows, columns, strict=True)]
        )
        gram = np.empty((products.shape[1], len(terms), len(terms)))
        gram[:, rows, columns] = products.T
        gram[:, columns, rows] = products.T
        return gram

    def find_shortest_series(self, t: float, h: float, max_error: float) -> Step | None:
        """Return the step with the fewest terms within ``max_error``, or None if ``h`` must be reduced."""
        term_norms = [1.0]
        last_terms = deque[Array](maxlen=_MAX_WEIGHTED_TERMS + _MAX_DROPPED_TERMS)
        for term in self._integrator.iter_terms(self._noise, Step(t, h, _MAX_TERM_COUNT)):
            last_terms.append(term)
            term_norms.append(math.sqrt(self._compute_mean_products([(term, term)]).max()))
            decay_ratio = term_norms[-1] / (term_norms[-2] + 1e-300)
            if len(term_norms) > 2 and term_norms[-1] <= max_error * (1 - decay_ratio):
                break
        else:
            return None
        # Cancellation between large terms loses digits. A tolerance below the machine precision only
        # requires that few are lost.
        epsilon = float(np.finfo(self._grid.dtype).eps)
        if max(term_norms) * epsilon > max(max_error, 8 * epsilon):
            return None
        geometric_remainder = term_norms[-1] * decay_ratio / (1 - decay_ratio)
        full_step = Step(t, h, len(term_norms) - 1)
        return _fit_tail_weights(
            full_step, self._compute_gram_matrices(last_terms), max_error - geometric_remainder
        )


def _fit_tail_weights(full_step: Step, gram: np.ndarray, max_error: float) -> Step:
    """Drop as many terms as possible, fitting the weights of the last remaining ones by least squares.

    Args:
        full_step: The step without weights.
        gram: The mean products of its last terms, for each batch element.
        max_error: The largest RMS difference from the sum of ``full_step``.
    """
    gram_size = gram.shape[-1]
    total_gram = gram.sum(axis=0)
    norms = np.sqrt(np.diag(total_gram)) + 1e-150
    for dropped_count in range(min(_MAX_DROPPED_TERMS, full_step.term_count - 1), 0, -1):
        term_count = full_step.term_count - dropped_count
        first_dropped = gram_size - dropped_count
        weighted_count = int(np.clip(term_count - _MIN_UNWEIGHTED_TERMS, 0, _MAX_WEIGHTED_TERMS))
        weighted = slice(first_dropped - weighted_count, first_dropped)
        # The coefficient of each term in the error, which is 1 minus its weight.
        error_coefficients = 1.0 * (np.arange(gram_size) >= first_dropped)
        scaled_rows = total_gram[weighted] / norms[weighted, None]
        solution, *_ = np.linalg.lstsq(
            scaled_rows[:, weighted] / norms[weighted], scaled_rows @ error_coefficients
        )
        error_coefficients[weighted] = -solution / norms[weighted]
        if (error_coefficients @ gram @ error_coefficients).max() <= max_error**2:
            tail_weights = tuple((1 - error_coefficients[weighted]).tolist())
            return full_step._replace(term_count=term_count, tail_weights=tail_weights)
    return full_step
