"""A Fourier diagonal that is constant within each band of wavenumbers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.backends import Array
from fieldlens.errors import InputError
from fieldlens.expressions import Expression, Latex, Operand, Pullback, Rule, apply_rule, format_latex
from fieldlens.fields import Grid, convert_quantity, validate_bin_edges
from fieldlens.operators.diagonal import Diagonal
from fieldlens.operators.diagonal_entries import DiagonalEntries, DiagonalLayout


class _ExpandBands(Rule):
    """Expands a vector of one amplitude per band to one entry per mode, with 1 outside the bands."""

    def __init__(self, grid: Grid, edges: np.ndarray) -> None:
        band_count = len(edges) - 1
        upper_edge_index = np.searchsorted(edges, grid.ell, side="right")
        is_in_band = (upper_edge_index > 0) & (upper_edge_index <= band_count)
        band_index = np.where(is_in_band, upper_edge_index - 1, band_count)
        mode_order = np.argsort(band_index.ravel(), kind="stable")
        band_offsets = np.searchsorted(band_index.ravel()[mode_order], np.arange(band_count + 1))
        self.layout = DiagonalLayout(grid, grid.harmonic_basis, None)
        self._band_index = grid.device.asarray(band_index)
        self._mode_order = grid.device.asarray(mode_order)
        self._band_offsets = grid.device.asarray(band_offsets)

    def evaluate(self, amplitudes: Array) -> DiagonalEntries:
        amplitudes = self.layout.grid.device.asarray(amplitudes, np.float64)
        padded = np.concatenate([amplitudes, np.ones_like(amplitudes[..., :1])], axis=-1)
        return DiagonalEntries(padded[..., self._band_index][..., None, :, :], self.layout)

    def linearize(
        self, requires_gradient: Sequence[bool], amplitudes: Array
    ) -> tuple[DiagonalEntries, Pullback]:
        def pull_back(gradient: DiagonalEntries) -> tuple[Array]:
            modes = gradient.multiplicity_weighted.reshape(*gradient.batch_shape, -1)[..., self._mode_order]
            prefix_sums = np.concatenate([np.zeros_like(modes[..., :1]), modes.cumsum(axis=-1)], axis=-1)
            return (prefix_sums[..., self._band_offsets[1:]] - prefix_sums[..., self._band_offsets[:-1]],)

        return self.evaluate(amplitudes), pull_back


def bands(grid: Grid, edges: ArrayLike, amplitudes: Operand) -> Diagonal:
    """Build the operator that multiplies the Fourier modes of each band by an amplitude.

    Args:
        grid: The grid of the fields.
        edges: ``n + 1`` increasing wavenumbers. Band ``i`` is ``edges[i] <= grid.ell < edges[i + 1]``.
        amplitudes: Real numbers of shape ``(..., n)``, or a ``Parameter`` of shape ``(n,)``.

    Returns:
        A Fourier ``Diagonal`` that acts on every component, and leaves the modes outside the bands unchanged.

    Raises:
        InputError: If ``edges`` do not increase, or ``amplitudes`` are complex or of the wrong length.
    """
    edges = validate_bin_edges(edges, "edges")
    amplitudes = convert_quantity(amplitudes, "amplitudes")
    if isinstance(amplitudes, Expression):
        shape = amplitudes.shape
        amplitudes_latex: str = format_latex(amplitudes)
    elif np.iscomplexobj(amplitudes):
        raise InputError("amplitudes must be real; got complex numbers")
    else:
        shape = np.shape(amplitudes)
        amplitudes_latex = "A"
    if shape[-1:] != (len(edges) - 1,):
        raise InputError(
            f"amplitudes must have length {len(edges) - 1} for {len(edges)} edges; got shape {shape}"
        )
    expand_bands = _ExpandBands(grid, edges)
    label = Latex(rf"\mathrm{{bands}}\left({amplitudes_latex}\right)")
    return Diagonal.from_entries(apply_rule(expand_bands, amplitudes), expand_bands.layout, label)
