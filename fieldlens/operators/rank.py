"""The rank of an operator, where it follows from the operator's structure."""

import numpy as np

from fieldlens.expressions import Expression, Operand
from fieldlens.fields import Space
from fieldlens.operators import rules
from fieldlens.operators.base import Operator
from fieldlens.operators.composite import Product, Scaled, Sum


def count_non_null_modes(operator: Operator, space: Space) -> Operand:
    """Return the rank of each batch element, assuming full rank if it is unknown."""
    rank = rules.rank(operator, space)
    return space.dimension if rank is None else rank


def is_singular(operator: Operator, space: Space | None = None) -> bool:
    """Return whether ``operator`` is known to have null modes. A symbolic rank counts as full."""
    if space is None and operator.grid is None:
        return False
    space = space or operator.resolve_input_space()
    if isinstance(operator, Product) and operator.has_single_space:
        return any(is_singular(factor, space) for factor in operator.factors)
    rank = count_non_null_modes(operator, space)
    return not isinstance(rank, Expression) and bool(np.any(rank < space.dimension))


def is_full_rank(operator: Operator, space: Space) -> bool:
    """Return whether ``operator`` is known to have no null modes."""
    return rules.rank(operator, space) is not None and not is_singular(operator, space)


@rules.rank.register(Operator, Space)
def _get_default_rank(operator: Operator, space: Space) -> int | None:
    return space.dimension if operator.orthogonal else None


@rules.rank.register(Scaled, Space)
def _compute_scaled_rank(scaled: Scaled, space: Space) -> Operand:
    rank = rules.rank(scaled.inner, space)
    if rank is None or isinstance(scaled.factor, Expression):
        return rank
    return rank * (space.grid.device.asarray(scaled.factor) != 0)


@rules.rank.register(Sum, Space)
def _compute_sum_rank(operator_sum: Sum, space: Space) -> int | None:
    if operator_sum.expressions or not operator_sum.positive:
        return None
    return space.dimension if any(is_full_rank(term, space) for term in operator_sum.terms) else None


@rules.rank.register(Product, Space)
def _compute_product_rank(product: Product, space: Space) -> Operand:
    """With at most one singular factor, the nullity of the product is the sum of the factors' nullities."""
    if not product.has_single_space:
        return None
    ranks = [rules.rank(factor, space) for factor in product.factors]
    singular_count = sum(is_singular(factor, space) for factor in product.factors)
    if singular_count > 1 or any(rank is None for rank in ranks):
        return None
    return sum(ranks) - (len(ranks) - 1) * space.dimension
