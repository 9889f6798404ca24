"""One iteration of MUSE: the scores and responses of the data and of simulations at one point."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldlens.backends import export_plans
from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field
from fieldlens.inference.linear.lensing_graph import find_lensing
from fieldlens.inference.muse.covariance import ScoreLinearization
from fieldlens.inference.muse.parameter_layout import ParameterLayout
from fieldlens.inference.muse.probes import SCALING_SIMULATION_COUNT, build_probes, count_pilot_simulations
from fieldlens.inference.muse.score import Dataset, ScoreEvaluator
from fieldlens.inference.muse.store import DATA_LABEL, Arrays, MuseStore, ResultKey, SourceLabel
from fieldlens.runtime.task_runner import TaskArguments, TaskRunner


class ScoreResult(NamedTuple):
    """The score of one optimization, and its response if it had a probe."""

    score: np.ndarray
    response: np.ndarray | None


class IterationFit(NamedTuple):
    """What the simulations at one point imply.

    Attributes:
        linearization: The mean score and its derivative.
        data_score: The score of the data.
        responses: The derivative of each entry's estimate with respect to each entry of all parameters.
    """

    linearization: ScoreLinearization
    data_score: np.ndarray
    responses: np.ndarray


class ScoreRunner:
    """Computes the results that ``store`` lacks, and counts each result once in the progress bar.

    Attributes:
        data: The observed fields of the posterior.
        pilot_count: The number of simulations in the pilot, which searches for the point.
    """

    def __init__(self, evaluator: ScoreEvaluator, store: MuseStore, task_runner: TaskRunner[Arrays]) -> None:
        posterior = evaluator.posterior
        self.evaluator = evaluator
        self.store = store
        self.data = {name: posterior.known_values[name] for name in posterior.observed}
        self.pilot_count = count_pilot_simulations(len(evaluator.free_layout.entry_names))
        self._task_runner = task_runner
        self._fft_plans = export_plans()
        self._task_count_without_pilots = task_runner.progress.total or 0
        self._finished_names: set[str] = set()

    def run_tasks(self, tasks: Mapping[ResultKey, TaskArguments]) -> list[ScoreResult]:
        """Return the results in the order of ``tasks``. Their maps stay in the store."""
        keys = {key.name: key for key in tasks}
        arguments = {name: tasks[key] for name, key in keys.items()}
        results = {}
        for name, arrays in self._task_runner.run_tasks(
            self.evaluator, arguments, fft_plans=self._fft_plans, progress_step=0
        ):
            results[name] = ScoreResult(arrays["score"], arrays.get("response"))
            self._update_progress(keys[name])
        return [results[name] for name in keys]

    def _update_progress(self, key: ResultKey) -> None:
        self._finished_names.add(key.name)
        # One pilot is displaced. Each iteration has another, unless the first iteration is also the last.
        pilot_run_count = key.iteration + 2 if key.iteration else 1
        expected_count = self._task_count_without_pilots + (self.pilot_count + 1) * pilot_run_count
        progress = self._task_runner.progress
        progress.total = max(len(self._finished_names), expected_count)
        progress.update(len(self._finished_names) - progress.n)


def _reject_constant_scores(layout: ParameterLayout, scores: np.ndarray) -> None:
    is_constant = ~(np.ptp(scores, axis=0) > 0)
    if is_constant.any():
        names = ", ".join(np.array(layout.entry_names)[is_constant])
        raise InputError(f"the data do not depend on {names}, so muse has nothing to estimate")


@dataclass(frozen=True, eq=False)
class MuseIteration:
    """The optimizations at one point.

    A warm optimization starts from its result in the previous iteration, and a cold one from the prior mean.

    Attributes:
        runner: Computes and stores the results.
        index: The index of the iteration, from 0.
        point: The values of the inferred parameters.
        displaced_for: If ``point`` is displaced from the iteration's own, the number of simulations that
            chose it; otherwise None.
    """

    runner: ScoreRunner
    index: int
    point: np.ndarray
    displaced_for: int | None = None

    def _make_key(self, source: SourceLabel, is_warm: bool = False) -> ResultKey:
        return ResultKey(self.index, is_warm, source, self.displaced_for)

    def _evaluate_sources(
        self,
        sources: Mapping[SourceLabel, int | Dataset],
        is_warm: bool,
        probes: Mapping[SourceLabel, np.ndarray] | None = None,
    ) -> list[ScoreResult]:
        store = self.runner.store
        probes = probes or {}
        tasks = {}
        for label, source in sources.items():
            key = self._make_key(label, is_warm)
            warm_start = None
            if is_warm and self.index > 0 and not store.has_result(key):
                warm_start = store.get_mixed_fields(key._replace(iteration=self.index - 1))
            # The next iteration starts from a warm result, and a dataset's MAP estimate is returned.
            include_fields = is_warm or (not key.is_simulation and self.displaced_for is None)
            tasks[key] = (self.point, source, warm_start, probes.get(label), include_fields)
        return self.runner.run_tasks(tasks)

    def compute_scores(self, datasets: Mapping[str, Dataset]) -> dict[str, np.ndarray]:
        """Return the score of each dataset by label, from a cold start."""
        results = self._evaluate_sources(dict(datasets.items()), is_warm=False)
        return {label: result.score for label, result in zip(datasets, results, strict=True)}

    def _evaluate_probed_simulations(
        self, simulation_count: int, probes: np.ndarray, is_warm: bool
    ) -> list[ScoreResult]:
        """Evaluate the simulations after the scaling ones. The first ``len(probes)`` have a response."""
        indices = range(SCALING_SIMULATION_COUNT, simulation_count)
        sources: dict[SourceLabel, int | Dataset] = {index: index for index in indices}
        probes_by_index: dict[SourceLabel, np.ndarray] = dict(zip(indices, probes, strict=False))
        results = self._evaluate_sources(sources, is_warm, probes_by_index)
        # A call that had too few simulations for these probes has stored results without a response.
        incomplete_indices = [
            index
            for index, result in zip(indices, results, strict=True)
            if index in probes_by_index and result.response is None
        ]
        if not incomplete_indices:
            return results
        for index in incomplete_indices:
            self.runner.store.delete_result(self._make_key(index, is_warm))
        return self._evaluate_sources(sources, is_warm, probes_by_index)

    def fit_scores(
        self, simulation_count: int, *, is_warm: bool, jacobian: np.ndarray | None = None
    ) -> IterationFit:
        """Evaluate the data and the first ``simulation_count`` simulations, and linearize the mean score.

        ``jacobian`` replaces the derivatives of the entries with respect to their unbounded coordinates.
        """
        evaluator = self.runner.evaluator
        layout = evaluator.free_layout
        sources: dict[SourceLabel, int | Dataset] = {DATA_LABEL: self.runner.data}
        sources |= {index: index for index in range(SCALING_SIMULATION_COUNT)}
        data_result, *scaling_results = self._evaluate_sources(sources, is_warm)
        scaling_scores = np.array([result.score for result in scaling_results])
        _reject_constant_scores(layout, scaling_scores)

        probes = build_probes(scaling_scores, simulation_count)
        probed_results = self._evaluate_probed_simulations(simulation_count, probes, is_warm)
        responses = np.array([result.response for result in probed_results[: len(probes)]])
        responses_by_name = evaluator.full_layout.unflatten(responses)
        free_responses = [responses_by_name[name] for name in evaluator.posterior.free_parameters]
        linearization = ScoreLinearization(
            layout,
            self.point,
            scores=np.array([result.score for result in scaling_results + probed_results]),
            probes=probes,
            responses=np.column_stack(free_responses),
            jacobian=layout.compute_jacobian(self.point) if jacobian is None else jacobian,
        )
        return IterationFit(linearization, data_result.score, linearization.propagate_responses(responses))

    def load_map_estimate(self, label: str, data: Dataset) -> dict[str, Field]:
        """Return the joint MAP estimate of a dataset that has been evaluated."""
        mixed_fields = self.runner.store.get_mixed_fields(self._make_key(label))
        return self.runner.evaluator.unmix_fields(self.point, data, mixed_fields)

    def load_chi_squared(self, label: str) -> float:
        """Return the chi-squared at the joint MAP estimate of a dataset that has been evaluated."""
        return float(self.runner.store.get_result(self._make_key(label))["chi_squared"])

    def average_simulations(self, simulation_count: int) -> tuple[Field | None, float]:
        """Return the means over the cold simulations of the potential, if any, and of chi-squared."""
        potential_sum = np.zeros(())
        chi_squared_sum = np.zeros(())
        for index in range(simulation_count):
            result = self.runner.store.get_result(self._make_key(index))
            potential_sum = potential_sum + result.get("potential", 0.0)
            chi_squared_sum = chi_squared_sum + result["chi_squared"]
        posterior = self.runner.evaluator.posterior
        mean_field = None
        if lensing := find_lensing(posterior):
            space = posterior.latents[lensing.potential].space
            map_class = type(space.zeros(basis=Basis.STOKES_MAP))
            mean_field = map_class(potential_sum / simulation_count, space.grid)
        return mean_field, float(chi_squared_sum / simulation_count)
