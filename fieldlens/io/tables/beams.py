"""Readers of beams and beam covariances in text tables."""

from itertools import takewhile

import numpy as np

from fieldlens.errors import InputError, MissingOptionError, prefix_errors_with
from fieldlens.io.paths import PathLike
from fieldlens.io.tables.beam_profiles import find_angle_column, is_radial_profile, transform_radial_profile
from fieldlens.io.tables.text_parser import TextTable, read_table
from fieldlens.theory import Beam

# A column whose peak is below this fraction of the beam's is an error mode, not the beam of another band.
_MAX_ERROR_MODE_RATIO = 0.1
_MAX_NORMALIZATION_ELL = 10


def read_beam(
    path: PathLike,
    column: int | str | None = None,
    *,
    normalize: bool | None = None,
    angle_unit: str | None = None,
) -> Beam:
    """Read a beam from a text table of l and B_l, or from a radial profile.

    In a table of B_l, columns that peak below a tenth of the beam are its error modes. A table of angle
    and response is a radial profile, whose Legendre transform has B_0 = 1 and no error modes.

    Args:
        path: A text table of at most 32 MB.
        column: The column of the beam, by its name in the header or by zero-based index. Required only if
            the table contains the beams of several bands.
        normalize: Whether to divide B_l and its error modes by B_0. By default a beam that peaks between
            0.5 and 2 is unchanged, because it matches the calibration of its maps, and one that starts at a
            solid angle is divided. Ignored for a radial profile.
        angle_unit: The unit of the angles: ``"deg"``, ``"arcmin"``, ``"arcsec"`` or ``"rad"``. Setting it
            marks the table as a radial profile. By default it is the unit in the header, or degrees if that
            gives a FWHM of 0.7 to 20 arcmin.

    Returns:
        The dimensionless B_l as a function of l, as in ``beam(1000)``, with ``beam.error_modes``. It is
        linear between rows, constant before the first row and zero beyond the last.

    Raises:
        MissingOptionError: If the table is ambiguous without ``column``, ``normalize`` or ``angle_unit``.
        InputError: If the file is missing or is not a numeric table, an option is invalid, the beam is zero
            or substantially negative, or a radial profile is incomplete.
    """
    table = read_table(path)
    is_profile = angle_unit is not None or is_radial_profile(table)
    if is_profile:
        abscissa_column = find_angle_column(table)
    else:
        table = table.sort_by_multipole()
        abscissa_column = table.multipole_column
    peaks = np.abs(table.rows).max(axis=0)
    value_columns = [index for index in range(len(peaks)) if index != abscissa_column]
    if table.names:
        # An unnamed column in a header is the row index that pandas writes.
        value_columns = [index for index in value_columns if table.names[index]]
    if not value_columns:
        raise InputError(f"{table.path}: has no named column other than l")

    if column is None:
        beam_column = _detect_beam_column(table, value_columns, peaks)
    else:
        beam_column = _select_beam_column(table, value_columns, column)
    values = table.rows[:, beam_column]
    if values.max() <= 0 or values.min() < -0.25 * peaks[beam_column]:
        raise InputError(
            f"{table.path}: column {beam_column} is not a beam, which must be mostly positive; "
            f"got the range [{values.min():g}, {values.max():g}]"
        )
    if is_profile:
        return transform_radial_profile(table, values, angle_unit)

    ell = table.rows[:, abscissa_column]
    normalization = _compute_normalization(table, ell, values, normalize)
    mode_columns = _find_error_mode_columns(beam_column, value_columns, peaks)
    return Beam(ell, values / normalization, [table.rows[:, index] / normalization for index in mode_columns])


def read_beam_covariance(path: PathLike, beam: Beam, modes: int | None = None) -> Beam:
    """Read the covariance of B_l from a text table, and attach its leading eigenmodes to a beam.

    Args:
        path: A text table of n rows and n + 1 columns. Each row contains l, in increasing order, and then
            that row of the covariance. The covariance refers to ``beam`` after any normalization.
        beam: The beam that the covariance describes.
        modes: The number of error modes, at most 50. By default they contain 99% of the variance.

    Returns:
        A copy of ``beam`` whose ``error_modes`` are the leading eigenvectors, each scaled to one standard
        deviation. They are dimensionless functions of l.

    Raises:
        InputError: If the file is missing or is not a numeric table, the matrix is not symmetric and
            positive semidefinite, its scale does not match ``beam``, or there are too many modes.
    """
    table = read_table(path)
    with prefix_errors_with(table.path):
        return beam.with_covariance(table.rows[:, 0], table.rows[:, 1:], modes)


def _detect_beam_column(table: TextTable, value_columns: list[int], peaks: np.ndarray) -> int:
    """Return the only column that is too large to be an error mode."""
    threshold = _MAX_ERROR_MODE_RATIO * peaks[value_columns].max()
    candidates = [index for index in value_columns if peaks[index] >= threshold]
    if len(candidates) > 1:
        raise MissingOptionError(
            f"{table.path}: has {len(candidates)} columns that could be the beam; select one with column=, "
            f"from {_format_columns(table, candidates)}, or remove the others",
            option_names=["column"],
        )
    return candidates[0]


def _select_beam_column(table: TextTable, value_columns: list[int], column: int | str) -> int:
    if isinstance(column, str):
        name = column.strip().lower()
        matches = [index for index in value_columns if table.names and table.names[index] == name]
    else:
        matches = [index for index in value_columns if index == column]
    if len(matches) != 1:
        raise InputError(
            f"{table.path}: column must be one of {_format_columns(table, value_columns)}; got {column!r}"
        )
    return matches[0]


def _find_error_mode_columns(beam_column: int, value_columns: list[int], peaks: np.ndarray) -> list[int]:
    """Return every small column if there is one beam, or else those between this beam and the next."""
    threshold = _MAX_ERROR_MODE_RATIO * peaks[beam_column]
    small_columns = [index for index in value_columns if peaks[index] < threshold]
    if len(small_columns) == len(value_columns) - 1:
        return small_columns
    return list(takewhile(lambda index: index in small_columns, range(beam_column + 1, len(peaks))))


def _format_columns(table: TextTable, indices: list[int]) -> str:
    return ", ".join(f"{index} ({table.names[index]!r})" if table.names else str(index) for index in indices)


def _compute_normalization(
    table: TextTable, ell: np.ndarray, values: np.ndarray, normalize: bool | None
) -> float:
    """Return the divisor of B_l: either B_0 or 1."""
    peak = values.max()
    first_row = np.flatnonzero(values > 0)[0]  # a polarized beam may be zero below l = 2
    if normalize is None:
        # The solid angle over 2pi is below 1e-3 for any beam narrower than 4 degrees.
        normalize = peak < 1e-3 and values[first_row] > peak / 2
        if not normalize and not 0.5 <= peak <= 2:
            raise MissingOptionError(
                f"{table.path}: the beam peaks at {peak:g}, neither near 1 nor a solid angle at l = 0; "
                "rescale it, or set normalize=True to divide by B_0 or normalize=False to keep the values",
                option_names=["normalize"],
            )
    if not normalize:
        return 1.0
    if ell[first_row] > _MAX_NORMALIZATION_ELL:
        raise InputError(
            f"{table.path}: normalization by B_0 requires a beam that starts at "
            f"l <= {_MAX_NORMALIZATION_ELL}; got l = {ell[first_row]:g}"
        )
    return float(values[first_row])
