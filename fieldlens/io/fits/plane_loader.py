"""Loading of the Stokes planes of one map from one or several FITS files."""

from collections.abc import Sequence
from pathlib import Path

from fieldlens.errors import InputError
from fieldlens.fields import Map, QUMap, TQUMap
from fieldlens.io.fits.hdu_list import open_fits
from fieldlens.io.fits.healpix_reader import find_healpix_table, read_healpix_planes
from fieldlens.io.fits.image_reader import read_image_planes
from fieldlens.io.fits.read_options import ReadOptions
from fieldlens.io.fits.stokes_plane import StokesPlane
from fieldlens.io.paths import PathLike, require_existing_file
from fieldlens.projection.image_cutout import ImageCutout
from fieldlens.projection.reprojection import Cutout
from fieldlens.projection.wcs import require_same_pixels

MAP_CLASS_BY_PLANE_COUNT: dict[int, type[Map | QUMap | TQUMap]] = {1: Map, 2: QUMap, 3: TQUMap}


def read_planes(paths: PathLike | Sequence[PathLike], options: ReadOptions) -> list[StokesPlane]:
    """Read all planes of the map in one file, or one plane from each of several files."""
    if isinstance(paths, str) or not isinstance(paths, Sequence):
        paths = [paths]
    if not 1 <= len(paths) <= 3:
        raise InputError(
            f"path must be one file, or the files of Q and U or of T, Q and U; got {len(paths)} files"
        )
    planes: list[StokesPlane] = []
    for path in map(require_existing_file, paths):
        file_planes = _read_file_planes(path, options)
        if len(paths) > 1 and len(file_planes) > 1:
            raise InputError(f"{path}: each file in a list must have one plane; got {len(file_planes)}")
        if any(path.samefile(plane.path) for plane in planes):
            raise InputError(f"{path}: is listed twice, but each Stokes parameter requires its own file")
        planes += file_planes
    return planes


def validate_planes(planes: list[StokesPlane]) -> None:
    """Raise ``InputError`` unless ``planes`` are one scalar, or Q, U or T, Q, U on the same pixels."""
    if len(planes) == 1:
        return
    if not _has_valid_labels(planes):
        paths = ", ".join(dict.fromkeys(str(plane.path) for plane in planes))
        labels = ", ".join(plane.stokes or "?" for plane in planes)
        raise InputError(
            f"{paths}: the planes are labelled {labels}, but must be Q, U or T, Q, U in that order"
        )
    reference = planes[0].cutout
    for plane in planes[1:]:
        cutout = plane.cutout
        if cutout is reference:
            continue
        names = f"{planes[0].path} and {plane.path}"
        if isinstance(reference, ImageCutout) and isinstance(cutout, ImageCutout):
            require_same_pixels(reference, cutout, names)
        elif _describe_pixels(reference) != _describe_pixels(cutout):
            raise InputError(
                f"{names} must have the same pixels; "
                f"got {_describe_pixels(reference)} and {_describe_pixels(cutout)}"
            )


def _read_file_planes(path: Path, options: ReadOptions) -> list[StokesPlane]:
    with open_fits(path) as hdus:
        healpix_table = find_healpix_table(hdus)
        if healpix_table is None:
            return read_image_planes(path, hdus, options)
        return read_healpix_planes(path, hdus[0].header, healpix_table, options)


def _has_valid_labels(planes: list[StokesPlane]) -> bool:
    """Return whether each plane is unlabelled or has the label that its position implies."""
    if len(planes) not in MAP_CLASS_BY_PLANE_COUNT:
        return False
    expected_labels = MAP_CLASS_BY_PLANE_COUNT[len(planes)].components
    return all(plane.stokes in (None, label) for plane, label in zip(planes, expected_labels, strict=True))


def _describe_pixels(cutout: Cutout) -> str:
    return "an image" if isinstance(cutout, ImageCutout) else str(cutout)
