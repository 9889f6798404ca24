"""Conversion of stored values to uK, with Q and U in the COSMO convention and relative to local north."""

from functools import cached_property

import numpy as np

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.io.fits.read_options import POLARIZATION_CONVENTIONS, ReadOptions
from fieldlens.io.fits.stokes_plane import StokesPlane
from fieldlens.io.fits.units import get_microkelvin_factor
from fieldlens.projection.image_cutout import ImageCutout
from fieldlens.projection.wcs import compute_flattening_angle


class UnitConversion:
    """Converts the unit, the sign of U and the polarization basis. It is reusable for the maps of a stack.

    The headers of ``planes`` define the conversion, unless ``options`` overrides them.
    """

    def __init__(self, planes: list[StokesPlane], options: ReadOptions) -> None:
        self.is_polarized = len(planes) > 1 or planes[0].stokes in ("Q", "U")
        self._cutout = planes[0].cutout
        self._factors = [_get_unit_factor(plane, options.unit) for plane in planes]
        self._is_flattened = False
        if self.is_polarized:
            polarization_planes = planes[-2:]
            has_u_plane = planes[-1].stokes != "Q"
            if (
                has_u_plane
                and (options.convention or _infer_convention(polarization_planes)).upper() == "IAU"
            ):
                self._factors[-1] *= -1
            self._is_flattened = _detect_flattening(polarization_planes, options.flattened)

    @cached_property
    def _unflattening_phase(self) -> np.ndarray:
        assert isinstance(self._cutout, ImageCutout)
        return np.exp(-1j * compute_flattening_angle(self._cutout.wcs, self._cutout.shape))

    def convert_planes(self, planes: list[StokesPlane]) -> np.ndarray:
        """Return the converted values, of shape ``(planes, ...)``. Values that overflow become NaN."""
        values = np.stack([plane.values for plane in planes])
        with np.errstate(over="ignore", invalid="ignore"):
            for plane_values, factor in zip(values, self._factors, strict=True):
                plane_values *= factor
            if self._is_flattened:
                polarization = (values[-2] + 1j * values[-1]) * self._unflattening_phase
                values[-2] = polarization.real
                values[-1] = polarization.imag
        values[np.isinf(values)] = np.nan
        return values


def _get_unit_factor(plane: StokesPlane, unit_override: str | None) -> float:
    """Return the factor to uK. A plane whose header has no unit is in uK."""
    header_units = (plane.keywords[key] for key in ("BUNIT", "UNITS", "UNIT") if key in plane.keywords)
    unit = next(header_units, "uK") if unit_override is None else unit_override
    factor = get_microkelvin_factor(str(unit))
    if factor is None:
        cause = "does not specify a scale" if str(unit).lower() == "tcmb" else "is not a CMB temperature"
        raise MissingOptionError(
            f"{plane.path}: the unit {unit!r} {cause}; set unit='K', 'mK' or 'uK', "
            "or unit='raw' to keep the stored values",
            option_names=["unit"],
        )
    return factor


def _infer_convention(planes: list[StokesPlane]) -> str:
    """Return the sign convention of U in the headers, or the default of the software that wrote them."""
    path = planes[-1].path
    hint = "set convention='COSMO' or 'IAU' to specify the sign of U"
    conventions = {
        str(plane.keywords.get("POLCCONV", plane.keywords.get("POLCONV"))).upper() for plane in planes
    }
    conventions.discard("NONE")
    if len(conventions) > 1 or not conventions.issubset(POLARIZATION_CONVENTIONS):
        raise MissingOptionError(
            f"{path}: POLCCONV must be either COSMO or IAU; got {' and '.join(sorted(conventions))}; {hint}",
            option_names=["convention"],
        )
    if conventions:
        return conventions.pop()
    if any(plane.has_stokes_axis for plane in planes):
        raise MissingOptionError(
            f"{path}: has a STOKES axis and no POLCCONV, for which the default differs between codes; {hint}",
            option_names=["convention"],
        )
    keywords = planes[-1].keywords
    is_spt3g = keywords.get("MAPTYPE") == "FLAT" or "ISWEIGHT" in keywords
    return "IAU" if is_spt3g else "COSMO"


def _detect_flattening(planes: list[StokesPlane], flattened: bool | None) -> bool:
    """Return whether Q and U are relative to the array axes. ``flattened`` overrides the keyword FLATPOL."""
    path = planes[-1].path
    if flattened is None:
        flags = {plane.get_flag("FLATPOL") for plane in planes}
        if len(flags) > 1:
            raise MissingOptionError(
                f"{path}: Q and U have different values of FLATPOL; set flattened=True or False",
                option_names=["flattened"],
            )
        flattened = flags.pop()
    if flattened and (len(planes) == 1 or not isinstance(planes[0].cutout, ImageCutout)):
        raise InputError(f"{path}: flattened polarization (FLATPOL) requires an image with both Q and U")
    return bool(flattened)
