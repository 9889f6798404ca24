"""Hessian-vector products by finite differences of the gradient."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from fieldlens.inference.mixed_space.state_vector import StateVector

type GradientFunction = Callable[[StateVector], StateVector]


@dataclass(frozen=True)
class FiniteDifferenceHessian:
    """The Hessian H of the negative log density at ``position``.

    Attributes:
        compute_gradient: Returns the gradient of the log density at a position.
        position: The position at which H is evaluated.
        gradient: The value of ``compute_gradient(position)``.
        displace: Returns a position after a displacement. By default it adds them.
    """

    compute_gradient: GradientFunction
    position: StateVector
    gradient: StateVector
    displace: Callable[[StateVector, StateVector], StateVector] = operator.add

    def apply(self, displacement: StateVector) -> StateVector:
        """Return ``H @ displacement`` by a forward difference, with the blocks of ``gradient``.

        ``displacement`` is the finite-difference step, so the caller scales it: small enough for the gradient
        to be linear, and large enough to exceed rounding errors. Blocks that it lacks count as zero.
        """
        return self.gradient - self.compute_gradient(self.displace(self.position, displacement))
