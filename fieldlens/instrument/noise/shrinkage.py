"""Shrinkage of the few localized modes in which a covariance exceeds the identity."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fieldlens.backends import Array, Backend, Span, iter_columns, iter_rows, kernel
from fieldlens.fields import Basis, Field, Map, Space
from fieldlens.operators import Operator

# Windows repeat at about this period in pixels. The gap keeps their eigenproblems nearly independent.
_WINDOW_PERIOD = 56
_WINDOW_GAP = 8
_LANCZOS_STEPS = 48
_MIN_EIGENVALUE = 1.01
# Multiples of this fraction of the period are evenly spread, so each layer covers the gaps of the last.
_GOLDEN_FRACTION = 0.382


class ShrinkageLayer(NamedTuple):
    """The symmetric matrix 1 - V^T V, whose rows of V are each confined to one of several disjoint windows.

    Attributes:
        pixel_indices: Indices into the flattened Stokes maps, of shape (windows, window pixels).
        modes: The rows of V, in float32, shaped (modes, window pixels) and sorted by window.
        window_indices: The window of each mode.
        mode_offsets: The first mode of each window, followed by the mode count.
    """

    pixel_indices: Array
    modes: Array
    window_indices: Array
    mode_offsets: Array

    def to_device(self, device: Backend) -> "ShrinkageLayer":
        return ShrinkageLayer._make(device.asarray(array) for array in self)

    def count_lost_modes(self) -> float:
        """Return the sum over modes of the fraction of their variance that is removed."""
        scales = 1 - (self.modes**2).sum(axis=-1)
        return float((1 - scales**2).sum())


@kernel
def gather_windows(span: Span, windows: Array, pixels: Array, pixel_indices: Array) -> None:
    """Copy ``pixels``, with a row per batch element, to ``windows``, with a row per element and window."""
    for row in iter_rows(span):
        window = windows[row]
        source = pixels[row // len(pixel_indices)]
        indices = pixel_indices[row % len(pixel_indices)]
        for pixel in iter_columns(len(window)):
            window[pixel] = source[indices[pixel]]


@kernel
def project_on_modes(
    span: Span, coefficients: Array, windows: Array, modes: Array, window_indices: Array
) -> None:
    """Write the inner product of each mode with its window to ``coefficients``, for each batch element."""
    mode_count = len(modes)
    window_count = len(windows) * mode_count // len(coefficients)
    for row in iter_rows(span):
        mode = modes[row % mode_count]
        window = windows[row // mode_count * window_count + window_indices[row % mode_count]]
        total = np.float32(0)
        for pixel in range(len(mode)):
            total += mode[pixel] * window[pixel]
        coefficients[row] = total


@kernel
def subtract_modes(
    span: Span,
    windows: Array,
    coefficients: Array,
    modes: Array,
    mode_offsets: Array,
    pixels: Array,
    pixel_indices: Array,
) -> None:
    """Subtract the modes from the windows, and write the windows back to ``pixels``."""
    for row in iter_rows(span):
        window = windows[row]
        batch_index = row // len(pixel_indices)
        window_index = row % len(pixel_indices)
        for index in range(mode_offsets[window_index], mode_offsets[window_index + 1]):
            mode = modes[index]
            coefficient = coefficients[batch_index * len(modes) + index]
            for pixel in iter_columns(len(window)):
                window[pixel] -= coefficient * mode[pixel]
        target = pixels[batch_index]
        indices = pixel_indices[window_index]
        for pixel in iter_columns(len(window)):
            target[indices[pixel]] = window[pixel]


class Shrinkage(Operator):
    """The product of ``layers``, which are host arrays and are applied in order."""

    def __init__(self, space: Space, layers: Sequence[ShrinkageLayer]) -> None:
        self.grid = space.grid
        self.spin = space.spin
        self.layers = [layer.to_device(space.grid.device) for layer in layers]

    def _apply_layers(self, field: Field, layers: Sequence[ShrinkageLayer]) -> Field:
        field = field.to(Basis.STOKES_MAP)
        device = field.grid.device
        pixels = field.array.reshape(-1, Space.from_field(field).dimension).copy()
        for pixel_indices, modes, window_indices, mode_offsets in layers:
            windows = device.xp.empty((len(pixels) * len(pixel_indices), modes.shape[1]), pixels.dtype)
            coefficients = device.xp.empty(len(pixels) * len(modes), pixels.dtype)
            device.launch_kernel(gather_windows, windows, pixels, pixel_indices)
            device.launch_kernel(project_on_modes, coefficients, windows, modes, window_indices)
            device.launch_kernel(
                subtract_modes, windows, coefficients, modes, mode_offsets, pixels, pixel_indices
            )
        return field.wrap(pixels.reshape(field.array.shape), field.grid)

    def apply(self, field: Field) -> Field:
        return self._apply_layers(field, self.layers)

    def apply_adjoint(self, field: Field) -> Field:
        return self._apply_layers(field, self.layers[::-1])


def _build_windows(shape: tuple[int, int], layer_index: int) -> np.ndarray:
    """Return the flat pixel indices of disjoint windows that tile a periodic grid, except for gaps."""
    axes = []
    for length in shape:
        count = max(1, round(length / _WINDOW_PERIOD))
        period = length // count
        offset = int(period * (layer_index * _GOLDEN_FRACTION % 1))
        width = period - _WINDOW_GAP if count > 1 else length
        axes.append((offset + period * np.arange(count)[:, None] + np.arange(width)) % length)
    y, x = axes
    return (y[:, None, :, None] * shape[1] + x[None, :, None, :]).reshape(len(y) * len(x), -1)


def _compute_ritz_pairs(
    multiply: Callable[[np.ndarray], np.ndarray], vectors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run Lanczos from each row of ``vectors``. Return eigenvalues, eigenvectors and the Krylov bases."""
    window_count, pixel_count = vectors.shape
    step_count = min(_LANCZOS_STEPS, pixel_count)
    bases = np.zeros((window_count, step_count, pixel_count))
    projections = np.zeros((window_count, step_count, step_count))
    for step in range(step_count):
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        # A window whose Krylov space is exhausted, such as a fully masked one, gets zero vectors.
        bases[:, step] = vectors / np.where(norms > 1e-8, norms, np.inf)
        vectors = multiply(bases[:, step])
        basis = bases[:, : step + 1]
        for _ in range(2):  # one pass of Gram-Schmidt loses orthogonality
            overlaps = np.matvec(basis, vectors)
            projections[:, step, : step + 1] += overlaps
            vectors = vectors - np.vecmat(overlaps, basis)
    eigenvalues, eigenvectors = np.linalg.eigh(projections)
    return eigenvalues, eigenvectors, bases


def find_shrinkage_layer(covariance: Operator, space: Space, layer_index: int) -> ShrinkageLayer:
    """Find the layer that inverts the eigenvalues above 1 of each window's block of ``covariance``.

    Args:
        covariance: A covariance of scalar maps whose eigenvalues above 1 belong to localized modes.
        space: The space of ``covariance``, in float64 on the CPU.
        layer_index: Determines the offset of the windows and the random start vectors.
    """
    grid = space.grid
    pixel_indices = _build_windows(grid.shape, layer_index)

    def multiply(windows: np.ndarray) -> np.ndarray:
        pixels = np.zeros(grid.size)
        pixels[pixel_indices] = windows
        return (covariance @ Map.wrap(pixels.reshape(grid.shape), grid)).to(Map).array.ravel()[pixel_indices]

    start = np.random.default_rng(layer_index).standard_normal(pixel_indices.shape)
    eigenvalues, eigenvectors, bases = _compute_ritz_pairs(multiply, start)
    is_excess = eigenvalues > _MIN_EIGENVALUE
    # Scaling a variance just to 1 would leave the coupling between windows for many more layers to remove.
    weights = np.sqrt(1 - 1 / np.maximum(eigenvalues, 1))
    modes = [
        (vectors * weight).T[selected] @ basis
        for vectors, weight, selected, basis in zip(eigenvectors, weights, is_excess, bases, strict=True)
    ]
    mode_counts = is_excess.sum(axis=1)
    is_used = mode_counts > 0
    return ShrinkageLayer(
        pixel_indices=pixel_indices[is_used],
        modes=np.concatenate(modes, dtype=np.float32),
        window_indices=np.repeat(np.arange(is_used.sum()), mode_counts[is_used]),
        mode_offsets=np.r_[0, np.cumsum(mode_counts[is_used])],
    )
