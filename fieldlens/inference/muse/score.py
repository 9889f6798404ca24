"""The score: the gradient of the log posterior in the parameters, at the joint MAP of the fields."""

import contextlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import ConvergenceError, NotPositiveError
from fieldlens.fields import Basis, Field
from fieldlens.inference.linear.lensing_graph import find_lensing
from fieldlens.inference.map_estimation.checkpointing import deserialize_field, serialize_field
from fieldlens.inference.map_estimation.joint import adapt_lensing_to_tolerance
from fieldlens.inference.map_estimation.lbfgs import LbfgsOptimizer
from fieldlens.inference.map_estimation.preconditioner import HessianPreconditioner
from fieldlens.inference.mixed_space.log_density import TargetDensity
from fieldlens.inference.mixed_space.reparametrization import Mixing, to_mixed_name
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.inference.muse.implicit_differentiation import SimulationJacobian, differentiate_score_in_data
from fieldlens.inference.muse.parameter_layout import ParameterLayout
from fieldlens.inference.muse.store import Arrays, pack_mixed_fields
from fieldlens.model import Posterior
from fieldlens.runtime.random_streams import Stream, make_rng

type Dataset = Mapping[str, Field]

_SOLVE_TOLERANCE = 0.01  # the relative residual of the solve for a response
# An optimization may stop where a slowly converging mode still has positive curvature. It is then continued
# with its tolerance divided by each of these in turn.
_TOLERANCE_DIVISORS = (5, 25)


class ScoreEvaluator:
    """The task of a worker. Scores are gradients in the unbounded coordinates of the parameters.

    Args:
        posterior: The model.
        mixing: The mixed variables.
        tolerance: The tolerance of each joint MAP estimate.
        seed: The seed of the simulations.

    Attributes:
        free_layout: The layout of the inferred parameters, and so of points and scores.
        full_layout: The layout of all parameters, and so of responses.
    """

    def __init__(self, posterior: Posterior, mixing: Mixing, tolerance: float, seed: int) -> None:
        self.posterior = posterior
        self.tolerance = tolerance
        self.seed = seed
        self.free_layout = ParameterLayout(posterior.free_parameters)
        self.full_layout = ParameterLayout(posterior.parameters)
        self._mixing = mixing
        self._cached_preconditioner: dict[bytes, HessianPreconditioner] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """Omit the caches, which each worker rebuilds."""
        return ScoreEvaluator, (self.posterior, self._mixing, self.tolerance, self.seed)

    @cached_property
    def _target(self) -> TargetDensity:
        posterior = adapt_lensing_to_tolerance(self.posterior, self.tolerance)
        return TargetDensity(posterior, self._mixing, symbolic_data=True)

    @cached_property
    def _simulation_jacobian(self) -> SimulationJacobian:
        return SimulationJacobian(self.posterior)

    def _unflatten_on_device(self, vector: np.ndarray) -> dict[str, Array]:
        device = self._target.device
        return {name: device.asarray(value)[()] for name, value in self.free_layout.unflatten(vector).items()}

    def simulate(self, simulation_index: int, point: np.ndarray) -> dict[str, Any]:
        """Draw the fields and the data at ``point``, from random numbers that do not depend on ``point``."""
        rng = make_rng(Stream.MUSE, self.seed, simulation_index)
        return self.posterior.simulate(rng, **self._unflatten_on_device(point))

    def compute_fingerprint(self, point: np.ndarray) -> list[float]:
        """Return the chi-squared values of one simulation's fields with the data, followed by ``point``."""
        simulation = self.simulate(0, point)
        latents = {name: simulation[name] for name in self.posterior.latents}
        chi_squared = self.posterior.chi_squared(**self._unflatten_on_device(point), **latents)
        return [*map(float, chi_squared.values()), *point]

    def _build_fixed_blocks(self, point: np.ndarray, data: Dataset) -> dict[str, Field | Array]:
        return self._target.variables.to_unbounded(self._unflatten_on_device(point)) | dict(data)

    def _restore_fields(self, origin: StateVector, mixed_fields: Arrays) -> StateVector:
        names = self._target.field_names
        return origin.with_blocks(
            {name: deserialize_field(mixed_fields[name], origin[name]) for name in names}
        )

    def unmix_fields(self, point: np.ndarray, data: Dataset, mixed_fields: Arrays) -> dict[str, Field]:
        """Convert the stored ``mixed_fields`` of a result to latent fields in pixel space."""
        target = self._target
        origin = target.build_origin().with_blocks(self._build_fixed_blocks(point, data))
        position = self._restore_fields(origin, mixed_fields)
        values = target.evaluate(position, target.flows.plan_schedules(position, with_margin=False)).values
        return {name: values[name].to(Basis.STOKES_MAP) for name in self.posterior.latents}

    def _get_preconditioner(self, point: np.ndarray, origin: StateVector) -> HessianPreconditioner:
        """Return the preconditioner at ``point``, which consecutive tasks share."""
        key = point.tobytes()
        if key not in self._cached_preconditioner:
            self._cached_preconditioner = {key: HessianPreconditioner(self._target, origin)}
        return self._cached_preconditioner[key]

    def __call__(
        self,
        point: np.ndarray,
        source: int | Dataset,
        warm_start: Arrays | None = None,
        probe: np.ndarray | None = None,
        include_fields: bool = False,
    ) -> Arrays:
        """Find one joint MAP estimate, and evaluate the score there.

        Args:
            point: The values of the inferred parameters.
            source: A dataset, or the index of a simulation at ``point``.
            warm_start: The mixed fields of an earlier result, from which to start.
            probe: Weights on the scores, whose sum is differentiated in the simulation's true parameters.
            include_fields: Whether the result contains the mixed fields.

        Returns:
            ``score``, ``chi_squared`` and ``steps``; ``response`` if there is a probe; and the map of the
            ``potential`` if the model has one.
        """
        target = self._target
        to_host = target.device.to_host
        source_values = self.simulate(source, point) if isinstance(source, int) else source
        data = {name: source_values[name] for name in self.posterior.observed}
        fixed_blocks = self._build_fixed_blocks(point, data)
        position = target.build_origin().with_blocks(fixed_blocks)
        preconditioner = self._get_preconditioner(point, position)
        optimizer = LbfgsOptimizer(target.partial_evaluate(fixed_blocks), preconditioner)
        if target.field_names:
            if warm_start:
                start = self._restore_fields(position, warm_start)
            else:
                start = optimizer.apply_wiener_filters(position)
            position = optimizer.maximize_log_density(start, self.tolerance).position
        map_point = target.evaluate(position, optimizer.schedules, target.parameter_names)

        result: Arrays = {}
        if include_fields:
            result |= pack_mixed_fields(
                {name: serialize_field(position[name]) for name in target.field_names}
            )
        if lensing := find_lensing(self.posterior):
            result["potential"] = to_host(map_point.values[lensing.potential].to(Basis.STOKES_MAP).array)
        if probe is not None:
            cotangents = self._differentiate_with_retries(optimizer, position, probe)
            response = self._simulation_jacobian.backpropagate(source_values, cotangents)
            result["response"] = self.full_layout.flatten(response)
        chi_squared = self.posterior.chi_squared(**map_point.values, **data)
        result["chi_squared"] = np.array(sum(map(float, chi_squared.values())))
        result["score"] = self.free_layout.flatten(
            {
                name: to_host(map_point.gradient[to_mixed_name(name)])
                for name in self.posterior.free_parameters
            }
        )
        result["steps"] = np.array(len(optimizer.log_densities))
        return result

    def _differentiate_with_retries(
        self, optimizer: LbfgsOptimizer, position: StateVector, probe: np.ndarray
    ) -> StateVector:
        """Return the gradient of ``probe @ score`` in the data. At a saddle point, optimize further."""
        blocks = {to_mixed_name(name): value for name, value in self._unflatten_on_device(probe).items()}
        direction = StateVector(blocks, position.batch_shape)
        for divisor in (None, *_TOLERANCE_DIVISORS):
            if divisor is not None:
                position = optimizer.maximize_log_density(position, self.tolerance / divisor).position
            with contextlib.suppress(NotPositiveError):
                return differentiate_score_in_data(
                    self._target, optimizer, position, direction, _SOLVE_TOLERANCE
                )
        raise ConvergenceError(
            "the Hessian at a simulation's MAP estimate is not negative definite; "
            f"choose a tolerance below {self.tolerance:g}"
        )
