"""Lanczos quadrature and extreme eigenvalues of a self-adjoint operator."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fieldlens.backends import Array, Backend
from fieldlens.errors import ConvergenceError
from fieldlens.fields import Field, Space, dot
from fieldlens.operators.iterative.cg import LinearMap

_MAX_STEPS = 600
_STEPS_PER_QUADRATURE = 10


class Quadrature(NamedTuple):
    """A Gauss quadrature rule for each probe z, as host arrays with ``nodes`` in ascending order.

    The sum of ``weights * g(nodes)`` over the last axis approximates z† g(matrix) z / z† z.
    """

    nodes: np.ndarray
    weights: np.ndarray


def get_eigenvalue_resolution(space: Space) -> float:
    """Return the relative magnitude below which an eigenvalue is indistinguishable from rounding error."""
    return 100 * float(np.finfo(space.grid.dtype).eps)


def _build_quadrature(diagonal: list[Array], subdiagonal: list[Array], device: Backend) -> Quadrature:
    """Diagonalize the tridiagonal Lanczos matrix on the host. The last subdiagonal entry is unused."""
    size = len(diagonal)
    diagonal_entries = device.to_host(np.stack(diagonal, -1))[..., None, :]
    subdiagonal_entries = device.to_host(np.stack(subdiagonal, -1))[..., None, :]
    lower_triangle = diagonal_entries * np.eye(size) + subdiagonal_entries * np.eye(size, k=-1)
    nodes, eigenvectors = np.linalg.eigh(lower_triangle)
    return Quadrature(nodes, eigenvectors[..., 0, :] ** 2)


def iter_quadratures(matrix: LinearMap, probes: Field) -> Iterator[Quadrature]:
    """Run Lanczos from each of a batch of probes, and yield quadrature rules of increasing order.

    Raises:
        ConvergenceError: If the caller requests a rule beyond ``_MAX_STEPS`` steps.
    """
    resolution = get_eigenvalue_resolution(Space.from_field(probes))
    vector = probes.to_fourier() / np.sqrt(dot(probes, probes))
    previous_vector = None
    diagonal: list[Array] = []
    subdiagonal: list[Array] = []
    for step in range(1, _MAX_STEPS + 1):
        image = matrix(vector).to(type(vector))
        diagonal.append(dot(vector, image))
        image = image - diagonal[-1] * vector
        if previous_vector is not None:
            image = image - subdiagonal[-1] * previous_vector
        norm = np.sqrt(dot(image, image))
        # Once a probe's Krylov space is exhausted its rule is exact, so the later rows are decoupled.
        is_exhausted = norm <= resolution * abs(diagonal[0])
        subdiagonal.append(np.where(is_exhausted, 0.0, norm))
        previous_vector = vector
        vector = image * (~is_exhausted / np.where(is_exhausted, 1.0, norm))
        if step % _STEPS_PER_QUADRATURE == 0:
            yield _build_quadrature(diagonal, subdiagonal, probes.grid.device)
    raise ConvergenceError(f"the eigenvalues of an operator did not converge in {_MAX_STEPS} Lanczos steps")


def estimate_extreme_eigenvalues(
    matrix: LinearMap, space: Space, tolerance: float, batch_ndim: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the smallest and the largest eigenvalue. The estimates lie within the true range.

    Args:
        matrix: A self-adjoint linear map.
        space: The space that it acts on.
        tolerance: The iteration stops once both estimates change by less than this fraction of the larger
            magnitude.
        batch_ndim: The number of batch axes of ``matrix``.
    """
    probe = space.white_noise(np.random.default_rng(0), (1,) * batch_ndim)
    quadratures = iter_quadratures(matrix, probe)
    previous_extremes = np.array(math.inf)
    while True:
        extremes = next(quadratures).nodes[..., [0, -1]]
        if np.all(abs(extremes - previous_extremes) <= tolerance * abs(extremes).max(axis=-1, keepdims=True)):
            return extremes[..., 0], extremes[..., 1]
        previous_extremes = extremes
