"""``fieldlens simulate``: a simulated survey as input files, with its configuration and its true values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from fieldlens.argument_checks import require_number_or_none
from fieldlens.errors import InputError
from fieldlens.instrument import Survey, simulate_survey
from fieldlens.instrument.example_survey import (
    DEFAULT_NOISE_UK_ARCMIN,
    DEFAULT_PIXEL_ARCMIN,
    build_example_grid,
    build_example_survey,
)
from fieldlens.instrument.parameters import DEGENERATE_PAIRS, VECTOR_PARAMETERS
from fieldlens.io.fits.stack_reader import MAX_STACK_SIZE
from fieldlens.io.paths import PathLike
from fieldlens.pipeline.commands.base import RunCommand, RunOutput, RunResult
from fieldlens.pipeline.commands.options import OutputDirectory, Quiet, expand_fields
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.loading.memory_estimate import require_simulation_memory
from fieldlens.pipeline.loading.survey_loader import read_inputs
from fieldlens.pipeline.output.run_directory import RunDirectory
from fieldlens.pipeline.output.survey_writer import (
    CONFIG_FILE,
    NOISE_MAP_COUNT,
    list_survey_files,
    write_survey,
)
from fieldlens.runtime.random_streams import Stream, make_rng

# The mean and standard deviation with which the example survey's instrument errors are drawn.
_SYSTEMATICS_DISTRIBUTIONS = {
    "P_cal": (1, 0.03),
    "psi_pol_deg": (0, 0.5),
    "eps_Q": (0, 0.008),
    "eps_U": (0, 0.008),
}


@dataclass(frozen=True)
class SimulateOptions:
    """The options of ``fieldlens simulate``. Only ``seed`` and ``values`` apply to a configuration.

    Attributes:
        shape: The number of pixels of the example survey.
        pixel: The pixel size of the example survey, in arcmin.
        noise: The noise level of Q and U in the example survey, in uK arcmin.
        systematics: Give the example survey 1/f noise, a scan filter and random instrument errors.
        seed: The random seed of the simulation.
        values: The true values of parameters, by name.
        temperature: Give the example survey a temperature channel.
    """

    shape: Annotated[tuple[int, int], Parameter(metavar="NY NX")] = (260, 260)
    pixel: Annotated[float, Parameter(metavar="ARCMIN")] = DEFAULT_PIXEL_ARCMIN
    noise: Annotated[float, Parameter(metavar="UK_ARCMIN")] = DEFAULT_NOISE_UK_ARCMIN
    systematics: bool = False
    seed: int = 0
    values: Mapping[str, Any] = field(default_factory=dict)
    temperature: bool = False


def _parse_assignment(text: str) -> tuple[str, float | list[float]]:
    """Parse ``A_phi=1.2`` or ``beta=1,0,0`` into the parameter's canonical name and its value."""
    from fieldlens.pipeline.config.schema import normalize_parameter_name  # which loads pydantic

    name, _, value_text = text.partition("=")
    try:
        numbers = [float(number) for number in value_text.strip("[] ").split(",")]
    except ValueError:
        raise InputError(f"--set must have the form A_phi=1.2 or beta=1,0,0; got {text!r}") from None
    name = normalize_parameter_name(name)
    is_vector = len(numbers) > 1 or name in VECTOR_PARAMETERS
    return name, numbers if is_vector else numbers[0]


def _require_example_size(options: SimulateOptions) -> None:
    """Reject an example survey that exceeds the memory, or whose files could not be read back."""
    noise_map_count = NOISE_MAP_COUNT if options.systematics else 0
    value_count = 2 * math.prod(options.shape) * max(noise_map_count, 1)
    if value_count > MAX_STACK_SIZE:
        raise InputError(
            f"shape {options.shape} is too large: its maps would have {value_count:,} values, "
            f"and the limit is {MAX_STACK_SIZE:,}"
        )
    component_count = 3 if options.temperature else 2
    require_simulation_memory(
        build_example_grid(options.shape, options.pixel), component_count, noise_map_count
    )


def _require_survey_memory(survey: Survey) -> None:
    has_noise_maps = any(channel.noise.uniform_level is None for channel in survey.channels.values())
    noise_map_count = NOISE_MAP_COUNT if has_noise_maps else 0
    require_simulation_memory(survey.sky_grid, survey.signal_prior.space.component_count, noise_map_count)


def _draw_systematics(rng: np.random.Generator) -> dict[str, Any]:
    values: dict[str, Any] = {
        name: round(rng.normal(mean, sd), 5) for name, (mean, sd) in _SYSTEMATICS_DISTRIBUTIONS.items()
    }
    values["beta"] = rng.normal(size=3).round(3)
    return values


class SimulateCommand(RunCommand):
    """Write a simulated survey, its configuration and its true values."""

    name = "simulate"

    def __init__(self, config: PathLike | None, options: SimulateOptions) -> None:
        super().__init__()
        if options.seed is None:
            raise InputError("seed must be an integer; got None")
        require_number_or_none("seed", options.seed, 0)
        self._options = options
        self._config_file = None if config is None else ConfigFile.read(config)
        self._config_fingerprint = {}
        if self._config_file is None:
            _require_example_size(options)
            self._survey = build_example_survey(
                options.shape, options.pixel, options.noise, options.systematics, options.temperature
            )
        else:
            if options != SimulateOptions(seed=options.seed, values=options.values):
                raise InputError(
                    "shape, pixel, noise, systematics and temperature apply only to the example survey; "
                    f"got the configuration {config}"
                )
            inputs = read_inputs(self._config_file)
            self._survey = inputs.survey
            _require_survey_memory(self._survey)
            self._config_fingerprint = (
                self._config_file.compute_fingerprint() | inputs.compute_model_fingerprint()
            )
        self._survey.resolve_values(options.values)  # fails before the directory is created
        self.result_names = list_survey_files(self._survey)

    def build_settings(self) -> dict[str, Any]:
        stored_options = asdict(self._options)
        if not self._options.temperature:
            del stored_options["temperature"]  # run.json has this key only if it is true
        return self._config_fingerprint | {"mock": stored_options}

    def _build_model_table(self, drawn_values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the ``[model]`` table of the new configuration, which samples every chosen true value."""
        if self._config_file is None:
            table = {}
            configured_names: Sequence[str] = ["A_phi"]
        else:
            table = self._config_file.config.model.model_dump(exclude_defaults=True)
            configured_names = self._config_file.config.sampled_parameters
        fixed_values = table.pop("values", {})
        sampled_names = list(dict.fromkeys([*configured_names, *drawn_values, *self._options.values]))
        for name, partner in DEGENERATE_PAIRS:
            if name in sampled_names and partner in sampled_names:
                sampled_names.remove(name)  # the data cannot distinguish the two
                if name in self._options.values:
                    fixed_values[name] = self._options.values[name]
        table["sample"] = sampled_names
        if fixed_values:
            table["values"] = fixed_values
        return table

    def write_simulation(self, directory: Path) -> dict[str, Any]:
        """Simulate the survey, write its files into ``directory``, and return the true parameter values."""
        rng = make_rng(Stream.SIMULATED_SURVEY, self._options.seed)
        drawn_values = _draw_systematics(rng) if self._options.systematics else {}
        model_table = self._build_model_table(drawn_values)
        true_values = {**model_table.get("values", {}), **drawn_values, **self._options.values}
        simulation = simulate_survey(self._survey, rng, **true_values)
        write_survey(directory, self._survey, simulation, model_table, rng, self._config_file)
        return simulation.values

    def compute_results(self, directory: RunDirectory) -> RunOutput:
        return RunOutput({"truth": self.write_simulation(directory.path)})

    @classmethod
    def run_cli(
        cls,
        config: Annotated[
            str | None, Parameter(help="The analysis.toml of a survey to imitate, in place of the example.")
        ] = None,
        /,
        *,
        out: OutputDirectory,
        assignments: Annotated[
            Sequence[str],
            Parameter(
                name="--set",
                metavar="NAME=VALUE",
                help="A true value, such as A_phi=1.2 or beta=1,0,0. Repeat the flag for each parameter.",
            ),
        ] = (),
        options: Annotated[SimulateOptions, expand_fields(exclude=("values",))] = SimulateOptions(),
        quiet: Quiet = False,
    ) -> Iterator[str]:
        values = dict(_parse_assignment(text) for text in assignments)
        result = run_simulate(config, out, replace(options, values=values))
        yield from cls.format_result(result)
        yield f"Analyse it with: fieldlens sample {result.directory / CONFIG_FILE} --out DIR"


def run_simulate(
    config: PathLike | None, out: PathLike, options: SimulateOptions = SimulateOptions()
) -> RunResult:
    """Write a simulated survey as the input files of an analysis, as ``fieldlens simulate`` does.

    Args:
        config: The configuration of a survey to imitate on its working grid, or None for the example survey.
        out: The output directory, for ``analysis.toml``, the files that it names, ``truth.json`` and
            ``true_kappa.fits``.
        options: The seed, the true values, and the properties of the example survey.

    Returns:
        The directory and the summary, whose ``truth`` has the value of every parameter.

    Raises:
        InputError: If an option or input is invalid, the survey exceeds the memory, or ``out`` contains
            another run.
    """
    return SimulateCommand(config, options).execute(out)
