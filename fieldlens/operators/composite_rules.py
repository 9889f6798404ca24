"""Closed forms for scalar multiples, sums and products.

A rule that raises ``MDNotImplementedError`` defers to the iterative default for any operator.
"""

from functools import reduce
from operator import add

import numpy as np
from multipledispatch import MDNotImplementedError

from fieldlens.errors import InputError, SingularError
from fieldlens.expressions import Expression, Operand, apply_rule, power
from fieldlens.expressions.algebra import Log
from fieldlens.fields import Field, Space
from fieldlens.operators import rules
from fieldlens.operators.base import Operator
from fieldlens.operators.composite import Identity, Product, Scaled, Sum, compose_operators
from fieldlens.operators.diagonal import Diagonal
from fieldlens.operators.rank import count_non_null_modes, is_full_rank, is_singular
from fieldlens.operators.spectral import fourier_filter
from fieldlens.operators.te_rotation import TERotation


@rules.sample.register(Operator, Space, np.random.Generator, tuple)
def _sample_with_square_root(
    covariance: Operator, space: Space, rng: np.random.Generator, batch: tuple[int, ...]
) -> Field:
    return covariance.sqrt @ space.white_noise(rng, batch)


rules.square_root.add((Identity,), lambda identity: identity)


# Scalar multiples


def _has_zero_factor(scaled: Scaled) -> bool:
    return not isinstance(scaled.factor, Expression) and bool(np.any(scaled.factor == 0))


def _compute_factor_root(scaled: Scaled) -> Operand:
    if not isinstance(scaled.factor, Expression) and np.any(scaled.factor < 0):
        raise InputError(f"an operator with the negative scale factor {scaled.factor} is not a covariance")
    return power(scaled.factor, 0.5)


@rules.adjoint.register(Scaled)
def _transpose_scaled(scaled: Scaled) -> Operator:
    return scaled.factor * scaled.inner.H


@rules.inverse.register(Scaled)
def _invert_scaled(scaled: Scaled) -> Operator:
    if _has_zero_factor(scaled):
        raise SingularError(f"an operator whose scale factor {scaled.factor} contains 0 has no inverse")
    return power(scaled.factor, -1) * scaled.inner.inv


@rules.pseudo_inverse.register(Scaled)
def _compute_scaled_pseudo_inverse(scaled: Scaled) -> Operator:
    factor = scaled.factor
    if not isinstance(factor, Expression):
        factor = np.where(factor == 0, np.inf, factor)[()]
    return power(factor, -1) * scaled.inner.pinv


@rules.square_root.register(Scaled)
def _compute_scaled_root(scaled: Scaled) -> Operator:
    return _compute_factor_root(scaled) * scaled.inner.sqrt


@rules.precision.register(Scaled)
def _compute_scaled_precision(scaled: Scaled) -> Operator:
    if _has_zero_factor(scaled):
        raise SingularError(f"the covariance is zero: its scale factor {scaled.factor} contains 0")
    return power(_compute_factor_root(scaled), -2) * rules.precision(scaled.inner)


@rules.sample.register(Scaled, Space, np.random.Generator, tuple)
def _sample_scaled(scaled: Scaled, space: Space, rng: np.random.Generator, batch: tuple[int, ...]) -> Field:
    return _compute_factor_root(scaled) * rules.sample(scaled.inner, space, rng, batch)


@rules.log_determinant.register(Scaled, Space)
def _compute_scaled_logdet(scaled: Scaled, space: Space) -> Operand:
    mode_count = count_non_null_modes(scaled.inner, space)
    inner_logdet = scaled.inner.logdet(space)
    if isinstance(scaled.factor, Expression):
        return mode_count * apply_rule(Log(), scaled.factor) + inner_logdet
    factor = space.grid.device.asarray(scaled.factor)[()]
    # A factor of 0 makes every mode null, and the empty product has a log of 0.
    return (mode_count * np.log(abs(factor) + (factor == 0)) + inner_logdet) * np.not_equal(factor, 0)


@rules.fourier_diagonal_approximation.register(Scaled, Space)
def _approximate_scaled(scaled: Scaled, space: Space) -> Operator:
    return abs(scaled.factor) * scaled.inner.fourier_approximation(space)


# Sums


@rules.adjoint.register(Sum)
def _transpose_sum(operator_sum: Sum) -> Operator:
    return Sum(*(term.H for term in operator_sum.terms))


@rules.sample.register(Sum, Space, np.random.Generator, tuple)
def _sample_sum(operator_sum: Sum, space: Space, rng: np.random.Generator, batch: tuple[int, ...]) -> Field:
    if not operator_sum.positive:
        raise MDNotImplementedError
    return reduce(add, (rules.sample(term, space, rng, batch) for term in operator_sum.terms))


@rules.fourier_diagonal_approximation.register(Sum, Space)
def _approximate_sum(operator_sum: Sum, space: Space) -> Operator:
    if not operator_sum.positive:
        raise MDNotImplementedError
    return reduce(add, (term.fourier_approximation(space) for term in operator_sum.terms))


# Products


@rules.adjoint.register(Product)
def _transpose_product(product: Product) -> Operator:
    return Product(*(factor.H for factor in reversed(product.factors)))


@rules.inverse.register(Product)
def _invert_product(product: Product) -> Operator:
    if not product.has_single_space or is_singular(product):
        raise MDNotImplementedError
    return Product(*(factor.inv for factor in reversed(product.factors)))


@rules.pseudo_inverse.register(Product)
def _compute_product_pseudo_inverse(product: Product) -> Operator:
    if not product.has_single_space:
        raise MDNotImplementedError
    if sum(not factor.orthogonal for factor in product.factors) <= 1:
        return Product(*(factor.pinv for factor in reversed(product.factors)))
    if product.grid is None:
        raise MDNotImplementedError
    space = product.resolve_input_space()
    if not all(is_full_rank(factor, space) for factor in product.factors):
        raise MDNotImplementedError
    return product.inv


def _find_sandwich(operator: Operator) -> tuple[Operator, Operator] | None:
    """Return (W, N) if ``operator`` is a product W N W† within one space."""
    return operator.sandwich if isinstance(operator, Product) and operator.has_single_space else None


def _require_sandwich(product: Product) -> tuple[Operator, Operator]:
    sandwich = _find_sandwich(product)
    if sandwich is None:
        raise MDNotImplementedError
    return sandwich


@rules.square_root.register(Product)
def _compute_sandwich_root(product: Product) -> Operator:
    outer, middle = _require_sandwich(product)
    return outer @ middle.sqrt


@rules.sample.register(Product, Space, np.random.Generator, tuple)
def _sample_sandwich(
    product: Product, space: Space, rng: np.random.Generator, batch: tuple[int, ...]
) -> Field:
    if product.sandwich is None:
        raise MDNotImplementedError
    outer, middle = product.sandwich
    return outer @ rules.sample(middle, outer.H.resolve_output_space(space), rng, batch)


@rules.precision.register(Product)
def _compute_sandwich_precision(product: Product) -> Operator:
    outer, middle = _require_sandwich(product)
    if is_singular(outer):
        raise SingularError(
            f"in a covariance W N W†, W must be invertible, but {outer!r} has null modes. "
            "Put a mask in the mean instead, and fill the masked noise"
        )
    return compose_operators(outer.inv.H, rules.precision(middle), outer.inv)


def _sum_factor_logdets(product: Product, space: Space) -> Operand:
    return sum(factor.logdet(space) for factor in product.factors)


@rules.log_determinant.register(Product, Space)
def _compute_product_logdet(product: Product, space: Space) -> Operand:
    if not product.has_single_space:
        raise MDNotImplementedError
    non_orthogonal = [factor for factor in product.factors if not factor.orthogonal]
    if len(non_orthogonal) > 1 and any(is_singular(factor, space) for factor in non_orthogonal):
        return _compute_singular_sandwich_logdet(product, space)
    return _sum_factor_logdets(product, space)


def _compute_singular_sandwich_logdet(product: Product, space: Space) -> Operand:
    """For W N W† with singular N, add ln det (W† W)^-1 on the null modes of N to the factors' sum."""
    outer, middle = _require_sandwich(product)
    if product.expressions or not isinstance(middle, Diagonal) or is_singular(outer, space):
        raise MDNotImplementedError
    null_projector = Diagonal.from_entries(middle.entries.with_array(1.0 * (middle.entries.array == 0)))
    projected_inverse = null_projector @ outer.inv
    null_block = projected_inverse @ projected_inverse.H + (1 - null_projector)
    return _sum_factor_logdets(product, space) + null_block.logdet(space)


# Gaussian densities


def count_varying_modes(covariance: Operator, space: Space) -> Operand:
    """Count the modes on which ``rules.precision`` is nonzero. W N W† has as many as N."""
    if isinstance(covariance, Scaled):
        return count_varying_modes(covariance.inner, space)
    if sandwich := _find_sandwich(covariance):
        _, middle = sandwich
        return count_varying_modes(middle, space)
    return count_non_null_modes(covariance, space)


def compute_log_normalization(covariance: Operator, space: Space) -> Operand:
    """Compute the log-determinant that normalizes a Gaussian density with ``rules.precision``.

    The density of x under W N W† is defined as the density of W^-1 x under N, times the Jacobian.
    """
    if isinstance(covariance, Scaled):
        scale_term = count_varying_modes(covariance, space) * apply_rule(Log(), covariance.factor)
        return scale_term + compute_log_normalization(covariance.inner, space)
    if sandwich := _find_sandwich(covariance):
        outer, middle = sandwich
        return 2 * outer.logdet(space) + middle.logdet(space)
    return covariance.logdet(space)


def split_eigenbasis(covariance: Operator) -> tuple[Operator, Operator]:
    """Return (R, D) if ``covariance`` is R D R† with orthogonal R, otherwise (identity, ``covariance``)."""
    if isinstance(covariance, Scaled):
        rotation, variances = split_eigenbasis(covariance.inner)
        return rotation, covariance.factor * variances
    sandwich = covariance.sandwich if isinstance(covariance, Product) else None
    if sandwich and sandwich[0].orthogonal:
        return sandwich
    return Identity(), covariance


# Fourier-diagonal approximations of products


def approximate_product(gain: Operator, operator: Operator, space: Space) -> Operator:
    """Approximate ``gain @ operator`` by a Fourier diagonal on the input space ``space``.

    ``gain`` is a Fourier diagonal on the output space of ``operator``.
    """
    if operator.result_space is None:
        return gain @ operator.fourier_approximation(space)
    operator.require_concrete()
    return rules.product_diagonal_approximation(gain.fourier_approximation(operator.result_space), operator)


def _approximate_factors(gain: Operator, product: Product, input_space: Space) -> Operator:
    """Apply ``approximate_product`` to each factor in turn, from the left."""
    space = product.resolve_output_space(input_space)
    for factor in product.factors:
        if factor.result_space:
            space = factor.resolve_input_space()
        gain = approximate_product(gain, factor, space)
    return gain


@rules.fourier_diagonal_approximation.register(Product, Space)
def _approximate_composition(product: Product, space: Space) -> Operator:
    return _approximate_factors(Identity(), product, space)


@rules.product_diagonal_approximation.register(Diagonal, Product)
def _approximate_gain_times_product(gain: Diagonal, product: Product) -> Operator:
    return _approximate_factors(gain, product, product.resolve_input_space())


@rules.product_diagonal_approximation.register(Diagonal, Scaled)
def _approximate_gain_times_scaled(gain: Diagonal, scaled: Scaled) -> Operator:
    return abs(scaled.factor) * rules.product_diagonal_approximation(gain, scaled.inner)


@rules.product_diagonal_approximation.register(Diagonal, Sum)
def _approximate_gain_times_sum(gain: Diagonal, operator_sum: Sum) -> Operator:
    """Add the gains of the terms in quadrature."""
    squares = (rules.product_diagonal_approximation(gain, term).power(2) for term in operator_sum.terms)
    return reduce(add, squares).sqrt


def build_unit_approximation(operator: Operator, space: Space) -> Operator:
    """Return a gain of 1 on every mode: the approximation of an operator that nearly preserves norms."""
    return fourier_filter(space.grid, 1.0)


rules.fourier_diagonal_approximation.add((Identity, Space), build_unit_approximation)
rules.fourier_diagonal_approximation.add((TERotation, Space), build_unit_approximation)
