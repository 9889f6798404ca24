"""Matrix pencils: covariances that are linear in one scalar, with a precomputed log-determinant."""

from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import ConvergenceError, InputError
from fieldlens.expressions import Expression, Latex, Operand, Pullback, Rule, Value, apply_rule, format_latex
from fieldlens.fields import Field, Space, dot
from fieldlens.operators import rules
from fieldlens.operators.base import Operator, OperatorPullback
from fieldlens.operators.composite import as_operator
from fieldlens.operators.composite_rules import build_unit_approximation
from fieldlens.operators.iterative.cg import LinearMap, get_default_tolerance, run_cg_iterations
from fieldlens.operators.iterative.lanczos import estimate_extreme_eigenvalues, iter_quadratures
from fieldlens.operators.iterative.stochastic_logdet import generate_probes

# The trace is the derivative of the log-determinant, so its error biases a posterior and needs more probes.
_TRACE_PROBE_COUNT = 768
_QUADRATURE_PROBE_COUNT = 32
_MAX_EXACT_DIMENSION = 512
_MAX_CG_ITERATIONS = 500


class Pencil:
    """The family of covariances ``base + amount * change``, with a log-determinant for any ``amount``.

    With S the square root of ``base`` and K = S^-1 change S^-†, the determinant is det(base) times
    det(1 + amount K). The eigenvalues of K are estimated once, by Lanczos quadrature on random-phase probes.
    Unlike a power series in ``amount`` (Eq. 44 of Millea et al. 2021), the result is valid wherever the
    covariance is positive.

    Args:
        base: A positive-definite operator, or a number.
        change: A self-adjoint operator, whose eigenvalues may have either sign.
        space: The space of the fields. Required if ``change.grid`` is None.

    Attributes:
        bounds: The open interval ``(low, high)`` of amounts for which the covariance is positive definite.
            Either end may be infinite.
        whitened_change: The operator K.

    Raises:
        InputError: If ``change`` is not known to be self-adjoint.
        ConvergenceError: If the extreme eigenvalues of K do not converge.
    """

    def __init__(self, base: Operator | float, change: Operator, space: Space | None = None) -> None:
        if not change.self_adjoint:
            raise InputError(f"change must be known to be self-adjoint, as A @ C @ A.H is; got {change!r}")
        space = change.resolve_input_space(space)
        self._base_root = as_operator(base).sqrt
        self.whitened_change = self._base_root.inv @ change @ self._base_root.inv.H
        self.bounds = _compute_positive_bounds(self.whitened_change.__matmul__, space)
        self._logdet_rule = _build_logdet_rule(self.whitened_change.__matmul__, space)

    def at(self, amount: Operand) -> Operator:
        """Return the covariance ``base + amount * change``.

        Args:
            amount: A number, one number per batch element, or an expression such as a ``Parameter``.

        Returns:
            An operator whose ``logdet`` uses the precomputed eigenvalues.

        Raises:
            InputError: If a concrete ``amount`` is not strictly within ``bounds``.
        """
        low, high = self.bounds
        if not isinstance(amount, Expression) and not np.all((low < amount) & (amount < high)):
            raise InputError(
                f"amount must be in ({low:.3g}, {high:.3g}) for the covariance to be positive; got {amount}"
            )
        return self._base_root @ _WhitenedCovariance(amount, self) @ self._base_root.H


class _QuadratureLogDeterminant(Rule):
    """ln det(1 + amount K), from a quadrature rule for K and a correction to the trace that it implies."""

    def __init__(self, nodes: Array, weights: Array, trace_correction: float) -> None:
        self.nodes = nodes
        self.weights = weights
        self.trace_correction = trace_correction

    def evaluate(self, amount: Operand) -> Array:
        logdet, _ = self.linearize([True], amount)
        return logdet

    def linearize(self, requires_gradient: Sequence[bool], amount: Operand) -> tuple[Array, Pullback]:
        scaled_nodes = self.nodes * (amount if np.isscalar(amount) else amount[..., None])
        logdet = (self.weights * np.log1p(scaled_nodes)).sum(axis=-1) + self.trace_correction * amount
        derivative = (self.weights * self.nodes / (1 + scaled_nodes)).sum(axis=-1) + self.trace_correction
        return logdet, lambda gradient: (gradient * derivative,)


def _compute_positive_bounds(matrix: LinearMap, space: Space) -> tuple[float, float]:
    """Return the interval of amounts for which 1 + amount * matrix is positive definite."""
    smallest, largest = map(float, estimate_extreme_eigenvalues(matrix, space, 1e-4))
    zero_threshold = 1e-5 * max(largest, -smallest)
    low = -1 / largest if largest > zero_threshold else -np.inf
    high = -1 / smallest if -smallest > zero_threshold else np.inf
    return low, high


def _build_logdet_rule(matrix: LinearMap, space: Space) -> _QuadratureLogDeterminant:
    is_exact = space.dimension <= _MAX_EXACT_DIMENSION
    probe_count = space.dimension if is_exact else _QUADRATURE_PROBE_COUNT
    quadratures = [
        next(islice(iter_quadratures(matrix, probes), 1, None))  # the second rule, of 20 nodes
        for probes in generate_probes(space, probe_count, seed=0, random_phases=True)
    ]
    nodes = np.concatenate([quadrature.nodes for quadrature in quadratures]).ravel()
    weights = np.concatenate([quadrature.weights for quadrature in quadratures]).ravel()
    weights *= space.dimension / probe_count

    trace_correction = 0.0
    if not is_exact:
        probe_batches = generate_probes(space, _TRACE_PROBE_COUNT, seed=1, random_phases=True)
        trace = sum(float(dot(probes, matrix(probes)).sum()) for probes in probe_batches) / _TRACE_PROBE_COUNT
        trace_correction = float(trace - weights @ nodes)
    device = space.grid.device
    return _QuadratureLogDeterminant(device.asarray(nodes), device.asarray(weights), trace_correction)


class _WhitenedCovariance(Operator):
    """1 + amount K, or its inverse if ``inverted``."""

    self_adjoint = True
    positive = True

    def __init__(self, amount: Operand, pencil: Pencil, inverted: bool = False) -> None:
        self.amount = amount
        self.pencil = pencil
        self.inverted = inverted
        self.grid = pencil.whitened_change.grid
        self.spin = pencil.whitened_change.spin

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return getattr(self.amount, "shape", ())

    def _apply_forward(self, field: Field) -> Field:
        return field + self.amount * (self.pencil.whitened_change @ field)

    def apply(self, field: Field) -> Field:
        if not self.inverted:
            return self._apply_forward(field)
        # Unlike conjugate_gradient, this does not raise for a batch element that contains NaN, as after
        # lensing through a caustic. A sampler can then reject that element alone.
        squared_tolerance = get_default_tolerance(field.grid.dtype) ** 2
        solution, iteration_count = run_cg_iterations(
            self._apply_forward,
            field.to_fourier(),
            lambda residual: residual,
            lambda squared_norm: squared_tolerance * squared_norm,
            _MAX_CG_ITERATIONS,
        )
        if iteration_count == _MAX_CG_ITERATIONS:
            raise ConvergenceError(
                f"the inverse of a Pencil did not converge in {_MAX_CG_ITERATIONS} iterations: "
                f"the covariance is nearly singular at amount={self.amount}"
            )
        return solution

    def linearize(self, field: Field, requires_gradient: Collection[str]) -> tuple[Field, OperatorPullback]:
        result = self @ field

        def pull_back(gradient: Field) -> tuple[Field, dict[str, Value]]:
            field_gradient = self @ gradient
            if self.inverted:
                amount_gradient = dot(-field_gradient, self.pencil.whitened_change @ result)
            else:
                amount_gradient = dot(gradient, self.pencil.whitened_change @ field)
            return field_gradient, {"amount": amount_gradient}

        return result, pull_back

    def format_default_latex(self) -> Latex:
        latex = Latex.from_terms(Latex("1"), Latex.from_factors(format_latex(self.amount), Latex("K")))
        return latex.with_superscript("-1") if self.inverted else latex


@rules.log_determinant.register(_WhitenedCovariance, Space)
def _compute_whitened_logdet(covariance: _WhitenedCovariance, space: Space) -> Operand:
    sign = -1 if covariance.inverted else 1
    return apply_rule(covariance.pencil._logdet_rule, covariance.amount) * sign


@rules.inverse.register(_WhitenedCovariance)
def _invert_whitened_covariance(covariance: _WhitenedCovariance) -> Operator:
    return covariance.replace(inverted=not covariance.inverted)


rules.rank.add((_WhitenedCovariance, Space), lambda covariance, space: space.dimension)
rules.fourier_diagonal_approximation.add((_WhitenedCovariance, Space), build_unit_approximation)
