"""Detection of the column separator of a text table, and splitting of lines into cells."""

import csv
import re
from collections.abc import Iterable

_NUMBERS_SEPARATED_BY_WHITESPACE = re.compile(r"\d\"?\s+\"?[+-]?\d")
_CELL_WITH_SPACES = re.compile(r"[^\W\d] +\S")


def detect_header_separator(line: str) -> str | None:
    """Return the separator of a line of column names, or None for spaces.

    Tabs take precedence over vertical bars and commas, which can be part of a name.
    """
    return _find_separator(line, ";\t|,")


def detect_row_separator(line: str) -> str | None:
    """Return the separator of a row of numbers without its comment, or None for any whitespace."""
    candidates = [";", "|"]
    # If whitespace already separates numbers, a comma is a decimal mark.
    if "," in line and not _NUMBERS_SEPARATED_BY_WHITESPACE.search(line):
        candidates.append(",")
    # Tabs differ from other whitespace only if a cell contains several words.
    if "\t" in line and _CELL_WITH_SPACES.search(line):
        candidates.append("\t")
    return _find_separator(line, candidates)


def split_cells(line: str, separator: str | None) -> list[str]:
    """Split a line at ``separator``, or at whitespace for None, and remove padding and quotes."""
    if separator is None:
        cells = line.split()
    else:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:  # a cell exceeds the field size limit, as in a binary file
            return [line]
    return [cell.strip().strip("\"'") for cell in cells]


def _find_separator(line: str, candidates: Iterable[str]) -> str | None:
    return next((separator for separator in candidates if separator in line), None)
