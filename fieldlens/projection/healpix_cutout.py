"""Selection of the HEALPix pixels that cover a patch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fieldlens.fields.grid import ARCMIN
from fieldlens.projection.coordinates import convert_to_angles_deg
from fieldlens.projection.zea_projection import ZeaProjection, require_input_size

if TYPE_CHECKING:
    from ducc0.healpix import Healpix_Base

# Just under half of the shortest reciprocal lattice vector of the pixels, which is 4.9 NSIDE near the poles.
_NYQUIST_PER_NSIDE = 2.4


@dataclass(frozen=True, eq=False)
class HealpixCutout:
    """A subset of the pixels of a HEALPix map, with the same resampling interface as ``ImageCutout``.

    Attributes:
        healpix: The NSIDE and the ordering scheme of the map.
        frame: The coordinate frame of the map.
        pixel_numbers: The HEALPix numbers of the pixels, in increasing order. Indices refer to this array.
    """

    healpix: "Healpix_Base"
    frame: str
    pixel_numbers: np.ndarray

    @property
    def shape(self) -> tuple[int]:
        return (len(self.pixel_numbers),)

    def compute_directions(self, indices: np.ndarray) -> np.ndarray:
        """Return the unit vectors of the pixels at ``indices``."""
        return self.healpix.pix2vec(self.pixel_numbers[indices])

    def find_indices(self, pixel_numbers: np.ndarray) -> np.ndarray:
        """Return the index of each HEALPix pixel number, or -1 outside the cutout."""
        indices = np.minimum(np.searchsorted(self.pixel_numbers, pixel_numbers), len(self.pixel_numbers) - 1)
        return np.where(self.pixel_numbers[indices] == pixel_numbers, indices, -1)

    def locate_directions(self, directions: np.ndarray) -> np.ndarray:
        """Return the index of the pixel that contains each direction, or -1 outside the cutout."""
        return self.find_indices(self.healpix.vec2pix(directions))

    def compute_relative_areas(self, positions: np.ndarray, projection: ZeaProjection) -> np.ndarray:
        """Return the area of each pixel in units of the pixel area of ``projection``."""
        return np.full(len(positions), self.healpix.pix_area() / projection.grid.pixel_area)

    def compute_resolution_arcmin(self, projection: ZeaProjection) -> float:
        """Return the side of a square pixel with the same Nyquist multipole. It is the same for any patch."""
        return math.pi / (_NYQUIST_PER_NSIDE * self.healpix.nside()) / ARCMIN

    def __str__(self) -> str:
        return f"{self.frame} HEALPix of NSIDE {self.healpix.nside()} in {self.healpix.scheme()} order"


def select_healpix_cutout(
    path: Path, healpix: "Healpix_Base", frame: str, projection: ZeaProjection
) -> HealpixCutout:
    """Return the disc of pixels that covers the grid of ``projection`` and its margin."""
    centre = projection.axes[2]
    corners = projection.build_mesh(2, projection.margin)
    radius = math.acos((corners @ centre).min()) + 2 * healpix.max_pixrad()
    require_input_size(path, healpix.npix() * math.sin(radius / 2) ** 2)
    longitude, latitude = np.radians(convert_to_angles_deg(centre))
    pixel_ranges = healpix.query_disc(np.array([math.pi / 2 - latitude, longitude % (2 * math.pi)]), radius)
    pixel_numbers = np.concatenate([np.arange(start, stop) for start, stop in pixel_ranges])
    return HealpixCutout(healpix, frame, pixel_numbers)
