"""Bins of harmonic modes by wavenumber, and the validation of their edges."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields.units import convert_quantity

_MIN_MODES_PER_BIN = 50
_MIN_EDGE_RATIO = 1.1


def validate_bin_edges(edges: ArrayLike, name: str = "bins") -> np.ndarray:
    """Return ``edges`` as a float64 vector.

    Raises:
        InputError: Unless there are at least two increasing, non-negative edges. The message starts with
            ``name``.
    """
    values = convert_quantity(edges, name)
    try:
        array = np.array(values, np.float64)
    except (TypeError, ValueError):
        array = np.zeros(0)
    if array.ndim != 1 or len(array) < 2 or not (array[0] >= 0 and (array[1:] > array[:-1]).all()):
        raise InputError(f"{name} must be at least two increasing, non-negative edges; got {edges!r:.80}")
    return array


class AnnularBins:
    """Harmonic modes grouped by wavenumber. A bin includes its lower edge.

    Args:
        wavenumbers: The wavenumber of each mode. Its shape is ``mode_shape`` below.
        mode_weights: The number of real degrees of freedom that each mode represents.
        edges: Increasing wavenumbers.

    Attributes:
        modes: The number of real degrees of freedom in each bin.
    """

    def __init__(self, wavenumbers: np.ndarray, mode_weights: np.ndarray, edges: np.ndarray) -> None:
        self._bin_count = len(edges) - 1
        self._bin_index = np.digitize(wavenumbers, edges)  # 0 is below the edges, len(edges) above them
        self._mode_weights = mode_weights
        self.modes = self.sum(np.ones(wavenumbers.shape))

    @classmethod
    def cover_all_modes(cls, wavenumbers: np.ndarray, mode_weights: np.ndarray) -> Self:
        """Build bins from 0 to infinity, with edges at least 10% apart and about 50 modes or more in each."""
        ordered = np.sort(wavenumbers, axis=None)
        min_count = _MIN_MODES_PER_BIN // 2  # a stored mode represents about two real numbers
        edges = [0.0]
        while (index := np.searchsorted(ordered, edges[-1]) + min_count) < len(ordered) - min_count:
            edges.append(max(ordered[index] * (1 + 1e-9), _MIN_EDGE_RATIO * edges[-1]))
        edges = [edge for edge in edges if edge == 0 or np.count_nonzero(ordered >= edge) >= min_count]
        return cls(wavenumbers, mode_weights, np.array([*edges, np.inf]))

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Reduce ``(..., *mode_shape)`` to ``(..., bin_count)`` by the weighted sum over each bin."""
        rows = (values * self._mode_weights).reshape(-1, self._bin_index.size)
        sums = np.array([np.bincount(self._bin_index.ravel(), row, self._bin_count + 2) for row in rows])
        return sums[:, 1:-1].reshape(*values.shape[: -self._bin_index.ndim], -1)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Reduce like ``sum``, by the weighted mean. An empty bin gives NaN."""
        return self.sum(values) / np.where(self.modes > 0, self.modes, np.nan)

    def expand(self, bin_values: np.ndarray) -> np.ndarray:
        """Expand ``(..., bin_count)`` to ``(..., *mode_shape)``. Modes outside the edges use the end bins."""
        return np.take(bin_values, np.clip(self._bin_index - 1, 0, self._bin_count - 1), axis=-1)
