"""The LenseFlow operator: lensing as the solution of an ODE, which can be integrated backwards."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import ClassVar

from fieldlens.backends import record_operation
from fieldlens.expressions import Operand, Value
from fieldlens.fields import Field, Space
from fieldlens.lensing.base import LensingOperator
from fieldlens.lensing.lenseflow import step_control
from fieldlens.lensing.lenseflow.integrator import FlowIntegrator, TapeMode
from fieldlens.lensing.lenseflow.schedule import Schedule
from fieldlens.lensing.lenseflow.taylor_series import TaylorIntegrator
from fieldlens.lensing.map_stack import MapStack
from fieldlens.lensing.potential_derivatives import PotentialDerivatives
from fieldlens.operators import rules
from fieldlens.operators.base import OperatorPullback


class LenseFlow(LensingOperator):
    """Lenses a field of any spin: ``(L @ f)(x) = f(x + grad phi(x))``.

    The operator solves df/dt = p_t . grad f from t = 0 to 1, with p_t = (I + t Hessian(phi))^-1 grad phi, as
    a Taylor series in t. ``L.H`` is the exact transpose, ``L.inv`` integrates backwards, and the determinant
    is 1. The results are Stokes maps, with the batch shapes of ``phi`` and ``f`` broadcast.

    Args:
        phi: The lensing potential in rad^2: a spin-0 field, optionally batched, or an expression for one.
        tolerance: The relative error allowed on white noise, from 1e-14 to 0.1. The error on a CMB map is
            far smaller. In float32, rounding limits it to about 1e-6. Defaults to 1e-4, except that for a
            latent CMB field ``sample`` and ``joint_map`` choose an error that the data cannot detect.

    Raises:
        InputError: If ``phi`` is not a spin-0 field, or ``tolerance`` is out of range.
        LensError: When applied, if ``phi`` is not finite or has a caustic: a Hessian eigenvalue of -1 or
            below.
    """

    # A Schedule or an expression for one. If it is set, an invalid potential gives NaN and does not raise.
    fixed_schedule: Operand = None
    integrator_class: ClassVar[type[FlowIntegrator]] = TaylorIntegrator
    derivative_count = 5
    # FrozenFlows plans a schedule for the potential times this factor.
    schedule_margin: ClassVar[float] = 1.1

    @cached_property
    def schedule(self) -> Schedule:
        """The time steps and term counts that meet the tolerance for this potential."""
        return self.fixed_schedule or self.plan_schedule(self.potential_derivatives)

    def plan_schedule(self, derivatives: PotentialDerivatives, measure: bool = False) -> Schedule:
        """Plan a schedule with this operator's tolerance and direction, for any potential.

        Args:
            derivatives: The derivatives of the potential, such as ``self.potential_derivatives``.
            measure: Whether to measure the error on white noise even where it could be predicted. That takes
                longer, and finds a shorter schedule.

        Returns:
            A schedule that meets the tolerance for every batch element.

        Raises:
            LensError: If the potential is not finite, has a caustic, or needs too many steps.
        """
        return step_control.plan_schedule(derivatives, self.tolerance, self.inverted, measure)

    def apply(self, field: Field) -> Field:
        stack = MapStack(self.potential_derivatives, field)
        for integrator, chunk in self._iter_integrators(stack):
            integrator.run_forward(self.schedule, stack.inputs[chunk], stack.outputs[chunk])
        return stack.wrap_outputs()

    def apply_adjoint(self, field: Field) -> Field:
        stack = MapStack(self.potential_derivatives, field)
        for integrator, chunk in self._iter_integrators(stack):
            integrator.run_adjoint(self.schedule, stack.inputs[chunk], stack.outputs[chunk])
        return stack.wrap_outputs()

    def linearize(self, field: Field, requires_gradient: Collection[str]) -> tuple[Field, OperatorPullback]:
        device = field.grid.device
        stack = MapStack(self.potential_derivatives, field)
        tape_mode = _choose_tape_mode(self.schedule.term_count * stack.inputs.nbytes, device.max_tape_bytes)
        tapes = [
            integrator.run_forward(self.schedule, stack.inputs[chunk], stack.outputs[chunk], tape_mode)
            for integrator, chunk in self._iter_integrators(stack)
        ]
        batch_shape = stack.batch_shape

        def pull_back(gradient: Field) -> tuple[Field, dict[str, Value]]:
            gradient_stack = MapStack(self.potential_derivatives, gradient, batch_shape)
            if gradient_stack.batch_shape != batch_shape:
                # The gradient has further batch axes, and each batch element needs its own tape.
                broadcast_field = field * device.xp.ones(gradient_stack.batch_shape)
                _, broadcast_pullback = self.linearize(broadcast_field, requires_gradient)
                return broadcast_pullback(gradient)
            derivatives_gradient = gradient_stack.allocate_derivatives_gradient()
            for (integrator, chunk), tape in zip(self._iter_integrators(gradient_stack), tapes, strict=True):
                integrator.pull_back(
                    tape,
                    gradient_stack.inputs[chunk],
                    gradient_stack.outputs[chunk],
                    derivatives_gradient[chunk],
                )
            return gradient_stack.wrap_outputs(), {
                "potential_derivatives": gradient_stack.unflatten_batch(derivatives_gradient),
                "fixed_schedule": None,
            }

        return stack.wrap_outputs(), pull_back

    def _iter_integrators(self, stack: MapStack) -> Iterator[tuple[FlowIntegrator, slice]]:
        record_operation("flow")
        assert self.grid is not None
        for derivatives, chunk in stack.iter_chunks():
            yield self.integrator_class(derivatives, self.grid, stack.plane_count), chunk


def _choose_tape_mode(term_bytes: int, max_tape_bytes: int) -> TapeMode:
    """Return the fastest mode that fits, given the total size of the terms."""
    if 3 * term_bytes <= max_tape_bytes:
        return "derivatives"
    return "terms" if term_bytes <= max_tape_bytes else "states"


@rules.inverse.register(LenseFlow)
@rules.pseudo_inverse.register(LenseFlow)
def _invert_flow(flow: LenseFlow) -> LenseFlow:
    label = flow.label.with_superscript("-1") if flow.label else None
    return flow.replace(inverted=not flow.inverted, fixed_schedule=None, label=label)


rules.log_determinant.add((LenseFlow, Space), lambda flow, space: 0.0)
rules.rank.add((LenseFlow, Space), lambda flow, space: space.dimension)
