"""Sums the Taylor series of LenseFlow for a stack of maps, and applies its transpose."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fieldlens.backends import Array, Scratch, record_operation
from fieldlens.fields import Grid
from fieldlens.lensing.lenseflow import taylor_kernels as kernels
from fieldlens.lensing.lenseflow.integrator import TapeMode, exhaust_iterator
from fieldlens.lensing.lenseflow.schedule import Schedule, Step


@dataclass
class StepRecord:
    """What the gradient needs from the forward pass of one step.

    Attributes:
        step: The step.
        coefficients: The result of ``compute_step_coefficients``.
        initial_state: The state before the step, if ``terms`` must be recomputed; otherwise None.
        terms: Each term, optionally followed by its derivatives along x and y; or None.
        scratch: The owner of these arrays, which return to the memory pool when it is deleted.
    """

    step: Step
    coefficients: Array
    initial_state: Array | None
    terms: Array | None
    scratch: Scratch


class TaylorIntegrator:
    """The ``FlowIntegrator`` of ``LenseFlow``, with spectral derivatives. It needs five derivatives of phi.

    See ``taylor_kernels`` for the recurrence and the array layouts.
    """

    def __init__(self, derivatives: Array, grid: Grid, plane_count: int) -> None:
        batch_size, ny, _, nx = derivatives.shape
        self._grid = grid
        self._device = grid.device
        self._to_scalar = grid.dtype.type  # a Python float would promote a float32 kernel to float64
        self._derivatives = derivatives.reshape(-1, 5, nx)
        self._unflattened_shape = (batch_size, ny, plane_count, nx)
        self._state_shape = (batch_size * ny, plane_count, nx)
        self._coefficients_shape = (batch_size * ny, 6, nx)

    def run_forward(
        self, schedule: Schedule, maps: Array, out: Array, tape_mode: TapeMode = "none"
    ) -> list[StepRecord]:
        scratch = self._create_scratch()
        state = self._pack_state(maps, scratch)
        tape = []
        for step in schedule.steps:
            step_scratch = self._create_scratch()
            coefficients = self._compute_coefficients(step, step_scratch)
            if tape_mode == "none":
                exhaust_iterator(self._advance_state(state, step, coefficients, None))
            else:
                tape.append(self._record_step(state, step, coefficients, step_scratch, tape_mode))
        self._unpack_state(state, out)
        return tape

    def run_adjoint(self, schedule: Schedule, maps: Array, out: Array) -> None:
        scratch = self._create_scratch()
        state = self._pack_state(maps, scratch)
        for step in reversed(schedule.steps):
            step_scratch = self._create_scratch()
            coefficients = self._compute_coefficients(step, step_scratch)
            exhaust_iterator(self._advance_adjoint(state, step, coefficients))
        self._unpack_state(state, out)

    def pull_back(self, tape: list[StepRecord], maps: Array, out: Array, derivatives_gradient: Array) -> None:
        launch_kernel = self._device.launch_kernel
        scratch = self._create_scratch()
        state = self._pack_state(maps, scratch)
        coefficients_gradient = scratch.empty(*self._coefficients_shape)
        buffer_dx, buffer_dy = scratch.empty(2, *self._state_shape)
        derivatives_gradient = derivatives_gradient.reshape(self._derivatives.shape)
        while tape:
            record = tape.pop()
            step = record.step
            coefficients = record.coefficients
            if record.terms is None:
                record = self._record_step(record.initial_state, step, coefficients, record.scratch, "terms")
            assert record.terms is not None
            coefficients_gradient.fill(0)
            for k, adjoint_1, adjoint_2 in self._advance_adjoint(state, step, coefficients):
                term, *stored_derivatives = record.terms[k]
                if stored_derivatives:
                    term_dx, term_dy = stored_derivatives
                else:
                    term_dx, term_dy = buffer_dx, buffer_dy
                    self._plan_derivative()(term, term_dx, term, term_dy)
                launch_kernel(
                    kernels.add_coefficients_gradient,
                    coefficients_gradient,
                    term,
                    term_dx,
                    term_dy,
                    adjoint_1,
                    adjoint_2,
                    self._to_scalar(k),
                )
            launch_kernel(
                kernels.add_derivatives_gradient,
                derivatives_gradient,
                self._derivatives,
                coefficients,
                coefficients_gradient,
                *self._get_step_scalars(step),
            )
        self._unpack_state(state, out)

    def iter_terms(self, maps: Array, step: Step) -> Iterator[Array]:
        scratch = self._create_scratch()
        state = self._pack_state(maps, scratch)
        coefficients = self._compute_coefficients(step, scratch)
        for term in self._advance_state(state, step, coefficients, None):
            yield term.reshape(len(maps), 1, self._grid.shape[0], -1).copy()

    def _get_step_scalars(self, step: Step) -> tuple[np.floating, ...]:
        """Return the kernel arguments ``t``, ``h``, ``inverse_dx`` and ``inverse_dy``."""
        return tuple(map(self._to_scalar, (step.t, step.h, 1 / self._grid.dx, 1 / self._grid.dy)))

    def _compute_coefficients(self, step: Step, scratch: Scratch) -> Array:
        coefficients = scratch.empty(*self._coefficients_shape)
        self._device.launch_kernel(
            kernels.compute_step_coefficients, coefficients, self._derivatives, *self._get_step_scalars(step)
        )
        return coefficients

    def _plan_derivative(self) -> Callable[..., None]:
        return self._device.plan_derivative(self._unflattened_shape, self._grid.dtype)

    def _record_step(
        self, state: Array, step: Step, coefficients: Array, scratch: Scratch, tape_mode: TapeMode
    ) -> StepRecord:
        """Advance ``state`` in place, and store what ``tape_mode`` requires in arrays from ``scratch``."""
        initial_state = None
        terms = None
        if tape_mode == "states":
            initial_state = self._copy_state(state, scratch)
        else:
            terms = scratch.empty(step.term_count, 3 if tape_mode == "derivatives" else 1, *self._state_shape)
        exhaust_iterator(self._advance_state(state, step, coefficients, terms))
        return StepRecord(step, coefficients, initial_state, terms, scratch)

    def _advance_state(
        self, state: Array, step: Step, coefficients: Array, stored_terms: Array | None
    ) -> Iterator[Array]:
        """Advance ``state`` by one step in place, fill ``stored_terms`` if given, and yield each new term."""
        scratch = self._create_scratch()
        differentiate = self._plan_derivative()
        to_scalar = self._to_scalar
        term = self._copy_state(state, scratch)
        carry = scratch.zeros(*self._state_shape)
        term_dx = scratch.empty(*self._state_shape)
        term_dy = scratch.empty(*self._state_shape)
        for k, weight in enumerate(step.weights[1:]):
            record_operation("term")
            if stored_terms is not None:
                stored_terms[k, 0] = term
                if stored_terms.shape[1] > 1:
                    term_dx, term_dy = stored_terms[k, 1:]
            differentiate(term, term_dx, term, term_dy)
            scalars = to_scalar(k), to_scalar(1 / (k + 1)), to_scalar(weight)
            self._device.launch_kernel(
                kernels.compute_next_term, term, term_dx, term_dy, carry, state, coefficients, *scalars
            )
            yield term

    def _advance_adjoint(
        self, state: Array, step: Step, coefficients: Array
    ) -> Iterator[tuple[int, Array, Array]]:
        """Apply the transpose of one step to ``state`` in place, and yield each k, m_(k+1) and m_(k+2)."""
        record_operation("term", step.term_count)
        scratch = self._create_scratch()
        differentiate = self._plan_derivative()
        to_scalar = self._to_scalar
        weights = step.weights
        adjoint_1, adjoint_2, flux_x, flux_y = (scratch.zeros(*self._state_shape) for _ in range(4))
        for k in range(step.term_count, -1, -1):
            if k < step.term_count:
                yield k, adjoint_1, adjoint_2
                differentiate(flux_x, flux_x, flux_y, flux_y)
            scalars = to_scalar(k), to_scalar(1 / max(k, 1)), to_scalar(weights[k])
            self._device.launch_kernel(
                kernels.compute_previous_adjoint,
                adjoint_2,
                adjoint_1,
                flux_x,
                flux_y,
                state,
                coefficients,
                *scalars,
            )
            adjoint_1, adjoint_2 = adjoint_2, adjoint_1
        state[...] = adjoint_1

    def _create_scratch(self) -> Scratch:
        return self._device.create_scratch(self._grid.dtype)

    def _copy_state(self, state: Array, scratch: Scratch) -> Array:
        copy = scratch.empty(*self._state_shape)
        copy[...] = state
        return copy

    def _pack_state(self, maps: Array, scratch: Scratch) -> Array:
        state = scratch.empty(*self._state_shape)
        state.reshape(self._unflattened_shape)[...] = maps.swapaxes(1, 2)
        return state

    def _unpack_state(self, state: Array, out: Array) -> None:
        out[...] = state.reshape(self._unflattened_shape).swapaxes(1, 2)
