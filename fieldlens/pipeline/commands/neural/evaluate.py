"""``fieldlens neural evaluate``: networks against the QE, the MAP estimate and the posterior mean."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from cyclopts import Parameter

from fieldlens import neural
from fieldlens.backends import thread_count
from fieldlens.errors import InputError
from fieldlens.io.paths import PathLike
from fieldlens.neural import Comparison, Evaluation, Scores, SimulationDataset
from fieldlens.neural.evaluation.comparison import (
    FIXED_AMPLITUDES,
    POSTERIOR_MEAN,
    POSTERIOR_SAMPLE,
    QUADRATIC,
    QUADRATIC_EB,
    TRUTH,
)
from fieldlens.pipeline.commands.base import Report, RunCommand, RunOutput, RunResult, Summary
from fieldlens.pipeline.commands.neural.inputs import (
    DEFAULT_DEVICE,
    DatasetSource,
    Device,
    build_dataset_settings,
    open_dataset,
    resolve_model_path,
)
from fieldlens.pipeline.commands.neural.training_summary import (
    build_learning_curve_section,
    format_scores,
    format_training_cost,
    summarize_model,
)
from fieldlens.pipeline.commands.options import ExecutionOptions, OutputDirectory, Quiet, expand_fields
from fieldlens.pipeline.output.run_directory import SIMULATIONS_DIRECTORY, RunDirectory
from fieldlens.pipeline.reporting.html_report import Section
from fieldlens.pipeline.reporting.quality_checks import CheckResult, build_check_result
from fieldlens.runtime.fingerprint import compute_file_digest

if TYPE_CHECKING:
    from fieldlens.neural import NeuralModel

MAX_MODELS = 6
# Li et al. claim that the GAN preserves the spectrum, at the cost of at most this fraction of the S/N.
MAX_SIGNAL_TO_NOISE_LOSS = 0.15
# The largest fractional error of a spectrum that counts as preserved.
MAX_SPECTRUM_ERROR = 0.15
# A later call may change these fields of Evaluation, and reuses the stored results.
_EXTENDABLE_OPTIONS = ("optimal_maps", "draws")


def _assign_unique_names(models: Sequence["NeuralModel"]) -> dict[str, "NeuralModel"]:
    """Name each model by its architecture, followed by its position if that name is not unique."""
    names = [model.name for model in models]
    return {
        model.name if names.count(model.name) == 1 else f"{model.name} {position}": model
        for position, model in enumerate(models, 1)
    }


def _compute_amplitude_response(scores_by_amplitude: Mapping[float, Scores]) -> float:
    """Return d ln C / d ln A of the estimates' spectrum, averaged over bins. It is 1 for the truth."""
    low_amplitude = FIXED_AMPLITUDES[0]
    high_amplitude = FIXED_AMPLITUDES[-1]
    _, _, low_spectrum = scores_by_amplitude[low_amplitude].mean_spectra
    _, _, high_spectrum = scores_by_amplitude[high_amplitude].mean_spectra
    response = np.log(high_spectrum / low_spectrum).mean() / np.log(high_amplitude / low_amplitude)
    return float(np.nan_to_num(response))


def _summarize_scores(scores_by_method: Mapping[str, Scores]) -> Summary:
    return {
        "maps": max((len(scores.correlations) for scores in scores_by_method.values()), default=0),
        "methods": {name: scores.summary() for name, scores in scores_by_method.items()},
    }


def _summarize_comparison(comparison: Comparison) -> Summary:
    curves = {
        name: {
            "ell": scores.ell.tolist(),
            "spectrum_ratio": scores.spectrum_ratio.tolist(),
            "signal_to_noise": scores.signal_to_noise.tolist(),
        }
        for name, scores in (comparison.subset_scores | comparison.scores).items()
    }
    return {
        "all": _summarize_scores(comparison.scores),
        "few": _summarize_scores(comparison.subset_scores),
        "response": {
            name: _compute_amplitude_response(scores) for name, scores in comparison.robustness.items()
        },
        "seconds_per_map": comparison.seconds_per_map,
        "sampling_error": comparison.sampling_error,
        "curves": curves,
    }


def _find_published_model(summary: Summary, network: str) -> str | None:
    """Return the name of the first model of this architecture that has the paper's inputs, or None."""
    for name, model_summary in summary["models"].items():
        if model_summary["settings"]["network"] == network and not model_summary["settings"]["quadratic"]:
            return name
    return None


def check_published_claims(summary: Summary) -> list[CheckResult]:
    """Test each claim of Li et al. 2022 that the compared models allow."""
    scores = summary["all"]["methods"]
    signal_to_noise = {name: entry["signal_to_noise"] for name, entry in scores.items()}
    resunet = _find_published_model(summary, "resunet")
    gan = _find_published_model(summary, "gan")
    results = []
    if resunet and gan:
        resunet_correlation = scores[resunet]["correlation"]
        gan_correlation = scores[gan]["correlation"]
        results += [
            build_check_result(
                resunet_correlation > gan_correlation,
                "The ResUNet {} better than the GAN: "
                f"{resunet_correlation:.3f} against {gan_correlation:.3f}.",
                if_passed="correlates",
                if_failed="does NOT correlate",
            ),
            build_check_result(
                signal_to_noise[gan] / max(signal_to_noise[resunet], 1e-9) >= 1 - MAX_SIGNAL_TO_NOISE_LOSS,
                f"The GAN {{}} within {MAX_SIGNAL_TO_NOISE_LOSS:.0%} of the ResUNet's S/N: "
                f"{signal_to_noise[gan]:.1f} against {signal_to_noise[resunet]:.1f}.",
                if_passed="is",
                if_failed="is NOT",
            ),
        ]
    if gan:
        spectrum_error = scores[gan]["spectrum_error"]
        results.append(
            build_check_result(
                spectrum_error <= MAX_SPECTRUM_ERROR,
                f"The GAN {{}} the spectrum to {MAX_SPECTRUM_ERROR:.0%}: its error is {spectrum_error:.0%}.",
                if_passed="preserves",
                if_failed="does NOT preserve",
            )
        )
    for name in summary["models"]:
        results.append(
            build_check_result(
                signal_to_noise[name] / max(signal_to_noise[QUADRATIC_EB], 1e-9) > 1,
                f"{name} {{}} the EB quadratic estimator in S/N: {signal_to_noise[name]:.1f} against "
                f"{signal_to_noise[QUADRATIC_EB]:.1f}, and all the polarization pairs have "
                f"{signal_to_noise[QUADRATIC]:.1f}.",
                if_passed="exceeds",
                if_failed="does NOT exceed",
            )
        )
    return results


def _format_score_table(entry: Summary) -> dict[str, str]:
    return {name: format_scores(scores) for name, scores in entry["methods"].items()}


def _format_tables(summary: Summary) -> dict[str, dict[str, str]]:
    """Return the text of each row, by heading and method."""
    tables = {f"On {summary['all']['maps']} test maps": _format_score_table(summary["all"])}
    if summary["few"]["maps"]:
        subset_table = _format_score_table(summary["few"])
        if summary["sampling_error"] is not None:
            subset_table[POSTERIOR_MEAN] += (
                f"; {summary['sampling_error']:.3f} of that error is from its {summary['draws']} draws"
            )
        tables[f"On {summary['few']['maps']} test maps, with the Bayesian estimators"] = subset_table
    return tables | {
        "Response to the amplitude, d ln C / d ln A": {
            name: f"{response:.2f}" for name, response in summary["response"].items()
        },
        "Seconds per map": {name: f"{seconds:.3g}" for name, seconds in summary["seconds_per_map"].items()},
        "Training": {name: format_training_cost(entry) for name, entry in summary["models"].items()},
    }


def _build_map_sections(comparison: Comparison, model_names: Sequence[str]) -> Iterator[Section]:
    from fieldlens.plotting.maps import plot_maps

    # The posterior sample follows the networks, since it is what the GAN imitates.
    ordered_names = dict.fromkeys([TRUTH, *model_names, POSTERIOR_SAMPLE, *comparison.maps])
    plotted_names = [name for name in ordered_names if name in comparison.maps and name != QUADRATIC_EB]
    maps = {name: (comparison.maps[name], "") for name in plotted_names}
    caption = "The convergence of the first test simulation, multiplied by the window (Figure 4)."
    yield Section("Maps", caption, plot_maps(maps, one_scale=True, columns=4))
    residuals = {name: (comparison.maps[TRUTH] - comparison.maps[name], "") for name in plotted_names[1:]}
    caption = "The true convergence minus each estimate (Figure 4)."
    yield Section("Residuals", caption, plot_maps(residuals, one_scale=True))


def _build_spectrum_sections(
    scores: Mapping[str, Scores], baseline_names: list[str], window_power: float
) -> Iterator[Section]:
    from fieldlens.plotting.neural import plot_signal_to_noise, plot_signal_to_noise_ratios, plot_spectra

    suffix = f", on {len(scores[QUADRATIC].correlations)} maps"
    caption = "A minimum-error estimate lacks the power that the data do not constrain (Figure 6)."
    yield Section(f"Spectra{suffix}", caption, plot_spectra(scores, window_power))
    caption = "The square root of Eq. 15 in bins of width 50, with its signal and its noise (Figure 7)."
    yield Section(f"Signal-to-noise{suffix}", caption, plot_signal_to_noise(scores, window_power))
    caption = "Shown where the denominator is at least a tenth of its peak (Figures 7 and 8)."
    figure = plot_signal_to_noise_ratios(scores, baseline_names)
    yield Section(f"Ratios of signal-to-noise{suffix}", caption, figure)


def _build_sections(
    comparison: Comparison, models: Mapping[str, "NeuralModel"], summary: Summary
) -> Iterator[Section]:
    from fieldlens.plotting.neural import plot_correlation_histograms, plot_robustness

    yield from _build_map_sections(comparison, list(models))
    caption = "Eq. 14 for each test simulation, and the sums in it (Figure 5)."
    yield Section("Correlation", caption, plot_correlation_histograms(comparison.scores))
    window_power = float(np.mean(next(iter(models.values())).recipe.window.array ** 2))
    resunet = _find_published_model(summary, "resunet")
    baseline_names = [resunet, QUADRATIC_EB] if resunet else [QUADRATIC_EB]
    yield from _build_spectrum_sections(comparison.scores, baseline_names, window_power)
    if comparison.subset_scores:
        baseline_name = POSTERIOR_MEAN if POSTERIOR_MEAN in comparison.subset_scores else QUADRATIC
        yield from _build_spectrum_sections(comparison.subset_scores, [baseline_name], window_power)
    if comparison.robustness:
        caption = "Simulations at three fixed amplitudes. The dashed lines are the true spectra (Figure 9)."
        yield Section("Robustness", caption, plot_robustness(comparison.robustness))
    yield build_learning_curve_section(models)


class NeuralEvaluateCommand(RunCommand):
    """Compare networks with the quadratic estimator, the MAP estimate and the posterior mean."""

    name = "neural evaluate"

    def __init__(
        self,
        models: Sequence[PathLike],
        source: DatasetSource,
        evaluation: Evaluation,
        device: str,
        progress: bool,
    ) -> None:
        super().__init__(ExecutionOptions(progress=progress))
        if not 1 <= len(models) <= MAX_MODELS:
            raise InputError(f"models must have from 1 to {MAX_MODELS} entries; got {len(models)}")
        load_model = neural.load_model  # without PyTorch, this fails before any file is read
        self._evaluation = evaluation
        self._model_paths = [resolve_model_path(path) for path in models]
        if source == DatasetSource():
            first_model = load_model(self._model_paths[0], None, device)
            self._dataset = SimulationDataset(first_model.recipe, evaluation.seed)
        else:
            self._dataset, _ = open_dataset(source, evaluation.seed)
            first_model = load_model(self._model_paths[0], self._dataset.recipe, device)
        other_models = [load_model(path, self._dataset.recipe, device) for path in self._model_paths[1:]]
        self._models = _assign_unique_names([first_model, *other_models])
        if evaluation.average:
            self._dataset.recipe.require_symmetric()

    def build_settings(self) -> dict[str, Any]:
        options = {
            key: value for key, value in asdict(self._evaluation).items() if key not in _EXTENDABLE_OPTIONS
        }
        digests = [compute_file_digest(path) for path in self._model_paths]
        return {**build_dataset_settings(self._dataset), "models": digests, **options}

    def is_complete(self, summary: Summary) -> bool:
        return all(summary[key] == getattr(self._evaluation, key) for key in _EXTENDABLE_OPTIONS)

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        comparison = neural.compare(
            self._models,
            self._evaluation,
            dataset=self._dataset,
            out=directory.path / SIMULATIONS_DIRECTORY,
            progress=self.execution.progress,
        )
        notes = []
        if self._evaluation.optimal_maps and not comparison.subset_scores:
            notes.append(
                "The MAP estimate and the posterior mean are omitted, since they need nonzero noise."
            )
        summary = {
            **_summarize_comparison(comparison),
            **{key: getattr(self._evaluation, key) for key in _EXTENDABLE_OPTIONS},
            "recipe": self._dataset.recipe.description,
            "models": {name: summarize_model(model) for name, model in self._models.items()},
            "notes": notes,
            "backend": next(iter(self._models.values())).device.type,
        }
        report = Report(
            "Neural reconstruction",
            _build_sections(comparison, self._models, summary),
            tables={**_format_tables(summary), "Maps": self._dataset.recipe.description},
            legend="Figure and equation numbers refer to Li et al. 2022.",
            shows_estimates=False,  # the tables have them
        )
        return RunOutput(summary, report, thread_count())

    @classmethod
    def format_estimates(cls, summary: Summary) -> list[str]:
        lines = []
        for heading, table in _format_tables(summary).items():
            if table:
                lines.append(f"{heading}:")
                lines += [f"  {name}: {text}" for name, text in table.items()]
        return lines

    @classmethod
    def evaluate_checks(cls, summary: Summary) -> list[CheckResult]:
        return check_published_claims(summary) + [CheckResult(True, note) for note in summary["notes"]]

    @classmethod
    def run_cli(
        cls,
        models: Annotated[
            list[str], Parameter(help="The output directories of trainings, or their model.safetensors.")
        ],
        /,
        *,
        out: OutputDirectory,
        source: Annotated[DatasetSource, expand_fields(exclude=("noise", "side"))] = DatasetSource(),
        evaluation: Annotated[Evaluation, expand_fields()] = Evaluation(),
        device: Device = DEFAULT_DEVICE,
        quiet: Quiet = False,
    ) -> Iterator[str]:
        result = run_neural_evaluate(models, out, source, evaluation, device, progress=not quiet)
        yield from cls.format_result(result)


def run_neural_evaluate(
    models: Sequence[PathLike],
    out: PathLike,
    source: DatasetSource = DatasetSource(),
    evaluation: Evaluation = Evaluation(),
    device: str = DEFAULT_DEVICE,
    progress: bool = True,
) -> RunResult:
    """Compare trained networks with the other estimators, as ``fieldlens neural evaluate`` does.

    Args:
        models: The output directories of 1 to 6 trainings, or their ``model.safetensors``.
        out: The output directory. A later call may change ``optimal_maps`` and ``draws``, and reuses the
            results that are stored there.
        source: The source of the test maps; by default the recipe of the first model.
        evaluation: The numbers of test maps and of posterior draws.
        device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU if there is one.
        progress: Whether to show progress bars.

    Returns:
        The directory and the summary, which has the scores of each method.

    Raises:
        InputError: If PyTorch is not installed, a model was trained on other maps, or ``out`` contains
            another run.
    """
    return NeuralEvaluateCommand(models, source, evaluation, device, progress).execute(out)
