"""Builds a survey's posterior from the inputs of a configuration."""

from dataclasses import dataclass
from typing import Any

from fieldlens.backends import NO_PLANS, get_backend, use_plans
from fieldlens.errors import prefix_errors_with
from fieldlens.fields import Basis, Field
from fieldlens.instrument import PRIMARY_CHANNEL, Frame, Survey
from fieldlens.io.paths import PathLike
from fieldlens.model import Posterior
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.loading.preflight import Assessment, assess_inputs
from fieldlens.pipeline.loading.survey_loader import SurveyInputs, read_inputs
from fieldlens.runtime.random_streams import Stream, make_rng

# These only set the prior of the potential, which is part of the definition of its MAP estimate.
LENSING_AMPLITUDES = frozenset({"A_phi", "A_PP"})


@dataclass(frozen=True)
class Analysis:
    """A survey, its data and its posterior, as ``load_analysis`` returns them.

    Attributes:
        config_file: The configuration and its path.
        inputs: The content of the configuration's files, on the working grid.
        assessment: The mismatches between the maps and their model, and the fitted instrument parameters.
        noise_fills: The noise that was added to the masked maps, by channel name, in pixel space and in the
            unit of the maps.
        device_survey: The survey on the posterior's backend.
        posterior: The posterior of the unlensed CMB ``f``, the potential ``phi`` and the sampled
            parameters, given the data of every channel.
    """

    config_file: ConfigFile
    inputs: SurveyInputs
    assessment: Assessment
    noise_fills: dict[str, Field]
    device_survey: Survey
    posterior: Posterior

    @property
    def frame(self) -> Frame:
        """The conversion between the working grid and the grid of the files, after any downgrading."""
        return self.inputs.frame

    @property
    def survey(self) -> Survey:
        """The survey on the working grid, on the CPU."""
        return self.inputs.survey

    def compute_fingerprint(self, fixes_parameters: bool = False) -> dict[str, Any]:
        """Compute the settings that a stored run must match to be resumed with this analysis.

        Args:
            fixes_parameters: Whether the run fixes the posterior's parameters at fitted values, as ``map``
                does, in place of inferring them.

        Returns:
            The non-default settings with a SHA-256 digest in place of each path, the properties of the model
            that the settings do not determine, and the backend. All values can be stored as JSON.
        """
        fitted_parameters = set(self.assessment.added_parameters)
        if fixes_parameters:
            fitted_parameters |= self.posterior.parameters.keys() - LENSING_AMPLITUDES
        return (
            self.config_file.compute_fingerprint()
            | self.inputs.compute_model_fingerprint(fitted_parameters)
            | {"backend": self.posterior.device.name}
        )


@use_plans(NO_PLANS)  # so that a resumed run has the same data, bit for bit
def build_analysis(
    config_file: ConfigFile,
    inputs: SurveyInputs,
    assessment: Assessment,
    backend: str,
    *fill_indices: int,
    windows: bool = False,
) -> Analysis:
    """Mask the maps, add the noise fill and build the posterior. The data are the same on every backend.

    Args:
        config_file: The configuration.
        inputs: The content of its files.
        assessment: The result of ``assess_inputs``, whose added parameters are sampled too.
        backend: The backend of the posterior.
        *fill_indices: Select an independent noise fill, for example for each simulation of a validation.
        windows: Whether the posterior gets the parameters that MUSE needs for window functions.
    """
    config = config_file.config
    rng = make_rng(Stream.NOISE_FILL, config.data.fill_seed, *fill_indices)
    data = {}
    noise_fills = {}
    for name, channel in inputs.survey.channels.items():
        with prefix_errors_with(*config_file.resolve_map_paths(name)):
            masked_maps = channel.apply_masks(inputs.maps_by_channel[name])
        noise_fill = channel.draw_noise_fill(rng)
        data[name] = (masked_maps + noise_fill).to_backend(backend)
        noise_fills[name] = noise_fill.to(Basis.STOKES_MAP)
    primary_maps = inputs.maps_by_channel[PRIMARY_CHANNEL]
    temperature = primary_maps["T"].to_backend(backend) if primary_maps.spin == (0, 2) else None
    initial_values = {name: assessment.fits[name].value for name in assessment.added_parameters}
    with prefix_errors_with(config_file.path):
        device_survey = inputs.survey.to_backend(backend)
        posterior = device_survey.posterior(
            data,
            [*config.sampled_parameters, *assessment.added_parameters],
            temperature,
            windows=windows,
            **config.model.values | initial_values,
        )
    return Analysis(config_file, inputs, assessment, noise_fills, device_survey, posterior)


@use_plans(NO_PLANS)
def load_analysis(path: PathLike, backend: str = "cpu") -> Analysis:
    """Read a configuration and its files, and build the posterior that the commands use.

    The maps are compared with their model first. An instrument parameter whose default they reject is added
    to the sampled parameters. Mismatches do not raise: they are listed in ``assessment.mismatches``.

    Args:
        path: The TOML configuration. Relative paths in it start at its directory.
        backend: ``"cpu"`` or ``"cuda"``, the device of the posterior. The data are the same on both.

    Returns:
        The survey, the data and the posterior, on the working grid. ``frame.leave`` converts a map on that
        grid to the grid of the files.

    Raises:
        InputError: If the backend is unavailable, a setting is invalid, a file is missing, corrupt or
            inconsistent with the others, or the working grid cannot fit in memory.

    Example:
        >>> posterior = fl.pipeline.load_analysis("analysis.toml").posterior
    """
    get_backend(backend)  # fails before any file is read
    config_file = ConfigFile.read(path)
    inputs = read_inputs(config_file)
    return build_analysis(config_file, inputs, assess_inputs(config_file, inputs), backend)
