"""The reader of two-dimensional transfer functions in FITS images."""

import numpy as np

from fieldlens.errors import MissingOptionError, prefix_errors_with
from fieldlens.fields import Grid
from fieldlens.io.fits.hdu_list import open_fits
from fieldlens.io.fits.image_reader import select_map_hdus
from fieldlens.io.fits.read_options import ReadOptions
from fieldlens.io.fits.stack_reader import require_stack_size
from fieldlens.io.paths import PathLike, require_existing_file
from fieldlens.theory import Response


def read_transfer(path: PathLike, grid: Grid, centred: bool | None = None) -> Response:
    """Read a transfer function over the Fourier modes of a grid.

    Args:
        path: A FITS file with one plane, planes for Q and U, or planes for T, Q and U, of which T is dropped.
            Each has the layout of ``numpy.fft.fft2``, with shape ``(ny, nx)``, or of ``numpy.fft.rfft2``,
            with shape ``(ny, nx // 2 + 1)``. It needs no WCS.
        grid: The grid of the maps that the transfer function applies to.
        centred: Whether l = 0 is in the centre, as after ``numpy.fft.fftshift``, instead of at index
            ``[0, 0]``. In the ``rfft2`` layout only the rows are shifted. By default it is the keyword
            CENTRED, or False.

    Returns:
        A dimensionless ``Response``, whose values have shape ``(1, ny, nx)``, or ``(2, ny, nx)`` if Q and U
        differ. They are in the ``fft2`` layout, and averaged over opposite wave vectors.

    Raises:
        MissingOptionError: If the values appear to be centred, and neither ``centred`` nor CENTRED is set.
        InputError: If the file is missing or corrupt, its shape does not match ``grid``, or a value is not
            finite.
    """
    path = require_existing_file(path)
    with open_fits(path) as hdus:
        images = select_map_hdus(path, hdus, ReadOptions("float64"))
        for image in images:
            require_stack_size(path, image.shape)
        values = np.squeeze(np.array([image.data for image in images], np.float64))
        if centred is None:
            centred = images[0].header.get("CENTRED")
    if values.shape[:-2] == (3,):
        values = values[-2:]
    is_full_plane = values.shape[-2:] == grid.shape
    if centred:
        values = np.fft.ifftshift(values, axes=(-2, -1) if is_full_plane else -2)
    with prefix_errors_with(path):
        transfer = Response(values, grid)
    if centred is None and is_full_plane and _is_possibly_centred(transfer.values[0]):
        raise MissingOptionError(
            f"{path}: l = 0 may be in the centre instead of at pixel [0, 0]; "
            "set transfer_centred = true or false (in Python, centred=)",
            option_names=["centred"],
        )
    return transfer


def _is_possibly_centred(plane: np.ndarray) -> bool:
    """Return whether the centre has the notch of a high-pass filter or the passband of a low-pass filter."""
    centre = np.array(plane.shape) // 2
    stencil_indices = [index + max(1, index // 4) * np.arange(-1, 2) for index in centre]
    stencil = plane[np.ix_(*stencil_indices)]
    has_central_notch = stencil[1, 1] < 0.5 and stencil.max() > 0.9

    central_region = tuple(slice(index // 2, index + index // 2) for index in centre)
    corner_values = np.fft.fftshift(plane)[central_region]
    return bool(has_central_notch or corner_values.mean() < 0.6 * plane[central_region].mean())
