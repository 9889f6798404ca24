"""A minimal estimator command: all that a new one needs, besides its line in the registry."""

from dataclasses import dataclass

import numpy as np

from fieldlens.pipeline.commands.base import EstimatorCommand, Report, RunOutput
from fieldlens.pipeline.output.run_directory import SIMULATIONS_DIRECTORY
from fieldlens.pipeline.reporting.quality_checks import CheckResult
from fieldlens.runtime.array_store import ArrayStore
from fieldlens.runtime.task_runner import open_task_runner


@dataclass(frozen=True)
class NoiseLevelOptions:
    """The options of ``fieldlens noise-level``.

    Attributes:
        simulations: The number of noise draws.
        seed: The random seed of the draws.
    """

    simulations: int = 3
    seed: int = 0


def simulate_noise_rms(channel, seed, index):
    noise = channel.noise_covariance.sample(np.random.default_rng([seed, index]), (), channel.space)
    return {"rms": noise["Q"].array.std()}


class NoiseLevelCommand(EstimatorCommand[NoiseLevelOptions]):
    """Estimate the RMS of the noise model."""

    name = "noise-level"
    options_class = NoiseLevelOptions

    def build_settings(self):
        return {"seed": self.options.seed, **self.config_file.compute_fingerprint()}

    def is_complete(self, summary):
        return summary["simulations"] >= self.options.simulations

    def compute_results(self, directory):
        channel = self.inputs.survey.primary_channel
        tasks = {str(index): (channel, self.options.seed, index) for index in range(self.options.simulations)}
        store = ArrayStore(directory.path / SIMULATIONS_DIRECTORY)
        with open_task_runner(
            "noise", task_count=len(tasks), store=store, workers=self.execution.workers
        ) as runner:
            values = [result["rms"] for _, result in runner.run_tasks(simulate_noise_rms, tasks)]
        summary = {"parameters": {"rms": {"mean": float(np.mean(values))}}, "simulations": len(values)}
        return RunOutput(summary, Report("Noise level", [], self.config_file), runner.workers.core_count)

    @classmethod
    def format_estimates(cls, summary):
        return [f"The noise RMS is {summary['parameters']['rms']['mean']:.1f} uK"]

    @classmethod
    def evaluate_checks(cls, summary):
        return [CheckResult(summary["simulations"] > 1, f"There are {summary['simulations']} simulations.")]
