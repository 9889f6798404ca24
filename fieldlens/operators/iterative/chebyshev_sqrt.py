"""The square root of a positive operator, by a Chebyshev series."""

import math

import numpy as np

from fieldlens.errors import InputError, NotPositiveError
from fieldlens.expressions import Latex
from fieldlens.fields import Field, Space, dot
from fieldlens.operators import rules
from fieldlens.operators.application import WrapperOperator
from fieldlens.operators.base import Operator
from fieldlens.operators.fourier_approximation import build_regularized_approximation
from fieldlens.operators.iterative.cg import LinearMap, get_default_tolerance
from fieldlens.operators.iterative.lanczos import estimate_extreme_eigenvalues

# At this degree a null mode receives 2.5e-5 of the largest variance.
_MAX_DEGREE = 100
_MAX_VARIANCE_ERROR = 2e-4
# The estimated range of eigenvalues is widened at each end by this fraction of the largest.
_EIGENVALUE_MARGIN = 0.05


def apply_chebyshev_sqrt(matrix: LinearMap, field: Field, min_eigenvalue: float = 0.0) -> Field:
    """Apply the symmetric square root of a matrix whose eigenvalues are in ``[min_eigenvalue, 1]``.

    The result equals the solution of the ODE in Eq. 23 of Millea et al. 2021. The series avoids the hundreds
    of linear solves that integrating the ODE takes.

    Raises:
        NotPositiveError: If the series diverges because an eigenvalue is outside that range.
    """
    convergence_rate = 2 * math.atanh(math.sqrt(min_eigenvalue))
    log_accuracy = -math.log(get_default_tolerance(field.grid.dtype))
    degree = math.ceil(log_accuracy / max(convergence_rate, log_accuracy / _MAX_DEGREE))
    coefficients = np.polynomial.Chebyshev.interpolate(np.sqrt, degree, (min_eigenvalue, 1)).coef

    def apply_rescaled_matrix(vector: Field) -> Field:
        """Apply the matrix with its eigenvalues mapped to [-1, 1]."""
        return (2 * matrix(vector).to(type(vector)) - (1 + min_eigenvalue) * vector) / (1 - min_eigenvalue)

    field = field.to_fourier()
    result = coefficients[0] * field
    term = field
    previous_term = None
    for coefficient in coefficients[1:]:
        next_term = apply_rescaled_matrix(term)
        if previous_term is not None:
            next_term = 2 * next_term - previous_term
        previous_term, term = term, next_term
        result = result + coefficient * term

    variance_error = abs(dot(result, result) - dot(field, matrix(field)))
    if not np.all(variance_error <= _MAX_VARIANCE_ERROR * dot(field, field)):
        raise NotPositiveError("the Chebyshev square root diverged: the operator is not positive")
    return result


class SquareRoot(WrapperOperator):
    """The root S = P^1/2 (P^-1/2 N P^-1/2)^1/2 of ``inner`` = N, where P is the Fourier approximation of N.

    Whitening by P scales every mode to order one, so S S† equals N to about 1e-4 on low-variance modes too.
    """

    def __init__(self, inner: Operator) -> None:
        if not inner.self_adjoint:
            raise InputError(f"{inner!r} is not known to be self-adjoint, so it is not a covariance")
        super().__init__(inner)

    def _build_approximate_root(self, field: Field) -> Operator:
        return build_regularized_approximation(self.inner, Space.from_field(field)).sqrt

    def _apply_whitened_root(self, field: Field, approximate_root: Operator) -> Field:
        def apply_whitened(vector: Field) -> Field:
            return approximate_root.inv @ (self.inner @ (approximate_root.inv @ vector))

        smallest, largest = estimate_extreme_eigenvalues(
            apply_whitened, Space.from_field(field), _EIGENVALUE_MARGIN / 20, len(self.batch_shape)
        )
        upper_bound = (1 + _EIGENVALUE_MARGIN) * np.where(largest > 0, largest, 1.0)
        min_eigenvalue = max(0.0, float(np.min(smallest / upper_bound)) - _EIGENVALUE_MARGIN)
        scale = field.grid.device.asarray(upper_bound)[()]
        result = apply_chebyshev_sqrt(lambda vector: apply_whitened(vector) / scale, field, min_eigenvalue)
        return np.sqrt(scale) * result

    def apply(self, field: Field) -> Field:
        approximate_root = self._build_approximate_root(field)
        return approximate_root @ self._apply_whitened_root(field, approximate_root)

    def apply_adjoint(self, field: Field) -> Field:
        approximate_root = self._build_approximate_root(field)
        return self._apply_whitened_root(approximate_root @ field, approximate_root)

    def format_default_latex(self) -> Latex:
        return self.inner.to_latex().with_superscript("1/2")


rules.square_root.add((Operator,), SquareRoot)
