"""The tables and keys of ``analysis.toml``. Each key is declared here, with its type, default and roles."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fieldlens.errors import InputError
from fieldlens.instrument import masks
from fieldlens.instrument.channel import DEFAULT_MIN_TRANSFER, DEFAULT_NOISE_FLOOR
from fieldlens.instrument.oversampling import MAX_OVERSAMPLING
from fieldlens.instrument.parameters import PARAMETERS, require_samplable
from fieldlens.instrument.survey import A_PHI_WINDOW
from fieldlens.pipeline.config.channel_tables import (
    ChannelSpec,
    RawValue,
    apply_inheritance,
    build_channel_specs,
)
from fieldlens.pipeline.config.key_roles import KeyRole, select_keys
from fieldlens.theory.beam import MAX_ERROR_MODES

PARAMETER_NAMES_BY_LOWERCASE = {name.lower(): name for name in PARAMETERS}
_MAX_FREQUENCIES = 20

Layers = int | str | list[int | str] | None


def _wrap_string_in_list(value: RawValue) -> RawValue:
    return [value] if isinstance(value, str) else value


def _uppercase_keys(table: RawValue) -> RawValue:
    return {key.upper(): value for key, value in table.items()} if isinstance(table, dict) else table


def _normalize_fields(value: RawValue) -> RawValue:
    """Convert a spelling such as ``t+p`` to ``TP``."""
    return value.upper().replace("+", "") if isinstance(value, str) else value


def _lowercase_string(value: RawValue) -> RawValue:
    return value.lower() if isinstance(value, str) else value


def normalize_parameter_name(name: object) -> str:
    """Return the model's spelling of a parameter name that is given in any letter case."""
    canonical_name = PARAMETER_NAMES_BY_LOWERCASE.get(str(name).strip().lower())
    if canonical_name is None:
        raise InputError(f"cannot sample {name!r}; choose from: {', '.join(PARAMETERS)}")
    return canonical_name


def _normalize_parameter_keys(table: RawValue) -> RawValue:
    if not isinstance(table, dict):
        return table
    return {normalize_parameter_name(name): value for name, value in table.items()}


class Table(BaseModel):
    """A TOML table with case-insensitive keys. A field's description completes the words "KEY must be"."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, table: RawValue) -> RawValue:
        """Lowercase the keys, and reject unknown and duplicate ones."""
        if not isinstance(table, dict):
            return table
        normalized = {}
        for key, value in table.items():
            if key.lower() in normalized:
                raise ValueError(f"the key {key.lower()!r} is given twice, in different letter cases")
            if key.lower() not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {cls._suggest_correction(key.lower())}")
            normalized[key.lower()] = value
        return normalized

    @classmethod
    def _suggest_correction(cls, unknown_key: str) -> str:
        for table_name, field in Config.model_fields.items():
            if unknown_key in getattr(field.annotation, "model_fields", ()):
                return f"it belongs under [{table_name}]"
        if matches := difflib.get_close_matches(unknown_key, cls.model_fields, 1):
            return f"did you mean {matches[0]!r}?"
        return f"the keys are: {', '.join(cls.model_fields)}"

    def get_values(self, role: KeyRole) -> dict[str, Any]:
        """Return the values of the keys that have ``role``, in the order of their declaration."""
        return self.model_dump(include=select_keys(type(self), role))


class PatchTable(Table):
    """The key ``patch``: the arguments of ``Patch``."""

    centre_deg: list[float] = Field(min_length=2, max_length=2, description="two angles, such as [30, -50]")
    size_deg: float | list[float] = Field(description="a side, or a height and a width")
    pixel_arcmin: float | None = Field(default=None, description="a positive number")
    frame: str = Field(default="equatorial", description='"equatorial", "galactic" or "ecliptic"')


class DataTable(Table):
    """``[data]``, ``[temperature]`` or ``[tracer]``: the maps and the instrument of one channel."""

    maps: Annotated[list[str], BeforeValidator(_wrap_string_in_list), KeyRole.FILE] = Field(
        min_length=1, description="a FITS file, or a list of one file per Stokes parameter"
    )
    mask: Annotated[str | None, KeyRole.FILE, KeyRole.MASK] = Field(default=None, description="a FITS file")
    beam: Annotated[str | Annotated[float, Field(ge=0)], KeyRole.FILE, KeyRole.BEAM] = Field(
        description="a table, or a Gaussian FWHM in arcmin"
    )
    beam_covariance: Annotated[str | None, KeyRole.FILE, KeyRole.BEAM] = Field(
        default=None, description="a table of l and the covariance of B_l"
    )
    beam_modes: Annotated[int | None, KeyRole.BEAM] = Field(
        default=None, ge=1, le=MAX_ERROR_MODES, description=f"an integer from 1 to {MAX_ERROR_MODES}"
    )
    pixel_window: bool | Annotated[float, Field(gt=0)] = Field(
        default=False, description="true, false, or a pixel side in arcmin"
    )
    noise: Annotated[
        Annotated[float, Field(gt=0)] | str | None, KeyRole.FILE, KeyRole.NOISE, KeyRole.NOISE_MODEL
    ] = Field(default=None, description="a positive number of uK arcmin, or a FITS stack of noise maps")
    depth: Annotated[str | None, KeyRole.FILE, KeyRole.NOISE, KeyRole.NOISE_MODEL] = Field(
        default=None, description="a FITS map in uK arcmin"
    )
    ell_knee: Annotated[float, KeyRole.NOISE] = Field(
        default=0.0, ge=0, description="a non-negative multipole"
    )
    knee_slope: float = Field(default=2.0, gt=0, le=6, description="a positive number up to 6")
    observations: Annotated[str | None, KeyRole.FILE, KeyRole.NOISE, KeyRole.NOISE_MODEL] = Field(
        default=None, description="a FITS stack of maps"
    )
    weights: Annotated[str | None, KeyRole.FILE, KeyRole.NOISE] = Field(
        default=None, description="a FITS stack of inverse variances"
    )
    transfer: Annotated[str | None, KeyRole.FILE] = Field(
        default=None, description="a FITS image over the Fourier modes"
    )
    transfer_centred: bool | None = Field(default=None, description="true or false")
    transfer_simulations: Annotated[list[str] | None, KeyRole.FILE] = Field(
        default=None,
        min_length=2,
        max_length=2,
        description="two FITS stacks: the observed simulations, and the projected ones",
    )
    least_transfer: Annotated[float, KeyRole.CHANNEL_OPTION] = Field(
        default=DEFAULT_MIN_TRANSFER, ge=0, le=1, description="a number from 0 to 1"
    )
    downgrade: Annotated[int, KeyRole.GLOBAL] = Field(default=1, ge=1, description="a positive integer")
    ell_min: float = Field(ge=0, description="a non-negative multipole")
    ell_max: float = Field(gt=0, description="a positive multipole")
    unit: str | None = Field(default=None, description='"K", "mK", "uK" or "raw"')
    convention: str | None = Field(default=None, description='"COSMO" or "IAU"')
    column: Annotated[int | str | None, KeyRole.BEAM] = Field(
        default=None, description="the name or index of the beam's column"
    )
    normalize: Annotated[bool | None, KeyRole.BEAM] = Field(default=None, description="true or false")
    fill_seed: Annotated[int, KeyRole.GLOBAL] = Field(default=0, ge=0, description="a non-negative integer")
    noise_spectrum: Annotated[str | None, KeyRole.FILE, KeyRole.NOISE, KeyRole.NOISE_MODEL] = Field(
        default=None, description="a table of l and the raw spectrum N_l"
    )
    b_ell_min: Annotated[float, KeyRole.CHANNEL_OPTION] = Field(
        default=0.0, ge=0, description="a non-negative multipole"
    )
    foreground_weight: Annotated[float, KeyRole.CHANNEL_OPTION] = Field(default=1.0, description="a number")
    noise_floor: Annotated[float, KeyRole.CHANNEL_OPTION] = Field(
        default=DEFAULT_NOISE_FLOOR, ge=0, le=1, description="a number from 0 to 1"
    )
    patch: Annotated[PatchTable | None, KeyRole.GLOBAL] = Field(
        default=None, description="a table such as {centre_deg = [30, -50], size_deg = 10}"
    )
    coordsys: str | None = Field(default=None, description='"equatorial", "galactic" or "ecliptic"')
    layers: Layers = Field(default=None, description="names or indices of HDUs or columns")
    mask_layers: Annotated[Layers, KeyRole.MASK] = Field(
        default=None, description="the name or index of an HDU or column"
    )
    weighted: bool | None = Field(default=None, description="true or false")
    flattened: bool | None = Field(default=None, description="true or false")
    angle_unit: Annotated[str | None, KeyRole.BEAM] = Field(
        default=None, description='a unit such as "arcmin"'
    )

    @property
    def noise_model_keys(self) -> list[str]:
        """The keys that are set, among those that select a noise model."""
        return [key for key, value in self.get_values(KeyRole.NOISE_MODEL).items() if value is not None]

    @model_validator(mode="after")
    def _reject_conflicting_keys(self) -> Self:
        noise_keys = self.noise_model_keys
        if len(noise_keys) > 1:
            alternatives = ", ".join(self.get_values(KeyRole.NOISE_MODEL))
            raise ValueError(f"give only one of {alternatives}; got {' and '.join(noise_keys)}")
        if self.ell_knee and (self.observations or self.noise_spectrum or isinstance(self.noise, str)):
            raise ValueError(f"the file in {noise_keys[0]} determines the 1/f spectrum, so omit ell_knee")
        if self.weights and not self.observations:
            raise ValueError("weights requires observations, which is missing")
        if self.transfer and self.transfer_simulations:
            raise ValueError("give transfer or transfer_simulations, not both")
        return self


class FrequencyTable(DataTable):
    """``[frequencies.NAME]``: the maps of an additional frequency."""

    temperature: DataTable | None = Field(default=None, description="a table with the noise of T")


class MaskingTable(Table):
    """``[masking]``: the masks that are built from the noise depth and from a source catalogue."""

    depth_threshold: float | None = Field(
        default=None, gt=1, description="a ratio of variances above 1, such as 5"
    )
    taper: float = Field(
        default=masks.BORDER_TAPER_ARCMIN, ge=0, description="a non-negative width in arcmin"
    )
    sources: Annotated[str | None, KeyRole.FILE] = Field(default=None, description="a catalogue")
    source_radius: float = Field(
        default=masks.SOURCE_RADIUS_ARCMIN, ge=0, description="a non-negative radius in arcmin"
    )
    source_taper: float = Field(
        default=masks.SOURCE_TAPER_ARCMIN, ge=0, description="a non-negative width in arcmin"
    )

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        prerequisites = {"taper": "depth_threshold", "source_radius": "sources", "source_taper": "sources"}
        for key, prerequisite in prerequisites.items():
            if key in self.model_fields_set and getattr(self, prerequisite) is None:
                raise ValueError(f"{key} has no effect without {prerequisite}")
        return self


class SpectraOptions(Table):
    """The keyword arguments of ``read_spectra``."""

    unit: str | None = Field(default=None, description='"uK^2", "mK^2", "K^2" or "dimensionless"')
    scaling: str | None = Field(default=None, description='"Dl" or "Cl"')
    potential: str | None = Field(default=None, description='a convention such as "Cl_kappa"')
    lensed: bool | None = Field(default=None, description="true or false")

    def get_options(self) -> dict[str, Any]:
        """Return the keyword arguments that the configuration sets."""
        return self.model_dump(include=set(SpectraOptions.model_fields), exclude_none=True)


class TheoryTable(SpectraOptions):
    """``[theory]``: the unlensed spectra."""

    spectra: Annotated[str | None, KeyRole.FILE] = Field(
        default=None, description="a table of unlensed spectra"
    )

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        options = self.get_options()
        if options and self.spectra is None:
            raise ValueError(f"{min(options)} has no effect without spectra")
        return self


class ForegroundTable(SpectraOptions):
    """``[foreground]``: the spectra of a Gaussian foreground."""

    spectra: Annotated[str, KeyRole.FILE] = Field(description="a table of spectra")


class ModelTable(Table):
    """``[model]``: the parameters, and the numerical settings of the model."""

    sample: Annotated[
        list[Annotated[str, BeforeValidator(normalize_parameter_name)]], BeforeValidator(_wrap_string_in_list)
    ] = Field(default=["A_phi"], description='a list of parameters, such as ["A_phi"]')
    values: Annotated[dict[str, float | list[float]], BeforeValidator(_normalize_parameter_keys)] = Field(
        default={}, description="a table of values, such as {P_cal = 1.05}"
    )
    a_phi_window: list[float] = Field(
        default=list(A_PHI_WINDOW),
        min_length=2,
        max_length=2,
        description="two multipoles, such as [100, 2000]",
    )
    lensing_like: Annotated[Literal["safe", "paper"], BeforeValidator(_lowercase_string)] = Field(
        default="safe", description='"safe" or "paper"'
    )
    fields: Annotated[Literal["P", "T", "TP"] | None, BeforeValidator(_normalize_fields)] = Field(
        default=None, description='"P", "T" or "TP"'
    )
    oversample: float | None = Field(
        default=None, ge=1, le=MAX_OVERSAMPLING, description=f"a number from 1 to {MAX_OVERSAMPLING:g}"
    )
    dtype: Annotated[Literal["float32", "float64"], BeforeValidator(_lowercase_string)] = Field(
        default="float32", description='"float32" or "float64"'
    )

    @model_validator(mode="after")
    def _require_samplable(self) -> Self:
        require_samplable(self.sample)
        return self


def _flatten_tables(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Replace nested tables by dotted keys."""
    flattened: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flattened |= _flatten_tables(value, f"{prefix}{key}.")
        else:
            flattened[prefix + key] = value
    return flattened


class Config(Table):
    """The content of a configuration file."""

    data: DataTable = Field(description="a table that starts with the line [data]")
    temperature: DataTable | None = Field(default=None, description="a table with the noise of T")
    frequencies: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9]{1,20}$")], FrequencyTable] = Field(
        default={},
        max_length=_MAX_FREQUENCIES,
        description="tables named in letters and digits: [frequencies.90]",
    )
    tracer: DataTable | None = Field(default=None, description="a table with a map of kappa and its noise")
    masking: MaskingTable = Field(
        default=MaskingTable(), description="a table that starts with the line [masking]"
    )
    theory: TheoryTable = Field(
        default=TheoryTable(), description="a table that starts with the line [theory]"
    )
    foreground: ForegroundTable | None = Field(default=None, description="a table with its spectra")
    bandpowers: Annotated[
        dict[Literal["PP", "TT", "TE", "EE", "BB"], list[float]], BeforeValidator(_uppercase_keys)
    ] = Field(default={}, description="edges for some of PP, TT, TE, EE and BB, such as PP = [100, 300, 900]")
    model: ModelTable = Field(default=ModelTable(), description="a table that starts with the line [model]")

    @model_validator(mode="before")
    @classmethod
    def _apply_inheritance(cls, document: dict[str, RawValue]) -> dict[str, RawValue]:
        return apply_inheritance(document, DataTable)

    @property
    def channel_specs(self) -> dict[str, ChannelSpec]:
        """The channels by name, starting with the primary channel."""
        return build_channel_specs(self)

    @property
    def sampled_parameters(self) -> list[str]:
        """The parameters to infer, including all bandpowers. PP bandpowers replace the default A_phi."""
        replaces_default = "PP" in self.bandpowers and "sample" not in self.model.model_fields_set
        names = [] if replaces_default else list(self.model.sample)
        names += [f"A_{spectrum_name}" for spectrum_name in self.bandpowers]
        return list(dict.fromkeys(names))

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, under the keys that ``run.json`` stores.

        Defaults are omitted so that a key which a later release adds does not change a run's fingerprint.
        """
        tables = self.model_dump(exclude_defaults=True)
        settings: dict[str, Any] = {}
        for table_name in ("data", "masking", "model"):
            settings |= tables.pop(table_name, {})
        if "theory" in tables:
            # The other keys of [theory] keep their prefix, since [data] has a unit too.
            settings["spectra"] = tables["theory"].pop("spectra")
        return settings | _flatten_tables(tables)


FILE_KEYS = frozenset(
    key
    for table_class in (FrequencyTable, MaskingTable, TheoryTable, ForegroundTable)
    for key in select_keys(table_class, KeyRole.FILE)
)
