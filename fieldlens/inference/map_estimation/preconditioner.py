"""The approximate inverse Hessian in the mixed fields that preconditions L-BFGS."""

from collections.abc import Callable
from typing import NamedTuple

from fieldlens.backends import Array
from fieldlens.fields import Field
from fieldlens.inference.linear.lensing_graph import remove_lensing
from fieldlens.inference.mixed_space.log_density import TargetDensity
from fieldlens.inference.mixed_space.mass_matrix import MassMatrix
from fieldlens.inference.mixed_space.reparametrization import to_mixed_name
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.operators import Operator, extract_linear_operator


class _BlockSolver(NamedTuple):
    """The map from a whitened field to its mixed field, and the approximate inverse Hessian of the former."""

    from_white: Operator
    apply_inverse: Callable[[Field, float], Field]


class HessianPreconditioner:
    """The inverse mass matrix, with an approximate solve for each field that enters the data linearly.

    No Fourier-diagonal operator approximates the Hessian of the CMB field behind a mask. In the mixed
    variables that Hessian is nearly independent of the lensing, so the solve omits it. Each of its iterations
    then costs a tenth of a gradient, and the solve saves most of the gradient evaluations.

    Attributes:
        mass: The mass matrix of all fields.
    """

    def __init__(self, target: TargetDensity, position: StateVector) -> None:
        self.mass = MassMatrix.from_target(target)
        self._solvers: dict[str, _BlockSolver] = {}
        schedules = target.flows.plan_schedules(position, with_margin=False)
        values = target.collect_values(target.evaluate(position, schedules))
        for name, conditional in target.variables.conditionals.items():
            (mixed,) = remove_lensing([target.variables.from_white[name]])
            self._solvers[to_mixed_name(name)] = _BlockSolver(
                from_white=extract_linear_operator(mixed, mixed.symbols["white"]).given(position),
                apply_inverse=conditional.build_approximate_inverse(values, lensed=False),
            )

    @property
    def linear_names(self) -> list[str]:
        """The names of the mixed fields that enter the data linearly."""
        return list(self._solvers)

    def solve_block(self, name: str, gradient: Field, accuracy_factor: float = 1.0) -> Field:
        """Apply the approximate inverse Hessian of one of ``linear_names`` to its ``gradient``."""
        from_white, apply_inverse = self._solvers[name]
        step = from_white @ apply_inverse(from_white.H @ gradient, accuracy_factor)
        return step.to(step.grid.harmonic_basis)

    def apply(self, gradient: StateVector, scale: Array) -> StateVector:
        """Precondition ``gradient``. ``scale`` multiplies the blocks that use only the mass matrix."""

        def apply_to_block(name: str, block: Field) -> Field:
            if name in self._solvers:
                return self.solve_block(name, block)
            return (self.mass.blocks[name].inv @ block) * scale

        return gradient.map(apply_to_block)
