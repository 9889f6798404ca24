"""The entry point: prints a command's lines, warnings and errors, and returns its exit status."""

import signal
import sys
import warnings
from collections.abc import Sequence

from fieldlens.cli.parser import parse_command_line
from fieldlens.errors import FieldlensError, InputError
from fieldlens.runtime import Terminated


def _print_message(message: str) -> None:
    print(f"fieldlens: {message}", file=sys.stderr)


def _print_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    _print_message(f"warning: {message}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after ``fieldlens``; by default ``sys.argv[1:]``.

    Returns:
        The exit status: 0 for a completed run, 2 for invalid input, 1 for any other failure, or 128 plus the
        number of the signal that interrupted the run.

    Raises:
        SystemExit: With status 0, after ``--help`` or ``--version``.
    """
    try:
        lines = parse_command_line(sys.argv[1:] if argv is None else argv)
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            for line in lines:
                print(line, flush=True)
    except FieldlensError as error:
        _print_message(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except MemoryError as error:
        _print_message(
            f"error: out of memory ({str(error) or 'an allocation failed'}): "
            "raise the memory limit, or use a smaller patch, downgrade or fewer workers"
        )
        return 1
    except KeyboardInterrupt as interrupt:
        _print_message("interrupted; the same command resumes from the last checkpoint")
        return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
    return 0
