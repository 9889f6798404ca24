"""The per-pixel kernels of the Taylor series of LenseFlow.

With a = grad phi, H the Hessian of phi and b = adj(H) a, the flow is

    (1 + t trH + t^2 detH) df/dt = (a + t b) . grad f

so the terms of f = sum of c_k t^k obey

    (k + 1) c_(k+1) = (a . grad - k trH) c_k + (b . grad - (k - 1) detH) c_(k-1)

A state or term has the shape (rows, planes, nx). Its planes share a potential, so the coefficients of a row
are loaded once for all of them. ``derivatives``, of shape (rows, 5, nx), contains the derivatives of phi.
``coefficients``, of shape (rows, 6, nx), contains a, b, trH and detH for one step, in pixel units.
As in reverse-mode differentiation, ``x_bar`` is the gradient with respect to ``x``.
"""

import numpy as np

from fieldlens.backends import Array, Span, iter_columns, iter_rows, kernel

X, Y, XX, XY, YY = range(5)
AX, AY, BX, BY, TRACE, DET = range(6)
# Python literals would promote a float32 kernel to float64.
_ZERO, _ONE, _TWO, _NAN = map(np.float32, (0, 1, 2, np.nan))


@kernel
def compute_step_coefficients(
    span: Span,
    coefficients: Array,
    derivatives: Array,
    t: float,
    h: float,
    inverse_dx: float,
    inverse_dy: float,
) -> None:
    """Write the coefficients of the step from ``t`` to ``t + h``, with that interval rescaled to [0, 1].

    They are NaN where the Hessian has an eigenvalue of -1 or below, which flags that batch element only.
    """
    for row in iter_rows(span):
        for x in iter_columns(derivatives.shape[2]):
            ax, ay = derivatives[row, X, x], derivatives[row, Y, x]
            hxx, hxy, hyy = derivatives[row, XX, x], derivatives[row, XY, x], derivatives[row, YY, x]
            trace, det = hxx + hyy, hxx * hyy - hxy * hxy
            bx, by = hyy * ax - hxy * ay, hxx * ay - hxy * ax
            is_regular = (_ONE + trace + det > _ZERO) & (trace > -_TWO)
            scale = h / (_ONE + t * trace + t * t * det) if is_regular else _NAN
            coefficients[row, AX, x] = scale * (ax + t * bx) * inverse_dx
            coefficients[row, AY, x] = scale * (ay + t * by) * inverse_dy
            coefficients[row, BX, x] = scale * h * bx * inverse_dx
            coefficients[row, BY, x] = scale * h * by * inverse_dy
            coefficients[row, TRACE, x] = scale * (trace + _TWO * t * det)
            coefficients[row, DET, x] = scale * h * det


@kernel
def add_derivatives_gradient(
    span: Span,
    derivatives_bar: Array,
    derivatives: Array,
    coefficients: Array,
    coefficients_bar: Array,
    t: float,
    h: float,
    inverse_dx: float,
    inverse_dy: float,
) -> None:
    """Add the pullback of ``compute_step_coefficients`` to ``derivatives_bar``.

    ``coefficients_bar`` is overwritten. The work is split into four loops, since the compiler does not
    vectorize a single loop that reads and writes so many rows.
    """
    width = derivatives.shape[2]
    for row in iter_rows(span):
        for x in iter_columns(width):
            divisor_bar = _ZERO * t
            for index in range(6):
                divisor_bar -= coefficients_bar[row, index, x] * coefficients[row, index, x]
            trace_bar, det_bar = coefficients_bar[row, TRACE, x], coefficients_bar[row, DET, x]
            coefficients_bar[row, TRACE, x] = h * trace_bar + t * divisor_bar
            coefficients_bar[row, DET, x] = h * (_TWO * t * trace_bar + h * det_bar) + t * t * divisor_bar
        for x in iter_columns(width):
            ax_bar = h * inverse_dx * coefficients_bar[row, AX, x]
            ay_bar = h * inverse_dy * coefficients_bar[row, AY, x]
            coefficients_bar[row, AX, x], coefficients_bar[row, AY, x] = ax_bar, ay_bar
            coefficients_bar[row, BX, x] = t * ax_bar + h * h * inverse_dx * coefficients_bar[row, BX, x]
            coefficients_bar[row, BY, x] = t * ay_bar + h * h * inverse_dy * coefficients_bar[row, BY, x]
        for x in iter_columns(width):
            hxx, hxy, hyy = derivatives[row, XX, x], derivatives[row, XY, x], derivatives[row, YY, x]
            inverse_divisor = _ONE / (_ONE + t * (hxx + hyy) + t * t * (hxx * hyy - hxy * hxy))
            bx_bar, by_bar = coefficients_bar[row, BX, x], coefficients_bar[row, BY, x]
            derivatives_bar[row, X, x] += inverse_divisor * (
                coefficients_bar[row, AX, x] + hyy * bx_bar - hxy * by_bar
            )
            derivatives_bar[row, Y, x] += inverse_divisor * (
                coefficients_bar[row, AY, x] + hxx * by_bar - hxy * bx_bar
            )
        for x in iter_columns(width):
            ax, ay = derivatives[row, X, x], derivatives[row, Y, x]
            hxx, hxy, hyy = derivatives[row, XX, x], derivatives[row, XY, x], derivatives[row, YY, x]
            inverse_divisor = _ONE / (_ONE + t * (hxx + hyy) + t * t * (hxx * hyy - hxy * hxy))
            bx_bar, by_bar = coefficients_bar[row, BX, x], coefficients_bar[row, BY, x]
            trace_bar, det_bar = coefficients_bar[row, TRACE, x], coefficients_bar[row, DET, x]
            derivatives_bar[row, XX, x] += inverse_divisor * (trace_bar + hyy * det_bar + ay * by_bar)
            derivatives_bar[row, YY, x] += inverse_divisor * (trace_bar + hxx * det_bar + ax * bx_bar)
            derivatives_bar[row, XY, x] -= inverse_divisor * (
                _TWO * hxy * det_bar + ay * bx_bar + ax * by_bar
            )


@kernel
def compute_next_term(
    span: Span,
    term: Array,
    term_dx: Array,
    term_dy: Array,
    carry: Array,
    total: Array,
    coefficients: Array,
    k: float,
    scale: float,
    weight: float,
) -> None:
    """Replace c_k by c_(k+1) in ``term``, and add ``weight`` times the result to ``total``.

    ``carry`` contains the contribution of c_(k-1) on entry, and the contribution of c_k on exit.
    """
    for row in iter_rows(span):
        for plane in range(term.shape[1]):
            for x in iter_columns(coefficients.shape[2]):
                ax = coefficients[row, AX, x]
                ay = coefficients[row, AY, x]
                bx = coefficients[row, BX, x]
                by = coefficients[row, BY, x]
                trace, det = k * coefficients[row, TRACE, x], k * coefficients[row, DET, x]
                value = term[row, plane, x]
                value_dx = term_dx[row, plane, x]
                value_dy = term_dy[row, plane, x]
                next_value = scale * (ax * value_dx + ay * value_dy - trace * value + carry[row, plane, x])
                carry[row, plane, x] = bx * value_dx + by * value_dy - det * value
                term[row, plane, x] = next_value
                total[row, plane, x] += weight * next_value


@kernel
def compute_previous_adjoint(
    span: Span,
    adjoint_2: Array,
    adjoint_1: Array,
    flux_x: Array,
    flux_y: Array,
    total_bar: Array,
    coefficients: Array,
    k: float,
    scale: float,
    weight: float,
) -> None:
    """Apply the transpose of ``compute_next_term`` to the adjoint variables m_k = c_k_bar / k.

    On entry ``adjoint_1`` is m_(k+1), ``adjoint_2`` is m_(k+2), and the fluxes contain the x and y terms of
    the divergence of a m_(k+1) + b m_(k+2). On exit ``adjoint_2`` is m_k, and the fluxes are the components
    of a m_k + b m_(k+1).
    """
    for row in iter_rows(span):
        for plane in range(adjoint_2.shape[1]):
            for x in iter_columns(coefficients.shape[2]):
                ax = coefficients[row, AX, x]
                ay = coefficients[row, AY, x]
                bx = coefficients[row, BX, x]
                by = coefficients[row, BY, x]
                trace, det = k * coefficients[row, TRACE, x], k * coefficients[row, DET, x]
                m_1 = adjoint_1[row, plane, x]
                divergence = flux_x[row, plane, x] + flux_y[row, plane, x]
                source = weight * total_bar[row, plane, x] - divergence
                m_0 = scale * (source - trace * m_1 - det * adjoint_2[row, plane, x])
                adjoint_2[row, plane, x] = m_0
                flux_x[row, plane, x] = ax * m_0 + bx * m_1
                flux_y[row, plane, x] = ay * m_0 + by * m_1


@kernel
def add_coefficients_gradient(
    span: Span,
    coefficients_bar: Array,
    term: Array,
    term_dx: Array,
    term_dy: Array,
    adjoint_1: Array,
    adjoint_2: Array,
    k: float,
) -> None:
    """Add the contribution of c_k to ``coefficients_bar``. The adjoints are m_(k+1) and m_(k+2)."""
    for row in iter_rows(span):
        for plane in range(term.shape[1]):
            for x in iter_columns(coefficients_bar.shape[2]):
                m_1, m_2 = adjoint_1[row, plane, x], adjoint_2[row, plane, x]
                value = k * term[row, plane, x]
                value_dx = term_dx[row, plane, x]
                value_dy = term_dy[row, plane, x]
                coefficients_bar[row, AX, x] += m_1 * value_dx
                coefficients_bar[row, AY, x] += m_1 * value_dy
                coefficients_bar[row, BX, x] += m_2 * value_dx
                coefficients_bar[row, BY, x] += m_2 * value_dy
                coefficients_bar[row, TRACE, x] -= m_1 * value
                coefficients_bar[row, DET, x] -= m_2 * value
