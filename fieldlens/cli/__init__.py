"""The command line."""

from fieldlens.cli.main import main
from fieldlens.cli.parser import generate_command_reference

__all__ = ["generate_command_reference", "main"]
