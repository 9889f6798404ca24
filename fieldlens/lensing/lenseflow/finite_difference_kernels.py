"""The per-pixel kernels of the flow df/dt = a . grad f, with finite differences for the gradient.

Its terms obey (k + 1) c_(k+1) = a . grad c_k. ``deflection``, of shape (rows, 2, nx), contains a. Unpadded
maps have the shape (batch_size, planes, ny, nx). Padded maps add periodic padding and are flattened;
``row_starts[row, plane]`` is the index of a row's first pixel in them. The flows process one plane at a time,
so that the rows that the stencil reads stay in the cache. ``x_bar`` is the gradient with respect to ``x``.
"""

import numpy as np

from fieldlens.backends import Array, Span, iter_columns, iter_rows, kernel, register_device_function

STENCIL_RADIUS = 4  # also the padding in rows
COLUMN_PADDING = 16  # wider than the stencil, to keep the rows aligned in memory
# A least-squares fit, within 1% of the spectral derivative up to 0.6 of the Nyquist frequency.
_FIT_WAVENUMBERS = np.linspace(0, 0.62 * np.pi, 100)[1:, None]
_FIT_MATRIX = 2 * np.sin(_FIT_WAVENUMBERS * np.arange(1, STENCIL_RADIUS + 1)) / _FIT_WAVENUMBERS
STENCIL_TAPS = tuple(np.linalg.lstsq(_FIT_MATRIX, np.ones(len(_FIT_MATRIX)))[0].round(4).astype(np.float32))


@register_device_function
def _differentiate_pixel(padded: Array, start: int, x: int, stride: int) -> float:
    """Apply the stencil at the pixel ``start + x``, along the axis of ``stride``."""
    total = np.float32(0)
    for tap in range(STENCIL_RADIUS):
        # Unsigned indices remove numba's check for negative indices from the caller's loop.
        forward = np.uint64(start + (tap + 1) * stride)
        backward = np.uint64(start - (tap + 1) * stride)
        total += STENCIL_TAPS[tap] * (padded[forward + np.uint64(x)] - padded[backward + np.uint64(x)])
    return total  # type: ignore[return-value]


@kernel
def fill_padding(span: Span, padded: Array, source_rows: Array, source_columns: Array) -> None:
    """Fill the periodic padding of each row. The stencil reads no corner, so the corners are skipped."""
    nx = padded.shape[1] - 2 * COLUMN_PADDING
    for row in iter_rows(span):
        target, source = padded[row], padded[source_rows[row]]
        if source_rows[row] == row:
            for x in iter_columns(STENCIL_RADIUS):
                left, right = COLUMN_PADDING - 1 - x, COLUMN_PADDING + nx + x
                target[left], target[right] = target[source_columns[left]], target[source_columns[right]]
        else:
            for x in iter_columns(nx):
                target[COLUMN_PADDING + x] = source[COLUMN_PADDING + x]


@kernel
def compute_next_term(
    span: Span,
    deflection: Array,
    next_term: Array,
    term: Array,
    total: Array,
    row_starts: Array,
    scale_x: float,
    scale_y: float,
    weight: float,
) -> None:
    """Write the padded term after ``term``, and add ``weight`` times it to the unpadded ``total``."""
    ny, nx = total.shape[2], total.shape[3]
    for plane in range(row_starts.shape[1]):
        for row in iter_rows(span):
            start = row_starts[row, plane]
            total_row = total[row // ny, plane, row % ny]
            next_row = next_term[start : start + nx]
            for x in iter_columns(nx):
                x_term = scale_x * deflection[row, 0, x] * _differentiate_pixel(term, start, x, 1)
                next_row[x] = x_term + scale_y * deflection[row, 1, x] * _differentiate_pixel(
                    term, start, x, nx + 2 * COLUMN_PADDING
                )
            for x in iter_columns(nx):
                total_row[x] += weight * next_row[x]


@kernel
def compute_previous_adjoint(
    span: Span,
    deflection: Array,
    term_bar: Array,
    new_fluxes: Array,
    fluxes: Array,
    total_bar: Array,
    row_starts: Array,
    scale_x: float,
    scale_y: float,
    weight: float,
) -> None:
    """Transpose ``compute_next_term``: write ``term_bar`` and its fluxes, from the next term's fluxes."""
    ny, nx = total_bar.shape[2], total_bar.shape[3]
    flux_x, flux_y = fluxes[0], fluxes[1]
    for plane in range(row_starts.shape[1]):
        for row in iter_rows(span):
            start = row_starts[row, plane]
            term_bar_row = term_bar[row // ny, plane, row % ny]
            total_bar_row = total_bar[row // ny, plane, row % ny]
            new_flux_x = new_fluxes[0, start : start + nx]
            new_flux_y = new_fluxes[1, start : start + nx]
            for x in iter_columns(nx):
                term_bar_row[x] = (
                    weight * total_bar_row[x]
                    - _differentiate_pixel(flux_x, start, x, 1)
                    - _differentiate_pixel(flux_y, start, x, nx + 2 * COLUMN_PADDING)
                )
            for x in iter_columns(nx):
                new_flux_x[x] = scale_x * deflection[row, 0, x] * term_bar_row[x]
                new_flux_y[x] = scale_y * deflection[row, 1, x] * term_bar_row[x]


@kernel
def add_deflection_gradient(
    span: Span,
    deflection_bar: Array,
    next_term_bar: Array,
    term: Array,
    row_starts: Array,
    scale_x: float,
    scale_y: float,
) -> None:
    """Add the contribution of the padded ``term`` to ``deflection_bar``."""
    ny, nx = next_term_bar.shape[2], next_term_bar.shape[3]
    # The rows are outermost here, so that a large ``deflection_bar`` is loaded once and not once per plane.
    for row in iter_rows(span):
        for plane in range(row_starts.shape[1]):
            start = row_starts[row, plane]
            bar_row = next_term_bar[row // ny, plane, row % ny]
            for x in iter_columns(nx):
                deflection_bar[row, 0, x] += scale_x * bar_row[x] * _differentiate_pixel(term, start, x, 1)
            for x in iter_columns(nx):
                deflection_bar[row, 1, x] += (
                    scale_y * bar_row[x] * _differentiate_pixel(term, start, x, nx + 2 * COLUMN_PADDING)
                )
