"""Conversion of radial beam profiles, which are tabulated by angle, to B_l."""

import math
import re

import numpy as np

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.fields.multipoles import to_wavenumber
from fieldlens.io.tables.text_parser import MULTIPOLE_NAMES, TextTable
from fieldlens.theory import Beam

_UNITS_IN_RADIANS = {"deg": math.pi / 180, "arcmin": math.pi / 10800, "arcsec": math.pi / 648000, "rad": 1.0}
_ANGLE_NAME = re.compile(r"(r|rad|radius|radians?|theta|angle|deg|degrees?|arcmin|arcsec)([^a-z].*)?")
_UNIT_PATTERN = r"(deg|arcmin|arcsec|rad)(?:rees?|utes?|onds?|ians?|s)?\b"
_UNIT_AFTER_NAME_PATTERN = rf"\b(?:r|rad|radius|theta|angle)[\s_/\[(]+(?:in )?{_UNIT_PATTERN}"
# Angles are in degrees if that gives a FWHM in this range. Any other unit would give a FWHM that is
# implausible for a lensing experiment.
_TYPICAL_FWHM_ARCMIN = (0.7, 20)
_MAX_RADIUS_IN_FWHM = 1000
_MULTIPOLE_SAMPLE_COUNT = 1500


def find_angle_column(table: TextTable) -> int:
    """Return the index of the first column that is named as an angle, or 0."""
    return min(_find_named_angle_columns(table), default=0)


def is_radial_profile(table: TextTable) -> bool:
    """Return whether the header or the values of the first column indicate angles instead of multipoles."""
    if MULTIPOLE_NAMES.intersection(table.names):
        return False
    first_column = table.rows[:, 0]
    step_count = len(np.unique(first_column)) - 1
    has_steps_below_one = first_column.max() < first_column.min() + 0.9 * step_count
    is_small_and_fractional = first_column.max() < 100 and np.any(first_column % 1)
    return bool(has_steps_below_one or is_small_and_fractional or _find_named_angle_columns(table))


def transform_radial_profile(table: TextTable, profile: np.ndarray, angle_unit: str | None) -> Beam:
    """Return the Legendre transform, with B_0 = 1, of ``profile`` at the angles of ``table``."""
    from scipy.integrate import simpson
    from scipy.interpolate import CubicSpline
    from scipy.special import j0

    angles = table.rows[:, find_angle_column(table)]
    order = np.argsort(angles)
    angles = angles[order]
    profile = profile[order] / profile.max()
    half_index = int(np.argmax(profile < 0.5))  # the first row below half of the peak
    is_complete = half_index >= 3 and 0 <= angles[0] <= angles[half_index] / 10 and abs(profile[-1]) < 0.01
    if not is_complete or (np.diff(angles) <= 0).any():
        raise InputError(
            f"{table.path}: a radial profile must have distinct angles that start at 0, have three or more "
            "rows above half of its peak, and fall below 1% of the peak"
        )

    fwhm = angles[half_index - 1] + angles[half_index]
    unit_in_radians = _UNITS_IN_RADIANS[_resolve_angle_unit(table, angle_unit, fwhm)]
    fwhm_radians = fwhm * unit_in_radians
    max_theta = angles[-1] * unit_in_radians
    if angles[-1] > _MAX_RADIUS_IN_FWHM * fwhm or not (1e-6 < fwhm_radians < 0.1 and max_theta <= math.pi):
        raise InputError(
            f"{table.path}: a radial profile must have a FWHM from 0.2 arcsec to 5 degrees and a radius of "
            f"at most {_MAX_RADIUS_IN_FWHM} FWHM; got {math.degrees(fwhm_radians):.3g} and "
            f"{math.degrees(max_theta):.3g} degrees; check angle_unit"
        )

    # Above this multipole, B_l is negligible or the rows do not resolve it.
    row_spacing = angles[half_index] - angles[half_index - 1]
    ell_max = min(16 / fwhm, math.pi / row_spacing) / unit_in_radians
    ell = np.unique(np.round(ell_max * np.linspace(0, 1, _MULTIPOLE_SAMPLE_COUNT) ** 2))
    theta = np.linspace(0, max_theta, math.ceil(4 * max_theta * ell_max) + 1000)
    # By Hilb's formula, P_l(cos theta) is sqrt(theta / sin theta) J0((l + 1/2) theta).
    weights = CubicSpline(angles * unit_in_radians, profile)(theta) * np.sqrt(theta * np.abs(np.sin(theta)))
    values = np.array([simpson(weights * j0(wavenumber * theta)) for wavenumber in to_wavenumber(ell)])
    if not values[0] > 0:
        raise InputError(f"{table.path}: the solid angle of the radial profile must be positive")
    return Beam(ell, values / values[0])


def _find_named_angle_columns(table: TextTable) -> list[int]:
    return [index for index, name in enumerate(table.names) if _ANGLE_NAME.fullmatch(name)]


def _resolve_angle_unit(table: TextTable, angle_unit: str | None, fwhm: float) -> str:
    """Return a key of ``_UNITS_IN_RADIANS``: from ``angle_unit``, the header, or the value of ``fwhm``."""
    if angle_unit is not None:
        match = re.fullmatch(_UNIT_PATTERN, str(angle_unit).strip().lower())
        if match is None:
            raise InputError(f"angle_unit must be one of {', '.join(_UNITS_IN_RADIANS)}; got {angle_unit!r}")
        return match[1]
    # In a column name, "rad" may mean the radius.
    column_name = table.names[find_angle_column(table)] if table.names else ""
    if column_name != "rad" and (match := re.fullmatch(_UNIT_PATTERN, column_name)):
        return match[1]
    # The unit must follow the name of an angle, since a title may state the FWHM in another unit.
    if match := re.search(_UNIT_AFTER_NAME_PATTERN, table.preamble.lower()):
        return match[1]
    if not _TYPICAL_FWHM_ARCMIN[0] <= 60 * fwhm <= _TYPICAL_FWHM_ARCMIN[1]:
        raise MissingOptionError(
            f"{table.path}: is a radial profile with a FWHM of about {fwhm:.3g} in an unspecified unit; "
            "set angle_unit='deg', 'arcmin', 'arcsec' or 'rad'",
            option_names=["angle_unit"],
        )
    return "deg"
