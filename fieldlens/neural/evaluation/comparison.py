"""Compares networks, quadratic estimators, the MAP estimate and the posterior mean on the same test maps."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Field, Grid, Map, QUMap, stack
from fieldlens.io.paths import PathLike, as_path
from fieldlens.neural.data.datasets import SimulationDataset, split_into_chunks
from fieldlens.neural.data.quadratic_estimate import FilteredQuadraticEstimator
from fieldlens.neural.data.simulator import AMPLITUDE_RANGE, Recipe
from fieldlens.neural.evaluation.bayesian_baseline import compute_bayesian_estimate
from fieldlens.neural.evaluation.metrics import Scores
from fieldlens.neural.settings import Evaluation
from fieldlens.runtime import Workers, create_progress_bar
from fieldlens.runtime.array_store import ArrayStore
from fieldlens.runtime.fingerprint import Tolerance, verify_fingerprint
from fieldlens.runtime.task_runner import open_task_runner

if TYPE_CHECKING:
    from tqdm import tqdm

    from fieldlens.neural.model import NeuralModel

QUADRATIC = "Quadratic"
QUADRATIC_EB = "Quadratic EB"
JOINT_MAP = "MAP"
POSTERIOR_MEAN = "Posterior mean"
POSTERIOR_SAMPLE = "Posterior sample"
TRUTH = "Truth"
_FINGERPRINT_TOLERANCE = Tolerance(1e-4)  # covers float32 rounding on another processor
_RESERVED_NAMES = {QUADRATIC, QUADRATIC_EB, JOINT_MAP, POSTERIOR_MEAN, POSTERIOR_SAMPLE, TRUTH}
FIXED_AMPLITUDES = (AMPLITUDE_RANGE[0], 1.0, AMPLITUDE_RANGE[1])

# Converts a batch of observed maps to a batch of windowed convergence maps.
type Method = Callable[[Field], Field]
type TaskResult = dict[str, Any]


@dataclass
class Comparison:
    """The result of ``compare``. Each dict is keyed by the name of a model or of another method.

    The other methods are ``"Quadratic"``, ``"Quadratic EB"``, ``"MAP"``, ``"Posterior mean"`` and
    ``"Posterior sample"``.

    Attributes:
        scores: The scores of the networks and the quadratic estimators on all test simulations.
        subset_scores: The scores of every method on the first ``optimal_maps`` test simulations. Empty if
            the MAP estimate and the posterior were omitted.
        robustness: The scores at each fixed lensing amplitude.
        seconds_per_map: The wall time for one map.
        maps: The windowed convergence of the first test simulation: ``"Truth"``, and each estimate.
        sampling_error: The contribution of Monte Carlo error to the ``squared_error`` of the posterior mean,
            or None if that was omitted.
    """

    scores: dict[str, Scores] = field(default_factory=dict)
    subset_scores: dict[str, Scores] = field(default_factory=dict)
    robustness: dict[str, dict[float, Scores]] = field(default_factory=dict)
    seconds_per_map: dict[str, float] = field(default_factory=dict)
    maps: dict[str, Field] = field(default_factory=dict)
    sampling_error: float | None = None


def _get_windowed_truth(recipe: Recipe, arrays: Mapping[str, np.ndarray]) -> Map:
    return Map(recipe.window.array * arrays["kappa"], recipe.grid)


def _apply_network(model: "NeuralModel", grid: Grid, average: bool, batch: Field) -> Field:
    return Map(model.predict_from_planes(model.preprocessor(batch), average), grid)


def _apply_quadratic_estimator(estimator: FilteredQuadraticEstimator, batch: Field) -> Field:
    return stack([estimator(maps) for maps in batch])


def _build_methods(models: Mapping[str, "NeuralModel"], recipe: Recipe, average: bool) -> dict[str, Method]:
    """Return the methods that are fast enough for every test simulation."""
    methods: dict[str, Method] = {
        name: partial(_apply_network, model, recipe.grid, average) for name, model in models.items()
    }
    for name, pairs in ((QUADRATIC, "pol"), (QUADRATIC_EB, "EB")):
        estimator = FilteredQuadraticEstimator(recipe, pairs, periodic=True)
        methods[name] = partial(_apply_quadratic_estimator, estimator)
    return methods


def _score_methods(
    methods: Mapping[str, Method],
    dataset: SimulationDataset,
    stream: str,
    count: int,
    progress_bar: "tqdm",
    amplitude: float | None = None,
) -> tuple[dict[str, Scores], dict[str, float]]:
    """Return each method's scores, and its seconds per map in the fastest batch, to exclude start-up time."""
    batch_scores = defaultdict(list)
    batch_seconds = defaultdict(list)
    for chunk in split_into_chunks(stream, count):
        arrays = dataset(stream, chunk.start, chunk.stop, amplitude)
        observed = QUMap(arrays["observed"], dataset.recipe.grid)
        truth = _get_windowed_truth(dataset.recipe, arrays)
        map_count = chunk.stop - chunk.start
        for name, method in methods.items():
            start_time = time.perf_counter()
            estimate = method(observed)
            batch_seconds[name].append((time.perf_counter() - start_time) / map_count)
            batch_scores[name].append(Scores.from_maps(truth, estimate))
        progress_bar.update(map_count)
    scores = {name: Scores.concatenate(batches) for name, batches in batch_scores.items()}
    return scores, {name: min(seconds) for name, seconds in batch_seconds.items()}


def _compare_fast_methods(
    methods: Mapping[str, Method], dataset: SimulationDataset, evaluation: Evaluation, show_progress: bool
) -> Comparison:
    comparison = Comparison()
    first_simulation = dataset("test", 0, 1)
    comparison.maps[TRUTH] = _get_windowed_truth(dataset.recipe, first_simulation)[0]
    for name, method in methods.items():
        comparison.maps[name] = method(QUMap(first_simulation["observed"], dataset.recipe.grid))[0]
    robustness_methods = {name: method for name, method in methods.items() if name != QUADRATIC_EB}
    map_count = evaluation.test_maps + len(FIXED_AMPLITUDES) * evaluation.robustness_maps
    with create_progress_bar("test maps", map_count, show_progress) as progress_bar:
        comparison.scores, comparison.seconds_per_map = _score_methods(
            methods, dataset, "test", evaluation.test_maps, progress_bar
        )
        for amplitude in FIXED_AMPLITUDES:
            # Every amplitude uses the same realizations, so that sample variance cancels in the response.
            scores_by_method, _ = _score_methods(
                robustness_methods, dataset, "robustness", evaluation.robustness_maps, progress_bar, amplitude
            )
            for name, scores in scores_by_method.items():
                comparison.robustness.setdefault(name, {})[amplitude] = scores
    return comparison


def _format_task_name(index: int, draw_count: int) -> str:
    """Return the name under which a Bayesian estimate is stored."""
    return f"sky-{index}-draws-{draw_count}"


def _add_bayesian_methods(
    comparison: Comparison,
    dataset: SimulationDataset,
    evaluation: Evaluation,
    store: MutableMapping[str, TaskResult] | None,
    workers: Workers | None,
    show_progress: bool,
) -> None:
    """Add the MAP estimate and the posterior of the first test simulations to ``comparison``."""
    count = min(evaluation.optimal_maps, evaluation.test_maps)
    draw_counts = {JOINT_MAP: 0}
    if evaluation.draws:
        draw_counts[POSTERIOR_MEAN] = evaluation.draws
    tasks = {
        _format_task_name(index, draw_count): (index, draw_count)
        for draw_count in draw_counts.values()
        for index in range(count)
    }
    with open_task_runner(
        "MAP estimates and posteriors",
        task_count=len(tasks),
        store=store,
        workers=workers,
        show_progress=show_progress,
    ) as runner:
        results = dict(runner.run_tasks(partial(compute_bayesian_estimate, dataset), tasks))

    def stack_results(method: str, key: str) -> np.ndarray:
        return np.stack(
            [results[_format_task_name(index, draw_counts[method])][key] for index in range(count)]
        )

    truth = _get_windowed_truth(dataset.recipe, dataset("test", 0, count))
    estimates = {}
    for method in draw_counts:
        estimates[method] = stack_results(method, "estimate")
        comparison.seconds_per_map[method] = float(stack_results(method, "seconds").mean())
    if evaluation.draws:
        estimates[POSTERIOR_SAMPLE] = stack_results(POSTERIOR_MEAN, "sample")
        errors = stack_results(POSTERIOR_MEAN, "error")
        comparison.sampling_error = float(np.square(errors).sum() / np.square(truth.array).sum())
    comparison.subset_scores = {
        name: scores.select_first(count) for name, scores in comparison.scores.items()
    }
    for method, pixels in estimates.items():
        comparison.subset_scores[method] = Scores.from_maps(truth, Map(pixels, truth.grid))
        comparison.maps[method] = Map(pixels[0], truth.grid)


def _open_store(out: PathLike, dataset: SimulationDataset) -> ArrayStore:
    """Open the store in ``out``, and require that its results belong to ``dataset``."""
    store = ArrayStore(as_path(out))
    arrays = dataset("test", 0, 1)
    current = {"maps": np.array([abs(arrays[name]).mean() for name in ("observed", "kappa")])}
    verify_fingerprint(
        store.setdefault("inputs", current),
        current,
        f"{as_path(out)}: the stored comparison",
        tolerances={"maps": _FINGERPRINT_TOLERANCE},
        descriptions={"maps": "the recipe or the seed of its simulations"},
    )
    return store


def compare(
    models: Mapping[str, "NeuralModel"],
    evaluation: Evaluation = Evaluation(),
    *,
    dataset: SimulationDataset | None = None,
    out: PathLike | None = None,
    workers: Workers | None = None,
    progress: bool = True,
) -> Comparison:
    """Score trained networks, quadratic estimators, the joint MAP estimate and the posterior mean.

    All methods get the same test simulations. The MAP estimate and the posterior are omitted for noiseless
    maps, whose likelihood is singular.

    Args:
        models: Models by name, all trained for the same recipe.
        evaluation: The numbers of simulations and draws.
        dataset: The simulations. By default they follow from the first model's recipe and
            ``evaluation.seed``.
        out: A directory that stores each MAP estimate and posterior mean, so that a later call reuses it.
        workers: The workers of the MAP estimates and posteriors. By default local ones are started.
        progress: Whether to show progress bars.

    Returns:
        The scores, timings and example maps of each method.

    Raises:
        InputError: If ``models`` is empty, a model has the name of another method or was trained for another
            recipe, or ``evaluation.average`` is set for the recipe of a survey. Also if ``out`` contains
            the results of another dataset.

    Example:
        >>> result = neural.compare({"mine": model}, neural.Evaluation(test_maps=20, robustness_maps=0))
        >>> result.scores["mine"].summary()
    """
    if not models:
        raise InputError("models must contain at least one model; got none")
    if reserved_names := models.keys() & _RESERVED_NAMES:
        raise InputError(
            f"a model cannot be named {min(reserved_names)!r}, which is the name of another method"
        )
    dataset = dataset or SimulationDataset(next(iter(models.values())).recipe, evaluation.seed)
    recipe = dataset.recipe
    for name, model in models.items():
        Recipe.from_description(model.recipe.description, name, recipe)
    result_store = None if out is None else _open_store(out, dataset)
    methods = _build_methods(models, recipe, evaluation.average)
    comparison = _compare_fast_methods(methods, dataset, evaluation, progress)
    if evaluation.optimal_maps and recipe.noise_level != 0:
        _add_bayesian_methods(comparison, dataset, evaluation, result_store, workers, progress)
    return comparison
