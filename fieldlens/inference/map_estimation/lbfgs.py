"""Preconditioned L-BFGS, which maximizes a log density independently for each batch element."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import ConvergenceError, LensError
from fieldlens.inference.map_estimation.preconditioner import HessianPreconditioner
from fieldlens.inference.mixed_space.log_density import EvaluatedPoint, TargetDensity
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.lensing import Schedule

if TYPE_CHECKING:
    from tqdm import tqdm

MAX_STEPS = 2000
_HISTORY_LENGTH = 12
_MIN_SCALE = 0.1
_MAX_SCALE = 2.0
_WIENER_ACCURACY_FACTOR = 50

_MAX_BACKTRACKING_STEPS = 30
_ARMIJO_COEFFICIENT = 1e-4
_ROUNDING_ERROR_PER_MODE = 1e-6  # of the log density
# A longer lensing schedule shifts the log density slightly, which matters only below this predicted increase.
_MIN_UNAMBIGUOUS_INCREASE = 30.0
# A directional derivative that grows by this factor follows a step along which there was almost no curvature.
_MAX_DERIVATIVE_GROWTH = 1e3

# The quasi-Newton estimate of the remaining distance misses slowly converging modes, such as those behind a
# mask. They prolong the optimization, so the estimates of its last quarter are added in quadrature.
_MIN_WINDOW_LENGTH = 3
_WINDOW_DIVISOR = 4
# Noisy data move the potential by less than the tolerance. So an optimization from the origin must also
# reduce the distance to this fraction of its first estimate.
_MAX_REMAINING_FRACTION = 0.04


class CurvaturePair(NamedTuple):
    """One step, the decrease of the gradient over it, and their inverse dot product (0 unless positive)."""

    step: StateVector
    gradient_change: StateVector
    weight: Array


@dataclass(frozen=True)
class LbfgsState:
    """An optimization before it evaluates ``position``.

    Attributes:
        position: The latest iterate.
        schedules: The schedule of each lensing flow.
        history: The curvature pairs of the inverse Hessian.
        scale: The scale of the inverse Hessian.
        distance_estimates: The quasi-Newton estimate of the remaining distance at each earlier iterate.
        log_densities: The log density at each earlier iterate.
        is_from_origin: Whether the optimization started with a potential of zero.
        is_converged: Whether ``position`` is the result. The two sequences then include its entries.
    """

    position: StateVector
    schedules: Mapping[str, Schedule]
    history: tuple[CurvaturePair, ...]
    scale: Array
    distance_estimates: tuple[float, ...]
    log_densities: tuple[Array, ...]
    is_from_origin: bool
    is_converged: bool


class LbfgsHessian:
    """The inverse Hessian of minus the log density that a preconditioner and the latest steps imply.

    Attributes:
        history: The latest curvature pairs, oldest first.
        scale: For each batch element, the factor of the preconditioner's mass-matrix blocks.
    """

    def __init__(self, preconditioner: HessianPreconditioner) -> None:
        self._preconditioner = preconditioner
        self.history: deque[CurvaturePair] = deque(maxlen=_HISTORY_LENGTH)
        self.scale = preconditioner.mass.device.xp.ones(())

    def update_history(self, step: StateVector, gradient_change: StateVector) -> None:
        """Add a step over which the gradient decreased by ``gradient_change``, and refit ``scale``."""
        curvature = step.dot(gradient_change)
        is_positive = curvature > 0
        weight = is_positive / np.where(is_positive, curvature, 1.0)
        self.history.append(CurvaturePair(step, gradient_change, weight))
        nonlinear_names = gradient_change.keys() - self._preconditioner.linear_names
        if nonlinear_names:
            change = gradient_change.select_blocks(nonlinear_names)
            squared_norm = change.dot(self._preconditioner.mass.compute_velocity(change))
            scale = change.dot(step) / np.where(squared_norm > 0, squared_norm, 1.0)
            self.scale = np.where(is_positive, np.clip(scale, _MIN_SCALE, _MAX_SCALE), self.scale)

    def apply_inverse(self, gradient: StateVector) -> StateVector:
        """Return the quasi-Newton step for ``gradient``, by the two-loop recursion."""
        coefficients = []
        for step, gradient_change, weight in reversed(self.history):
            coefficients.append(weight * step.dot(gradient))
            gradient = gradient - coefficients[-1] * gradient_change
        direction = self._preconditioner.apply(gradient, self.scale)
        for step, gradient_change, weight in self.history:
            direction = direction + (coefficients.pop() - weight * gradient_change.dot(direction)) * step
        return direction


class LbfgsOptimizer:
    """One maximization of a target density over its mixed fields.

    Args:
        target: The density.
        preconditioner: The initial inverse Hessian.
        active_names: The mixed fields to vary; by default all.
        gradient_offset: A constant to subtract from the gradient in some fields, such as a mean field.

    Attributes:
        hessian: The current approximation of the inverse Hessian.
        schedules: The current schedule of each lensing flow.
        log_densities: The log density at each iterate.
    """

    def __init__(
        self,
        target: TargetDensity,
        preconditioner: HessianPreconditioner,
        active_names: Collection[str] = (),
        gradient_offset: StateVector | None = None,
    ) -> None:
        self.target = target
        self.preconditioner = preconditioner
        self.hessian = LbfgsHessian(preconditioner)
        self.schedules: dict[str, Schedule] = {}
        self.log_densities: list[Array] = []
        self._active_names = list(active_names or target.field_names)
        self._gradient_offset = gradient_offset
        self._is_from_origin = False

    def evaluate(self, position: StateVector) -> EvaluatedPoint:
        """Evaluate the target. Schedules only lengthen, since alternating ones would stall L-BFGS."""
        self.schedules = self.target.flows.extend_schedules(position, self.schedules, 1.0)
        point = self.target.evaluate(position, self.schedules, self._active_names)
        offset = self._gradient_offset
        if offset is None:
            return point
        return replace(
            point, log_density=point.log_density - offset.dot(position), gradient=point.gradient - offset
        )

    def apply_wiener_filters(self, origin: StateVector) -> StateVector:
        """Set each field that enters the data linearly to its Wiener filter, in turn, starting at ``origin``.

        With a potential of zero, the gradient at the result is the unnormalized quadratic estimator. The mass
        matrix contains its N0, so the next step leads to the Wiener-filtered quadratic estimate.
        """
        self._is_from_origin = True
        position = origin
        for name in self.preconditioner.linear_names:
            gradient = self.evaluate(position).gradient[name]
            step = self.preconditioner.solve_block(name, gradient, _WIENER_ACCURACY_FACTOR)
            position = position + StateVector({name: step}, position.batch_shape)
        return position

    def _run_line_search(
        self, start: EvaluatedPoint, direction: StateVector
    ) -> tuple[EvaluatedPoint, EvaluatedPoint]:
        """Backtrack from a full step until every batch element improves.

        Returns:
            The start, evaluated again if a schedule has changed enough to matter, and the accepted point.
        """
        derivative = start.gradient.dot(direction)
        step_length = np.ones_like(start.log_density)
        rounding_error = _ROUNDING_ERROR_PER_MODE * self.target.dimension
        start_schedules = self.schedules
        for _ in range(_MAX_BACKTRACKING_STEPS):
            self.schedules = start_schedules
            try:
                point = self.evaluate(start.position + step_length * direction)
            except LensError:
                step_length = step_length / 2
                continue
            predicted_increase = step_length * derivative
            baseline = start
            if self.schedules != start_schedules and np.any(predicted_increase < _MIN_UNAMBIGUOUS_INCREASE):
                baseline = self.evaluate(start.position)
            increase = point.log_density - baseline.log_density
            meets_armijo = increase >= _ARMIJO_COEFFICIENT * step_length * derivative
            # Near the optimum an increase is lost in rounding, but the derivative still reveals an overshoot.
            has_no_overshoot = (increase >= -rounding_error) & (point.gradient.dot(direction) >= -derivative)
            is_improved = meets_armijo | has_no_overshoot
            if is_improved.all():
                return baseline, point
            if baseline is not start and np.all(predicted_increase < 1):
                # Keep the longer schedules, or the optimization would stall just before it needs them.
                start = baseline
                start_schedules = self.schedules
            step_length = np.where(is_improved, step_length, step_length / 3)
        raise ConvergenceError(
            f"the L-BFGS line search did not increase the log posterior in {_MAX_BACKTRACKING_STEPS} "
            "backtracking steps; check the units of the data and the noise"
        )

    def iterate(self, start: StateVector) -> Iterator[tuple[EvaluatedPoint, float]]:
        """Yield each iterate with its estimated distance to the optimum, in standard deviations per mode."""
        point = self.evaluate(start)
        previous_derivative = np.inf
        while True:
            direction = self.hessian.apply_inverse(point.gradient)
            derivative = point.gradient.dot(direction)
            if np.any(derivative > _MAX_DERIVATIVE_GROWTH * np.maximum(previous_derivative, 1e-6)):
                self.hessian = LbfgsHessian(self.preconditioner)
                direction = self.hessian.apply_inverse(point.gradient)
                derivative = point.gradient.dot(direction)
            self.log_densities.append(point.log_density)
            yield point, math.sqrt(max(float(np.max(derivative)), 0) / self.target.dimension)
            previous_point, point = self._run_line_search(point, direction)
            step = point.position.select_blocks(self._active_names) - previous_point.position
            self.hessian.update_history(step, previous_point.gradient - point.gradient)
            previous_derivative = derivative

    def _compute_threshold(self, tolerance: float, first_distance: float) -> float:
        """Return the distance at which the optimization has converged."""
        is_linear = set(self._active_names) <= set(self.preconditioner.linear_names)
        if is_linear or not self._is_from_origin:
            return tolerance
        min_threshold = _MAX_REMAINING_FRACTION**2 * tolerance
        return float(np.clip(_MAX_REMAINING_FRACTION * first_distance, min_threshold, tolerance))

    def maximize_log_density(
        self,
        start: StateVector,
        tolerance: float,
        *,
        max_steps: int = MAX_STEPS,
        progress_bar: "tqdm | None" = None,
        on_iterate: Callable[[LbfgsState], None] | None = None,
        previous_distances: Iterable[float] = (),
    ) -> EvaluatedPoint:
        """Iterate from ``start`` until the estimated distance to the optimum is within ``tolerance``.

        Args:
            start: The first iterate.
            tolerance: The RMS distance, in posterior standard deviations per mode.
            max_steps: The maximum number of steps, including the steps in ``previous_distances``.
            progress_bar: Advanced after each step.
            on_iterate: Called with the state at each iterate.
            previous_distances: The ``distance_estimates`` of a state that is being resumed.

        Raises:
            ConvergenceError: If a line search fails, or ``tolerance`` is not reached in ``max_steps``.
        """
        distance_estimates = list(previous_distances)
        for point, distance_estimate in self.iterate(start):
            distance_estimates.append(distance_estimate)
            window_length = max(_MIN_WINDOW_LENGTH, len(distance_estimates) // _WINDOW_DIVISOR)
            distance = math.hypot(*distance_estimates[-window_length:])
            threshold = self._compute_threshold(tolerance, distance_estimates[0])
            is_converged = distance <= threshold
            if on_iterate is not None:
                on_iterate(self._get_state(point, distance_estimates, is_converged))
            if is_converged:
                return point
            if len(distance_estimates) > max_steps:
                break
            if progress_bar is not None:
                progress_bar.set_postfix_str(f"distance {distance:.2g} of {threshold:g}", refresh=False)
                progress_bar.update()
        raise ConvergenceError(
            f"L-BFGS did not converge in max_steps={max_steps}: the MAP estimate is {distance:.2g} standard "
            f"deviations per mode away, and the threshold is {threshold:.2g}"
        )

    def _get_state(
        self, point: EvaluatedPoint, distance_estimates: list[float], is_converged: bool
    ) -> LbfgsState:
        # An unconverged optimization evaluates the point again when it resumes, so its entries are omitted.
        entry_count = len(distance_estimates) if is_converged else len(distance_estimates) - 1
        return LbfgsState(
            position=point.position,
            schedules=dict(self.schedules),
            history=tuple(self.hessian.history),
            scale=self.hessian.scale,
            distance_estimates=tuple(distance_estimates[:entry_count]),
            log_densities=tuple(self.log_densities[:entry_count]),
            is_from_origin=self._is_from_origin,
            is_converged=is_converged,
        )

    def restore_state(self, state: LbfgsState) -> None:
        """Prepare to continue from ``state.position``."""
        self.schedules = dict(state.schedules)
        self.log_densities = list(state.log_densities)
        self.hessian.history = deque(state.history, maxlen=_HISTORY_LENGTH)
        self.hessian.scale = state.scale
        self._is_from_origin = state.is_from_origin
