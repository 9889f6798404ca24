"""The parser, which cyclopts derives from the registered commands and their options."""

import inspect
import re
from collections.abc import Iterator, Sequence

from cyclopts import App, ArgumentCollection, CycloptsError, Group, Parameter

from fieldlens.errors import InputError
from fieldlens.pipeline.commands.options import format_default
from fieldlens.pipeline.commands.registry import GROUP_DESCRIPTIONS, load_commands
from fieldlens.version import __version__

# A flag has no negative form, the last of repeated values is used, and no value is parsed as JSON.
_DEFAULT_PARAMETER = Parameter(
    negative=(), allow_repeating=True, json_dict=False, json_list=False, show_default=format_default
)


def _reject_rounded_integers(arguments: ArgumentCollection) -> None:
    """Reject ``--steps 2.5``, which cyclopts would round."""
    for argument in arguments:
        values = argument.value if isinstance(argument.value, tuple) else [argument.value]
        for token, value in zip(argument.tokens, values, strict=False):
            if type(value) is int and not re.fullmatch(r"[+-]?[\d_]+", token.value.strip()):
                raise ValueError(f"It must be an integer; got {token.value}.")


def build_parser() -> App:
    """Build the parser. Calling it prints any requested help, and returns a command's generator or None."""
    parser = App(
        name="fieldlens",
        help="Bayesian lensing of the CMB.",
        version=f"fieldlens {__version__}",
        default_parameter=_DEFAULT_PARAMETER,
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    for position, (full_name, command) in enumerate(load_commands().items()):
        group_name, _, name = full_name.rpartition(" ")
        if group_name and group_name not in parser:
            parser.command(
                App(
                    name=group_name,
                    help=GROUP_DESCRIPTIONS[group_name],
                    sort_key=position,
                    default_parameter=_DEFAULT_PARAMETER,
                )
            )
        parent = parser[group_name] if group_name else parser
        parent.command(
            command.get_cli_function(),
            name=name,
            help=inspect.getdoc(command),
            sort_key=position,
            group_parameters=Group("Options", validator=_reject_rounded_integers),
        )
    return parser


def _drop_overridden_lists(command_parser: App, arguments: Sequence[str]) -> list[str]:
    """Keep only the last occurrence of a flag such as ``--bins``, whose values cyclopts would concatenate."""
    list_flags = {
        name
        for argument in command_parser.assemble_argument_collection()
        if argument.parameter.consume_multiple
        for name in argument.names
    }
    flags = [word.partition("=")[0] for word in arguments]
    selected = []
    is_overridden = False
    for index, word in enumerate(arguments):
        if word.startswith("--"):
            is_overridden = flags[index] in list_flags and flags[index] in flags[index + 1 :]
        if not is_overridden:
            selected.append(word)
    return selected


def parse_command_line(arguments: Sequence[str]) -> Iterator[str]:
    """Return the command as a generator of terminal lines. It runs while the generator is consumed.

    Raises:
        InputError: If the arguments are invalid.
        SystemExit: With status 0, after printing the help or the version.
    """
    parser = build_parser()
    command_words, parsers, remaining_arguments = parser.parse_commands(arguments)
    if parsers[-1].default_command is None and not remaining_arguments:
        raise InputError(f"a command is required; see {' '.join(['fieldlens', *command_words])} --help")
    if " ".join(command_words) in load_commands():  # not a group, --help or --version
        arguments = _drop_overridden_lists(parsers[-1], arguments)
    try:
        lines = parser(arguments)
    except CycloptsError as error:
        raise InputError(str(error)) from error
    if lines is None:
        raise SystemExit(0)
    return lines


def generate_command_reference(heading_level: int = 1) -> str:
    """Return the help of every command and option as Markdown, with its title at ``heading_level``."""
    return build_parser().generate_docs("markdown", heading_level=heading_level, flatten_commands=False)
