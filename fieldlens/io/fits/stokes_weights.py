"""Removal of weights from maps that store W (T, Q, U) in each pixel, as spt3g_software can."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from fieldlens.errors import InputError, MissingOptionError
from fieldlens.io.fits.stokes_plane import StokesPlane

WEIGHT_NAMES = ("TT", "TQ", "TU", "QQ", "QU", "UU")
# Relative to the product of the diagonal. Below it, a pixel has too few polarization angles to be solved.
_MIN_RELATIVE_DETERMINANT = 1e-6
_CHUNK_SIZE = 2**16


def remove_weights(
    planes: list[StokesPlane], weight_loaders: Mapping[str, Callable[[], np.ndarray]], weighted: bool | None
) -> list[StokesPlane]:
    """Return the unweighted planes, with NaN where the weight matrix is singular.

    Args:
        planes: The stored planes.
        weight_loaders: A function that loads each element of W that the file contains, by name.
        weighted: Whether ``planes`` are weighted. If None, the keyword WEIGHTED decides, and without it
            the presence of weights.
    """
    if weighted is None:
        weighted = planes[0].get_flag("WEIGHTED", default=bool(weight_loaders))
    if not weighted:
        return planes

    path = planes[0].path
    is_polarized = len(planes) > 1 or len(weight_loaders) > 1
    required_names = WEIGHT_NAMES if is_polarized else ("TT",)
    missing_names = [name for name in required_names if name not in weight_loaders]
    if missing_names:
        raise MissingOptionError(
            f"{path}: the maps are marked as weighted, but the file lacks the weights "
            f"{', '.join(missing_names)}; if they are unweighted, set weighted=False",
            option_names=["weighted"],
        )
    labels = [plane.stokes or "T" for plane in planes]
    if labels != (["T", "Q", "U"] if is_polarized else ["T"]):
        raise InputError(
            f"{path}: removing the weights requires the planes T, Q and U; got {', '.join(labels)}"
        )

    maps = [plane.values.ravel() for plane in planes]
    weights = [weight_loaders[name]().ravel() for name in required_names]
    solve_pixels = _solve_tqu if is_polarized else _solve_temperature
    unweighted = np.empty((len(maps), maps[0].size), maps[0].dtype)
    with np.errstate(all="ignore"):
        for start in range(0, maps[0].size, _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            map_chunk = np.array([values[chunk] for values in maps], np.float64)
            weight_chunk = np.array([values[chunk] for values in weights], np.float64)
            unweighted[:, chunk] = solve_pixels(map_chunk, weight_chunk)
    return [
        replace(plane, values=values.reshape(plane.values.shape))
        for plane, values in zip(planes, unweighted, strict=True)
    ]


def _solve_temperature(maps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.where(weights > 0, maps / weights, np.nan)


def _solve_tqu(maps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Solve each pixel by Cramer's rule, since a library solver would raise at the first singular one."""
    tt, tq, tu, qq, qu, uu = weights
    rows = np.array([[tt, tq, tu], [tq, qq, qu], [tu, qu, uu]])
    cofactors = np.cross(rows[[1, 2, 0]], rows[[2, 0, 1]], axis=1)
    determinant = (rows[0] * cofactors[0]).sum(axis=0)
    has_positive_diagonal = np.minimum.reduce([tt, qq, uu]) > 0
    is_invertible = has_positive_diagonal & (determinant > _MIN_RELATIVE_DETERMINANT * tt * qq * uu)
    return np.where(is_invertible, (cofactors * maps).sum(axis=1) / determinant, np.nan)
