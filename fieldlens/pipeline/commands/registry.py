"""The list of commands. A new command takes one module and one line in ``COMMAND_PATHS``."""

from pkgutil import resolve_name

from fieldlens.pipeline.commands.base import Command

# In the order of `fieldlens --help`.
COMMAND_PATHS = [
    "fieldlens.pipeline.commands.init:InitCommand",
    "fieldlens.pipeline.commands.check:CheckCommand",
    "fieldlens.pipeline.commands.demo:DemoCommand",
    "fieldlens.pipeline.commands.sample:SampleCommand",
    "fieldlens.pipeline.commands.map:MapCommand",
    "fieldlens.pipeline.commands.muse:MuseCommand",
    "fieldlens.pipeline.commands.qe:QuadraticCommand",
    "fieldlens.pipeline.commands.forecast:ForecastCommand",
    "fieldlens.pipeline.commands.report:ReportCommand",
    "fieldlens.pipeline.commands.simulate:SimulateCommand",
    "fieldlens.pipeline.commands.validate:ValidateCommand",
    "fieldlens.pipeline.commands.neural.simulate:NeuralSimulateCommand",
    "fieldlens.pipeline.commands.neural.train:NeuralTrainCommand",
    "fieldlens.pipeline.commands.neural.predict:NeuralPredictCommand",
    "fieldlens.pipeline.commands.neural.evaluate:NeuralEvaluateCommand",
    "fieldlens.pipeline.commands.neural.reproduce:NeuralReproduceCommand",
]
# The help of each first word that several commands share.
GROUP_DESCRIPTIONS = {"neural": "Reconstruct the lensing with the neural networks of Li et al. 2022."}


def load_commands() -> dict[str, type[Command]]:
    """Import every command, and return the classes by name."""
    commands = [resolve_name(path) for path in COMMAND_PATHS]
    return {command.name: command for command in commands}
