"""Inverses and pseudo-inverses by conjugate gradient, for operators without a closed form."""

from collections.abc import Sequence
from functools import cached_property

from fieldlens.errors import NotPositiveError, SingularError
from fieldlens.expressions import Latex, Pullback, Value
from fieldlens.fields import Field, Space
from fieldlens.operators import rules
from fieldlens.operators.application import WrapperOperator, compute_bilinear_gradients
from fieldlens.operators.base import Operator
from fieldlens.operators.diagonal import Diagonal
from fieldlens.operators.fourier_approximation import build_regularized_approximation
from fieldlens.operators.iterative.cg import LinearMap, conjugate_gradient
from fieldlens.operators.rank import is_full_rank, is_singular


class Inverse(WrapperOperator):
    """The inverse of an operator, applied by preconditioned conjugate gradient.

    ``A.inv`` returns one with the default settings if ``A`` has no closed-form inverse. An operator that is
    not positive definite is solved through its normal equations.

    Args:
        inner: The operator to invert. Its input and output spaces must be equal.
        preconditioner: A positive operator that approximates the inverse. Defaults to the inverse of
            ``inner.fourier_approximation()``.
        tolerance: The relative residual to reach. Defaults to 1e-5 in float32 and 1e-10 in float64.
        max_iterations: The maximum number of iterations per solve.

    Raises:
        InputError: If ``inner`` has a ``result_space``.
        SingularError: When applied, if ``inner`` has known null modes.
        ConvergenceError: When applied, if the solve does not reach ``tolerance``.
    """

    def __init__(
        self,
        inner: Operator,
        *,
        preconditioner: Operator | None = None,
        tolerance: float | None = None,
        max_iterations: int = 5000,
    ) -> None:
        super().__init__(inner)
        self.preconditioner = preconditioner
        self.tolerance = tolerance
        self.max_iterations = max_iterations
        self.self_adjoint = inner.self_adjoint
        self.positive = inner.positive

    @cached_property
    def _preconditioner_cache(self) -> dict[Space, Operator]:
        return {}

    def _get_preconditioner(self, space: Space) -> Operator:
        if space not in self._preconditioner_cache:
            if is_singular(self.inner, space):
                raise SingularError(
                    f"{self.inner!r} has null modes, so it has no inverse; use .pinv to keep them at zero"
                )
            self._preconditioner_cache[space] = (
                self.preconditioner or build_regularized_approximation(self.inner, space).pinv
            )
        return self._preconditioner_cache[space]

    def _solve_system(self, matrix: LinearMap, right_hand_side: Field, precondition: LinearMap) -> Field:
        solution = conjugate_gradient(
            matrix,
            right_hand_side,
            precondition,
            tolerance=self.tolerance,
            max_iterations=self.max_iterations,
        )
        return solution.field

    def apply(self, field: Field) -> Field:
        inner = self.inner
        preconditioner = self._get_preconditioner(Space.from_field(field))
        if inner.self_adjoint:
            try:
                return self._solve_system(inner.__matmul__, field, preconditioner.__matmul__)
            except NotPositiveError:
                if self.positive:
                    raise
        # Solve A A† y = b and return x = A† y. The residual is then b - A x, so a singular A cannot appear
        # to converge.
        return inner.H @ self._solve_system(
            lambda vector: inner @ (inner.H @ vector),
            field,
            lambda residual: preconditioner @ (preconditioner @ residual),
        )

    def linearize_inner(self, field: Field, values: Sequence[Value]) -> tuple[Field, Pullback]:
        inverse = self.bind(iter(values))
        solution = inverse @ field
        inner_values = values[: len(self.inner.expressions)]
        # The solution does not depend on the preconditioner, whose expressions come last.
        preconditioner_gradients = [None for _ in values[len(inner_values) :]]

        def pull_back(gradient: Field) -> tuple[Value, ...]:
            field_gradient = inverse.H @ gradient
            inner_gradients = compute_bilinear_gradients(self.inner, inner_values, -field_gradient, solution)
            return field_gradient, *inner_gradients, *preconditioner_gradients

        return solution, pull_back

    def format_default_latex(self) -> Latex:
        return self.inner.to_latex().with_superscript("-1")


class PseudoInverse(Inverse):
    """The minimum-norm least-squares solution. It uses no preconditioner, which would change the norm."""

    def apply(self, field: Field) -> Field:
        inner = self.inner
        return self._solve_system(
            lambda vector: inner.H @ (inner @ vector), inner.H @ field, lambda residual: residual
        )

    def linearize_inner(self, field: Field, values: Sequence[Value]) -> tuple[Field, Pullback]:
        return WrapperOperator.linearize_inner(self, field, values)

    def format_default_latex(self) -> Latex:
        return self.inner.to_latex().with_superscript("+")


rules.inverse.add((Operator,), Inverse)
rules.inverse.add((Inverse,), lambda inverse: inverse.inner)
rules.inverse.add((PseudoInverse,), Inverse)
rules.pseudo_inverse.add((Inverse,), lambda inverse: inverse.inner)
rules.adjoint.add((Inverse,), lambda inverse: inverse.replace(inner=inverse.inner.H, label=None))
rules.log_determinant.add((Inverse, Space), lambda inverse, space: -inverse.inner.logdet(space))


@rules.pseudo_inverse.register(Operator)
def _build_default_pseudo_inverse(operator: Operator) -> Operator:
    has_known_space = operator.grid is not None
    if (
        has_known_space
        and not operator.expressions
        and is_full_rank(operator, operator.resolve_input_space())
    ):
        return operator.inv
    return PseudoInverse(operator)


@rules.precision.register(Operator)
def _build_default_precision(covariance: Operator) -> Operator:
    # With positive=True, undetected null or negative modes make the solve raise, and never give a density.
    inverse = covariance.inv
    return inverse.replace(positive=True) if isinstance(inverse, Inverse) else inverse


@rules.fourier_diagonal_approximation.register(Inverse, Space)
def _approximate_inverse(inverse: Inverse, space: Space) -> Diagonal:
    return build_regularized_approximation(inverse.inner, space).power(-1)
