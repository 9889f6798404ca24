"""Consistency checks and dense matrices, for testing operators."""

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import FieldlensError, InputError, SingularError
from fieldlens.fields import Basis, Field, Space, dot
from fieldlens.fields.field import get_field_class
from fieldlens.operators.base import Operator

_MAX_DENSE_DIMENSION = 8192
_KRYLOV_DIMENSION = 30


class OperatorCheckError(FieldlensError, AssertionError):
    """An operator failed a check of ``check_operator``. The message names each failed check."""


def _compute_norm(field: Field) -> Array:
    return np.sqrt(dot(field, field))


def _compute_max_ratio(error: Array, scale: Array) -> float:
    """Return the maximum of ``abs(error) / scale`` over the batch. A scale of 0 counts as 1."""
    return float(np.max(abs(error) / np.where(scale > 0, scale, 1.0)))


def _compute_relative_error(actual: Field, expected: Field) -> float:
    return _compute_max_ratio(_compute_norm(actual - expected), _compute_norm(expected))


def check_operator(
    operator: Operator,
    space: Space | None = None,
    *,
    tolerance: float | None = None,
    invertible: bool | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """Test the consistency of an operator on random fields.

    The checks ``"input unchanged"``, ``"linear"``, ``"basis independent"`` and ``"adjoint"`` always run.
    ``"self-adjoint"``, ``"positive"`` and ``"orthogonal"`` run if the operator sets the corresponding flag,
    and ``"inverse"`` runs according to ``invertible``.

    Args:
        operator: A concrete operator.
        space: The space of the random fields. Required if ``operator.grid`` is None.
        tolerance: The maximum relative error. Defaults to 1e-3 in float32 and 1e-8 in float64. Increase it
            for an operator whose inverse is approximate.
        invertible: True requires an inverse, and False skips that check. By default the check is skipped
            only if the operator is known to have no inverse.
        seed: The seed of the random fields.

    Returns:
        The relative error of each check that ran, by name.

    Raises:
        OperatorCheckError: If an error exceeds ``tolerance``.
        InputError: If the operator is symbolic, or ``space`` is missing or incompatible.
        SingularError: If ``invertible`` is True and the operator has known null modes.
    """
    operator.require_concrete()
    space = operator.resolve_input_space(space)
    tolerance = tolerance or (1e-3 if space.grid.dtype == np.float32 else 1e-8)
    rng = np.random.default_rng(seed)
    x = space.white_noise(rng)
    y = space.white_noise(rng)
    original_x = x * 1.0
    try:
        image_x = operator @ x
        image_y = operator @ y
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        raise OperatorCheckError(f"{operator!r} fails the check: input unchanged ({error})") from error

    probe = operator.result_space.white_noise(rng) if operator.result_space else y
    # The typical inner product of two independent fields is the product of their norms over sqrt(dimension).
    dot_scale = _compute_norm(image_x) * _compute_norm(probe) / np.sqrt(Space.from_field(probe).dimension)
    errors = {
        "input unchanged": _compute_relative_error(x, original_x),
        "linear": _compute_relative_error(operator @ (2.5 * x - 0.7 * y), 2.5 * image_x - 0.7 * image_y),
        "basis independent": max(_compute_relative_error(operator @ x.to(basis), image_x) for basis in Basis),
        "adjoint": _compute_max_ratio(dot(probe, image_x) - dot(operator.H @ probe, x), dot_scale),
    }
    if operator.self_adjoint or operator.positive:
        errors["self-adjoint"] = _compute_max_ratio(dot(y, image_x) - dot(image_y, x), dot_scale)
    if operator.positive:
        errors["positive"] = _estimate_negative_curvature(operator, x)
    if operator.orthogonal:
        errors["orthogonal"] = _compute_relative_error(operator.H @ image_x, x)
    if invertible or (invertible is None and not operator.result_space):
        right_hand_side = y if invertible else image_x  # image_x is in the range even of a singular operator
        try:
            solution = operator.inv @ right_hand_side
            errors["inverse"] = _compute_relative_error(operator @ solution, right_hand_side)
        except SingularError:
            if invertible:
                raise
        except FieldlensError:
            errors["inverse"] = np.inf

    failures = [f"{name} (error {error:.2g})" for name, error in errors.items() if not error <= tolerance]
    if failures:
        raise OperatorCheckError(f"{operator!r} fails at tolerance={tolerance:g}: {'; '.join(failures)}")
    return errors


def _estimate_negative_curvature(operator: Operator, start: Field) -> float:
    """Return the most negative Ritz value in the Krylov space of ``start``, relative to the largest one."""
    basis_vectors: list[Field] = []
    images: list[Field] = []
    vector = start
    for _ in range(_KRYLOV_DIMENSION):
        initial_norm = _compute_norm(vector)
        for basis_vector in basis_vectors * 2:  # a second Gram-Schmidt pass removes the rounding errors
            vector = vector - dot(basis_vector, vector) * basis_vector
        norm = _compute_norm(vector)
        if np.any(norm <= 1e-3 * initial_norm):
            break
        basis_vectors.append(vector / norm)
        vector = operator @ basis_vectors[-1]
        images.append(vector)

    to_host = start.grid.device.to_host
    entries = np.broadcast_arrays(*(to_host(dot(left, right)) for left in basis_vectors for right in images))
    projected_matrix = np.stack(entries, -1).reshape(*entries[0].shape, len(images), len(images))
    ritz_values = np.linalg.eigvalsh(projected_matrix)
    return _compute_max_ratio(np.minimum(ritz_values[..., 0], 0), abs(ritz_values).max(axis=-1))


def to_dense(operator: Operator, space: Space | None = None) -> np.ndarray:
    """Compute the dense matrix of an operator on a small grid.

    Args:
        operator: A concrete operator without a batch.
        space: The input space, of dimension at most 8192. Required if ``operator.grid`` is None.

    Returns:
        A host array of shape ``(output dimension, input dimension)`` that acts on Stokes maps flattened in
        C order.

    Raises:
        InputError: If the operator is symbolic or batched, or ``space`` is missing or too large.
    """
    operator.require_concrete()
    space = operator.resolve_input_space(space)
    dimension = space.dimension
    if dimension > _MAX_DENSE_DIMENSION:
        raise InputError(f"to_dense requires a dimension of at most {_MAX_DENSE_DIMENSION}; got {dimension}")
    if operator.batch_shape:
        raise InputError(f"to_dense requires an unbatched operator; got batch shape {operator.batch_shape}")
    map_class = get_field_class(space.spin, Basis.STOKES_MAP)
    unit_vectors = map_class(np.eye(dimension).reshape(dimension, *space.map_shape), space.grid)
    columns = (operator @ unit_vectors).to(Basis.STOKES_MAP).array
    return space.grid.device.to_host(columns).reshape(dimension, -1).T
