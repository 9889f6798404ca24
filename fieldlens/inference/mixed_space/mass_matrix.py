"""The mass matrix: diagonal in the harmonic basis, and rescaled to match the measured Hessian."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fieldlens.backends import Array, Backend, get_backend
from fieldlens.fields import Field, Geometry, Space
from fieldlens.inference.mixed_space.hessian import FiniteDifferenceHessian
from fieldlens.inference.mixed_space.log_density import TargetDensity
from fieldlens.inference.mixed_space.parameter_coupling import ParameterCoupling
from fieldlens.inference.mixed_space.reparametrization import to_mixed_name
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.operators import Diagonal
from fieldlens.operators.diagonal_entries import DiagonalEntries, DiagonalLayout

# In standard deviations: small enough for a linear gradient, and large enough for float32.
_PROBE_STEP = 0.03
# The number of modes, summed over the probes, that a fit of the field blocks aims for.
_TARGET_MODE_COUNT = 20_000
_MAX_PROBE_COUNT = 6
# About the curvature of a prior in its unbounded coordinate.
_MIN_PARAMETER_CURVATURE = 0.3


@dataclass(frozen=True, eq=False)
class MassMatrix:
    """A block-diagonal approximation of the Hessian of the negative log density.

    Attributes:
        blocks: A harmonic ``Diagonal`` for each field and an array for each parameter, by mixed name.
        backend: The name of the backend that stores the blocks.
        coupling: How the fields move with the parameters. A parameter's mass refers to that joint motion.
    """

    blocks: Mapping[str, Any]
    backend: str
    coupling: ParameterCoupling = field(default_factory=ParameterCoupling)

    @property
    def device(self) -> Backend:
        return get_backend(self.backend)

    @classmethod
    def from_target(cls, target: TargetDensity) -> Self:
        """Predict the field blocks from the priors and the noise. Parameters get a mass of 1."""
        origin = target.build_origin()
        field_blocks = {to_mixed_name(name): block for name, block in target.variables.precisions.items()}
        parameter_blocks = {name: np.ones_like(origin[name]) for name in target.parameter_names}
        return cls(field_blocks | parameter_blocks, target.device.name)

    def compute_velocity(self, momentum: StateVector) -> StateVector:
        """Multiply ``momentum`` by the inverse mass matrix."""

        def divide_block(name: str, block: Field | Array) -> Field | Array:
            return self.blocks[name].inv @ block if isinstance(block, Field) else block / self.blocks[name]

        return momentum.map(divide_block)

    def draw_momentum(
        self, position: StateVector, active_names: Collection[str], rng: np.random.Generator
    ) -> StateVector:
        """Draw a momentum for the blocks ``active_names``, with the mass matrix as its covariance."""
        momenta = {}
        for name in active_names:
            block = position[name]
            if isinstance(block, Field):
                draw = self.blocks[name].sample(rng, position.batch_shape, Space.from_field(block))
                momenta[name] = draw.to(block.grid.harmonic_basis)
            else:
                draw = self.device.standard_normal(rng, block.shape, np.float64)
                momenta[name] = np.sqrt(self.blocks[name]) * draw
        return StateVector(momenta, position.batch_shape)

    def _compute_whitened_power(self, name: str, momentum: Field) -> np.ndarray:
        power = abs(momentum.planes.astype(np.complex128)) ** 2
        return self.device.to_host(power / self.blocks[name].entries.array)

    def fit_field_blocks(self, hessian: FiniteDifferenceHessian, rng: np.random.Generator) -> Self:
        """Scale each multipole bin by the norm of its rows of ``hessian``, estimated from random probes.

        Row norms include the mode coupling of masks and lensing, which limits the step size.
        """
        position = hessian.position
        names = hessian.gradient.field_names
        if not names:
            return self
        geometries: dict[str, Geometry] = {name: position[name].grid for name in names}
        bins = {name: geometry.build_multipole_bins() for name, geometry in geometries.items()}
        min_mode_count = min(geometry.size for geometry in geometries.values())
        probe_count = int(np.clip(_TARGET_MODE_COUNT // min_mode_count, 1, _MAX_PROBE_COUNT))
        probe_powers: dict[str, Array] = dict.fromkeys(names, 0.0)
        product_powers: dict[str, Array] = dict.fromkeys(names, 0.0)
        for _ in range(probe_count):
            probe = _PROBE_STEP * self.draw_momentum(position, names, rng)
            product = hessian.apply(self.compute_velocity(probe))
            for name in names:
                probe_powers[name] += bins[name].sum(self._compute_whitened_power(name, probe[name]))
                product_powers[name] += bins[name].sum(self._compute_whitened_power(name, product[name]))
        blocks = dict(self.blocks)
        for name in names:
            with np.errstate(all="ignore"):
                row_norms = np.sqrt(product_powers[name] / probe_powers[name])
            factors = bins[name].expand(np.where(np.isfinite(row_norms) & (row_norms > 0), row_norms, 1.0))
            entries = self.blocks[name].entries.array * self.device.asarray(factors)
            layout = DiagonalLayout(position[name].grid, geometries[name].harmonic_basis, position[name].spin)
            blocks[name] = Diagonal.from_entries(DiagonalEntries(entries, layout))
        return replace(self, blocks=blocks)

    def fit_parameter_blocks(self, hessian: FiniteDifferenceHessian, frequency: float) -> Self:
        """Give each parameter the mass with which it alone oscillates at the angular ``frequency``."""
        batch_shape = hessian.position.batch_shape
        coupled_hessian = self.coupling.transform_hessian(hessian)
        field_names = hessian.gradient.field_names
        parameter_names = [name for name in hessian.gradient if name not in field_names]
        blocks = dict(self.blocks)
        for name in parameter_names:
            mass = self.device.asarray(self.blocks[name]).copy()
            for entry in np.ndindex(mass.shape[len(batch_shape) :]):
                index = (..., *entry)
                step = np.zeros_like(mass)
                step[index] = _PROBE_STEP / np.sqrt(mass[index]) / frequency
                product = coupled_hessian.apply(StateVector({name: step}, batch_shape))
                field_product = product.select_blocks(field_names)
                # The diagonal can be small or negative at one point, so the cross terms set a lower bound.
                lower_bound = field_product.dot(self.compute_velocity(field_product)) / step[index] ** 2
                curvature = np.maximum(
                    abs(product[name][index]) / step[index], np.maximum(lower_bound, _MIN_PARAMETER_CURVATURE)
                )
                mass[index] = np.where(np.isfinite(curvature), curvature / frequency**2, mass[index])
            blocks[name] = mass
        return replace(self, blocks=blocks)
