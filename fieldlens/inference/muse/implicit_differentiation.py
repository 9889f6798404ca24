"""The response of a simulation's score to its true parameters, from which MUSE estimates H.

The chain rule has two factors. ``differentiate_score_in_data`` gives the gradient of a weighted sum of scores
in the data, and ``SimulationJacobian`` propagates that to the parameters that generated the data.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import ConvergenceError
from fieldlens.expressions import Expression, Program, Symbol, dot, substitute
from fieldlens.fields import Field
from fieldlens.inference.map_estimation.lbfgs import MAX_STEPS, LbfgsOptimizer
from fieldlens.inference.mixed_space.hessian import FiniteDifferenceHessian
from fieldlens.inference.mixed_space.log_density import TargetDensity
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.model import Posterior
from fieldlens.operators.iterative.cg import run_cg_iterations

# Finite-difference steps in standard deviations, of the parameters and of all fields together. They are small
# but well above rounding.
_PARAMETER_STEP = 0.1
_MAX_FIELD_STEP = 2.0


class SimulationJacobian:
    """The derivative of simulated data with respect to the parameters.

    A residual r of covariance C changes by dC C^-1 r / 2. That changes its distribution as drawing it from
    the same white noise would, and needs no derivative of a square root.
    """

    def __init__(self, posterior: Posterior) -> None:
        self._posterior = posterior
        field_names = {*posterior.latents, *posterior.observed}
        self._terms = {name: term for name, term in posterior.terms.items() if name in field_names}
        simulated: dict[str, Any] = {}
        for name, term in self._terms.items():
            conditioned_term = term.given(simulated)
            residual: Expression = Symbol(f"residual {name}", term.space)
            if term.cov.expressions:
                residual = 0.5 * (residual + conditioned_term.cov @ Symbol(f"weighted {name}", term.space))
            simulated[name] = residual if conditioned_term.mean is None else conditioned_term.mean + residual
        projection = sum(
            dot(Symbol(f"cotangent {name}", self._terms[name].space), simulated[name])
            for name in posterior.observed
        )
        constants = {name: value for name, value in posterior.known_values.items() if name not in simulated}
        self._projection = Program(*substitute([projection], constants))
        self._residuals = Program(*(term.residual for term in self._terms.values()))

    def backpropagate(
        self, simulation: Mapping[str, Any], cotangents: Mapping[str, Field]
    ) -> dict[str, np.ndarray]:
        """Return the gradient of the sum of ``dot(cotangent, data)`` in every parameter, free or fixed."""
        values = dict(simulation)
        for name, cotangent in cotangents.items():
            values[f"cotangent {name}"] = cotangent
        residuals = self._residuals.evaluate(values)
        for (name, term), residual in zip(self._terms.items(), residuals, strict=True):
            values[f"residual {name}"] = residual
            if term.cov.expressions:
                values[f"weighted {name}"] = term.precision.given(simulation) @ residual
        parameters = self._posterior.parameters
        device = self._posterior.device
        _, backpropagate = self._projection.linearize(values, parameters)
        gradients = backpropagate(device.xp.ones(())[()])
        return {
            name: device.to_host(gradients[name]) if name in gradients else np.zeros(parameter.shape)
            for name, parameter in parameters.items()
        }


def _solve_newton_step(
    optimizer: LbfgsOptimizer,
    position: StateVector,
    gradient: StateVector,
    entry_count: int,
    tolerance: float,
) -> StateVector:
    """Apply the fields' inverse Hessian to ``gradient``, by CG with the L-BFGS Hessian as preconditioner."""
    target = optimizer.target
    mass_blocks = optimizer.preconditioner.mass.blocks

    def compute_gradient(at_position: StateVector) -> StateVector:
        return target.evaluate(at_position, optimizer.schedules, target.field_names).gradient

    central_gradient = compute_gradient(position)
    hessian = FiniteDifferenceHessian(compute_gradient, position, central_gradient)
    step_length = min(_MAX_FIELD_STEP, target.dimension**0.5 / 300)
    if all(np.finfo(array.dtype).dtype == np.float64 for array in central_gradient.arrays):
        step_length /= 100

    def apply_hessian(direction: StateVector) -> StateVector:
        momentum = direction.map(lambda name, block: mass_blocks[name] @ block)
        scale = float(direction.dot(momentum)) ** 0.5 / step_length
        return scale * hessian.apply((1 / scale) * direction)

    def compute_threshold(initial_squared_residual: Array) -> Array:
        # A calibration has a gradient far above the scatter of its score, and its response is a small
        # difference of large terms. It needs an absolute threshold.
        if initial_squared_residual < 10 * entry_count:
            return tolerance**2 * initial_squared_residual
        return tolerance**2 * (entry_count / 4)

    step, iteration_count = run_cg_iterations(
        apply_hessian,
        gradient,
        optimizer.hessian.apply_inverse,
        compute_threshold,
        MAX_STEPS,
        dot=StateVector.dot,
    )
    if iteration_count == MAX_STEPS or not np.isfinite(float(step.dot(step))):
        raise ConvergenceError(
            "the response of a simulation's MAP estimate to the parameters did not converge in "
            f"{iteration_count} conjugate-gradient iterations"
        )
    return step


def differentiate_score_in_data(
    target: TargetDensity,
    optimizer: LbfgsOptimizer,
    position: StateVector,
    probe: StateVector,
    tolerance: float,
) -> StateVector:
    """Return the gradient in the data of ``dot(probe, score)``, with the MAP estimate following the data.

    Second derivatives are symmetric, so this equals the derivative along ``probe`` of the log density's
    gradient in the data. One solve finds how the fields' MAP estimate follows the parameters.

    Args:
        target: The density, whose positions include the data.
        optimizer: The optimizer that found ``position``.
        position: The joint MAP estimate of the fields, with the parameters and the data.
        probe: A direction in the unbounded coordinates of the parameters.
        tolerance: The relative residual of the solve.

    Raises:
        NotPositiveError: If the log density is not concave at ``position``.
        ConvergenceError: If the solve does not converge.
    """

    def differentiate_gradient(direction: StateVector, names: list[str]) -> StateVector:
        forward, backward = (
            target.evaluate(position + step * direction, optimizer.schedules, names).gradient
            for step in (_PARAMETER_STEP, -_PARAMETER_STEP)
        )
        return 0.5 / _PARAMETER_STEP * (forward - backward)

    tangent = probe
    if target.field_names:
        entry_count = sum(array.size for array in probe.arrays)
        gradient_change = differentiate_gradient(probe, target.field_names)
        field_change = _solve_newton_step(optimizer, position, gradient_change, entry_count, tolerance)
        tangent = probe.with_blocks(field_change)
    return differentiate_gradient(tangent, target.posterior.observed)
