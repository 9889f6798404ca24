"""MUSE (Millea and Seljak 2022): the parameters at which the simulations' mean score equals the data's."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fieldlens.argument_checks import require_number_or_none
from fieldlens.errors import ConvergenceWarning, InputError
from fieldlens.fields import Field
from fieldlens.inference.map_estimation.joint import DEFAULT_TOLERANCE
from fieldlens.inference.mixed_space.reparametrization import Mixing
from fieldlens.inference.muse.covariance import ScoreLinearization
from fieldlens.inference.muse.iteration import IterationFit, MuseIteration, ScoreRunner
from fieldlens.inference.muse.migration import migrate_store
from fieldlens.inference.muse.parameter_layout import ParameterLayout
from fieldlens.inference.muse.probes import SCALING_SIMULATION_COUNT, count_pilot_simulations, count_probes
from fieldlens.inference.muse.result import MuseEstimate
from fieldlens.inference.muse.score import Dataset, ScoreEvaluator
from fieldlens.inference.muse.simulation_point import (
    compute_distance,
    compute_rms_distance,
    select_displaced_point,
    select_next_point,
)
from fieldlens.inference.muse.store import DATA_LABEL, MuseStore, make_dataset_label
from fieldlens.io.paths import PathLike
from fieldlens.model import Posterior
from fieldlens.runtime import Workers
from fieldlens.runtime.task_runner import open_task_runner

DEFAULT_SIMULATIONS = 100
MAX_SIMULATIONS = 100_000
_MAX_ITERATIONS = 8
_MAX_INITIAL_COORDINATE = 5.0  # keeps the first point away from the bounds of the priors
# Distances from the point to the next one, in standard deviations per entry, that count as converged: for the
# pilot, for all simulations, and for the elements of more_data.
_MAX_PILOT_DISTANCE = 0.5
_MAX_FINAL_DISTANCE = 1.0
_MAX_MORE_DATA_DISTANCE = 3.0


def _count_entries(posterior: Posterior) -> int:
    return len(ParameterLayout(posterior.free_parameters).entry_names)


def count_min_simulations(posterior: Posterior) -> int:
    """Return the number of simulations in the pilot, which is the minimum that ``muse`` accepts."""
    return count_pilot_simulations(_count_entries(posterior))


def resolve_simulation_count(posterior: Posterior, simulations: int | None, seed: int) -> int:
    """Return ``simulations`` or its default. Raises ``InputError`` if ``muse`` would reject the arguments."""
    entry_count = _count_entries(posterior)
    if not entry_count:
        raise InputError("muse has nothing to estimate: no parameter of the posterior has a prior")
    if not posterior.observed:
        raise InputError("muse needs one set of data, but the posterior has no observed field")
    if batch_shape := posterior.batch_shape(posterior.known_values):
        raise InputError(
            f"muse needs one set of data; got the batch shape {batch_shape}. Pass the others as more_data"
        )
    require_number_or_none("seed", seed, 0)
    if simulations is None:
        simulations = max(DEFAULT_SIMULATIONS, SCALING_SIMULATION_COUNT + count_probes(entry_count))
    noun = "parameter" if entry_count == 1 else "parameters"
    minimum = count_pilot_simulations(entry_count)
    require_number_or_none(f"for {entry_count} {noun}, simulations", simulations, minimum, MAX_SIMULATIONS)
    return simulations


def _propose_point(
    layout: ParameterLayout, linearization: ScoreLinearization, score: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the point for the next iteration, and its distance in standard deviations."""
    point = select_next_point(linearization, score, layout.bounds, layout.is_vector_entry)
    return point, compute_distance(linearization, point, layout.is_vector_entry)


def _iterate_to_convergence(
    iteration: MuseIteration, simulation_count: int
) -> tuple[MuseIteration, IterationFit]:
    """Return the last iteration, and the fit of all simulations at its point.

    A pilot of warm-started simulations finds the point. All simulations then start cold there, like the
    data, so that the optimizer's residual error has the same distribution for both.
    """
    runner = iteration.runner
    store = runner.store
    layout = runner.evaluator.free_layout
    while True:
        pilot_fit = iteration.fit_scores(runner.pilot_count, is_warm=True)
        next_index = iteration.index + 1
        next_point = store.get_point(next_index)
        if next_point is None:
            next_point, distance = _propose_point(layout, pilot_fit.linearization, pilot_fit.data_score)
            is_last = next_index == _MAX_ITERATIONS
            has_started_all = store.count_cold_simulations(iteration.index) > runner.pilot_count
            if distance <= _MAX_PILOT_DISTANCE or is_last or has_started_all:
                fit = iteration.fit_scores(simulation_count, is_warm=False)
                next_point, distance = _propose_point(layout, fit.linearization, fit.data_score)
                if distance <= _MAX_FINAL_DISTANCE or is_last:
                    return iteration, fit
            # Later iterations are stored only if the entry that recorded their point has been lost.
            store.delete_iterations_after(iteration.index)
            store.set_point(next_index, next_point)
        iteration = MuseIteration(runner, next_index, next_point)


def _measure_point_errors(
    iteration: MuseIteration,
    linearization: ScoreLinearization,
    datasets: Mapping[str, Dataset],
    scores: Mapping[str, np.ndarray],
    simulation_count: int,
) -> dict[str, np.ndarray]:
    """Return for each dataset the change of its estimate that moving the point to that estimate would cause.

    The pilot is repeated at a displaced point with the same random numbers, which cancel in the difference
    of the two estimates. That difference is scaled by the length of each dataset's step.
    """
    runner = iteration.runner
    displaced_point = select_displaced_point(
        linearization, scores[DATA_LABEL], runner.evaluator.free_layout.bounds
    )
    displacement = displaced_point - iteration.point
    displaced = replace(iteration, point=displaced_point, displaced_for=simulation_count)
    pilot = iteration.fit_scores(runner.pilot_count, is_warm=False).linearization
    displaced_pilot = displaced.fit_scores(runner.pilot_count, is_warm=False).linearization
    errors = {}
    for label, displaced_score in displaced.compute_scores(datasets).items():
        score = scores[label]
        shift = displacement + displaced_pilot.compute_step(displaced_score) - pilot.compute_step(score)
        step_chi_squared = linearization.compute_chi_squared(linearization.compute_step(score))
        length_ratio = math.sqrt(step_chi_squared / linearization.compute_chi_squared(displacement))
        errors[label] = abs(shift) * length_ratio
    return errors


def _build_estimates(
    iteration: MuseIteration, fit: IterationFit, datasets: Mapping[str, Dataset], simulation_count: int
) -> dict[str, MuseEstimate]:
    """Return the estimate for each dataset by label, from the simulations of the last iteration."""
    evaluator = iteration.runner.evaluator
    layout = evaluator.free_layout
    linearization = fit.linearization
    scores = iteration.compute_scores(datasets)
    point_errors = _measure_point_errors(iteration, linearization, datasets, scores, simulation_count)
    mean_field, mean_chi_squared = iteration.average_simulations(simulation_count)
    estimates = {}
    for label, data in datasets.items():
        step = linearization.compute_step(scores[label])
        errors = linearization.compute_monte_carlo_errors(step)
        next_point, distance = _propose_point(layout, linearization, scores[label])
        if label == DATA_LABEL:
            is_converged = distance <= _MAX_FINAL_DISTANCE
        else:
            is_converged = compute_rms_distance(linearization, next_point) <= _MAX_MORE_DATA_DISTANCE
        estimates[label] = MuseEstimate(
            names=list(layout.entry_names),
            mean=layout.unflatten(iteration.point + step),
            sd=layout.unflatten(linearization.sd),
            covariance=linearization.covariance,
            mean_error=layout.unflatten(np.hypot(errors.mean, point_errors[label])),
            sd_error=layout.unflatten(errors.sd),
            point=layout.unflatten(iteration.point),
            point_error=layout.unflatten(point_errors[label]),
            converged=is_converged,
            simulations=simulation_count,
            iterations=iteration.index + 1,
            responses=evaluator.full_layout.unflatten(fit.responses),
            bounds=layout.bounds,
            map_estimate=iteration.load_map_estimate(label, data),
            mean_field=mean_field,
            chi_squared=(iteration.load_chi_squared(label), mean_chi_squared),
        )
    return estimates


def _resolve_dataset(posterior: Posterior, data: Mapping[str, Field]) -> Dataset:
    """Validate ``data``, and take any observed field that it lacks from ``posterior``."""
    known_values = posterior.with_data(**data).known_values
    return {name: known_values[name] for name in posterior.observed}


def muse(
    posterior: Posterior,
    *,
    simulations: int | None = None,
    seed: int = 0,
    tolerance: float = DEFAULT_TOLERANCE,
    more_data: Sequence[Mapping[str, Field]] = (),
    mixing: Mixing | None = None,
    out: PathLike | None = None,
    workers: Workers | None = None,
    progress: bool = True,
) -> MuseEstimate:
    """Estimate every parameter that has a prior by the marginal unbiased score expansion (MUSE).

    The latent fields are marginalized by simulation (Millea and Seljak 2022). The score is the gradient of
    the log posterior in the parameters, at the joint MAP of the fields. The estimate makes the mean score of
    the simulations equal the score of the data. Its covariance is H^-1 J H^-T, where J is the covariance of
    the scores and H is their response to the true parameters.

    Args:
        posterior: The model, with unbatched data.
        simulations: The number of simulations, from 16 (more for over 5 parameters) to 100,000. The default
            is 100, or more for over 21 parameters. The Monte Carlo error of the estimate is about
            ``simulations ** -0.5`` standard deviations.
        seed: The seed of the simulations.
        tolerance: The tolerance of each joint MAP estimate; see ``joint_map``.
        more_data: Additional datasets, each a dict of observed fields by name, that share the simulations.
            Each costs two joint MAP estimates.
        mixing: Overrides the mixed variables.
        out: A directory for the result of each simulation. The same call resumes from it, and a call with
            more ``simulations`` extends it.
        workers: Where the simulations run; by default in a local process for each core or GPU.
        progress: Whether to show a progress bar.

    Returns:
        A ``MuseEstimate``. Its ``mean`` and ``sd``, and their Monte Carlo errors ``mean_error`` and
        ``sd_error``, are dicts by parameter name, in the units and shape of each parameter. ``covariance``
        has one row for each of ``names``, and ``more_data_estimates`` has the estimates for ``more_data``.

    Raises:
        InputError: If no parameter has a prior, the data do not constrain one, parameters are degenerate, the
            data are batched, an argument is out of range, or ``out`` contains a run with other inputs.
        ConvergenceError: If a joint MAP estimate or the solve for a response does not converge.

    Warns:
        ConvergenceWarning: If the estimate is inconsistent with the point of the simulations after 8
            iterations. ``converged`` is then false.
    """
    simulation_count = resolve_simulation_count(posterior, simulations, seed)
    more_datasets = [_resolve_dataset(posterior, data) for data in more_data]
    more_labels = [make_dataset_label(data) for data in more_datasets]
    evaluator = ScoreEvaluator(posterior, mixing or Mixing(), tolerance, seed)
    initial_point = evaluator.free_layout.clip_defaults(_MAX_INITIAL_COORDINATE)
    store = MuseStore(out)
    with open_task_runner(
        "MUSE scores",
        task_count=simulation_count + 1 + 2 * len(more_datasets),
        store=store.entries,
        workers=workers,
        max_workers=simulation_count,
        backend=posterior.device.name,
        show_progress=progress,
    ) as task_runner:
        fingerprint = evaluator.compute_fingerprint(initial_point)
        store.verify_inputs(fingerprint, tolerance, seed, evaluator.full_layout.entry_names)
        runner = ScoreRunner(evaluator, store, task_runner)
        first_iteration = MuseIteration(runner, 0, initial_point)
        migrate_store(first_iteration)
        last_iteration, fit = _iterate_to_convergence(first_iteration, simulation_count)
        datasets = {DATA_LABEL: runner.data, **dict(zip(more_labels, more_datasets, strict=True))}
        estimates = _build_estimates(last_iteration, fit, datasets, simulation_count)
    store.delete_simulated_fields()
    more_estimates = tuple(estimates[label] for label in more_labels)
    estimate = replace(estimates[DATA_LABEL], more_data_estimates=more_estimates)
    if not estimate.converged:
        message = (
            f"muse did not converge in {estimate.iterations} iterations: the mean score of the simulations "
            "still differs from the score of the data"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return estimate
