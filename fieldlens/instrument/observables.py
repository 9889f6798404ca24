"""The quantities that a channel can measure: polarization, temperature, or a tracer of the convergence."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from fieldlens.errors import InputError
from fieldlens.expressions import Expression, get_space, scale_template
from fieldlens.fields import Basis, Field, Grid, Space, Spin
from fieldlens.instrument.parameters import is_active
from fieldlens.instrument.polarization_angle import observation_rotation
from fieldlens.operators import Component, Identity, Operator, Rotation

type FieldOrExpression = Field | Expression


def get_field_space(field: FieldOrExpression) -> Space:
    """Return the space of a field, or of an expression for a field."""
    space = get_space(field)
    if space is None:
        raise InputError(f"expected a field or an expression for a field; got {field!r:.80}")
    return space


@dataclass(frozen=True)
class Observable(ABC):
    """The quantity in a channel's maps, and the parts of the instrument model that depend on it.

    Attributes:
        name: The value of the keyword ``sees`` that selects it.
        spin: The spin of the maps.
        unit: The unit of the maps, or None if they are dimensionless.
        auto_spectra: The CMB auto-spectra of the maps.
        required_spectra: The theory spectra that must cover the analysed band.
        is_cmb: Whether the maps contain the lensed CMB.
        is_polarization: Whether the maps are Q and U.
        uses_noise_floor: Whether the noise fill adds a fraction of the signal power.
    """

    name: ClassVar[str]
    spin: ClassVar[Spin] = 0
    unit: ClassVar[str | None] = "uK"
    auto_spectra: ClassVar[tuple[str, ...]]
    required_spectra: ClassVar[tuple[str, ...]]
    is_cmb: ClassVar[bool] = True
    is_polarization: ClassVar[bool] = False
    uses_noise_floor: ClassVar[bool] = False

    def select_component(self, maps: FieldOrExpression) -> Any:
        """Return this observable's component of a field, or of an expression for a field."""
        spin = get_field_space(maps).spin
        if spin == self.spin:
            return maps
        if spin == (0, 2) and self.is_cmb:
            return maps[self.name]  # type: ignore[index]
        raise InputError(self._describe_missing_component())

    @abstractmethod
    def _describe_missing_component(self) -> str:
        """Return the error message for maps of the wrong spin."""

    def build_observation_rotation(self, grid: Grid) -> Operator:
        """Return R_obs, which rotates from the array's axes to local north."""
        return Identity()

    def apply_instrument(
        self,
        beam_transfer: Operator,
        lensed: FieldOrExpression,
        parameters: Mapping[str, Any],
        temperature: Field | None,
    ) -> Any:
        """Apply the beam, the transfer function and any systematics to a field or an expression."""
        return beam_transfer @ self.select_component(lensed)


class Polarization(Observable):
    """Q and U maps, which have a calibration, an angle and leakage from temperature."""

    name = "P"
    spin = 2
    auto_spectra = ("EE", "BB")
    required_spectra = ("EE", "PP")
    is_polarization = True

    def _describe_missing_component(self) -> str:
        return "the model needs Q and U, but the maps have one plane"

    def build_observation_rotation(self, grid: Grid) -> Operator:
        return observation_rotation(grid)

    def apply_instrument(
        self,
        beam_transfer: Operator,
        lensed: FieldOrExpression,
        parameters: Mapping[str, Any],
        temperature: Field | None,
    ) -> Any:
        """The leakage template is the T of ``lensed`` if it has one, and otherwise ``temperature``."""
        lensed_space = get_field_space(lensed)
        angle_deg = parameters["psi_pol_deg"]
        rotation = Rotation(degrees=angle_deg) if is_active(angle_deg) else Identity()
        signal = parameters["P_cal"] * rotation @ beam_transfer @ self.select_component(lensed)
        for stokes in "QU":
            coefficient = parameters[f"eps_{stokes}"]
            if not is_active(coefficient):
                continue
            embedding = Component(Space(lensed_space.grid, self.spin), stokes).H
            if lensed_space.spin != self.spin:
                signal = signal + coefficient * (
                    beam_transfer @ embedding @ TEMPERATURE.select_component(lensed)
                )
            elif temperature is None:
                raise InputError(
                    f"eps_{stokes} leaks temperature into polarization, so the maps must include T"
                )
            else:
                template = embedding @ temperature.to(Basis.STOKES_MAP)
                signal = signal + scale_template(template, f"t_{stokes}", coefficient)
        return signal


class Temperature(Observable):
    """A map of the CMB temperature."""

    name = "T"
    auto_spectra = ("TT",)
    required_spectra = ("TT", "PP")
    uses_noise_floor = True

    def _describe_missing_component(self) -> str:
        return "the model needs a map of T, but these maps are of polarization"


class ConvergenceTracer(Observable):
    """An external map of the lensing convergence, such as one from the CIB or galaxies."""

    name = "kappa"
    unit = None
    auto_spectra = ()
    required_spectra = ("PP",)
    is_cmb = False

    def _describe_missing_component(self) -> str:
        return "the model needs a map of kappa, but these maps are of polarization"


POLARIZATION = Polarization()
TEMPERATURE = Temperature()
CONVERGENCE_TRACER = ConvergenceTracer()
_OBSERVABLES = {observable.name: observable for observable in (POLARIZATION, TEMPERATURE, CONVERGENCE_TRACER)}


def get_observable(name: str) -> Observable:
    """Return the observable that a value of the keyword ``sees`` selects."""
    if name not in _OBSERVABLES:
        raise InputError(f"sees must be one of {', '.join(_OBSERVABLES)}; got {name!r}")
    return _OBSERVABLES[name]
