"""The masked Wiener filter versus conjugate gradient (CG) with the diagonal preconditioner of Eq. 31."""

from collections.abc import Iterator

import numpy as np

import fieldlens as fl
from benchmarks.problems import simulate_posterior
from benchmarks.timing import format_number, format_table, time_call
from fieldlens.inference.linear.wiener import GaussianConditional

SIDE = 256
TOLERANCE = 1e-4
# The diagonally preconditioned solve is stopped at this multiple of the time of ``wiener_filter``.
MAX_TIME_RATIO = 8


def iterate_conjugate_gradient(
    matrix: fl.Operator, right_hand_side: fl.Field, preconditioner: fl.Operator
) -> Iterator[fl.Field]:
    """Yield the iterates of preconditioned CG for ``matrix @ x = right_hand_side``, starting from x = 0."""
    residual = right_hand_side
    direction = preconditioner @ residual
    solution = 0.0 * direction
    squared_norm = fl.dot(residual, direction)
    while True:
        matrix_times_direction = (matrix @ direction).to(type(direction))
        step_size = squared_norm / fl.dot(direction, matrix_times_direction)
        solution = solution + step_size * direction
        residual = residual - step_size * matrix_times_direction
        preconditioned_residual = preconditioner @ residual
        previous_squared_norm = squared_norm
        squared_norm = fl.dot(residual, preconditioned_residual)
        direction = preconditioned_residual + squared_norm / previous_squared_norm * direction
        yield solution


def compute_relative_error(solution: fl.Field, reference: fl.Field) -> float:
    difference = solution - reference
    return np.sqrt(fl.dot(difference, difference) / fl.dot(reference, reference))


def compare_preconditioners(noise_level: float, is_apodized: bool) -> list[object]:
    """Time ``wiener_filter``, then time the diagonal solve to the same error, and return a table row."""
    posterior, simulation = simulate_posterior(fl.Grid(SIDE, 3.0), 10, noise_level, is_apodized)
    phi = simulation["phi"]
    reference = fl.wiener_filter(posterior, phi=phi, tolerance=TOLERANCE / 20)
    solution, default_seconds = time_call(lambda: fl.wiener_filter(posterior, phi=phi, tolerance=TOLERANCE))
    target_error = compute_relative_error(solution, reference)

    # The linear system of the field whitened by its prior covariance.
    values = posterior.defaults | simulation
    conditional = GaussianConditional(posterior, "f")
    prior_sqrt = posterior.terms["f"].cov.sqrt
    inverse_noise = posterior.terms["d"].precision
    response = conditional.responses[0].given(values) @ prior_sqrt
    matrix = 1 + response.H @ inverse_noise @ response
    right_hand_side = (response.H @ (inverse_noise @ simulation["d"])).to(fl.EBFourier)
    preconditioner = (1 + prior_sqrt @ conditional.approximate_data_precision(values) @ prior_sqrt).inv

    iterates = iterate_conjugate_gradient(matrix, right_hand_side, preconditioner)
    diagonal_seconds = 0.0
    diagonal_error = 1.0  # the relative error of x = 0
    while diagonal_error > target_error and diagonal_seconds < MAX_TIME_RATIO * default_seconds:
        whitened_solution, iteration_seconds = time_call(lambda: next(iterates))
        diagonal_seconds += iteration_seconds  # excludes the evaluation of the error
        diagonal_error = compute_relative_error(prior_sqrt @ whitened_solution, reference)

    has_converged = diagonal_error <= target_error
    return [
        noise_level,
        "Apodized" if is_apodized else "Binary",
        f"{target_error:.0e}",
        format_number(default_seconds),
        format_number(diagonal_seconds / default_seconds) if has_converged else f"> {MAX_TIME_RATIO}",
    ]


def benchmark_wiener_filter() -> str:
    with fl.using_threads(1):
        rows = [
            compare_preconditioners(noise_level, is_apodized)
            for noise_level in (5.8, 1.0)
            for is_apodized in (True, False)
        ]
    header = ["Noise, µK arcmin", "Mask", "Relative error", "Seconds", "Speedup over diagonal preconditioner"]
    return format_table(header, rows)
