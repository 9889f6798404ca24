"""The validated options of the FITS map readers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import DTypeLike

from fieldlens.errors import InputError
from fieldlens.fields import Grid
from fieldlens.io.fits.units import get_microkelvin_factor
from fieldlens.projection.coordinates import AXIS_NAMES, parse_frame
from fieldlens.projection.patch import Patch

POLARIZATION_CONVENTIONS = ("COSMO", "IAU")
_MAX_LISTED_LAYERS = 20

type Layers = int | str | Sequence[int | str] | None


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments of ``read_map``, validated before any file is read."""

    dtype: DTypeLike
    patch: Patch | None = None
    layers: Layers = None
    coordsys: str | None = None
    weighted: bool | None = None
    unit: str | None = None
    convention: str | None = None
    flattened: bool | None = None

    def __post_init__(self) -> None:
        # Grid validates the dtype and converts it to native byte order.
        object.__setattr__(self, "dtype", Grid(2, 1, self.dtype).dtype)
        if not isinstance(self.patch, Patch | None):
            raise InputError(f"patch must be a Patch(centre_deg, size_deg); got {self.patch!r}")
        if self.coordsys is not None and parse_frame(self.coordsys) is None:
            raise InputError(f"coordsys must be one of {', '.join(AXIS_NAMES)}; got {self.coordsys!r}")
        if self.unit is not None and get_microkelvin_factor(str(self.unit)) is None:
            raise InputError(f"unit must be 'K', 'mK', 'uK' or 'raw'; got {self.unit!r}")
        if self.convention is not None and str(self.convention).upper() not in POLARIZATION_CONVENTIONS:
            raise InputError(f"convention must be 'COSMO' or 'IAU'; got {self.convention!r}")

    def select_layers(self, path: Path, names: Sequence[str]) -> list[int]:
        """Return the index of each of ``layers`` among the HDUs or columns called ``names``."""
        layers = self.layers if isinstance(self.layers, list | tuple) else [self.layers]
        indices_by_label = {name.upper(): index for index, name in enumerate(names)}
        indices_by_label |= {str(index): index for index in range(len(names))}
        indices = [indices_by_label.get(str(layer).strip().upper(), -1) for layer in layers]
        has_duplicates = len(set(indices)) < len(indices)
        if -1 in indices or has_duplicates or not 1 <= len(indices) <= 3:
            raise InputError(
                f"{path}: layers must be one to three of {format_layers(names)}; got {self.layers!r}"
            )
        return indices


def format_layers(names: Sequence[str]) -> str:
    """List the first HDUs or columns by index and name, for an error message."""
    return ", ".join(
        f"{index} ({name})" if name else str(index) for index, name in enumerate(names[:_MAX_LISTED_LAYERS])
    )
