"""One Stokes parameter of a map, as the image and HEALPix readers return it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from fieldlens.errors import InputError
from fieldlens.projection.reprojection import Cutout

if TYPE_CHECKING:
    from astropy.io.fits import Header

HEALPIX_UNSEEN = -1.6375e30

_STOKES_NAMES = {"T": "T", "I": "T", "TEMPERATURE": "T", "Q": "Q", "U": "U"}
_CONVENTION_KEYWORDS = ("BUNIT", "UNITS", "UNIT", "POLCCONV", "POLCONV")
_SPT3G_KEYWORDS = ("WEIGHTED", "FLATPOL", "MAPTYPE", "ISWEIGHT", "POLAR")


@dataclass(frozen=True, eq=False)
class StokesPlane:
    """The values of one Stokes parameter, in the stored unit and sign convention.

    Attributes:
        path: The file, or a description of the source array, for error messages.
        values: An array of shape ``cutout.shape``. Missing pixels are NaN.
        cutout: The pixels that were loaded.
        stokes: ``"T"``, ``"Q"`` or ``"U"``, or None if the file does not label the plane.
        keywords: The result of ``extract_keywords``.
        has_stokes_axis: Whether the header has an axis of type STOKES.
    """

    path: Path | str
    values: np.ndarray
    cutout: Cutout
    stokes: str | None
    keywords: Mapping[str, object]
    has_stokes_axis: bool = False

    def get_flag(self, keyword: str, default: bool = False) -> bool:
        """Return the value of a logical header keyword."""
        value = str(self.keywords.get(keyword, default)).upper()
        if value in ("TRUE", "T", "1"):
            return True
        if value in ("FALSE", "F", "0"):
            return False
        raise InputError(f"{self.path}: {keyword} must be T or F; got {self.keywords[keyword]!r}")


def parse_stokes_name(name: object) -> str | None:
    """Return ``"T"``, ``"Q"`` or ``"U"`` for a label such as ``I_STOKES``, or None for any other label."""
    return _STOKES_NAMES.get(re.sub(r"STOKES|POLARI[SZ]ATION|MEAN|[-_ ]", "", str(name).upper()))


def extract_keywords(primary_header: "Header", header: "Header") -> dict[str, object]:
    """Return the keywords that define units and conventions. ``header`` overrides ``primary_header``."""
    keywords = {}
    for source in (primary_header, header):
        for key in _CONVENTION_KEYWORDS + _SPT3G_KEYWORDS:
            if source.get(key) not in (None, ""):
                keywords[key] = source[key]
    return keywords


def convert_missing_to_nan(stored: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return a copy in ``dtype``, with NaN in place of infinities and HEALPix's UNSEEN."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.array(stored, dtype, order="C")
    # UNSEEN is finite, and changes when it is rounded to float32.
    is_unseen = (values > HEALPIX_UNSEEN * (1 + 1e-5)) & (values < HEALPIX_UNSEEN * (1 - 1e-5))
    values[is_unseen | ~np.isfinite(values)] = np.nan
    return values
