"""The mean field of a MAP estimate: its simulations, and their average with its noise suppressed."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fieldlens.expressions import Program
from fieldlens.fields import AnnularBins, Field, dot
from fieldlens.inference.map_estimation.checkpointing import Arrays, serialize_field
from fieldlens.inference.map_estimation.lbfgs import LbfgsOptimizer
from fieldlens.inference.map_estimation.preconditioner import HessianPreconditioner
from fieldlens.inference.mixed_space.log_density import TargetDensity
from fieldlens.inference.mixed_space.reparametrization import Mixing, to_mixed_name
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.model import Posterior
from fieldlens.operators import Operator
from fieldlens.runtime.random_streams import Stream, make_rng


class MeanFieldSimulator:
    """The task of a worker: the likelihood gradient in the potential, for data simulated with that potential.

    Args:
        posterior: The model, with all parameters fixed.
        mixing: The mixed variables.
        potential_name: The name of the latent lensing potential.
        tolerance: The tolerance of the optimization over the other fields.
    """

    def __init__(self, posterior: Posterior, mixing: Mixing, potential_name: str, tolerance: float) -> None:
        self.posterior = posterior
        self.potential_name = potential_name
        self.tolerance = tolerance
        self._mixing = mixing

    def __reduce__(self) -> tuple[object, ...]:
        """Omit the cached properties, which each worker rebuilds."""
        return MeanFieldSimulator, (self.posterior, self._mixing, self.potential_name, self.tolerance)

    @cached_property
    def target(self) -> TargetDensity:
        """The density, whose positions include the data."""
        return TargetDensity(self.posterior, self._mixing, symbolic_data=True)

    @cached_property
    def origin(self) -> StateVector:
        """The position with the observed data, and every latent field at its prior mean."""
        data = {name: self.posterior.known_values[name] for name in self.posterior.observed}
        return self.target.build_origin().with_blocks(data)

    @cached_property
    def preconditioner(self) -> HessianPreconditioner:
        """The preconditioner that the data and all simulations share."""
        return HessianPreconditioner(self.target, self.origin)

    def __call__(self, seed: int, simulation_index: int, mixed_potential: Field) -> Arrays:
        """Return the ``"gradient"`` in ``mixed_potential``, at the conditional MAP of the other fields."""
        target = self.target
        mixed_name = to_mixed_name(self.potential_name)
        unmixing = Program(target.variables.originals[self.potential_name])
        (potential,) = unmixing.evaluate({mixed_name: mixed_potential})
        rng = make_rng(Stream.MEAN_FIELD, seed, simulation_index)
        simulation = self.posterior.simulate(rng, **{self.potential_name: potential})

        fixed = {mixed_name: mixed_potential} | {name: simulation[name] for name in self.posterior.observed}
        active_names = [name for name in target.field_names if name != mixed_name]
        optimizer = LbfgsOptimizer(target.partial_evaluate(fixed), self.preconditioner, active_names)
        start = optimizer.apply_wiener_filters(self.origin.with_blocks(fixed))
        position = optimizer.maximize_log_density(start, self.tolerance).position

        gradient = target.evaluate(position, optimizer.schedules, [mixed_name]).gradient[mixed_name]
        log_prior = Program(target.variables.log_priors[self.potential_name])
        _, backpropagate = log_prior.linearize(position, [mixed_name])
        return {"gradient": serialize_field(gradient - backpropagate(1.0)[mixed_name])}


class MeanField(NamedTuple):
    """An estimate of the mean of simulated gradients.

    Attributes:
        gradient: The estimate, in the harmonic basis.
        noise: The expected squared error of the unfiltered mean, in the norm of the inverse mass matrix.
    """

    gradient: Field
    noise: float


def _compute_binned_norms(gradient: Field, mass: Operator, bins: AnnularBins) -> np.ndarray:
    """Return each bin's contribution to ``dot(gradient, mass.inv @ gradient)``, up to a common factor."""
    geometry = gradient.grid
    modes = gradient.to(geometry.harmonic_basis).array
    velocity = (mass.inv @ gradient).to(geometry.harmonic_basis).array
    return bins.sum(geometry.device.to_host(modes.astype(np.complex128) * velocity.conj()).real)


def estimate_mean_field(gradients: Sequence[Field], mass: Operator) -> MeanField:
    """Average scalar gradients, and Wiener-filter the average against its Monte Carlo noise.

    A mean field is concentrated at low L, and the noise of its estimate is not. So in each multipole bin the
    mean is scaled by the fraction of its power that is not noise. The mean field that this leaves has at
    most a quarter of the power of that noise.

    Args:
        gradients: At least two independent simulations.
        mass: The mass matrix of the potential, which equalizes the weights of the modes in a bin.
    """
    geometry = gradients[0].grid
    bins = geometry.build_multipole_bins()
    count = len(gradients)
    mean = (sum(gradients[1:], gradients[0]) / count).to(geometry.harmonic_basis)
    binned_noise = np.zeros(())
    total_noise = 0.0
    for gradient in gradients:
        residual = gradient - mean
        binned_noise = binned_noise + _compute_binned_norms(residual, mass, bins) / (count * (count - 1))
        total_noise += float(dot(residual, mass.inv @ residual)) / (count * (count - 1))
    power = _compute_binned_norms(mean, mass, bins)
    signal_fraction = np.maximum(power - binned_noise, 0) / np.where(power > 0, power, 1)
    weights = geometry.device.asarray(bins.expand(signal_fraction), np.finfo(mean.array.dtype).dtype)
    return MeanField(mean.wrap(mean.array * weights, geometry), total_noise)
