"""A cheap finite-difference approximation of lensing, for changes of variables and preconditioners."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fieldlens.backends import Array, Scratch, record_operation
from fieldlens.expressions import Expression
from fieldlens.fields import Field, Grid
from fieldlens.lensing import rules
from fieldlens.lensing.base import LensingOperator, require_finite
from fieldlens.lensing.lenseflow import finite_difference_kernels as kernels
from fieldlens.lensing.lenseflow.finite_difference_kernels import COLUMN_PADDING, STENCIL_RADIUS
from fieldlens.lensing.lenseflow.integrator import TapeMode, exhaust_iterator
from fieldlens.lensing.lenseflow.operator import LenseFlow
from fieldlens.lensing.lenseflow.schedule import Schedule, Step
from fieldlens.lensing.lenseflow.step_control import measure_schedule
from fieldlens.lensing.potential_derivatives import PotentialDerivatives

_MAX_PIXELS_PER_STEP = 5.0


class _PaddingIndices(NamedTuple):
    """Index tables for periodically padded maps.

    Attributes:
        row_starts: The flat index of the first pixel of each row and plane.
        source_rows: For each padded row, the row that it repeats.
        source_columns: For each padded column, the column that it repeats.
    """

    row_starts: Array
    source_rows: Array
    source_columns: Array


@lru_cache(maxsize=16)
def _build_padding_indices(grid: Grid, batch_size: int, plane_count: int) -> _PaddingIndices:
    ny, nx = grid.shape
    plane_indices = np.arange(batch_size * plane_count).reshape(batch_size, plane_count, 1)
    first_rows = (ny + 2 * STENCIL_RADIUS) * plane_indices + STENCIL_RADIUS
    row_starts = (first_rows + np.arange(ny)) * (nx + 2 * COLUMN_PADDING) + COLUMN_PADDING
    source_rows = first_rows + np.arange(-STENCIL_RADIUS, ny + STENCIL_RADIUS) % ny
    source_columns = COLUMN_PADDING + np.arange(-COLUMN_PADDING, nx + COLUMN_PADDING) % nx
    return _PaddingIndices(
        row_starts=grid.device.asarray(row_starts.swapaxes(1, 2).reshape(-1, plane_count), np.int64),
        source_rows=grid.device.asarray(source_rows.ravel(), np.int64),
        source_columns=grid.device.asarray(source_columns, np.int64),
    )


class _StepRecord(NamedTuple):
    """A step, its padded terms if the gradient needs them, and the scratch that owns their memory."""

    step: Step
    terms: Array | None = None
    scratch: Scratch | None = None


class FiniteDifferenceIntegrator:
    """The ``FlowIntegrator`` of ``FiniteDifferenceFlow``. It needs two derivatives of phi.

    Its terms take little memory, so every tape mode other than ``"none"`` stores all of them.
    """

    def __init__(self, derivatives: Array, grid: Grid, plane_count: int) -> None:
        batch_size, ny, _, nx = derivatives.shape
        self._grid = grid
        self._launch_kernel = grid.device.launch_kernel
        self._deflection = derivatives.reshape(-1, 2, nx)
        self._padded_shape = (batch_size, plane_count, ny + 2 * STENCIL_RADIUS, nx + 2 * COLUMN_PADDING)
        self._indices = _build_padding_indices(grid, batch_size, plane_count)

    def run_forward(
        self, schedule: Schedule, maps: Array, out: Array, tape_mode: TapeMode = "none"
    ) -> list[_StepRecord]:
        out[...] = maps
        tape = []
        for step in schedule.steps:
            scratch = self._create_scratch()
            terms = self._allocate_padded(scratch, 2 if tape_mode == "none" else step.term_count + 1)
            exhaust_iterator(self._advance_state(out, step, terms))
            if tape_mode != "none":
                tape.append(_StepRecord(step, terms, scratch))
        return tape

    def run_adjoint(self, schedule: Schedule, maps: Array, out: Array) -> None:
        self.pull_back([_StepRecord(step) for step in schedule.steps], maps, out, None)

    def pull_back(
        self, tape: list[_StepRecord], maps: Array, out: Array, derivatives_gradient: Array
    ) -> None:
        row_starts = self._indices.row_starts
        scratch = self._create_scratch()
        output_gradient = scratch.empty(*out.shape)
        flux_buffers = self._allocate_padded(scratch, 4).reshape(2, 2, -1)  # two alternating (x, y) pairs
        out[...] = maps
        while tape:
            record = tape.pop()
            step = record.step
            record_operation("term", step.term_count)
            output_gradient[...] = out
            flux_buffers[step.term_count % 2] = 0
            for k, weight in reversed(list(enumerate(step.weights))):
                new_fluxes, fluxes = flux_buffers[1 - k % 2], flux_buffers[k % 2]
                scale_x, scale_y = self._compute_scales(step, max(k, 1))
                self._launch_kernel(
                    kernels.compute_previous_adjoint,
                    self._deflection,
                    out,
                    new_fluxes,
                    fluxes,
                    output_gradient,
                    row_starts,
                    scale_x,
                    scale_y,
                    self._grid.dtype.type(weight),
                )
                if k == 0:
                    break
                for flux in new_fluxes:
                    self._fill_padding(flux)
                if record.terms is not None:
                    self._launch_kernel(
                        kernels.add_deflection_gradient,
                        derivatives_gradient.reshape(self._deflection.shape),
                        out,
                        record.terms[k - 1],
                        row_starts,
                        scale_x,
                        scale_y,
                    )

    def iter_terms(self, maps: Array, step: Step) -> Iterator[Array]:
        scratch = self._create_scratch()
        for term in self._advance_state(maps.copy(), step, self._allocate_padded(scratch, 2)):
            yield self._get_interior(term).copy().reshape(len(maps), 1, self._grid.shape[0], -1)

    def _advance_state(self, state: Array, step: Step, terms: Array) -> Iterator[Array]:
        """Advance ``state`` by one step in place, and yield each new term. ``terms`` is a ring buffer."""
        self._get_interior(terms[0])[...] = state
        for k, weight in enumerate(step.weights[1:]):
            record_operation("term")
            term = terms[k % len(terms)]
            next_term = terms[(k + 1) % len(terms)]
            self._fill_padding(term)
            scale_x, scale_y = self._compute_scales(step, k + 1)
            self._launch_kernel(
                kernels.compute_next_term,
                self._deflection,
                next_term,
                term,
                state,
                self._indices.row_starts,
                scale_x,
                scale_y,
                self._grid.dtype.type(weight),
            )
            yield next_term

    def _compute_scales(self, step: Step, k: int) -> tuple[np.floating, np.floating]:
        """Return h / k per pixel size along x and y, in the grid's precision."""
        grid = self._grid
        return grid.dtype.type(step.h / k / grid.dx), grid.dtype.type(step.h / k / grid.dy)

    def _create_scratch(self) -> Scratch:
        return self._grid.device.create_scratch(self._grid.dtype)

    def _allocate_padded(self, scratch: Scratch, count: int) -> Array:
        return scratch.empty(count, math.prod(self._padded_shape))

    def _get_interior(self, padded: Array) -> Array:
        maps = padded.reshape(self._padded_shape)
        return maps[..., STENCIL_RADIUS:-STENCIL_RADIUS, COLUMN_PADDING:-COLUMN_PADDING]

    def _fill_padding(self, padded: Array) -> None:
        rows = padded.reshape(-1, self._padded_shape[-1])
        self._launch_kernel(
            kernels.fill_padding, rows, self._indices.source_rows, self._indices.source_columns
        )


class FiniteDifferenceFlow(LenseFlow):
    """The flow df/dt = grad phi . grad f, with finite differences for the gradient of f.

    Below the Nyquist frequency it equals lensing to first order in phi, at a fraction of the cost. Its
    generator has a zero diagonal, so its determinant is 1, and it has no caustics.
    """

    integrator_class = FiniteDifferenceIntegrator
    derivative_count = 2
    # Its terms are cheap, and the determinant must stay 1 at every potential that a chain visits.
    schedule_margin = 1.35

    def plan_schedule(self, derivatives: PotentialDerivatives, measure: bool = False) -> Schedule:
        """Measure a schedule. This flow has no error model, so ``measure`` has no effect."""
        max_deflection = float(derivatives.compute_pixel_deflections().max())
        require_finite(max_deflection)
        max_step = _MAX_PIXELS_PER_STEP / (max_deflection + 1e-9)
        return measure_schedule(
            self.integrator_class, derivatives, self.tolerance, self.inverted, lambda t: max_step
        )


@rules.invertible_approximation.register(LensingOperator, (Field, Expression))
def _build_approximating_flow(
    operator: LensingOperator, phi: Field | Expression, *, tolerance: float, first_order: bool
) -> LenseFlow:
    flow_class = FiniteDifferenceFlow if first_order else LenseFlow
    return flow_class(phi, tolerance)
