"""The field classes, one per spin and basis, and the conversions between them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fieldlens.backends import Array, Span, as_real_view, freeze_array, iter_columns, iter_rows, kernel
from fieldlens.fields import rules
from fieldlens.fields.basis import Basis
from fieldlens.fields.field import Field
from fieldlens.fields.grid import Grid


class _StokesMap(Field):
    basis = Basis.STOKES_MAP


class _StokesFourier(Field):
    basis = Basis.STOKES_FOURIER


class _EBFourier(Field):
    basis = Basis.EB_FOURIER


class _EBMap(Field):
    basis = Basis.EB_MAP


class Map(_StokesMap):
    """A spin-0 ``Field``, such as temperature, a lensing potential or a mask, in pixels.

    Args:
        array: Real pixels of shape ``(..., ny, nx)``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = 0
    components = ("T",)


class Fourier(_StokesFourier):
    """A spin-0 ``Field`` as Fourier modes.

    Args:
        array: Complex modes of shape ``(..., ny, nx // 2 + 1)``, as from ``numpy.fft.rfft2``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = 0
    components = ("T",)


class QUMap(_StokesMap):
    """A polarization ``Field`` as maps of the Stokes parameters Q and U.

    Args:
        array: Real pixels of shape ``(..., 2, ny, nx)``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = 2
    components = ("Q", "U")


class QUFourier(_StokesFourier):
    """A polarization ``Field`` as Fourier modes of Q and U.

    Args:
        array: Complex modes of shape ``(..., 2, ny, nx // 2 + 1)``, as from ``numpy.fft.rfft2``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = 2
    components = ("Q", "U")


class EBFourier(_EBFourier):
    """A polarization ``Field`` as Fourier modes of E and B.

    Args:
        array: Complex modes of shape ``(..., 2, ny, nx // 2 + 1)``, as from ``numpy.fft.rfft2``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = 2
    components = ("E", "B")


class EBMap(_EBMap):
    """A polarization ``Field`` as maps of E and B.

    Args:
        array: Real pixels of shape ``(..., 2, ny, nx)``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = 2
    components = ("E", "B")


class TQUMap(_StokesMap):
    """A temperature and polarization ``Field`` as maps of T, Q and U.

    Args:
        array: Real pixels of shape ``(..., 3, ny, nx)``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = (0, 2)
    components = ("T", "Q", "U")


class TQUFourier(_StokesFourier):
    """A temperature and polarization ``Field`` as Fourier modes of T, Q and U.

    Args:
        array: Complex modes of shape ``(..., 3, ny, nx // 2 + 1)``, as from ``numpy.fft.rfft2``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = (0, 2)
    components = ("T", "Q", "U")


class TEBFourier(_EBFourier):
    """A temperature and polarization ``Field`` as Fourier modes of T, E and B.

    Args:
        array: Complex modes of shape ``(..., 3, ny, nx // 2 + 1)``, as from ``numpy.fft.rfft2``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = (0, 2)
    components = ("T", "E", "B")


class TEBMap(_EBMap):
    """A temperature and polarization ``Field`` as maps of T, E and B.

    Args:
        array: Real pixels of shape ``(..., 3, ny, nx)``.
        grid: The grid, of shape ``(ny, nx)``.
    """

    spin = (0, 2)
    components = ("T", "E", "B")


@kernel
def _rotate_planes(span: Span, target: Array, source: Array, cos: Array, sin: Array) -> None:
    """Rotate the last two planes of ``source`` and copy any other.

    ``source`` has the shape (batch_size, plane_count, ny, width), and ``target`` has all its rows.
    ``cos`` and ``sin`` have the shape (1 or batch_size, ny, width).
    """
    _, plane_count, ny, width = source.shape
    for row in iter_rows(span):
        batch_index = row // (plane_count * ny)
        plane = row // ny % plane_count
        y = row % ny
        factor_index = batch_index % cos.shape[0]
        other_plane = 2 * plane_count - 3 - plane
        if plane < plane_count - 2:
            for x in iter_columns(width):
                target[row, x] = source[batch_index, plane, y, x]
        else:
            for x in iter_columns(width):
                cross_term = sin[factor_index, y, x] * source[batch_index, other_plane, y, x]
                target[row, x] = cos[factor_index, y, x] * source[batch_index, plane, y, x] + (
                    cross_term if other_plane < plane else -cross_term
                )


def rotate_polarization(planes: Array, cos: Array, sin: Array, grid: Grid) -> Array:
    """Multiply the last two planes, taken as x + iy, by cos + i sin.

    ``cos`` and ``sin`` are real, and broadcast against one plane of ``as_real_view(planes)``.
    """
    device = grid.device
    source = as_real_view(planes)
    batch_shape = np.broadcast_shapes(source.shape[:-3], cos.shape[:-2])
    core_shape = source.shape[-3:]

    def flatten_batch(array: Array, leading_shape: tuple[int, ...], shape: tuple[int, ...]) -> Array:
        """Broadcast to ``leading_shape + shape``, and return a read-only view with one batch axis."""
        if array.shape != leading_shape + shape:
            array = device.xp.broadcast_to(array, leading_shape + shape).copy()
        return freeze_array(array.reshape(-1, *shape))

    cos = flatten_batch(cos, batch_shape if cos.ndim > 2 else (), core_shape[1:])
    sin = flatten_batch(sin, batch_shape if sin.ndim > 2 else (), core_shape[1:])
    source = flatten_batch(source, batch_shape, core_shape)
    rotated = device.empty(batch_shape + core_shape, source.dtype)
    device.launch_kernel(_rotate_planes, rotated.reshape(-1, core_shape[-1]), source, cos, sin)
    return rotated.view(planes.dtype)


class _EBFactors(NamedTuple):
    """Functions of twice the wave vector's angle, for each real number of a Fourier plane."""

    minus_cos: Array
    sin: Array
    minus_sin: Array


@lru_cache(maxsize=8)
def _get_eb_factors(grid: Grid) -> _EBFactors:
    angle = 2 * np.arctan2(grid.ly, grid.lx)
    angle[0, 0] = 0
    cos = np.cos(angle)
    sin = np.sin(angle)
    # The sign of a Nyquist wavenumber is ambiguous. Using one sine for both signs keeps the maps real.
    ny, nx = grid.shape
    is_nyquist = (2 * np.arange(ny)[:, None] == ny) | (2 * np.arange(nx // 2 + 1) == nx)
    sin = np.where(is_nyquist, np.abs(sin), sin)

    def to_device(factor: np.ndarray) -> Array:
        return grid.device.asarray(np.repeat(factor, 2, axis=-1), grid.dtype)

    return _EBFactors(minus_cos=to_device(-cos), sin=to_device(sin), minus_sin=to_device(-sin))


@rules.convert.register(_StokesMap, _StokesFourier)
@rules.convert.register(_EBMap, _EBFourier)
def _convert_pixels_to_modes(field: Field, target: Field) -> Field:
    return target.wrap(field.grid.device.rfft2(field.array), field.grid)


@rules.convert.register(_StokesFourier, _StokesMap)
@rules.convert.register(_EBFourier, _EBMap)
def _convert_modes_to_pixels(field: Field, target: Field) -> Field:
    return target.wrap(field.grid.device.irfft2(field.array, field.grid.shape), field.grid)


@rules.convert.register(_StokesFourier, _EBFourier)
def _convert_qu_to_eb(field: Field, target: Field) -> Field:
    factors = _get_eb_factors(field.grid)
    modes = rotate_polarization(field.array, factors.minus_cos, factors.sin, field.grid)
    return target.wrap(modes, field.grid)


@rules.convert.register(_EBFourier, _StokesFourier)
def _convert_eb_to_qu(field: Field, target: Field) -> Field:
    factors = _get_eb_factors(field.grid)
    modes = rotate_polarization(field.array, factors.minus_cos, factors.minus_sin, field.grid)
    return target.wrap(modes, field.grid)


@rules.convert.register(Field, Field)
def _convert_through_adjacent_basis(field: Field, target: Field) -> Field:
    if field.basis == target.basis:  # a user's subclass and its parent class
        return target.wrap(field.array, field.grid)
    adjacent_basis = Basis(field.basis + (1 if target.basis > field.basis else -1))
    return field.to(adjacent_basis).to(type(target))
