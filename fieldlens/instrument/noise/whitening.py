"""Masks for noise that a plain pixel mask would scatter into the band, such as steep 1/f noise.

The noise W N W† is whitened before it is masked, by an operator that reads only unmasked pixels. Masked white
noise never exceeds white noise, so the fill does not have to inflate it. The few modes at the mask's edges
that the whitening leaves too large are scaled down individually.
"""

import math
from dataclasses import dataclass

import numpy as np

from fieldlens.expressions import Latex
from fieldlens.fields import Basis, Field, Map, Space
from fieldlens.instrument.noise.covariance import NoiseModel
from fieldlens.instrument.noise.shrinkage import Shrinkage, ShrinkageLayer, find_shrinkage_layer
from fieldlens.instrument.transfer_function import response_filter
from fieldlens.operators import Diagonal, Identity, Operator, fourier_filter, rules
from fieldlens.operators.iterative.lanczos import iter_quadratures
from fieldlens.theory import Response

# The factor alpha^2 on the noise power up to which the masks are not refined.
MAX_NOISE_INFLATION = 1.02
_EIGENVALUE_TOLERANCE = 1e-3
_MAX_LAYERS = 24
# Every layer slows the masks down, and late ones gain little, so the limit is relaxed after this many.
_STRICT_LAYER_COUNT = 6
_RELAXED_NOISE_INFLATION = 1.029
# Pixels with a lower mask value contribute proportionally less to their neighbours.
_FULL_WEIGHT_MASK_VALUE = 0.25
_MIN_EDGE_GAIN = 0.25
# Restoring the full gain would leave every mode along an edge slightly too large.
_EDGE_GAIN_EXPONENT = 0.9


class MaskedFilter(Operator):
    """A Fourier filter with kernel F, followed by a pixel mask, that reads no masked pixel.

    Pixel i becomes F(l = 0) x_i + sum_j F_ij h_j (x_j - x_i), where h is 1 wherever the mask is not small.
    Far from an edge that is the convolution. At an edge it still uses only differences, so large scales do
    not leak. The result is normalized to the filter's gain on white noise, and multiplied by the mask.

    Args:
        mask: The pixel mask.
        gains: The filter's value on each Fourier mode.
        space: The space of the maps.
    """

    def __init__(self, mask: Map, gains: Response, space: Space) -> None:
        grid = space.grid
        self.grid = grid
        self.spin = space.spin
        self.filter = response_filter(grid, gains)
        host_mask = grid.device.to_host(mask.array).astype(float)
        weights = np.minimum(host_mask / _FULL_WEIGHT_MASK_VALUE, 1)
        filtered_weights = np.fft.irfft2(gains.interpolate_to_grid(grid) * np.fft.rfft2(weights), grid.shape)
        corrections = gains.values[:, :1, :1] - filtered_weights
        edge_gains = weights + corrections / gains.values.mean(axis=(1, 2), keepdims=True)
        output_weights = host_mask / np.maximum(edge_gains, _MIN_EDGE_GAIN) ** _EDGE_GAIN_EXPONENT
        self.input_weights = grid.device.asarray(weights, grid.dtype)
        self.output_weights = grid.device.asarray(output_weights, grid.dtype)
        self.diagonal_weights = grid.device.asarray(output_weights * corrections, grid.dtype)

    def _apply_weighted(self, field: Field, input_weights: np.ndarray, output_weights: np.ndarray) -> Field:
        field = field.to(Basis.STOKES_MAP)
        filtered = self.filter @ field.from_planes(input_weights * field.planes, field.grid)
        planes = output_weights * filtered.to(Basis.STOKES_MAP).planes
        planes += self.diagonal_weights * field.planes
        return field.from_planes(planes, field.grid)

    def apply(self, field: Field) -> Field:
        return self._apply_weighted(field, self.input_weights, self.output_weights)

    def apply_adjoint(self, field: Field) -> Field:
        return self._apply_weighted(field, self.output_weights, self.input_weights)


class _WhiteningMask(Operator):
    """The operator ``exact``, with the Fourier approximation of ``interior``, its limit far from edges."""

    def __init__(self, exact: Operator, interior: Operator, space: Space) -> None:
        self.grid = space.grid
        self.spin = space.spin
        self.exact = exact
        self.interior = interior

    def apply(self, field: Field) -> Field:
        return self.exact @ field

    def apply_adjoint(self, field: Field) -> Field:
        return self.exact.H @ field

    def format_default_latex(self) -> Latex:
        return Latex(r"\tilde M_{p}")


rules.fourier_diagonal_approximation.add(
    (_WhiteningMask, Space), lambda mask, space: mask.interior.fourier_approximation(space)
)


def _has_eigenvalue_above(covariance: Operator, space: Space, limit: float) -> bool:
    """Test for an eigenvalue above ``limit``. Lanczos converges from below, so most calls return early."""
    estimates = iter_quadratures(covariance.__matmul__, space.white_noise(np.random.default_rng(0)))
    previous = 0.0
    while True:
        max_eigenvalue = next(estimates).nodes[-1]
        if not max_eigenvalue * (1 + 2 * _EIGENVALUE_TOLERANCE) <= limit:
            return True
        if max_eigenvalue - previous <= _EIGENVALUE_TOLERANCE * max_eigenvalue:
            return False
        previous = max_eigenvalue


def _find_layers(
    mask: Map, gains: Response, power: Response, analysed_modes: np.ndarray
) -> list[ShrinkageLayer]:
    """Find layers that keep one plane's whitened, masked noise within a few percent of white noise."""
    grid = mask.grid.replace(backend="cpu", dtype="float64")
    space = Space(grid)
    whitening = MaskedFilter(Map(mask.to_backend("cpu").array, grid), gains, space)
    band = fourier_filter(grid, analysed_modes)
    whitened = whitening @ response_filter(grid, power) @ whitening.H
    covariance = whitened
    layers: list[ShrinkageLayer] = []
    for layer_index in range(_MAX_LAYERS):
        limit = MAX_NOISE_INFLATION if layer_index < _STRICT_LAYER_COUNT else _RELAXED_NOISE_INFLATION
        if not _has_eigenvalue_above(band @ covariance @ band, space, limit):
            break
        layer = find_shrinkage_layer(covariance, space, layer_index)
        if len(layer.modes):
            layers.append(layer)
            shrinkage = Shrinkage(space, layers)
            covariance = shrinkage @ whitened @ shrinkage.H
    return layers


@dataclass(frozen=True, eq=False)
class Whitening:
    """The parts of the masks of one channel that do not depend on the device.

    Attributes:
        pixel_sd: The uniform W that the noise of the prepared data has, in uK.
        gains: The whitening filter N^-1/2, limited to its largest value in the band. None for white noise.
        layers: The shrinkage of the modes that the whitening leaves too large.
    """

    pixel_sd: float
    gains: Response | None
    layers: list[ShrinkageLayer]

    @classmethod
    def build(cls, noise: NoiseModel, mask: Map, analysed_modes: np.ndarray, space: Space) -> "Whitening":
        """Compute the whitening of ``noise`` behind ``mask``, on the CPU."""
        grid = space.grid
        weights = grid.device.to_host(mask.array).astype(float) ** 2
        pixel_sd = math.sqrt(weights.mean() / (weights / noise.pixel_sd**2).mean())
        if noise.relative_power is None:
            return cls(pixel_sd, None, [])
        powers = noise.relative_power.interpolate_to_grid(grid)
        # Outside the band the maps may have been filtered, and then their noise must not be amplified.
        gains = np.maximum(powers, powers[:, analysed_modes].min(axis=1)[:, None, None]) ** -0.5
        layers_by_plane = [
            _find_layers(mask, Response(gain, grid), Response(power, grid), analysed_modes)
            for gain, power in zip(gains, powers, strict=True)
        ]
        layers = [
            layer._replace(pixel_indices=layer.pixel_indices + plane * grid.size)
            for plane in range(space.component_count)
            for layer in layers_by_plane[plane % len(layers_by_plane)]
        ]
        return cls(pixel_sd, Response(gains, grid), layers)

    def build_masks(self, noise: NoiseModel, mask: Map, fourier_mask: Operator, space: Space) -> Operator:
        """Return M, for which M W N W† M† exceeds ``pixel_sd``^2 N by at most a few percent."""
        W, N = noise.factors
        reweighting = self.pixel_sd * W.inv
        if self.gains is None:
            return fourier_mask @ (Diagonal(mask) @ reweighting).named("M_p")
        whitening = MaskedFilter(mask, self.gains, space)
        shrinkage = Shrinkage(space, self.layers) if self.layers else Identity()
        interior = whitening.filter @ Diagonal(mask) @ reweighting
        return N.sqrt @ fourier_mask @ _WhiteningMask(shrinkage @ whitening @ reweighting, interior, space)

    def count_lost_modes(self) -> float:
        """Return the number of modes, within the band or not, whose information the shrinkage removes."""
        return sum(layer.count_lost_modes() for layer in self.layers)
