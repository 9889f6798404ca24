"""Fourier-diagonal approximations: the stochastic default, regularization, and export to arrays."""

import numpy as np

from fieldlens.fields import AnnularBins, Field, Space
from fieldlens.fields.field import get_field_class
from fieldlens.operators import rules
from fieldlens.operators.base import Operator
from fieldlens.operators.diagonal import Diagonal
from fieldlens.operators.diagonal_entries import DiagonalEntries, DiagonalLayout

_PROBE_COUNT = 4


def _sum_power_in_bins(probes: Field, bins: AnnularBins) -> np.ndarray:
    """Sum the squared modes over the first batch axis and within each bin, on the host."""
    modes = probes.grid.device.to_host(probes.to(probes.grid.harmonic_basis).planes)
    return bins.sum((abs(modes.astype(complex)) ** 2).sum(axis=0))


@rules.fourier_diagonal_approximation.register(Operator, Space)
def estimate_fourier_gain(operator: Operator, space: Space) -> Diagonal:
    """Estimate the gain on white noise of ``space``, in multipole bins of the operator's output space."""
    batch_shape = (_PROBE_COUNT,) + (1,) * len(operator.batch_shape)
    output_space = operator.resolve_output_space(space)
    grid = output_space.grid
    noise = space.white_noise(np.random.default_rng(0), batch_shape).to(space.grid.harmonic_basis)
    if output_space == space:
        reference_noise = noise
    else:
        reference_noise = output_space.white_noise(np.random.default_rng(0), batch_shape)

    bins = grid.build_multipole_bins()
    output_power = _sum_power_in_bins(operator @ noise, bins)
    reference_power = _sum_power_in_bins(reference_noise, bins)
    gain = bins.expand(np.sqrt(output_power / np.where(reference_power > 0, reference_power, 1)))
    layout = DiagonalLayout(grid, grid.harmonic_basis, output_space.spin)
    return Diagonal.from_entries(DiagonalEntries(grid.device.asarray(gain), layout))


@rules.product_diagonal_approximation.register(Diagonal, Operator)
def _estimate_product_gain(gain: Diagonal, operator: Operator) -> Diagonal:
    # The adjoint of the product has the operator's input space as its output space.
    return estimate_fourier_gain(operator.H @ gain, operator.resolve_output_space())


def _compute_approximation_entries(operator: Operator, space: Space) -> DiagonalEntries:
    approximation = operator.fourier_approximation(space)
    assert isinstance(approximation, Diagonal)
    return approximation.entries


def build_regularized_approximation(operator: Operator, space: Space) -> Diagonal:
    """Build the Fourier approximation, with each zero replaced by the smallest positive entry."""
    entries = _compute_approximation_entries(operator, space)
    min_positive = np.where(entries.array > 0, entries.array, np.inf).min(axis=(-3, -2, -1), keepdims=True)
    floor = np.where(np.isfinite(min_positive), min_positive, 1.0)
    return Diagonal.from_entries(entries.with_array(np.maximum(entries.array, floor)))


def compute_fourier_entries(operator: Operator, space: Space) -> dict[str, np.ndarray]:
    """Return the Fourier approximation as host arrays over the modes, keyed ``"TT"``, ``"EE"``, ``"BB"``."""
    entries = _compute_approximation_entries(operator, space)
    planes = space.grid.device.to_host(entries.array) * np.ones((space.component_count, 1, 1))
    components = get_field_class(space.spin, space.grid.harmonic_basis).components
    return {name + name: planes[..., index, :, :] for index, name in enumerate(components)}
