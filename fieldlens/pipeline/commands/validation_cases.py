"""The surveys that ``fieldlens validate`` analyses, and the task that samples one of them."""

import hashlib
import json
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fieldlens.backends import get_backend
from fieldlens.errors import ConvergenceWarning, InputError, prefix_errors_with
from fieldlens.fields import Field
from fieldlens.inference import sample
from fieldlens.inference.postprocessing.diagnostics import split_into_scalars
from fieldlens.instrument import simulate_survey
from fieldlens.instrument.parameters import resolve_parameter_values
from fieldlens.io.paths import as_path
from fieldlens.pipeline.commands.sample import SampleOptions
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.loading.analysis import build_analysis
from fieldlens.pipeline.loading.preflight import Assessment, assess_inputs
from fieldlens.pipeline.loading.survey_loader import SurveyInputs, read_inputs
from fieldlens.pipeline.output.survey_writer import TRUTH_FILE
from fieldlens.pipeline.reporting.fit_statistics import (
    get_parameter_draws,
    sum_channel_chi_squared,
    summarize_chi_squared,
)
from fieldlens.runtime import Workers
from fieldlens.runtime.random_streams import Stream, make_rng
from fieldlens.runtime.task_runner import TaskArguments

# The true values, the draws and the chi-squared pull of one survey, as stored in JSON.
type CaseResult = dict[str, Any]


@dataclass(frozen=True)
class CaseSampler:
    """Samples the posterior of one survey, on a worker."""

    options: SampleOptions
    backend: str

    def sample_survey(
        self, config_file: ConfigFile, inputs: SurveyInputs, truth: Mapping[str, Any], index: int
    ) -> CaseResult:
        """Sample the posterior of the maps in ``inputs``. ``index`` selects the noise fill and the chains."""
        # A simulation of the model has no instrument error to fit. An external survey may have one.
        assessment = assess_inputs(config_file, inputs) if config_file.survey_directory else Assessment()
        analysis = build_analysis(config_file, inputs, assessment, self.backend, index + 1)
        default_chain_count = None if get_backend(self.backend).batches_chains else 1
        options = replace(
            self.options,
            seed=int(np.random.SeedSequence([self.options.seed, index]).generate_state(1)[0]),
            chains=self.options.chains or default_chain_count,
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the ESS of all chains is checked together
            # No map is used, and a parameter bias from unconverged maps is what the validation detects.
            chain = sample(
                analysis.posterior,
                workers=Workers(),
                progress=False,
                require_map_convergence=False,
                **asdict(options),
            )
        fit = summarize_chi_squared(analysis, float(sum_channel_chi_squared(chain, analysis).mean()))
        scalar_truths = split_into_scalars({name: np.array([[value]]) for name, value in truth.items()})
        draws = {
            name: values
            for name, values in get_parameter_draws(chain).items()
            if name not in assessment.added_parameters
        }
        return {
            "truth": {name: float(scalar_truths[name][0, 0]) for name in draws},
            "draws": {name: values.tolist() for name, values in draws.items()},
            "chi_squared_pull": (fit["value"] - fit["expected"]) / fit["sd"],
        }

    def simulate_and_sample(
        self, config_file: ConfigFile, inputs: SurveyInputs, index: int, noise_map: Field | None
    ) -> CaseResult:
        """Draw simulation ``index`` of the model, with ``noise_map`` or else random noise, and sample it."""
        rng = make_rng(Stream.VALIDATION, self.options.seed, index)
        model = config_file.config.model
        values: dict[str, Any] = dict(model.values)
        # The data barely constrain beta, so its pulls are unit normal only if it is drawn from its prior.
        if "beta" in model.sample:
            values["beta"] = rng.standard_normal(len(inputs.survey.primary_channel.beam.error_modes))
        simulation = simulate_survey(inputs.survey, rng, noise_map, **values)
        return self.sample_survey(config_file, inputs.with_maps(simulation.maps), simulation.values, index)


def _drop_diagnostic_data(inputs: SurveyInputs) -> SurveyInputs:
    """Remove the large arrays that a worker does not need."""
    return replace(inputs, noise_maps=None, transfer_check=None)


class ValidationCases(Mapping[str, TaskArguments]):
    """The arguments of ``task`` by the name of its stored result. They are built when they are looked up.

    Attributes:
        labels: The name of each survey for the user, by the name of its stored result.
        task: The function that a worker calls with the arguments.
        fingerprint: The settings that identify the source of the surveys.
    """

    labels: dict[str, str]
    task: Callable[..., CaseResult]
    fingerprint: dict[str, Any]

    @abstractmethod
    def __getitem__(self, name: str) -> TaskArguments: ...

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)


class SimulatedCases(ValidationCases):
    """``count`` simulations of a configuration's model, with its own noise maps if ``uses_real_noise``."""

    def __init__(
        self, config_file: ConfigFile, sampler: CaseSampler, count: int, uses_real_noise: bool
    ) -> None:
        inputs = read_inputs(config_file)
        self._noise_maps = inputs.noise_maps if uses_real_noise else None
        noise_map_count = 0 if self._noise_maps is None else self._noise_maps.batch_shape[0]
        if uses_real_noise and noise_map_count < count:
            raise InputError(
                f"{config_file.path}: {count} simulations need as many noise maps, but there are "
                f"{noise_map_count}: --real-noise takes them from the stack that the key noise names"
            )
        # One analysis here raises any error that every worker would, and fills the caches that they share.
        with prefix_errors_with(config_file.path):
            simulation = simulate_survey(inputs.survey, 0, None, **config_file.config.model.values)
        build_analysis(config_file, inputs.with_maps(simulation.maps), Assessment(), "cpu")
        self.labels = {f"{index:05}": str(index) for index in range(count)}
        self.task = partial(sampler.simulate_and_sample, config_file, _drop_diagnostic_data(inputs))
        self.fingerprint = {
            **config_file.compute_fingerprint(),
            **inputs.compute_model_fingerprint(),
            "real_noise": uses_real_noise,
        }

    def __getitem__(self, name: str) -> TaskArguments:
        index = int(name)
        return index, None if self._noise_maps is None else self._noise_maps[index]


def read_truth(path: Path) -> dict[str, Any]:
    """Read the parameter values in a JSON file. Names are case-insensitive, and other keys are ignored."""
    from fieldlens.pipeline.config.schema import PARAMETER_NAMES_BY_LOWERCASE  # which loads pydantic

    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: is not a JSON object of parameters and their values ({error})") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: is not a JSON object of parameters and their values")
    return {
        PARAMETER_NAMES_BY_LOWERCASE[key.lower()]: value
        for key, value in content.items()
        if key.lower() in PARAMETER_NAMES_BY_LOWERCASE
    }


def _read_sampled_truth(directory: Path, config_file: ConfigFile) -> dict[str, Any]:
    """Return the true value of each sampled parameter of the survey in ``directory``."""
    path = directory / TRUTH_FILE
    sampled_names = config_file.config.sampled_parameters
    values = {"delta_A_L": 0.0, "r": 0.0} | read_truth(path)
    if missing_names := [name for name in sampled_names if name not in values]:
        raise InputError(f"{path}: has no value for {', '.join(missing_names)}")
    truth = {name: values[name] for name in sampled_names}
    with prefix_errors_with(path):
        resolve_parameter_values(truth, {name: np.size(value) for name, value in truth.items()})
    return truth


def _require_map_files(directory: Path, config_file: ConfigFile) -> None:
    for channel_spec in config_file.config.channel_specs.values():
        for map_path in channel_spec.table.maps:
            file_name = as_path(map_path).name
            if not (directory / file_name).exists():
                raise InputError(
                    f"{directory}: has no {file_name}, which the configuration names as the maps"
                )


class ExternalCases(ValidationCases):
    """The first ``count`` surveys one or two levels below ``root``, or all of them if ``count`` is None.

    A result is named by a digest of its survey, so surveys can be added and corrected between calls.
    """

    def __init__(self, config_file: ConfigFile, sampler: CaseSampler, root: Path, count: int | None) -> None:
        directories = sorted(
            path.parent for level in ("*", "*/*") for path in root.glob(f"{level}/{TRUTH_FILE}")
        )
        required_count = count or 2
        if len(directories) < required_count:
            raise InputError(
                f"{root}: must contain at least {required_count} directories with a {TRUTH_FILE}; "
                f"found {len(directories)}"
            )
        self._root = root
        self._surveys: dict[str, tuple[ConfigFile, dict[str, Any]]] = {}
        self.labels = {}
        self.task = sampler.sample_survey
        self.fingerprint = {"surveys": True}
        for directory in directories[:count]:
            _require_map_files(directory, config_file)
            truth = _read_sampled_truth(directory, config_file)
            survey_config = replace(config_file, survey_directory=directory)
            content = json.dumps([survey_config.compute_fingerprint(), truth])
            name = hashlib.sha256(content.encode()).hexdigest()[:15]
            if name in self.labels:
                raise InputError(f"{directory}: is the same survey as {root / self.labels[name]}")
            self._surveys[name] = (survey_config, truth)
            self.labels[name] = str(directory.relative_to(root))

    def __getitem__(self, name: str) -> TaskArguments:
        survey_config, truth = self._surveys[name]
        inputs = read_inputs(survey_config)
        with prefix_errors_with(self._root / self.labels[name] / TRUTH_FILE):
            inputs.survey.resolve_values(truth)
        return survey_config, _drop_diagnostic_data(inputs), truth, int(name, 16)
