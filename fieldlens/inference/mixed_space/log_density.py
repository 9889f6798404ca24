"""The log density in mixed variables, with its gradient, as samplers and optimizers evaluate it."""

import copy
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fieldlens.backends import Array, Backend
from fieldlens.expressions import Program, collect_symbols, substitute
from fieldlens.fields import Field
from fieldlens.inference.linear.wiener import DRAW_TOLERANCE
from fieldlens.inference.mixed_space.reparametrization import MixedVariables, Mixing, to_mixed_name
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.lensing import FrozenFlows, Schedule
from fieldlens.model import Posterior
from fieldlens.model.priors import Prior
from fieldlens.operators import Operator


@dataclass(frozen=True)
class EvaluatedPoint:
    """The result of evaluating a ``TargetDensity``.

    Attributes:
        position: The mixed variables.
        log_density: One value per batch element.
        gradient: The gradient of ``log_density`` in the active blocks of ``position``.
        values: The original latent fields and free parameters.
        chi_squared: The chi-squared of each observed field.
    """

    position: StateVector
    log_density: Array
    gradient: StateVector
    values: StateVector
    chi_squared: StateVector

    @property
    def arrays(self) -> list[Array]:
        """The arrays of every attribute except ``position``."""
        return [self.log_density, *self.gradient.arrays, *self.values.arrays, *self.chi_squared.arrays]

    def with_arrays(self, position: StateVector, arrays: Iterator[Array]) -> "EvaluatedPoint":
        """Return a point of the same structure at ``position``, from arrays in the order of ``arrays``."""
        return EvaluatedPoint(
            position=position,
            log_density=next(arrays),
            gradient=self.gradient.with_arrays(arrays),
            values=self.values.with_arrays(arrays),
            chi_squared=self.chi_squared.with_arrays(arrays),
        )

    def where(self, condition: Array, otherwise: "EvaluatedPoint") -> "EvaluatedPoint":
        """Select ``self`` for the batch elements where ``condition`` is true, and else ``otherwise``."""
        return EvaluatedPoint(
            position=self.position.where(condition, otherwise.position),
            log_density=np.where(condition, self.log_density, otherwise.log_density),
            gradient=self.gradient.where(condition, otherwise.gradient),
            values=self.values.where(condition, otherwise.values),
            chi_squared=self.chi_squared.where(condition, otherwise.chi_squared),
        )


type Evaluator = Callable[[StateVector], EvaluatedPoint]


class TargetDensity:
    """A posterior in mixed variables. The caller supplies the schedules of its lensing flows.

    The log density is NaN at a position where the Jacobian of the lensing is singular.

    Args:
        posterior: Model and data.
        mixing: Options of the mixed variables.
        preconditioner: Preconditioner of ``solve_conditional``; see ``wiener_filter``.
        chain_batch_shape: Batch axes to put before the batch axes of the data.
        symbolic_data: Whether the data are blocks of the position, so that one target serves many data sets.

    Attributes:
        field_names, parameter_names: The mixed names of the latent fields and of the free parameters.
        log_density: The expression for the log density, in the mixed variables and the schedules.
    """

    def __init__(
        self,
        posterior: Posterior,
        mixing: Mixing,
        preconditioner: Operator | None = None,
        chain_batch_shape: tuple[int, ...] = (),
        symbolic_data: bool = False,
    ) -> None:
        variables = MixedVariables(posterior, mixing, chain_batch_shape, symbolic_data)
        self.posterior = posterior
        self.variables = variables
        self.batch_shape = variables.batch_shape
        self.field_names = [to_mixed_name(name) for name in posterior.latents]
        self.parameter_names = [to_mixed_name(name) for name in posterior.free_parameters]
        chi_squared = [term.chi_squared for term in variables.data_terms.values()]
        self.flows = FrozenFlows([variables.log_density, *variables.originals.values(), *chi_squared])
        self.log_density = self.flows.expressions[0]
        self._preconditioner = preconditioner
        self._program = Program(*self.flows.expressions)
        self._from_white_programs = {
            name: Program(expression) for name, expression in variables.from_white.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_thread_cache"}

    @cached_property
    def _thread_cache(self) -> threading.local:
        return threading.local()

    @property
    def device(self) -> Backend:
        return self.posterior.device

    @property
    def dimension(self) -> int:
        """The number of real degrees of freedom of one batch element."""
        field_sizes = [latent.space.dimension for latent in self.posterior.latents.values()]
        parameter_sizes = [math.prod(value.shape) for value in self.posterior.free_parameters.values()]
        return sum(field_sizes) + sum(parameter_sizes)

    @property
    def instrument_priors(self) -> dict[str, Prior]:
        """The priors, by mixed name, of the parameters in the mean of the data and in no field's prior."""
        terms = self.posterior.terms
        names_in_means = collect_symbols(terms[name].mean for name in self.variables.data_terms)
        names_in_priors = {parent for name in self.posterior.latents for parent in terms[name].parents}
        return {
            to_mixed_name(name): parameter.prior
            for name, parameter in self.posterior.free_parameters.items()
            if name in names_in_means and name not in names_in_priors and parameter.prior is not None
        }

    def partial_evaluate(self, values: Mapping[str, Any]) -> Self:
        """Return a copy in which every subexpression that ``values`` determines is evaluated once."""
        target = copy.copy(self)
        target._program = Program(*substitute(self.flows.expressions, values))
        return target

    def _broadcast_to_batch(self, value: Array) -> Array:
        return np.broadcast_to(self.device.asarray(value), self.batch_shape)

    def _to_harmonic_vector(self, blocks: Mapping[str, Field | Array]) -> StateVector:
        """Return ``blocks`` with each field in the harmonic basis, in which the mass matrix is diagonal."""
        return StateVector(blocks, self.batch_shape).map(
            lambda _, block: block.to(block.grid.harmonic_basis) if isinstance(block, Field) else block
        )

    def evaluate(
        self, position: StateVector, schedules: Mapping[str, Schedule], active_names: Collection[str] = ()
    ) -> EvaluatedPoint:
        """Evaluate the log density at ``position``, and its gradient in the blocks ``active_names``."""
        (log_density, *outputs), pull_back = self._program.linearize({**position, **schedules}, active_names)
        gradients = pull_back(self.device.xp.ones(self.batch_shape)[()])
        value_count = len(self.variables.originals)
        values = dict(zip(self.variables.originals, outputs[:value_count], strict=True))
        chi_squared = {
            name: self._broadcast_to_batch(value)
            for name, value in zip(self.variables.data_terms, outputs[value_count:], strict=True)
        }
        return EvaluatedPoint(
            position=position,
            log_density=self._broadcast_to_batch(log_density),
            gradient=self._to_harmonic_vector({name: gradients[name] for name in active_names}),
            values=StateVector(values, self.batch_shape),
            chi_squared=StateVector(chi_squared, self.batch_shape),
        )

    def build_evaluator(self, template: EvaluatedPoint, schedules: Mapping[str, Schedule]) -> Evaluator:
        """Return ``evaluate`` as a function of the position, with the same active blocks as ``template``.

        The backend optimizes it for repeated calls, and each thread caches its latest one.
        """
        fixed_schedules = dict(schedules)
        active_names = list(template.gradient)
        template_position = template.position

        def evaluate_arrays(arrays: list[Array]) -> list[Array]:
            position = template_position.with_arrays(iter(arrays))
            return self.evaluate(position, fixed_schedules, active_names).arrays

        cache = self._thread_cache
        cache_key = (fixed_schedules, active_names)
        if getattr(cache, "key", None) != cache_key:
            cache.evaluate = self.device.optimize_repeated_calls(evaluate_arrays)
            cache.key = cache_key
        evaluate_optimized = cache.evaluate
        return lambda position: template.with_arrays(position, iter(evaluate_optimized(position.arrays)))

    def build_origin(self) -> StateVector:
        """Return the position with default parameters, and with every mixed field equal to zero."""
        zeros = {
            to_mixed_name(name): latent.space.zeros(self.batch_shape, latent.space.grid.harmonic_basis)
            for name, latent in self.posterior.latents.items()
        }
        return StateVector(zeros | self.variables.to_unbounded(self.posterior.defaults), self.batch_shape)

    def with_whitened_field(self, position: StateVector, name: str, whitened: Field) -> StateVector:
        """Return ``position`` with the latent ``name`` at mean + S whitened, S being its prior's root."""
        (mixed,) = self._from_white_programs[name].evaluate({**position, "white": whitened})
        return position.with_blocks(self._to_harmonic_vector({to_mixed_name(name): mixed}))

    def collect_values(self, point: EvaluatedPoint) -> dict[str, Any]:
        """Return the value of every symbol at ``point``, original and mixed."""
        return {**self.variables.known_values, **point.position, **point.values}

    def solve_conditional(
        self, point: EvaluatedPoint, name: str, rng: np.random.Generator | None
    ) -> StateVector:
        """Return the position with the latent ``name`` at its conditional mean or, with ``rng``, a draw."""
        solution = self.variables.conditionals[name].solve(
            self.collect_values(point),
            rng,
            self.batch_shape,
            preconditioner=self._preconditioner,
            tolerance=DRAW_TOLERANCE,
        )
        return self.with_whitened_field(point.position, name, solution.whitened)
