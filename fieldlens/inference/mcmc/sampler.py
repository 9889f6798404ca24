"""The interface of a sampler: an initial state, and one iteration from a state to the next."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from fieldlens.errors import InputError
from fieldlens.inference.mcmc.adaptation import WarmupSchedule, pool_tuning
from fieldlens.inference.mcmc.chain_state import ChainState, Statistics
from fieldlens.inference.mixed_space.lensing_tolerance import adapt_lensing_tolerance
from fieldlens.inference.mixed_space.log_density import EvaluatedPoint, TargetDensity
from fieldlens.inference.mixed_space.mass_matrix import MassMatrix
from fieldlens.inference.mixed_space.reparametrization import Mixing
from fieldlens.model import Posterior
from fieldlens.operators import Operator


class IterationInfo(NamedTuple):
    """The point at which an iteration ends, and its sampler statistics."""

    point: EvaluatedPoint
    statistics: Statistics


class Sampler(ABC):
    """The data and settings that all chains share. It stores no chain state.

    Args:
        posterior: Model and data.
        warmup: The number of warm-up iterations. The default is ``default_warmup``.
        mixing: Options of the mixed variables. The default is ``default_mixing``.
        preconditioner: Preconditioner of the constrained realizations; see ``wiener_filter``.
        chain_batch_shape: ``(n,)`` if one state contains n chains along its first batch axis, or else ``()``.

    Raises:
        InputError: If ``posterior`` has no latent field and no free parameter.
    """

    default_warmup: ClassVar[int]
    default_mixing: ClassVar[Mixing]

    def __init__(
        self,
        posterior: Posterior,
        warmup: int | None = None,
        mixing: Mixing | None = None,
        preconditioner: Operator | None = None,
        chain_batch_shape: tuple[int, ...] = (),
    ) -> None:
        if not posterior.latents and not posterior.free_parameters:
            raise InputError("posterior must have a latent field or a parameter with a prior; it has neither")
        self.posterior = adapt_lensing_tolerance(posterior)
        mixing = mixing or self.default_mixing
        self.target = TargetDensity(self.posterior, mixing, preconditioner, chain_batch_shape)
        self.chain_batch_shape = chain_batch_shape
        self.data_batch_shape = self.target.batch_shape[len(chain_batch_shape) :]
        self.warmup = self.default_warmup if warmup is None else warmup
        self.warmup_schedule = WarmupSchedule(self.warmup)

    @property
    @abstractmethod
    def initial_step_size(self) -> float:
        """The HMC step size before any adaptation."""

    @abstractmethod
    def _update_state(self, state: ChainState) -> tuple[ChainState, IterationInfo]:
        """Apply the kernels and the adaptation of one iteration, and return the kernels' statistics."""

    def initialize_state(self, rng: np.random.Generator) -> ChainState:
        """Return a state with default parameters, and with fields drawn from their priors."""
        target = self.target
        position = target.build_origin()
        for name in target.variables.from_white:
            whitened = self.posterior.latents[name].space.white_noise(rng, target.batch_shape)
            position = target.with_whitened_field(position, name, whitened)
        step_size = target.device.xp.full(target.batch_shape, self.initial_step_size)
        return ChainState(position, rng, MassMatrix.from_target(target), step_size)

    def run_iteration(self, state: ChainState) -> tuple[ChainState, IterationInfo]:
        """Return the next state and its statistics. Of ``state``, only the random generator changes."""
        state, (point, kernel_statistics) = self._update_state(state)
        chi_squared = {f"chi2_{name}": value for name, value in point.chi_squared.items()}
        statistics = {"lp": point.log_density, **kernel_statistics, **chi_squared}
        return replace(state, iteration_count=state.iteration_count + 1), IterationInfo(point, statistics)

    def pool_tuning(self, states: Sequence[ChainState]) -> list[ChainState]:
        """Give all chains the same tuning, at the end of warm-up."""
        return pool_tuning(states, len(self.chain_batch_shape))
