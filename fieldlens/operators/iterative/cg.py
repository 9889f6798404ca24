"""Preconditioned conjugate gradient (CG), vectorized over the elements of a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import ConvergenceError, InputError, NotPositiveError
from fieldlens.fields import Field, dot

type LinearMap = Callable[[Field], Field]

# Rounding separates the recursive residual from the true one, which may exceed the tolerance by this factor.
_RESIDUAL_TOLERANCE_FACTOR = 2.0


@dataclass(frozen=True)
class Solution:
    """The result of a converged solve.

    Attributes:
        field: The solution.
        iterations: The number of iterations of the slowest batch element.
        residual: The largest residual relative to the right-hand side, in the preconditioner's norm.
    """

    field: Field
    iterations: int
    residual: float


def get_default_tolerance(dtype: np.dtype) -> float:
    return 1e-5 if dtype == np.float32 else 1e-10


def _divide_where(numerator: Array, denominator: Array, condition: Array) -> Array:
    """Return the ratio where ``condition`` is true, and 0 elsewhere."""
    return np.where(condition, numerator, 0.0) / np.where(condition, denominator, 1.0)


def run_cg_iterations(
    matrix: Callable[[Any], Any],
    residual: Any,
    precondition: Callable[[Any], Any],
    compute_threshold: Callable[[Array], Array],
    max_iterations: int,
    direction: Field | None = None,
    dot: Callable[[Any, Any], Array] = dot,
) -> tuple[Any, int]:
    """Run flexible CG on ``matrix(x) = residual`` from x = 0, without requiring convergence.

    Args:
        matrix: A positive-definite linear map of fields, or of another vector type with a matching ``dot``.
        residual: The right-hand side.
        precondition: An approximate inverse of ``matrix``. It may itself be an inexact solve.
        compute_threshold: Maps the initial squared residual norm to the squared norm at which a batch
            element stops. Both are in the preconditioner's norm.
        max_iterations: The maximum number of iterations.
        direction: ``precondition(residual)``, if the caller has already computed it.
        dot: The inner product.

    Returns:
        The last iterate and the number of iterations.

    Raises:
        NotPositiveError: If a search direction has non-positive curvature.
    """
    if direction is None:
        direction = precondition(residual)
    residual = residual.to(type(direction))
    solution = 0.0 * direction
    squared_norm = dot(residual, direction)
    threshold = compute_threshold(squared_norm)
    for iteration in range(max_iterations):
        is_active = squared_norm > threshold
        if not is_active.any():
            return solution, iteration
        image = matrix(direction).to(type(direction))
        curvature = dot(direction, image)
        if np.any(is_active & (curvature <= 0)):
            raise NotPositiveError(
                f"conjugate gradient: the operator is not positive definite (iteration {iteration + 1})"
            )
        step_size = _divide_where(squared_norm, curvature, is_active)
        solution = solution + step_size * direction
        residual = residual - step_size * image
        preconditioned = precondition(residual)
        overlap = _divide_where(dot(preconditioned, image), curvature, is_active)
        direction = preconditioned - overlap * direction
        squared_norm = np.where(is_active, dot(residual, preconditioned), squared_norm)
    return solution, max_iterations


@np.errstate(over="ignore", invalid="ignore")  # divergence is reported by the ConvergenceError below
def conjugate_gradient(
    matrix: LinearMap,
    right_hand_side: Field,
    precondition: LinearMap = lambda field: field,
    *,
    tolerance: float | None = None,
    max_iterations: int = 5000,
) -> Solution:
    """Solve ``matrix(x) = right_hand_side``, restarting from the true residual until it meets the tolerance.

    Args:
        matrix: A positive-definite linear map.
        right_hand_side: A field. Each element of a batch converges independently.
        precondition: An approximate inverse of ``matrix``.
        tolerance: The relative residual to reach. Defaults to 1e-5 in float32 and 1e-10 in float64.
        max_iterations: The maximum number of iterations, summed over the restarts.

    Raises:
        InputError: If ``tolerance`` is not positive, or the inputs are not finite.
        ConvergenceError: If ``max_iterations`` is reached, or a restart does not halve the residual.
    """
    dtype = right_hand_side.grid.dtype
    if tolerance is None:
        tolerance = get_default_tolerance(dtype)
    if not tolerance > 0:
        raise InputError(f"tolerance must be positive; got {tolerance}")

    direction = precondition(right_hand_side)
    initial_squared_norm = dot(right_hand_side, direction)
    if not np.all(np.isfinite(initial_squared_norm)):
        raise InputError("conjugate gradient: the right-hand side or preconditioner contains NaN or infinity")
    threshold = tolerance**2 * initial_squared_norm

    solution = None
    residual = right_hand_side
    iteration_count = 0
    previous_relative_residual = np.inf
    while True:
        correction, new_iteration_count = run_cg_iterations(
            matrix, residual, precondition, lambda _: threshold, max_iterations - iteration_count, direction
        )
        solution = correction if solution is None else correction + solution
        iteration_count += new_iteration_count
        residual = right_hand_side - matrix(solution)
        direction = precondition(residual)
        ratios = _divide_where(dot(residual, direction), initial_squared_norm, initial_squared_norm > 0)
        relative_residual = float(np.sqrt(np.max(ratios)))

        has_reached_limit = iteration_count >= max_iterations
        if relative_residual <= (tolerance if has_reached_limit else _RESIDUAL_TOLERANCE_FACTOR * tolerance):
            return Solution(solution, iteration_count, relative_residual)
        if has_reached_limit or not relative_residual < previous_relative_residual / 2:
            raise ConvergenceError(
                f"conjugate gradient reached a relative residual of {relative_residual:.2g} in "
                f"{iteration_count} iterations, above tolerance={tolerance:.2g}. The operator may be "
                f"singular, or too ill-conditioned for {dtype}: try float64, a better preconditioner or a "
                "larger max_iterations"
            )
        previous_relative_residual = relative_residual
