"""The linear operators from one field to several observations, with their common factor applied once."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from fieldlens.expressions import Symbol
from fieldlens.fields import Field, Space
from fieldlens.operators import Diagonal, Identity, Operator, extract_linear_operator
from fieldlens.operators.composite import Product, Scaled, Sum, compose_operators
from fieldlens.operators.composite_rules import approximate_product


def _get_rightmost_operands(operator: Operator) -> tuple[Operator, ...]:
    """Return the operands of a composite operator that are applied to the field first."""
    if isinstance(operator, Product):
        return operator.factors[-1:]
    if isinstance(operator, Scaled):
        return (operator.inner,)
    return operator.terms if isinstance(operator, Sum) else ()


def _remove_right_factor(operators: Iterable[Operator], factor: Operator) -> list[Operator] | None:
    """Return the A of each operator ``A @ factor``, or None if any operator has another form."""
    remainders: list[Operator] = []
    for operator in operators:
        if operator.is_same(factor):
            remainders.append(Identity())
            continue
        operands = _remove_right_factor(_get_rightmost_operands(operator), factor)
        if not operands:
            return None
        if isinstance(operator, Product):
            remainders.append(compose_operators(*operator.factors[:-1], *operands))
        elif isinstance(operator, Scaled):
            remainders.append(operator.factor * operands[0])
        else:
            remainders.append(sum(operands[1:], operands[0]))
    return remainders


@dataclass(frozen=True)
class ResponseOperators:
    """The operators ``A_i = left_factors[i] @ common_factor``, where ``common_factor`` includes lensing."""

    left_factors: tuple[Operator, ...]
    common_factor: Operator

    @classmethod
    def from_means(cls, means: Iterable[Any], field: Symbol) -> Self:
        """Factor the observations' ``means``. Raises ``NotLinearError`` if one is nonlinear in ``field``."""
        left_factors = [extract_linear_operator(mean, field) for mean in means]
        common_factor: Operator = Identity()
        while left_factors:
            factor = left_factors[0]
            while operands := _get_rightmost_operands(factor):
                factor = operands[0]
            remainders = _remove_right_factor(left_factors, factor)
            if isinstance(factor, Identity) or remainders is None:
                break
            left_factors = remainders
            common_factor = factor @ common_factor
        return cls(tuple(left_factors), common_factor)

    def __iter__(self) -> Iterator[Operator]:
        return (factor @ self.common_factor for factor in self.left_factors)

    def __getitem__(self, index: int) -> Operator:
        return self.left_factors[index] @ self.common_factor

    def given(self, values: Mapping[str, Any]) -> "ResponseOperators":
        """Return the operators with ``values`` substituted for their symbols."""
        left_factors = tuple(factor.given(values) for factor in self.left_factors)
        return ResponseOperators(left_factors, self.common_factor.given(values))

    def with_right_factor(self, factor: Operator) -> "ResponseOperators":
        """Return the operators ``A_i @ factor``."""
        return ResponseOperators(self.left_factors, self.common_factor @ factor)

    def sum_adjoints(self, fields: Iterable[Field]) -> Field | float:
        """Return the sum of ``A_i† fields[i]``, or 0 if there are no observations."""
        terms = [factor.H @ field for factor, field in zip(self.left_factors, fields, strict=True)]
        return self.common_factor.H @ sum(terms) if terms else 0

    def build_data_precision(self, noise_precisions: Iterable[Operator]) -> Operator:
        """Return the sum of ``A_i† N_i^-1 A_i``."""
        terms = [
            factor.H @ precision @ factor
            for factor, precision in zip(self.left_factors, noise_precisions, strict=True)
        ]
        if not terms:
            return 0.0 * Identity()
        return self.common_factor.H @ sum(terms) @ self.common_factor


def approximate_data_precision(
    responses: Iterable[Operator], noise_precisions: Iterable[Operator], space: Space
) -> Diagonal:
    """Approximate the sum of ``A_i† N_i^-1 A_i`` by a harmonic diagonal: the inverse noise of each mode."""
    total = 0.0 * Identity().fourier_approximation(space)
    for response, precision in zip(responses, noise_precisions, strict=True):
        whitening = precision.fourier_approximation(response.resolve_output_space(space)).sqrt
        gain = approximate_product(whitening, response, space)
        total = total + gain @ gain
    return total
