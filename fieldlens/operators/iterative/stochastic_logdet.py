"""Log-determinants by stochastic Lanczos quadrature, for operators without a closed form."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import InputError, NotPositiveError, SingularError
from fieldlens.expressions import Operand, Pullback, Rule, Value, apply_rule
from fieldlens.fields import Basis, Field, Space
from fieldlens.fields.field import get_field_class
from fieldlens.operators import rules
from fieldlens.operators.application import compute_bilinear_gradients
from fieldlens.operators.base import Operator
from fieldlens.operators.fourier_approximation import build_regularized_approximation
from fieldlens.operators.iterative.cg import LinearMap
from fieldlens.operators.iterative.lanczos import get_eigenvalue_resolution, iter_quadratures

DEFAULT_PROBE_COUNT = 64
_MAX_NUMBERS_PER_BATCH = 2**21
_TOLERANCE_PER_MODE = 1e-5


def generate_probes(
    space: Space, count: int, seed: int, random_phases: bool = False, batch_ndim: int = 0
) -> Iterator[Field]:
    """Yield batches of probes for trace estimation, with the probe index as the first batch axis.

    If ``space.dimension <= count``, the probes are a scaled orthonormal basis, which makes a trace exact.

    Args:
        space: The space of the probes.
        count: The total number of probes.
        seed: The random seed.
        random_phases: Whether to use Fourier modes of random phase in place of pixels of random sign. They
            give a lower variance for an operator that is nearly diagonal in E and B modes.
        batch_ndim: The number of axes of length 1 to insert after the first, for a batched operator.
    """
    grid = space.grid
    probe_shape = (1,) * batch_ndim + (space.component_count, *grid.shape)
    map_class = get_field_class(space.spin, Basis.STOKES_MAP)

    def wrap_pixels(pixels: np.ndarray) -> Field:
        return map_class.from_planes(grid.device.asarray(pixels.reshape(-1, *probe_shape), grid.dtype), grid)

    if space.dimension <= count:
        yield wrap_pixels(math.sqrt(space.dimension) * np.eye(space.dimension))
        return
    rng = np.random.default_rng(seed)
    batch_size = max(1, _MAX_NUMBERS_PER_BATCH // space.dimension)
    for start in range(0, count, batch_size):
        shape = (min(batch_size, count - start), *probe_shape)
        if random_phases:
            modes = wrap_pixels(rng.standard_normal(shape, np.float32)).to(Basis.EB_FOURIER)
            yield modes.wrap(modes.array * (math.sqrt(grid.size) / (abs(modes.array) + 1e-30)), grid)
        else:
            yield wrap_pixels(rng.choice([-1.0, 1.0], shape))


def _estimate_mean_log_eigenvalue(matrix: LinearMap, probes: Field, space: Space) -> np.ndarray:
    """Compute z† ln(matrix) z / z† z for each probe z."""
    resolution = get_eigenvalue_resolution(space)
    quadratures = iter_quadratures(matrix, probes)
    previous_estimate = np.array(np.inf)
    while True:
        nodes, weights = next(quadratures)
        zero_threshold = resolution * abs(nodes).max(axis=-1, keepdims=True)
        is_significant = weights > resolution
        if np.any((nodes < -zero_threshold) & is_significant):
            raise NotPositiveError("cannot estimate the log-determinant: the operator is not positive")
        if np.any((abs(nodes) <= zero_threshold) & is_significant):
            raise SingularError(
                "cannot estimate the log-determinant: the operator has null modes and no closed form"
            )
        estimate = (weights * np.log(np.where(nodes > zero_threshold, nodes, 1.0))).sum(axis=-1)
        if np.all(abs(estimate - previous_estimate) < _TOLERANCE_PER_MODE):
            return estimate
        previous_estimate = estimate


def estimate_logdet(
    operator: Operator, space: Space | None = None, probes: int = DEFAULT_PROBE_COUNT, seed: int = 0
) -> tuple[Array, Array]:
    """Estimate the log of the absolute determinant by stochastic Lanczos quadrature.

    The operator is first whitened by its Fourier approximation, whose determinant is exact.

    Args:
        operator: A concrete, non-singular operator.
        space: The input space. Required if ``operator.grid`` is None.
        probes: The number of random probes, at least 2; 64 by default. If the dimension of the space is no
            larger, a complete basis is used and the standard error is 0.
        seed: The seed of the probes.

    Returns:
        The estimate and its standard error, each with one number per batch element.

    Raises:
        InputError: If ``probes`` is below 2, or the operator is symbolic.
        SingularError: If the operator has null modes.
        ConvergenceError: If the quadrature does not converge, or an operator that is flagged as positive has
            a negative eigenvalue.
    """
    if probes < 2:
        raise InputError(f"probes must be at least 2 to estimate a standard error; got {probes}")
    space = operator.resolve_input_space(space)
    approximation = build_regularized_approximation(operator, space)
    whitening = approximation.sqrt.inv
    whitened = whitening @ operator @ whitening

    def sample_logdets(matrix: LinearMap) -> np.ndarray:
        batches = generate_probes(space, probes, seed, batch_ndim=len(operator.batch_shape))
        mean_logs = [_estimate_mean_log_eigenvalue(matrix, batch, space) for batch in batches]
        return space.dimension * np.concatenate(mean_logs)

    if operator.positive:
        samples = sample_logdets(whitened.__matmul__)
    else:
        samples = sample_logdets(lambda vector: whitened.H @ (whitened @ vector)) / 2
    standard_error = samples.std(axis=0, ddof=1) / math.sqrt(probes)
    if space.dimension <= probes:
        standard_error = np.zeros_like(standard_error)
    device = space.grid.device
    estimate = approximation.logdet(space) + device.asarray(samples.mean(axis=0))[()]
    return estimate, device.asarray(standard_error)[()]


class StochasticLogDeterminant(Rule):
    """The log-determinant of a symbolic operator. Fixed probes make it a smooth function of the symbols."""

    def __init__(self, operator: Operator, input_space: Space) -> None:
        self.operator = operator
        self.input_space = input_space

    def rebuild(self, *arguments: Operand) -> Operand:
        return self.operator.bind(iter(arguments)).logdet(self.input_space)

    def evaluate(self, *values: Value) -> Operand:
        estimate, _ = estimate_logdet(self.operator.bind(iter(values)), self.input_space)
        return estimate

    def linearize(self, requires_gradient: Sequence[bool], *values: Value) -> tuple[Value, Pullback]:
        space = self.input_space
        operator = self.operator.bind(iter(values))
        approximate_root = build_regularized_approximation(operator, space).sqrt

        def pull_back(gradient: Array) -> list[Value]:
            # d ln det A = tr(A^-1 dA), with the same probes and the same whitening as the estimate.
            weight = gradient / min(DEFAULT_PROBE_COUNT, space.dimension)
            gradients_by_probe = []
            for probes in generate_probes(
                space, DEFAULT_PROBE_COUNT, 0, batch_ndim=len(operator.batch_shape)
            ):
                left_vectors = operator.inv.H @ (approximate_root @ probes)
                right_vectors = approximate_root.inv @ probes
                for left, right in zip(left_vectors, right_vectors, strict=True):
                    gradients_by_probe.append(
                        compute_bilinear_gradients(self.operator, values, weight * left, right)
                    )
            terms_by_value = zip(*gradients_by_probe, strict=True)
            return [None if terms[0] is None else reduce(add, terms) for terms in terms_by_value]

        return self.evaluate(*values), pull_back


@rules.log_determinant.register(Operator, Space)
def _estimate_default_logdet(operator: Operator, space: Space) -> Operand:
    return apply_rule(StochasticLogDeterminant(operator, space), *operator.expressions)
