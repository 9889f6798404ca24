"""The tables that describe channels: how they inherit keys, and which channels they define."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from fieldlens.errors import InputError
from fieldlens.instrument import PRIMARY_CHANNEL
from fieldlens.instrument.observables import CONVERGENCE_TRACER, POLARIZATION, TEMPERATURE, Observable
from fieldlens.pipeline.config.key_roles import KeyRole, select_keys

if TYPE_CHECKING:
    from fieldlens.pipeline.config.schema import Config, DataTable

# A TOML value before validation. Anything that is not a table passes through, for the schema to reject.
type RawValue = Any

_TRACER_DEFAULTS = {"beam": 0.0, "unit": "raw"}


class ChannelSpec(NamedTuple):
    """One channel of a configuration: its observable, its settings, and the name of their TOML table."""

    observable: Observable
    table: "DataTable"
    table_name: str


def _lowercase_keys(table: RawValue) -> RawValue:
    """Lowercase the keys, unless two differ only in case, which the schema must be able to report."""
    if not isinstance(table, dict):
        return table
    lowercased = {key.lower(): value for key, value in table.items()}
    return lowercased if len(lowercased) == len(table) else table


def _inherit_keys(
    table: RawValue, parent: RawValue, schema: type["DataTable"], excluded_keys: Collection[str] = ()
) -> RawValue:
    """Add the keys of ``parent`` that ``table`` omits, except for the noise keys and ``excluded_keys``."""
    table = _lowercase_keys(table)
    parent = _lowercase_keys(parent)
    if not (isinstance(table, dict) and isinstance(parent, dict)):
        return table
    if global_keys := select_keys(schema, KeyRole.GLOBAL) & table.keys():
        raise ValueError(f"{min(global_keys)} belongs in [data], and applies to all channels")
    excluded = {*excluded_keys, *select_keys(schema, KeyRole.NOISE), "transfer_simulations", "temperature"}
    if not table.get("ell_knee"):
        excluded.add("knee_slope")  # it has no effect without ell_knee
    if "beam" in table:
        excluded |= select_keys(schema, KeyRole.BEAM)
    if "maps" in table:
        excluded.add("layers")
    return {key: value for key, value in parent.items() if key not in excluded} | table


def _complete_frequency_table(table: RawValue, data: RawValue, schema: type["DataTable"]) -> RawValue:
    """Apply inheritance to one table of ``[frequencies]`` and to its ``temperature`` subtable."""
    table = _inherit_keys(
        table, data, schema, {"maps", "foreground_weight", *select_keys(schema, KeyRole.BEAM)}
    )
    if not (isinstance(table, dict) and "temperature" in table):
        return table
    parent = dict(table)
    # The subtable may have an ell_knee although the frequency has none, and thus no inherited knee_slope.
    if isinstance(data, dict) and "knee_slope" in data:
        parent.setdefault("knee_slope", data["knee_slope"])
    return table | {"temperature": _inherit_keys(table["temperature"], parent, schema)}


def apply_inheritance(document: dict[str, RawValue], schema: type["DataTable"]) -> dict[str, RawValue]:
    """Return a copy of a TOML document in which each channel's table has its inherited keys.

    Args:
        document: The tables of a configuration, before validation.
        schema: The class whose fields declare the roles of the keys.
    """
    tables = dict(_lowercase_keys(document))
    data = _lowercase_keys(tables.get("data"))
    if isinstance(tables.get("frequencies"), dict):
        tables["frequencies"] = {
            name: _complete_frequency_table(table, data, schema)
            for name, table in tables["frequencies"].items()
        }
    if isinstance(tables.get("tracer"), dict):
        inherited_keys = select_keys(schema, KeyRole.GLOBAL) | select_keys(schema, KeyRole.MASK)
        excluded_keys = schema.model_fields.keys() - inherited_keys
        tables["tracer"] = _TRACER_DEFAULTS | _inherit_keys(tables["tracer"], data, schema, excluded_keys)
    if "temperature" in tables:
        tables["temperature"] = _inherit_keys(tables["temperature"], data, schema)
    return tables


class _FrequencyTables(NamedTuple):
    """The polarization and temperature tables of one frequency."""

    channel_name: str
    polarization: "DataTable"
    polarization_name: str
    temperature: "DataTable | None"
    temperature_name: str


def _list_frequencies(config: "Config") -> list[_FrequencyTables]:
    frequencies = [_FrequencyTables(PRIMARY_CHANNEL, config.data, "data", config.temperature, "temperature")]
    for name, table in config.frequencies.items():
        table_name = f"frequencies.{name}"
        frequencies.append(
            _FrequencyTables(f"d_{name}", table, table_name, table.temperature, f"{table_name}.temperature")
        )
    return frequencies


def build_channel_specs(config: "Config") -> dict[str, ChannelSpec]:
    """Return the channels of a configuration by name, starting with the primary channel."""
    frequencies = _list_frequencies(config)
    has_temperature = any(frequency.temperature for frequency in frequencies)
    fields = config.model.fields or ("TP" if has_temperature else "P")
    named_specs = []
    for name, polarization, polarization_name, temperature, temperature_name in frequencies:
        if temperature is None and (fields == "T" or (fields == "TP" and not has_temperature)):
            raise InputError(f'fields is "{fields}", so [{temperature_name}] must give the noise of T')
        if "P" in fields:
            named_specs.append((name, ChannelSpec(POLARIZATION, polarization, polarization_name)))
        if "T" in fields and temperature:
            channel_name = name if fields == "T" else f"{name}_T"
            named_specs.append((channel_name, ChannelSpec(TEMPERATURE, temperature, temperature_name)))
    if config.tracer:
        named_specs.append(("d_kappa", ChannelSpec(CONVERGENCE_TRACER, config.tracer, "tracer")))
    specs = dict(named_specs)
    if len(specs) < len(named_specs):
        raise InputError(f"a frequency cannot be named T or kappa; got {', '.join(config.frequencies)}")
    return specs
