"""Downsampling of maps and weights to coarser pixels (section 2.1 of Millea et al. 2021)."""

from collections.abc import Callable

import numpy as np

from fieldlens.errors import InputError
from fieldlens.fields import Basis, Field, Grid, Map


def _build_coarse_grid(grid: Grid, factor: int) -> Grid:
    max_factor = min(grid.shape) // 2
    if not (np.asarray(factor).dtype.kind in "iu" and 1 <= factor <= max_factor):
        raise InputError(
            f"{grid.shape} pixels can be downgraded by 1 to {max_factor}, an integer; got factor={factor!r}"
        )
    if factor == 1:
        return grid
    shape = tuple(length // factor for length in grid.shape)
    pixel_arcmin = tuple(side * factor for side in grid.pixel_arcmin)
    wcs = grid.wcs
    if wcs is not None:
        wcs = wcs.deepcopy()
        wcs.wcs.crpix = (wcs.wcs.crpix - 0.5) / factor + 0.5  # the first pixel's edge is at FITS index 0.5
        wcs.pixel_shape = shape[::-1]
        if wcs.wcs.has_cd():
            wcs.wcs.cd = wcs.wcs.cd * factor
        else:
            wcs.wcs.cdelt = wcs.wcs.cdelt * factor
        wcs.wcs.set()
    return grid.replace(shape=shape, pixel_arcmin=pixel_arcmin, wcs=wcs)


def _split_into_blocks(pixels: np.ndarray, coarse_grid: Grid, factor: int) -> np.ndarray:
    """Reshape so that the axes -3 and -1 index the fine pixels within each coarse pixel."""
    ny, nx = coarse_grid.shape
    return pixels[..., : ny * factor, : nx * factor].reshape(*pixels.shape[:-2], ny, factor, nx, factor)


def _build_inpainter(is_valid: np.ndarray, width_pixels: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that replaces each invalid pixel by the local mean at the nearest valid pixel."""
    from scipy.ndimage import distance_transform_edt, gaussian_filter

    if is_valid.all() or not is_valid.any():
        return lambda pixels: np.where(is_valid, pixels, 0)
    nearest = tuple(distance_transform_edt(~is_valid, return_distances=False, return_indices=True))
    normalization = gaussian_filter(1.0 * is_valid, width_pixels)[nearest]

    def inpaint(pixels: np.ndarray) -> np.ndarray:
        local_means = gaussian_filter(np.where(is_valid, pixels, 0), width_pixels)[nearest] / normalization
        return np.where(is_valid, pixels, local_means)

    return inpaint


def downgrade(field: Field, factor: int, mask: Field | None = None) -> Field:
    """Downsample maps, keeping every Fourier mode that the coarser pixels resolve and removing the others.

    This equals anti-aliasing, averaging, and deconvolving the new pixel window, so the beam, the original
    pixel window and the white noise level are unchanged.

    Args:
        field: Maps of any spin and batch shape. NaN marks a missing pixel.
        factor: The ratio of the new pixel side to the old one, from 1 to half of the shorter axis.
        mask: The pixel mask. The filter is not local, so pixels where the mask is zero are inpainted first.
            Otherwise a point source or a noisy edge would ring into the unmasked pixels.

    Returns:
        Pixel-space maps in the same units, with ``ny // factor`` rows and ``nx // factor`` columns. Remaining
        rows and columns are dropped, and a pixel that covers a missing pixel is NaN.

    Raises:
        InputError: If ``factor`` is not an integer in that range.
    """
    coarse_grid = _build_coarse_grid(field.grid, factor)
    field = field.to(Basis.STOKES_MAP)
    if factor == 1:
        return field
    ny, nx = coarse_grid.shape
    fine_pixels = field.grid.device.to_host(field.array)
    rows = np.fft.fftfreq(ny, 1 / ny).round().astype(int)[:, None]
    columns = np.arange(nx // 2 + 1)
    # Shifts the samples to the centres of the coarse pixels, and renormalizes the FFT.
    centring = np.exp(1j * np.pi * (factor - 1) / factor * (rows / ny + columns / nx)) / factor**2
    is_unmasked = True if mask is None else mask.to_backend("cpu").to(Map).array > 0

    coarse_pixels = np.empty((*fine_pixels.shape[:-2], ny, nx), coarse_grid.dtype)
    is_valid = None
    for plane_index in np.ndindex(fine_pixels.shape[:-2]):
        plane = fine_pixels[plane_index]
        is_finite = np.isfinite(plane)
        if is_valid is None or not np.array_equal(is_valid, is_finite & is_unmasked):
            is_valid = is_finite & is_unmasked
            inpaint = _build_inpainter(is_valid, factor / 3)
        modes = np.fft.rfft2(inpaint(plane)[: ny * factor, : nx * factor])
        downsampled = np.fft.irfft2(modes[rows, columns] * centring, coarse_grid.shape)
        is_complete = _split_into_blocks(is_finite, coarse_grid, factor).all(axis=(-3, -1))
        coarse_pixels[plane_index] = np.where(is_complete, downsampled, np.nan)
    return type(field)(coarse_pixels, coarse_grid)


def downgrade_weights(field: Field, factor: int) -> Field:
    """Downsample a mask or a depth map to the grid of ``downgrade``, by averaging.

    Args:
        field: The weights, of any spin and batch shape.
        factor: The ratio of the new pixel side to the old one, as for ``downgrade``.

    Returns:
        The mean over each coarse pixel in the same units, or 0 if any of its fine pixels is 0 or not finite.

    Raises:
        InputError: If ``factor`` is not an integer from 1 to half of the shorter axis.
    """
    coarse_grid = _build_coarse_grid(field.grid, factor)
    field = field.to(Basis.STOKES_MAP)
    blocks = _split_into_blocks(field.grid.device.to_host(field.array), coarse_grid, factor)
    is_valid = (np.isfinite(blocks) & (blocks != 0)).all(axis=(-3, -1))
    return type(field)(np.where(is_valid, blocks.mean(axis=(-3, -1)), 0), coarse_grid)
