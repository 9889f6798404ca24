"""The description of trained models that ``neural train`` and ``neural evaluate`` share."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from fieldlens.pipeline.commands.base import Summary
from fieldlens.pipeline.reporting.html_report import Section

if TYPE_CHECKING:
    from fieldlens.neural import NeuralModel


def summarize_model(model: "NeuralModel") -> Summary:
    """Return the training's record without its history, with the settings and the best validation scores."""
    record = dict(model.training_record)
    history = record.pop("history")
    return {
        **record,
        "settings": asdict(model.training),
        "parameters": sum(parameter.numel() for parameter in model.network.parameters()),
        "validation": min(history, key=lambda entry: entry["cost"]),
    }


def format_training_cost(model_summary: Summary) -> str:
    return (
        "{parameters:,} parameters, {steps:,} steps on {skies:,} simulations in {seconds:.0f} s on {device}, "
        "of which {waiting:.0f} s waiting for simulations"
    ).format_map(model_summary)


def format_scores(scores: Mapping[str, float]) -> str:
    return (
        "correlation {correlation:.3f}, squared error {squared_error:.3f}, S/N {signal_to_noise:.1f}, "
        "spectrum error {spectrum_error:.0%}"
    ).format_map(scores)


def build_learning_curve_section(models: Mapping[str, "NeuralModel"]) -> Section:
    from fieldlens.plotting.neural import plot_learning_curves

    figure = plot_learning_curves({name: model.training_record["history"] for name, model in models.items()})
    return Section("Learning curves", "The scores on the validation set, which select the weights.", figure)
