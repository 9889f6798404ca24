"""``fieldlens check``: the comparison of maps with their model, without a run."""

from collections.abc import Iterator

from fieldlens.errors import InputError
from fieldlens.instrument.data_checks import Mismatch
from fieldlens.io.paths import PathLike
from fieldlens.pipeline.commands.base import Command
from fieldlens.pipeline.commands.options import ConfigPath
from fieldlens.pipeline.loading.analysis import load_analysis


class CheckCommand(Command):
    """Compare the maps with the model."""

    name = "check"

    @classmethod
    def run_cli(cls, config: ConfigPath, /) -> Iterator[str]:
        mismatches = run_check(config)
        yield from (f"Warning: {mismatch.text}." for mismatch in mismatches if not mismatch.is_fatal)
        if fatal_messages := [mismatch.text for mismatch in mismatches if mismatch.is_fatal]:
            raise InputError(f"{config}: {'; and '.join(fatal_messages)}")
        yield "Nothing would stop a run." if mismatches else "The spectra of the maps agree with the model."


def run_check(config: PathLike) -> list[Mismatch]:
    """Build the model as a run would, and compare the maps with it.

    Args:
        config: The path of the configuration file.

    Returns:
        The mismatches, each with its ``text`` and whether it ``is_fatal`` to a run. The list is empty if the
        maps agree with the model.

    Raises:
        InputError: If the configuration, or a file that it names, is invalid.
    """
    return load_analysis(config).assessment.mismatches
