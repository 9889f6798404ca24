"""Resampling from any image projection, or from HEALPix, onto the ZEA grid of a patch."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fieldlens.backends import thread_count
from fieldlens.errors import InputError
from fieldlens.projection.healpix_cutout import HealpixCutout
from fieldlens.projection.image_cutout import ImageCutout
from fieldlens.projection.zea_projection import ZeaProjection

if TYPE_CHECKING:
    from ducc0 import nufft

type Cutout = ImageCutout | HealpixCutout

_CHUNK_SIZE = 2**18
_RESOLUTION_TOLERANCE = 1.02
_INPUT_POLE = np.array([0.0, 0.0, 1.0])


class _Quadrature(NamedTuple):
    """The quadrature rule that computes Fourier modes of the padded output grid from input pixels.

    Attributes:
        plan: The non-uniform FFT between the selected input pixels and the modes.
        mode_mask: True for the modes below the Nyquist frequency of the input.
        pixel_mask: True for the input pixels within the grid and its margin.
        apodization: The window at each selected pixel, which decreases to 0 across the margin.
        areas: The area of each selected pixel, relative to an output pixel.
    """

    plan: "nufft.plan"
    mode_mask: np.ndarray
    pixel_mask: np.ndarray
    apodization: np.ndarray
    areas: np.ndarray


def _evaluate_in_chunks(function: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """Return ``function(np.arange(count))``, evaluated in chunks to limit the size of temporary arrays."""
    starts = range(0, count, _CHUNK_SIZE)
    return np.concatenate([function(np.arange(start, min(start + _CHUNK_SIZE, count))) for start in starts])


class Reprojector:
    """Resamples planes from a cutout onto a ZEA grid. The geometry is cached, for the maps of a stack."""

    def __init__(self, path: Path | str, cutout: Cutout, projection: ZeaProjection) -> None:
        self.grid = projection.grid
        self._path = path
        self._cutout = cutout
        self._projection = projection
        # The fractional output row and column of each input pixel.
        self._positions = self._evaluate_on_input(projection.project_directions)
        rows, columns = np.floor(self._positions + 0.5).T
        ny, nx = self.grid.shape
        is_inside = (rows >= 0) & (rows < ny) & (columns >= 0) & (columns < nx)
        # The flat index of the output pixel that contains each input pixel, or grid.size if there is none.
        self._output_indices = np.where(is_inside, rows * nx + columns, self.grid.size).astype(np.int32)

    def resample_weights(self, planes: np.ndarray) -> np.ndarray:
        """Average masks or weights over each output pixel, which avoids ringing.

        An output pixel is 0 if any input pixel in it is 0.
        """
        counts = self._sum_per_output_pixel(None)
        resampled = []
        for plane in planes.reshape(len(planes), -1):
            mean = self._sum_per_output_pixel(plane) / np.maximum(counts, 1)
            mean = np.where(counts > 0, mean, plane[self._nearest_input_indices])
            resampled.append(np.where(self._resample_missing(plane == 0), 0, mean.reshape(self.grid.shape)))
        return np.array(resampled, self.grid.dtype)

    def resample_maps(self, planes: np.ndarray) -> np.ndarray:
        """Resample T, or Q and U, or all three, preserving each Fourier mode that both grids resolve."""
        pixel_arcmin = self.grid.pixel_arcmin[0]
        if self._input_resolution_arcmin > _RESOLUTION_TOLERANCE * pixel_arcmin:
            raise InputError(
                f"{self._path}: pixel_arcmin must be at least {self._input_resolution_arcmin:.3g}, "
                f"the resolution of the file; got {pixel_arcmin:g}"
            )
        planes = planes.reshape(len(planes), -1)
        is_missing = np.isnan(planes).any(axis=0) | ~planes.any(axis=0)
        resampled = []
        if len(planes) != 2:
            resampled.append(self._resample_band_limited(planes[0], is_missing).real)
        if len(planes) > 1:
            polarization = (planes[-2] + 1j * planes[-1]) * self._input_phase
            polarization = self._resample_band_limited(polarization, is_missing) * self._output_phase
            resampled += [polarization.real, polarization.imag]
        return np.where(self._resample_missing(is_missing), np.nan, resampled).astype(self.grid.dtype)

    @cached_property
    def _nearest_input_indices(self) -> np.ndarray:
        """The input pixel at the centre of each output pixel, or -1 outside the cutout."""
        return self._evaluate_on_output(self._cutout.locate_directions)

    @cached_property
    def _input_resolution_arcmin(self) -> float:
        return self._cutout.compute_resolution_arcmin(self._projection)

    @cached_property
    def _input_phase(self) -> np.ndarray:
        """The rotation of Q + iU from input north to the transported basis, which is smooth at a pole."""
        projection = self._projection
        return self._evaluate_on_input(
            lambda directions: projection.compute_transport_phase(directions, _INPUT_POLE)
        )

    @cached_property
    def _output_phase(self) -> np.ndarray:
        """The rotation of Q + iU from the transported basis to north in the frame of the patch."""
        projection = self._projection
        phase = self._evaluate_on_output(
            lambda directions: projection.compute_transport_phase(directions, projection.pole).conj()
        )
        return phase.reshape(self.grid.shape)

    @cached_property
    def _quadrature(self) -> _Quadrature:
        from ducc0 import nufft

        margin = self._projection.margin
        shape = np.array(self.grid.shape)
        areas = self._cutout.compute_relative_areas(self._positions, self._projection)
        distances_outside = np.abs(self._positions - (shape - 1) / 2) - (shape - 1) / 2
        pixel_mask = (distances_outside < margin).all(axis=1) & np.isfinite(areas)
        if not pixel_mask.any():
            raise InputError(f"{self._path}: the WCS has no pixel of finite area in the patch")
        window_phases = np.pi / 2 * np.maximum(distances_outside[pixel_mask], 0) / margin
        apodization = np.prod(np.cos(window_phases) ** 2, axis=1)

        padded_shape = (shape + 2 * margin) | 1  # odd, so that there is no Nyquist mode
        frequencies = np.hypot(np.fft.fftfreq(padded_shape[0])[:, None], np.fft.fftfreq(padded_shape[1]))
        pixel_arcmin = self.grid.pixel_arcmin[0]
        mode_mask = 2 * frequencies * min(self._input_resolution_arcmin, pixel_arcmin) <= pixel_arcmin
        plan = nufft.plan(
            nu2u=True,
            coord=2 * np.pi * self._positions[pixel_mask] / padded_shape,
            grid_shape=tuple(padded_shape.tolist()),
            epsilon=1e-7,
            nthreads=thread_count(),
            fft_order=True,
        )
        return _Quadrature(plan, mode_mask, pixel_mask, apodization, areas[pixel_mask])

    def _evaluate_on_input(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Evaluate a function of directions at each input pixel."""
        return _evaluate_in_chunks(
            lambda indices: function(self._cutout.compute_directions(indices)), math.prod(self._cutout.shape)
        )

    def _evaluate_on_output(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Evaluate a function of directions at each output pixel, in row-major order."""

        def evaluate_chunk(indices: np.ndarray) -> np.ndarray:
            rows, columns = np.divmod(indices, self.grid.shape[1])
            return function(self._projection.compute_directions(rows, columns))

        return _evaluate_in_chunks(evaluate_chunk, self.grid.size)

    def _sum_per_output_pixel(self, values: np.ndarray | None) -> np.ndarray:
        """Sum the input ``values`` in each output pixel, or count the input pixels if it is None."""
        return np.bincount(self._output_indices, values, self.grid.size + 1)[:-1]

    def _resample_missing(self, is_missing: np.ndarray) -> np.ndarray:
        """Flag the output pixels that contain or lie on a missing input pixel, or are outside the input."""
        nearest = self._nearest_input_indices
        contains_missing = self._sum_per_output_pixel(is_missing) > 0
        return (contains_missing | is_missing[nearest] | (nearest < 0)).reshape(self.grid.shape)

    def _resample_band_limited(self, values: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        """Resample through Fourier modes that are sums over input pixels, without smoothing or aliasing."""
        plan, mode_mask, pixel_mask, apodization, areas = self._quadrature
        values = values[pixel_mask].astype(complex)
        is_observed = ~is_missing[pixel_mask]
        # A nonzero mean would cause ringing at every edge.
        mean = values[is_observed].mean() if is_observed.any() else 0
        values = np.where(is_observed, values - mean, 0) * apodization
        modes = mode_mask * plan.nu2u(forward=True, points=values * areas)
        # One step of iterative refinement corrects the quadrature at poles and at HEALPix face boundaries.
        values -= plan.u2nu(forward=False, grid=modes / modes.size)
        modes += mode_mask * plan.nu2u(forward=True, points=values * areas)
        ny, nx = self.grid.shape
        return np.fft.ifft2(modes)[:ny, :nx] + mean
