import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.neural import (
    Evaluation,
    Recipe,
    Scores,
    SimulationDataset,
    Training,
    compare,
    load_model,
    train,
)
from fieldlens.neural.model import get_weights
from fieldlens.neural.training.lr_schedules import BudgetSchedule, PublishedSchedule, TrainingProgress
from fieldlens.neural.training.train_step import Trainer

RECIPE = Recipe.paper(0, 32)
MINIMAL_TRAINING = Training(steps=6, width=2, validation=2)


@pytest.fixture(autouse=True)
def small_normalization_sample(monkeypatch):
    monkeypatch.setattr("fieldlens.neural.training.loop._NORMALIZATION_EXAMPLE_COUNT", 20)


def train_on_cpu(training, recipe=RECIPE, **options):
    return train(recipe, training, device="cpu", progress=False, **options)


def score_on_test_maps(model, **options):
    recipe = model.recipe
    arrays = SimulationDataset(recipe)("test", 0, 30)
    estimate = model.predict(fl.QUMap(arrays["observed"], recipe.grid), check=False, **options)
    return Scores.from_maps(fl.Map(recipe.window.array * arrays["kappa"], recipe.grid), estimate)


def get_validation_costs(model):
    return [validation["cost"] for validation in model.training_record["history"]]


def test_small_resunet_reconstructs_test_maps_and_improves_with_averaging():
    model = train_on_cpu(Training(steps=250, width=4, batch=4, rate=0.01, validation=8))
    scores = score_on_test_maps(model)
    averaged_scores = score_on_test_maps(model, average=True)
    assert scores.correlations.mean() > 0.2  # an uncorrelated estimate gives 0 +- 0.03
    assert averaged_scores.squared_error < scores.squared_error < 1


@pytest.mark.long
def test_small_gan_reconstructs_test_maps():
    model = train_on_cpu(Training("gan", steps=800, width=4, batch=2, validation=8), Recipe.paper(0, 64))
    assert score_on_test_maps(model).correlations.mean() > 0.3


@pytest.mark.parametrize(
    "training",
    [
        replace(MINIMAL_TRAINING, dropout=0.3, maps=5, symmetries=True),
        replace(MINIMAL_TRAINING, network="gan"),
    ],
    ids=["resunet", "gan"],
)
def test_resumed_training_equals_uninterrupted_training(training, tmp_path, monkeypatch):
    uninterrupted = train_on_cpu(training)
    run_step = Trainer.run_step
    call_counter = itertools.count(1)

    def interrupt_fourth_step(trainer, *arguments):
        run_step(trainer, *arguments)
        if next(call_counter) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr("fieldlens.neural.training.loop.SECONDS_PER_CHECKPOINT", 0)
    monkeypatch.setattr(Trainer, "run_step", interrupt_fourth_step)
    with pytest.raises(KeyboardInterrupt):
        train_on_cpu(training, out=tmp_path)
    with pytest.raises(fl.InputError, match=r"differs in rate \(stored 0\.00\d, requested 0\.1\)"):
        train_on_cpu(replace(training, rate=0.1), out=tmp_path)
    resumed = train_on_cpu(training, out=tmp_path)
    assert next(call_counter) == 8  # only the interrupted step was repeated
    assert get_validation_costs(resumed) == get_validation_costs(uninterrupted)
    np.testing.assert_equal(get_weights(resumed.network), get_weights(uninterrupted.network))


def test_time_budget_ends_training_and_model_has_lowest_cost_weights(monkeypatch, tmp_path):
    clock = itertools.count(100, 5)
    costs = iter([3, 1, 2, 4, 5])
    validated_weights = []

    def record_weights(trainer, scores):
        validated_weights.append(get_weights(trainer.model.network))
        return next(costs)

    fake_time = SimpleNamespace(monotonic=clock.__next__, perf_counter=float)
    monkeypatch.setattr("fieldlens.neural.training.loop.time", fake_time)
    monkeypatch.setattr(Trainer, "compute_validation_cost", record_weights)
    model = train_on_cpu(replace(MINIMAL_TRAINING, steps=None, minutes=20 / 60))
    assert model.training_record["steps"] == 4
    model.save(tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    np.testing.assert_equal(get_weights(loaded.network), validated_weights[1])


def test_divergence_before_first_validation_raises_convergence_error(monkeypatch):
    monkeypatch.setattr(BudgetSchedule, "compute_learning_rate", lambda *_: 1e30)
    with pytest.raises(fl.ConvergenceError, match="lower the learning rate"):
        train_on_cpu(MINIMAL_TRAINING)


@pytest.mark.parametrize(
    ("steps", "seconds", "expected_rate"), [(0, 0, 0.1), (30, 1, 1), (75, 1, 0.5), (1, 45, 0.5), (1, 61, 0)]
)
def test_budget_schedule_rate_follows_nearer_limit(steps, seconds, expected_rate):
    schedule = BudgetSchedule(Training(steps=100, minutes=1, rate=1))
    assert schedule.compute_learning_rate(TrainingProgress(steps, seconds)) == pytest.approx(expected_rate)


def make_progress(epoch_costs):
    """Return the progress of a published training with one validation per epoch of 1125 steps."""
    return TrainingProgress(1125 * len(epoch_costs), history=[{"cost": cost} for cost in epoch_costs])


def test_published_resunet_schedule_halves_rate_on_plateaus_and_stops_early():
    training = Training(size="paper").with_defaults()
    assert (training.dropout, training.whiten, training.maps, training.batch) == (0.3, False, 36_000, 32)
    schedule = PublishedSchedule(training)
    histories = [[2, 3, 3], [2, 3, 3, 3], [2, 3, 3, 3, 1, 3], [2] + [3] * 6]
    rates = [schedule.compute_learning_rate(make_progress(costs)) for costs in histories]
    assert rates == [0.25, 0.125, 0.125, 0.0625]
    assert not schedule.is_finished(make_progress([2] + [3] * 9))
    assert schedule.is_finished(make_progress([2] + [3] * 10))


def test_published_gan_schedule_runs_thirty_epochs_at_constant_rate():
    schedule = PublishedSchedule(Training("gan", "paper").with_defaults())
    assert not schedule.is_finished(make_progress([1] * 29))
    assert schedule.is_finished(make_progress([1] * 30))
    assert schedule.compute_learning_rate(make_progress([1] * 20)) == 3e-4


def test_compare_rejects_output_directory_of_another_dataset(tmp_path):
    models = {"network": train_on_cpu(MINIMAL_TRAINING, RECIPE)}
    evaluation = Evaluation(test_maps=2, robustness_maps=0, optimal_maps=0)
    for _ in range(2):
        compare(models, evaluation, out=tmp_path, progress=False)
    with pytest.raises(fl.InputError, match="differs in the recipe or the seed"):
        compare(models, replace(evaluation, seed=1), out=tmp_path, progress=False)


@pytest.mark.long
def test_posterior_mean_has_lowest_error_and_posterior_sample_twice_that():
    model = train_on_cpu(MINIMAL_TRAINING, Recipe.paper(2, 32))
    evaluation = Evaluation(test_maps=12, robustness_maps=0, optimal_maps=12, draws=60)
    result = compare({"network": model}, evaluation, progress=False)
    errors = {name: scores.squared_error for name, scores in result.subset_scores.items()}
    assert errors["Posterior mean"] - result.sampling_error < min(errors["Quadratic"], errors["network"])
    assert errors["Posterior sample"] / errors["Posterior mean"] == pytest.approx(2, rel=0.15)
    truth_sum, _, sample_sum = result.subset_scores["Posterior sample"].sums.sum(axis=1)
    assert sample_sum / truth_sum == pytest.approx(1, abs=0.15)
