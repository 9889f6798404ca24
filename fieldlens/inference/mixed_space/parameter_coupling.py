"""Shifts the CMB field with the instrument's parameters, so that the model keeps fitting the data.

At a fixed field, the conditional distribution of a calibration is several times narrower than its marginal
distribution. Shifting the field with it removes that correlation. The shift is linear in the parameter's
value, and not in its unbounded coordinate, so that a chain can approach the bounds of a prior. This change of
variables preserves volume, so the sampler remains exact.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import NotPositiveError
from fieldlens.fields import Field, dot
from fieldlens.inference.mixed_space.hessian import FiniteDifferenceHessian
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.model.priors import Prior
from fieldlens.operators import Operator
from fieldlens.operators.iterative.cg import run_cg_iterations

_SOLVER_TOLERANCE = 0.01
_MAX_SOLVER_ITERATIONS = 40
_PARAMETER_STEP = 0.01
# In standard deviations per mode. The log density is quadratic in the field, so any step is exact.
_FIELD_STEP = 0.3


class CouplingDirection(NamedTuple):
    """The shift ``direction`` of a field per unit change in the value of one entry of a parameter."""

    parameter_name: str
    entry: tuple[int, ...]
    field_name: str
    direction: Field
    prior: Prior

    def evaluate_parameter(self, position: StateVector) -> tuple[Array, Array]:
        """Return the entry's value, and the derivative of that value in its unbounded coordinate."""
        return self.prior.from_unbounded(position[self.parameter_name][..., *self.entry])


@dataclass(frozen=True)
class ParameterCoupling:
    """The change of variables that shifts fields along ``directions``. By default it is the identity."""

    directions: tuple[CouplingDirection, ...] = ()

    def _select_directions(self, vector: StateVector) -> list[CouplingDirection]:
        return [coupling for coupling in self.directions if coupling.parameter_name in vector]

    def displace(self, position: StateVector, displacement: StateVector) -> StateVector:
        """Return ``position + displacement``, with the fields shifted as the parameters' changes imply."""
        displaced = position + displacement
        blocks = dict(displaced)
        for coupling in self._select_directions(displacement):
            new_value, _ = coupling.evaluate_parameter(displaced)
            old_value, _ = coupling.evaluate_parameter(position)
            shift = coupling.direction * (new_value - old_value)
            blocks[coupling.field_name] = blocks[coupling.field_name] + shift
        return StateVector(blocks, position.batch_shape)

    def transform_gradient(self, gradient: StateVector, position: StateVector) -> StateVector:
        """Convert a gradient at fixed fields to the gradient in the displacement of ``displace``."""
        blocks = dict(gradient)
        for coupling in self._select_directions(gradient):
            block = blocks[coupling.parameter_name]
            _, derivative = coupling.evaluate_parameter(position)
            correction = coupling.direction.grid.device.xp.zeros(block.shape)
            directional_derivative = dot(coupling.direction, gradient[coupling.field_name])
            correction[..., *coupling.entry] = derivative * directional_derivative
            blocks[coupling.parameter_name] = block + correction
        return StateVector(blocks, gradient.batch_shape)

    def transform_hessian(self, hessian: FiniteDifferenceHessian) -> FiniteDifferenceHessian:
        """Convert a Hessian at fixed fields to the Hessian in the displacement of ``displace``."""

        def compute_gradient(position: StateVector) -> StateVector:
            return self.transform_gradient(hessian.compute_gradient(position), position)

        gradient = self.transform_gradient(hessian.gradient, hessian.position)
        return FiniteDifferenceHessian(compute_gradient, hessian.position, gradient, self.displace)


def fit_parameter_coupling(
    hessian: FiniteDifferenceHessian, priors: Mapping[str, Prior], field_name: str, field_mass: Operator
) -> ParameterCoupling:
    """Solve for the derivative of a field's conditional mean in each entry of each parameter.

    Args:
        hessian: The Hessian at a position where the field equals its conditional mean.
        priors: The priors of the parameters, by mixed name.
        field_name: The mixed name of the field.
        field_mass: The field's block of the mass matrix, which preconditions the solves.
    """
    position = hessian.position

    def apply_hessian(name: str, step: Field | Array) -> Field:
        return hessian.apply(StateVector({name: step}, position.batch_shape))[field_name]

    def apply_field_hessian(direction: Field) -> Field:
        scale = np.sqrt(dot(direction, field_mass @ direction) / direction.grid.size) / _FIELD_STEP
        return apply_hessian(field_name, direction / np.where(scale > 0, scale, 1.0)) * scale

    directions = []
    for name, prior in priors.items():
        for entry in np.ndindex(position[name].shape[len(position.batch_shape) :]):
            coordinate = position[name][..., *entry]
            # The step points to the prior's centre. It is longer near a bound, where the value saturates.
            step = np.zeros_like(position[name])
            step[..., *entry] = np.where(coordinate > 0, -1, 1) * _PARAMETER_STEP * (1 + coordinate**2)
            old_value, _ = prior.from_unbounded(coordinate)
            new_value, _ = prior.from_unbounded(coordinate + step[..., *entry])
            right_side = apply_hessian(name, step) / (old_value - new_value)
            try:
                direction, _ = run_cg_iterations(
                    apply_field_hessian,
                    right_side,
                    field_mass.inv.__matmul__,
                    lambda initial_norm_squared: _SOLVER_TOLERANCE**2 * initial_norm_squared,
                    _MAX_SOLVER_ITERATIONS,
                )
            except NotPositiveError:  # caused by rounding errors when right_side is nearly zero
                continue
            directions.append(CouplingDirection(name, entry, field_name, direction, prior))
    return ParameterCoupling(tuple(directions))
