"""Reads and validates a configuration file. Each error names the file, the key and the requirement."""

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from pydantic import ValidationError

from fieldlens.errors import InputError, prefix_errors_with
from fieldlens.instrument import PRIMARY_CHANNEL
from fieldlens.instrument.observables import TEMPERATURE
from fieldlens.instrument.parameters import require_samplable
from fieldlens.io.paths import require_existing_file
from fieldlens.pipeline.config.schema import Config, DataTable, Table

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

MAX_CONFIG_BYTES = 2**20


def _find_table_class(annotation: object) -> type[Table] | None:
    """Return the table class in an annotation such as ``DataTable | None``, if there is one."""
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, Table):
            return candidate
    return None


def _describe_location(location: tuple[int | str, ...]) -> tuple[str, str | None]:
    """Convert pydantic's error location to the name of a key, and the requirement on its value."""
    table_class: type[Table] | None = Config
    keys: list[str] = []
    requirement = None
    for element in map(str, location):
        if keys == ["frequencies"] and "[key]" not in location:
            keys[0] += f".{element}"
        elif table_class and element in table_class.model_fields:
            field = table_class.model_fields[element]
            keys.append(element)
            requirement = field.description
            table_class = _find_table_class(field.annotation)
        else:  # an index in a list, or a member of a union
            break
    if not keys:
        return "outside any table", requirement
    return " ".join([f"[{keys[0]}]", *keys[1:]]), requirement


def _format_validation_error(error: "ErrorDetails") -> str:
    key, requirement = _describe_location(error["loc"])
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}"
    if error["type"] == "missing":
        return f"{key} is missing; it must be {requirement}"
    return f"{key} must be {requirement}; got {error['input']!r:.80}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError("is not UTF-8 text, as a TOML configuration must be") from error
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()
        advice = "strings need straight quotes, with / in paths, and numbers use a decimal point"
        raise InputError(f"is not valid TOML: {error}, in {line[:80]!a}; {advice}") from error
    except RecursionError as error:
        raise InputError("is nested too deeply to be a configuration") from error
    except ValueError as error:  # Python's limit on the digits of an integer
        raise InputError("contains an integer with too many digits") from error


def _validate_channels(config: Config) -> None:
    """Check the requirements that involve several tables."""
    specs = config.channel_specs
    for name, (observable, table, table_name) in specs.items():
        if not table.noise_model_keys:
            requirement = DataTable.model_fields["noise"].description
            raise InputError(f"[{table_name}] noise is missing; it must be {requirement}")
        if table.mask is None and config.masking.depth_threshold is None:
            raise InputError(
                f"[{table_name}] mask is missing; give a FITS file, or depth_threshold in [masking]"
            )
        if table.transfer_simulations and not (name == PRIMARY_CHANNEL and observable.is_polarization):
            raise InputError(
                f"[{table_name}] cannot have transfer_simulations, which applies only to Q and U in [data]"
            )
    primary = specs[PRIMARY_CHANNEL]
    if primary.observable == TEMPERATURE and config.data.transfer_simulations and not primary.table.transfer:
        raise InputError("[temperature] transfer is missing; transfer_simulations applies only to Q and U")


def read_config(path: Path) -> Config:
    """Read a TOML configuration, or raise an ``InputError`` that names the file, the key and the cause."""
    byte_count = require_existing_file(path).stat().st_size
    with prefix_errors_with(path):
        if byte_count > MAX_CONFIG_BYTES:
            raise InputError(
                f"a configuration such as analysis.toml must be at most 1 MB; got {byte_count:,} bytes"
            )
        try:
            config = Config.model_validate(_read_toml(path))
        except ValidationError as error:
            raise InputError(_format_validation_error(error.errors()[0])) from None
        require_samplable(config.sampled_parameters)
        _validate_channels(config)
    return config
