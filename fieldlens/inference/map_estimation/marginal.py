"""The MAP estimate of the potential with the other fields marginalized (Carron and Lewis 2017)."""

import zlib
from collections.abc import MutableMapping

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.argument_checks import require_number_or_none
from fieldlens.backends import Array, export_plans
from fieldlens.errors import ConvergenceError, InputError
from fieldlens.fields import Field, dot
from fieldlens.inference.linear.lensing_graph import find_lensing
from fieldlens.inference.map_estimation.checkpointing import (
    Arrays,
    LbfgsCheckpoint,
    deserialize_field,
    maximize_with_checkpoint,
    open_map_store,
)
from fieldlens.inference.map_estimation.joint import (
    DEFAULT_TOLERANCE,
    MapEstimate,
    adapt_lensing_to_tolerance,
    fix_parameters,
)
from fieldlens.inference.map_estimation.lbfgs import LbfgsOptimizer
from fieldlens.inference.map_estimation.mean_field import MeanFieldSimulator, estimate_mean_field
from fieldlens.inference.mixed_space.log_density import EvaluatedPoint, TargetDensity
from fieldlens.inference.mixed_space.reparametrization import Mixing, to_mixed_name
from fieldlens.inference.mixed_space.state_vector import StateVector
from fieldlens.io.paths import PathLike
from fieldlens.model import Posterior
from fieldlens.runtime import Workers
from fieldlens.runtime.task_runner import TaskRunner, open_task_runner

DEFAULT_SIMULATIONS = 40
MAX_SIMULATIONS = 1000
# A pair is one simulation without lensing, and its repetition with the current potential.
_MIN_PAIRS = 4
_SIMULATIONS_PER_PAIR = 5
_MAX_ITERATIONS = 8


def validate_mean_field_options(simulations: int | None, seed: int | None) -> None:
    """Raise ``InputError`` if ``marginal_map`` would reject these arguments."""
    require_number_or_none("simulations", simulations, _MIN_PAIRS, MAX_SIMULATIONS)
    require_number_or_none("seed", seed, 0)


def _count_pairs(simulation_count: int) -> int:
    return max(_MIN_PAIRS, simulation_count // _SIMULATIONS_PER_PAIR)


def _derive_seed(posterior: Posterior, store: MutableMapping[str, Arrays] | None) -> int:
    """Return a checksum of the data. It is stored, since another processor may round the data differently."""
    data = posterior.known_values[posterior.observed[0]]
    checksum = zlib.crc32(posterior.device.to_host(data.array).tobytes())
    if store is None:
        return checksum
    return int(store.setdefault("marginal-seed", {"seed": np.array(checksum)})["seed"])


class _MarginalMapSolver:
    """Alternates between simulating the mean field and maximizing ``target`` with it subtracted."""

    def __init__(
        self, simulator: MeanFieldSimulator, target: TargetDensity, runner: TaskRunner[Arrays], seed: int
    ) -> None:
        self._simulator = simulator
        self._target = target
        self._runner = runner
        self._seed = seed
        self._mixed_name = to_mixed_name(simulator.potential_name)
        self._fft_plans = export_plans()

    def _format_key(self, stage: str, suffix: int | str) -> str:
        return f"marginal-seed{self._seed}-{stage}-{suffix}"

    def _simulate_gradients(self, stage: str, count: int, position: StateVector) -> list[Field]:
        """Return the gradients of the first ``count`` simulations, with the potential of ``position``."""
        potential = position[self._mixed_name]
        template = self._simulator.origin[self._mixed_name]
        tasks = {self._format_key(stage, index): (self._seed, index, potential) for index in range(count)}
        results = self._runner.run_tasks(self._simulator, tasks, fft_plans=self._fft_plans)
        gradients = {key: deserialize_field(arrays["gradient"], template) for key, arrays in results}
        return [gradients[key] for key in tasks]

    def _maximize_target(
        self, stage: str, mean_field: Field, start: StateVector
    ) -> tuple[EvaluatedPoint, list[Array]]:
        """Return the point where the gradient equals ``mean_field``, and the log density of each iterate."""
        simulator = self._simulator
        offset = StateVector({self._mixed_name: mean_field}, ())
        optimizer = LbfgsOptimizer(self._target, simulator.preconditioner, gradient_offset=offset)
        checkpoint = None
        if self._runner.store is not None:
            checkpoint = LbfgsCheckpoint(self._runner.store, self._format_key(stage, "search"), self._target)
        point = maximize_with_checkpoint(
            optimizer, start, simulator.tolerance, checkpoint, is_origin=start is simulator.origin
        )
        return point, optimizer.log_densities

    def solve(self, simulation_count: int) -> MapEstimate:
        """Iterate until the correction of the mean field for the potential changes by less than its noise."""
        origin = self._simulator.origin
        mass = self._simulator.preconditioner.mass.blocks[self._mixed_name]
        pair_count = _count_pairs(simulation_count)
        unlensed_gradients = self._simulate_gradients("unlensed", simulation_count, origin)
        mean_field = estimate_mean_field(unlensed_gradients, mass)
        del unlensed_gradients[pair_count:]
        first_stage = f"count{simulation_count}-round0"
        point, log_densities = self._maximize_target(first_stage, mean_field.gradient, origin)
        previous_correction = 0.0 * mean_field.gradient
        for iteration in range(1, _MAX_ITERATIONS + 1):
            stage = f"count{simulation_count}-round{iteration}"
            lensed_gradients = self._simulate_gradients(stage, pair_count, point.position)
            pairs = zip(lensed_gradients, unlensed_gradients, strict=True)
            correction = estimate_mean_field([lensed - unlensed for lensed, unlensed in pairs], mass)
            point, _ = self._maximize_target(stage, mean_field.gradient + correction.gradient, point.position)
            change = correction.gradient - previous_correction
            if float(dot(change, mass.inv @ change)) <= mean_field.noise + correction.noise:
                return MapEstimate.from_point(self._target, point, log_densities)
            previous_correction = correction.gradient
            self._runner.progress.total = self._runner.progress.n + pair_count
        raise ConvergenceError(
            f"the mean field of marginal_map did not converge in {_MAX_ITERATIONS} iterations "
            f"with simulations={simulation_count}"
        )


def marginal_map(
    posterior: Posterior,
    /,
    *,
    simulations: int = DEFAULT_SIMULATIONS,
    seed: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    mixing: Mixing | None = None,
    out: PathLike | None = None,
    workers: Workers | None = None,
    progress: bool = False,
    **values: Field | ArrayLike,
) -> MapEstimate:
    """Compute the MAP estimate of the lensing potential with the other latent fields marginalized.

    Masks and inhomogeneous noise add a mean field to the gradient of the joint posterior, for any data.
    This subtracts the mean gradient of simulations (Carron and Lewis 2017). All simulations are made without
    lensing, which is fast. A fifth of them are repeated with the current potential, until the resulting
    correction changes by less than the Monte Carlo noise.

    Args:
        posterior: A model in which a latent potential lenses a latent field, with unbatched data.
        simulations: The number of simulations, from 4 to 1000. They raise the noise power by a fraction of at
            most ``2 / simulations``, at low L.
        seed: The seed of the simulations. By default it is a checksum of the data, so that estimates that are
            stacked share no Monte Carlo noise.
        tolerance: The tolerance of each optimization; see ``joint_map``.
        mixing: Overrides the mixed variables.
        out: A directory for the simulations and for checkpoints, from which the same call resumes.
        workers: Where the simulations run; by default on each local core.
        progress: Whether to show a progress bar.
        **values: Values of parameters, in place of their defaults.

    Returns:
        A dict of the latent fields by name, in pixel space: the potential in rad^2, and the Wiener filters of
        the other fields given that potential. Its attribute ``log_densities`` has the log density at each
        iterate of the first optimization, up to a constant.

    Raises:
        InputError: If the model has no latent potential that lenses a latent field, the data are batched, an
            argument is out of range, or ``out`` contains the estimate for another problem.
        ConvergenceError: If an optimization fails, or the mean field does not converge in 8 iterations.
    """
    posterior = adapt_lensing_to_tolerance(fix_parameters(posterior, values), tolerance)
    lensing = find_lensing(posterior)
    if lensing is None:
        raise InputError("marginal_map needs a posterior in which a latent potential lenses a latent field")
    if batch_shape := posterior.batch_shape(posterior.known_values):
        raise InputError(f"marginal_map needs one set of data; got the batch shape {batch_shape}")
    validate_mean_field_options(simulations, seed)
    simulator = MeanFieldSimulator(posterior, mixing or Mixing(), lensing.potential, tolerance)
    origin = simulator.origin
    target = simulator.target.partial_evaluate(origin.select_blocks(posterior.observed))
    mass = simulator.preconditioner.mass
    store = None if out is None else open_map_store(out, "marginal", target, mass, origin, tolerance)
    if seed is None:
        seed = _derive_seed(posterior, store)
    with open_task_runner(
        "mean field",
        task_count=simulations + _count_pairs(simulations),
        store=store,
        workers=workers,
        max_workers=simulations,
        backend=posterior.device.name,
        show_progress=progress,
    ) as runner:
        return _MarginalMapSolver(simulator, target, runner, seed).solve(simulations)
