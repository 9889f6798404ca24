"""Two representations of a function of the multipole, so that ``SignalPrior`` states its formulas once.

Both support addition, and multiplication by a scalar, through the usual operators.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fieldlens.fields import Grid, to_wavenumber
from fieldlens.instrument.parameters import VectorParameter
from fieldlens.operators import Operator, bands, fourier_filter
from fieldlens.operators.spectral import exponentiate_filter
from fieldlens.theory.spectrum import MultipoleFunction

# Assigns an integer multipole that equals an edge of a band or of the A_phi window to the bin above the edge.
_EDGE_OFFSET = 1e-6


class SpectrumAlgebra[T](Protocol):
    """Element-wise operations on functions of the multipole, which are represented by values of type T."""

    def evaluate(self, function: MultipoleFunction, label: str) -> T:
        """Represent ``function``, with ``label`` as its name in LaTeX."""

    def expand_bands(self, edges: np.ndarray, amplitudes: VectorParameter) -> T:
        """Represent the function that has one amplitude between consecutive ``edges``, and is 1 elsewhere."""

    def compute_mean_power(self, spectrum: MultipoleFunction) -> float:
        """Return the mean of ``spectrum`` over the multipoles that are too low to be resolved."""

    def multiply(self, left: T, right: T) -> T: ...

    def exp(self, value: T) -> T: ...

    def sqrt(self, value: T) -> T: ...

    def pinv(self, value: T) -> T: ...


@dataclass(frozen=True)
class FilterAlgebra:
    """Functions of the multipole as Fourier-diagonal operators on ``grid``, which may be symbolic."""

    grid: Grid

    def evaluate(self, function: MultipoleFunction, label: str) -> Operator:
        return fourier_filter(self.grid, function(self.grid.multipole), label)

    def expand_bands(self, edges: np.ndarray, amplitudes: VectorParameter) -> Operator:
        return bands(self.grid, to_wavenumber(edges), amplitudes)

    def compute_mean_power(self, spectrum: MultipoleFunction) -> float:
        mode_area = self.grid.ell[1, 0] * self.grid.ell[0, 1]
        ell = np.arange(2 + math.sqrt(mode_area / math.pi))
        return float(np.average(spectrum(ell), weights=2 * ell + 1))

    def multiply(self, left: Operator, right: Operator) -> Operator:
        return left @ right

    def exp(self, value: Operator) -> Operator:
        return exponentiate_filter(value)

    def sqrt(self, value: Operator) -> Operator:
        return value.sqrt

    def pinv(self, value: Operator) -> Operator:
        return value.pinv


class ArrayAlgebra:
    """Functions of the multipole as arrays over l = 0 to ``ell_max``."""

    def __init__(self, ell_max: int) -> None:
        self._ell = np.arange(ell_max + 1) + _EDGE_OFFSET

    def evaluate(self, function: MultipoleFunction, label: str) -> np.ndarray:
        return np.asarray(function(self._ell), np.float64)

    def expand_bands(self, edges: np.ndarray, amplitudes: VectorParameter) -> np.ndarray:
        return np.pad(np.asarray(amplitudes, np.float64), 1, constant_values=1)[np.digitize(self._ell, edges)]

    def compute_mean_power(self, spectrum: MultipoleFunction) -> float:
        return 0.0

    def multiply(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left * right

    def exp(self, value: np.ndarray) -> np.ndarray:
        return np.exp(value)

    def sqrt(self, value: np.ndarray) -> np.ndarray:
        return np.sqrt(value)

    def pinv(self, value: np.ndarray) -> np.ndarray:
        return 1 / np.where(value != 0, value, np.inf)
