"""The check that stored results belong to the computation that is about to resume from them.

A fingerprint maps names to settings, which must be equal, and to arrays of numbers computed from the model
and data, which must agree within a tolerance since another processor may round differently.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError

type Fingerprint = Mapping[str, object]

_MAX_PRINTED_LENGTH = 40


class Tolerance(NamedTuple):
    """The permitted difference from a stored array: ``absolute + relative * abs(stored)``."""

    relative: float
    absolute: ArrayLike = 0.0


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_equal(stored: object, current: object, tolerance: Tolerance | None) -> bool:
    if tolerance is None:
        return bool(stored == current)
    if stored is None or current is None:
        return stored is current
    expected = np.asarray(stored)
    actual = np.asarray(current)
    return expected.shape == actual.shape and bool(
        np.allclose(actual, expected, tolerance.relative, np.asarray(tolerance.absolute), equal_nan=True)
    )


def find_changed_keys(
    stored: Fingerprint, current: Fingerprint, tolerances: Mapping[str, Tolerance] | None = None
) -> list[str]:
    """Return the keys whose values differ. An absent key equals None. Arrays need one of ``tolerances``."""
    tolerances = tolerances or {}
    return [
        key
        for key in {**current, **stored}
        if not _is_equal(stored.get(key), current.get(key), tolerances.get(key))
    ]


def describe_change(key: str, stored: object, current: object) -> str:
    """Format a changed setting as ``seed (stored 1, requested 2)``, or by its key if a value is long."""
    stored_text, current_text = (
        "the default" if value is None else str(value) for value in (stored, current)
    )
    if max(len(stored_text), len(current_text)) > _MAX_PRINTED_LENGTH:
        return key
    return f"{key} (stored {stored_text}, requested {current_text})"


def verify_fingerprint(
    stored: Fingerprint,
    current: Fingerprint,
    subject: str,
    *,
    tolerances: Mapping[str, Tolerance] | None = None,
    descriptions: Mapping[str, str] | None = None,
) -> None:
    """Require that a stored fingerprint matches the current one.

    Args:
        stored: The fingerprint that was saved with the results.
        current: The fingerprint of this call.
        subject: The start of the message, such as ``"chains: the stored run"``.
        tolerances: The tolerance of each key whose values are arrays.
        descriptions: Text to print in place of a key and its values, such as ``"the model or the data"``.

    Raises:
        InputError: If any key differs. The message names each one.
    """
    descriptions = descriptions or {}
    changes = [
        descriptions.get(key) or describe_change(key, stored.get(key), current.get(key))
        for key in find_changed_keys(stored, current, tolerances)
    ]
    if changes:
        raise InputError(f"{subject} differs in {', '.join(changes)}; choose another output directory")
