"""The reader of point-source catalogues in FITS or text tables."""

import re
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fieldlens.errors import InputError
from fieldlens.io.fits.hdu_list import open_fits
from fieldlens.io.paths import PathLike, require_existing_file
from fieldlens.io.tables.catalogue_columns import (
    has_radius_column,
    is_column_name,
    read_column,
    replace_unit_symbol,
)
from fieldlens.io.tables.separators import detect_header_separator
from fieldlens.io.tables.text_parser import read_text

if TYPE_CHECKING:
    from astropy.table import Table

MAX_CATALOGUE_MB = 500
_BRACKETED_UNIT = re.compile(r" *[\[(]([^\[\]()]*)[\])]")
_NUMERIC_CELL = re.compile(r'[\s"]*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?[\s"]*')


class Catalogue(NamedTuple):
    """The ICRS position of each source, and its masking radius if the file has that column."""

    ra_deg: np.ndarray
    dec_deg: np.ndarray
    radius_arcmin: np.ndarray | None


def read_catalogue(path: PathLike) -> Catalogue:
    """Read the positions and masking radii of point sources.

    Columns are identified by names such as ``RA``, ``RAJ2000``, ``Dec`` and ``radius``, in any case.
    Positions are in degrees and radii in arcmin, unless the file states a unit, as in ``radius [arcsec]``.

    Args:
        path: A FITS table of at most 500 MB uncompressed, whose name has the suffix ``.fits`` or ``.fit``;
            or a text table of at most 32 MB with a header.

    Returns:
        The named tuple ``(ra_deg, dec_deg, radius_arcmin)`` of arrays of shape ``(sources,)``. Positions are
        ICRS. ``radius_arcmin`` is None if there is no radius column.

    Raises:
        InputError: If the file is missing, corrupt or too large; RA or Dec is missing, repeated, sexagesimal
            or out of range; a radius is not an angle; or a row of a text table is ambiguous.
    """
    path = require_existing_file(path)
    if path.stat().st_size > MAX_CATALOGUE_MB * 1e6:
        raise InputError(f"{path}: is larger than {MAX_CATALOGUE_MB} MB, the limit for a catalogue")
    is_fits = any(suffix.lower() in (".fits", ".fit") for suffix in path.suffixes)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # astropy warns about units and keywords of unused columns
            table = _read_fits_table(path) if is_fits else _read_text_table(path)
            return Catalogue(
                read_column(path, table, "ra", "deg"),
                read_column(path, table, "dec", "deg"),
                read_column(path, table, "radius", "arcmin") if has_radius_column(table) else None,
            )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = re.sub(r"np\.str_\((.*)\)", r"\1", str(error).splitlines()[0])
        raise InputError(f"{path}: is not a table of positions in decimal degrees ({cause})") from error


def _read_fits_table(path: Path) -> "Table":
    from astropy.table import Table

    with open_fits(path, max_megabytes=MAX_CATALOGUE_MB) as hdus:
        table_hdus = [hdu for hdu in hdus if not hdu.is_image]
        if not table_hdus:
            raise InputError(f"{path}: contains no table")
        return Table.read(table_hdus[0]).copy()


def _read_text_table(path: Path) -> "Table":
    """Read the table whose header is the first line that names a right ascension and a declination."""
    lines = read_text(path).replace("\N{MINUS SIGN}", "-").split("\n")  # journals typeset this minus
    for line_number, line in enumerate(lines, start=1):
        header = _normalize_header(line)
        separator = detect_header_separator(header) or " "
        names = header.split(separator)
        has_ra = any(is_column_name("ra", name) for name in names)
        if has_ra and any(is_column_name("dec", name) for name in names):
            rows = dict(enumerate(lines[line_number:], start=line_number + 1))
            return _parse_rows(path, header, rows, separator)
    raise InputError(f"{path}: has no header that names the columns RA and Dec")


def _normalize_header(line: str) -> str:
    """Append each bracketed unit to its column name, so that its spaces and quotes do not split the line."""

    def format_unit_suffix(match: re.Match[str]) -> str:
        return "_" + re.sub(r"\W", "", replace_unit_symbol(match[1]))

    return _BRACKETED_UNIT.sub(format_unit_suffix, line).lstrip("#% ")


def _parse_rows(path: Path, header: str, rows: dict[int, str], separator: str) -> "Table":
    """Parse ``rows``, which maps line numbers to the lines below ``header``."""
    from astropy.table import Table

    parse_lines = partial(Table.read, format="ascii.basic", delimiter=separator, guess=False)
    rows = {number: row for number, row in rows.items() if row.strip(f' \t"-={separator}')}
    if separator == " ":
        rows = {number: row.expandtabs() for number, row in rows.items()}
    if separator != ",":
        rows = {number: row.replace(",", ".") for number, row in rows.items()}
    lines = list(rows.values())
    # VizieR writes a row of units below the header.
    has_unit_row = bool(lines) and "deg" in lines[0] and not re.search(r"\d", lines[0])
    data_lines = lines[1:] if has_unit_row else lines
    table = parse_lines([header, *data_lines])
    _require_all_rows(path, table, rows, separator)
    if has_unit_row:
        units = parse_lines([header, lines[0]])
        # Columns are paired by position, since an unpaired quote in the header makes their names differ.
        for column, unit_column in zip(table.itercols(), units.itercols(), strict=True):
            column.unit = str(unit_column[0]) if unit_column.dtype.kind == "U" else None
    return table


def _require_all_rows(path: Path, table: "Table", rows: dict[int, str], separator: str) -> None:
    """Raise if astropy skipped a source whose name starts with #, or merged rows after an unpaired quote."""
    first_name = table.colnames[0]
    starts_with_position = is_column_name("ra", first_name) or is_column_name("dec", first_name)
    comment = re.compile(r"\s*#" if starts_with_position else r"\s*#[\s#]")

    def is_source(row: str) -> bool:
        numeric_count = sum(bool(_NUMERIC_CELL.fullmatch(cell)) for cell in row.split(separator))
        return not comment.match(row) and numeric_count > 1

    source_rows = {number: row for number, row in rows.items() if is_source(row)}
    if len(source_rows) <= len(table):
        return
    for number, row in source_rows.items():
        if row.lstrip().startswith("#"):
            raise InputError(
                f"{path}, line {number}: {row[:40]!r} could be a source or a comment; "
                "put its first cell in double quotes to keep it, or a space after # to skip it"
            )
    number = next((number for number, row in rows.items() if row.count('"') % 2), min(rows))
    raise InputError(
        f"{path}, line {number}: an unpaired double quote merges {len(source_rows)} rows into {len(table)}"
    )
