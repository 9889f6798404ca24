"""A parser of numeric text tables that accepts many formats, and rejects any row that it could misread."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice, pairwise, zip_longest
from pathlib import Path

import numpy as np

from fieldlens.errors import InputError
from fieldlens.io.paths import PathLike, require_existing_file
from fieldlens.io.tables.separators import detect_row_separator, split_cells

MAX_TABLE_MB = 32
MAX_MULTIPOLE = 1e7
MULTIPOLE_NAMES = frozenset({"l", "ls", "el", "ell", "ells", "multipole", "multipoles", "\u2113"})

# Fortran writes exponents with D, and omits the letter from three-digit exponents.
_NUMBER = re.compile(r"([+-]?(?:\d+(?:[.,]\d*)?|\.\d+))(?:[ed]([+-]?\d+)|([+-]\d{3}))?", re.IGNORECASE)
_COMMA_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)|#.+|n/a", re.IGNORECASE)
# A spreadsheet's #N/A or #DIV/0! is an invalid value, not a comment.
_COMMENT_START = re.compile(r"^\s*(?:[%!]|//)|#(?!N/A|(?:DIV/0|VALUE|REF|NAME|NUM|NULL|SPILL|CALC)[!?])")
# Two consecutive multipoles, such as "900 1.000", one of which has a point as its thousands separator.
_POINT_THOUSANDS_PAIR = re.compile(r"\d{3} [1-9]\.\d{3}|[1-9]\.\d{3} \d{3}")
# A number with the letter O for a zero, with one stray character, or with a word before it.
_MISTYPED_NUMBER = re.compile(r"(\w+ )?(?=.?[\dO])[\dO.]*+.?[\dO.]*")
# The format of a table is inferred from this many of its last rows.
_SAMPLE_ROW_COUNT = 100

# The cells of each line, by line number.
type _Rows = dict[int, list[str]]


@dataclass(frozen=True, eq=False)
class TextTable:
    """The numeric columns of a text file, and the text above them.

    Attributes:
        path: The file, for error messages.
        preamble: The lines before the first row: titles, comments and the header.
        names: The column names in lower case, without units. Empty if there is no header.
        rows: The values, of shape ``(rows, columns)``.
        line_numbers: The line number of each row, starting at 1.
    """

    path: Path
    preamble: str
    names: tuple[str, ...]
    rows: np.ndarray
    line_numbers: np.ndarray

    @property
    def multipole_column(self) -> int:
        """The index of the column that is named as the multipole, or 0."""
        return next((index for index, name in enumerate(self.names) if name in MULTIPOLE_NAMES), 0)

    def select_rows(self, selection: np.ndarray) -> "TextTable":
        """Return the table of the rows that a boolean mask or an array of indices selects."""
        return replace(self, rows=self.rows[selection], line_numbers=self.line_numbers[selection])

    def sort_by_multipole(self) -> "TextTable":
        """Return the table in order of l. Raise ``InputError`` if an l is out of range or repeated."""
        table = self.select_rows(np.argsort(self.rows[:, self.multipole_column], kind="stable"))
        ell = table.rows[:, self.multipole_column]
        line_numbers = table.line_numbers
        for row in (0, -1):
            if not 0 <= ell[row] <= MAX_MULTIPOLE:
                raise InputError(
                    f"{self.path}, line {line_numbers[row]}: l must be in [0, {MAX_MULTIPOLE:g}]; "
                    f"got {ell[row]:g}"
                )
        duplicate_rows = np.flatnonzero(np.diff(ell) == 0)
        if duplicate_rows.size:
            row = duplicate_rows[0]
            raise InputError(
                f"{self.path}, line {line_numbers[row + 1]}: l = {ell[row]:g} is also on line "
                f"{line_numbers[row]}; the table must have one row per multipole"
            )
        return table


def read_table(path: PathLike) -> TextTable:
    """Read two or more rows of two or more finite numbers, below any titles and header.

    Columns that contain no number are dropped. The rows are in the order of the file.

    Raises:
        InputError: If the file is missing or too large, or a row is incomplete or ambiguous. The message
            contains the line number.
    """
    path = require_existing_file(path)
    lines = read_text(path).split("\n")
    nonempty_lines = _split_lines(lines)
    first_row_number = _find_first_row(nonempty_lines)
    rows = {number: cells for number, cells in nonempty_lines.items() if number >= first_row_number}
    if len(rows) < 2:
        raise InputError(f"{path}: expected a UTF-8 text table, with two or more rows of l and its values")
    numeric_columns, nonempty_columns = _classify_columns(rows)
    _require_equal_row_lengths(path, rows, column_count=numeric_columns[-1] + 1)

    title_number = max((number for number in nonempty_lines if number < first_row_number), default=None)
    if title_number is not None:
        title = lines[title_number - 1]
        if _is_malformed_row(title, nonempty_lines[title_number], numeric_columns, nonempty_columns):
            raise InputError(
                f"{path}, line {title_number}: {title.strip()[:40]!r} resembles a row, but does not match "
                "the columns; correct it or, if it is a title, start it with #"
            )

    rows = {number: [cells[column] for column in numeric_columns] for number, cells in rows.items()}
    _reject_ambiguous_commas(path, rows)
    _reject_point_thousands(path, rows)
    preamble = [line for line in lines[: first_row_number - 1] if line.strip()]
    names = _find_header(preamble, numeric_columns, nonempty_columns)
    labels = [name or str(column + 1) for column, name in zip_longest(numeric_columns, names)]
    values = [
        [_parse_number(path, number, label, cell) for label, cell in zip(labels, cells, strict=True)]
        for number, cells in rows.items()
    ]
    return TextTable(
        path=path,
        preamble="\n".join(preamble),
        names=tuple(name.lower() for name in names),
        rows=np.array(values),
        line_numbers=np.array(list(rows)),
    )


def read_text(path: Path) -> str:
    """Read a UTF-8 file of at most ``MAX_TABLE_MB``, replacing invalid bytes."""
    if path.stat().st_size > MAX_TABLE_MB * 1e6:
        raise InputError(f"{path}: is larger than {MAX_TABLE_MB} MB, the limit for a text table")
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error


def _strip_comment(line: str) -> str:
    return _COMMENT_START.split(line, maxsplit=1)[0]


def _detect_table_separator(lines: list[str]) -> str | None:
    """Return the most common separator of the last rows, so that punctuation in text cells is ignored."""
    uncommented_lines = (_strip_comment(line) for line in reversed(lines))
    rows = (line for line in uncommented_lines if re.search(r"\d", line))
    counts = Counter(detect_row_separator(row) for row in islice(rows, _SAMPLE_ROW_COUNT))
    return counts.most_common(1)[0][0] if counts else None


def _split_lines(lines: list[str]) -> _Rows:
    """Split the lines into cells, omitting comments and lines whose cells are all empty."""
    table_separator = _detect_table_separator(lines)
    rows = {}
    for number, line in enumerate(lines, start=1):
        content = _strip_comment(line).replace("\N{MINUS SIGN}", "-")
        has_table_separator = table_separator is not None and table_separator in content
        cells = split_cells(
            content, table_separator if has_table_separator else detect_row_separator(content)
        )
        if any(cells):
            rows[number] = cells
    return rows


def _find_first_row(rows: _Rows) -> int:
    """Return the number of the first line that is mostly numeric in the numeric columns of the last rows.

    A typo or a missing value in the first row is then reported, instead of making that row a title.
    If there is no such line, the result is beyond the last line.
    """
    end = max(rows, default=0) + 1
    masks = (tuple(bool(_NUMBER.fullmatch(cell)) for cell in cells) for cells in reversed(rows.values()))
    mask_counts = Counter(islice((mask for mask in masks if sum(mask) > 1), _SAMPLE_ROW_COUNT))
    if not mask_counts:
        return end
    numeric_mask = mask_counts.most_common(1)[0][0]
    text_columns = {column for column, is_numeric in enumerate(numeric_mask) if not is_numeric}
    for number, cells in rows.items():
        candidates = [cell for column, cell in enumerate(cells) if column not in text_columns]
        is_numeric = [_is_numeric_cell(cell) for cell in candidates if cell]
        starts_with_number = bool(is_numeric) and is_numeric[0]
        if len(candidates) > 1 and starts_with_number and 2 * sum(is_numeric) >= len(is_numeric):
            return number
    return end


def _is_numeric_cell(cell: str) -> bool:
    """Return True for a number, and for a non-finite value such as NaN or a spreadsheet error."""
    return bool(_NUMBER.fullmatch(cell) or _NOT_FINITE.fullmatch(cell))


def _is_malformed_row(
    line: str, cells: list[str], numeric_columns: list[int], nonempty_columns: list[int]
) -> bool:
    """Return whether an apparent title is a row with a separator in a text cell or a typo in its l."""
    if numeric_columns != nonempty_columns:
        number_count = sum(bool(_NUMBER.fullmatch(word)) for word in re.split(r"[\s,;|]", line))
        return number_count >= len(numeric_columns)
    nonempty_cells = [cell for cell in cells if cell]
    return (
        len(nonempty_cells) == len(numeric_columns)
        and all(_NUMBER.fullmatch(cell) for cell in nonempty_cells[1:])
        and bool(_MISTYPED_NUMBER.fullmatch(nonempty_cells[0]))
    )


def _classify_columns(rows: _Rows) -> tuple[list[int], list[int]]:
    """Return the sorted indices of the columns with a numeric cell, and of those with a nonempty cell."""
    numeric_columns: set[int] = set()
    nonempty_columns: set[int] = set()
    for cells in rows.values():
        for column, cell in enumerate(cells):
            if cell and column not in numeric_columns:
                nonempty_columns.add(column)
                if _is_numeric_cell(cell):
                    numeric_columns.add(column)
    return sorted(numeric_columns), sorted(nonempty_columns)


def _require_equal_row_lengths(path: Path, rows: _Rows, column_count: int) -> None:
    """Compare the numbers of cells, ignoring the text cells after the first ``column_count``."""
    length_counts = Counter(min(len(cells), column_count) for cells in rows.values())
    expected_length = length_counts.most_common(1)[0][0]
    for number, cells in rows.items():
        if min(len(cells), column_count) != expected_length:
            raise InputError(
                f"{path}, line {number}: has {len(cells)} values where other rows have {expected_length}: "
                f"{' '.join(cells)[:60]!r}"
            )


def _reject_ambiguous_commas(path: Path, rows: _Rows) -> None:
    """Accept commas within numbers as decimal marks, unless they could be thousands separators."""
    comma_cells = [(number, cell) for number, cells in rows.items() for cell in cells if "," in cell]
    if not comma_cells:
        return
    has_decimal_points = any("." in cell for cells in rows.values() for cell in cells)
    if has_decimal_points or all(_COMMA_THOUSANDS.fullmatch(cell) for _, cell in comma_cells):
        number, cell = comma_cells[0]
        raise InputError(
            f"{path}, line {number}: the comma in {cell[:40]!r} is ambiguous; write numbers with a decimal "
            "point and no thousands separator"
        )


def _reject_point_thousands(path: Path, rows: _Rows) -> None:
    """Reject a first column such as 900, 1.000, which cannot be detected after sorting by multipole."""
    for (number, cells), (_, next_cells) in pairwise(rows.items()):
        if _POINT_THOUSANDS_PAIR.fullmatch(f"{cells[0]} {next_cells[0]}"):
            raise InputError(
                f"{path}, line {number}: {cells[0]} is followed by {next_cells[0]}; "
                "write numbers with no thousands separator"
            )


def _parse_number(path: Path, line_number: int, column_label: str, cell: str) -> float:
    value = math.nan
    if match := _NUMBER.fullmatch(cell):
        mantissa = match[1].replace(",", ".")
        exponent = match[2] or match[3] or 0
        value = float(f"{mantissa}e{exponent}")
    if not math.isfinite(value):
        cause = f"{cell[:40]!r} is not a finite number" if cell else "a value is missing"
        raise InputError(f"{path}, line {line_number}: {cause} in column {column_label}")
    return value


def _find_header(
    preamble: list[str], numeric_columns: list[int], nonempty_columns: list[int]
) -> tuple[str, ...]:
    """Return the names of the numeric columns, or an empty tuple if no line has one name per column.

    A line that names l is preferred, then one with more distinct names than a row of units, then the last.
    """
    # A header may name every column, or only the numeric ones.
    layouts = [nonempty_columns]
    if numeric_columns != nonempty_columns:
        layouts.append(numeric_columns)
    headers = []
    for line in reversed(preamble):
        for columns in layouts:
            if names := _parse_column_names(line, len(columns)):
                names_by_column = dict(zip(columns, names, strict=True))
                headers.append(tuple(names_by_column[column] for column in numeric_columns))

    def rank_header(header: tuple[str, ...]) -> tuple[bool, int]:
        distinct_names = {name.lower() for name in header}
        return bool(MULTIPOLE_NAMES & distinct_names), len(distinct_names)

    return max(headers, key=rank_header, default=())


def _parse_column_names(line: str, column_count: int) -> tuple[str, ...]:
    """Return ``column_count`` names without units, or an empty tuple if no separator gives that many."""
    line = re.sub(r"^[\s#%!/]*(columns?\s*[:=])?", "", line, flags=re.IGNORECASE)
    line = re.sub(r"\[[^\[\]]*\]|\([^()]*\)|\b\d+:", "", line)  # units, and CLASS's column numbers
    for separator in (";", "|", ",", "\t", None):
        cells = split_cells(line, separator)
        nonempty_cells = [cell for cell in cells if cell]
        if len(nonempty_cells) < max(column_count - 1, 2):
            continue
        # pandas leaves the name of its index column empty.
        for names in (nonempty_cells, cells):
            if len(names) == column_count:
                return tuple(name.strip("#$\\ ") for name in names)
    return ()
