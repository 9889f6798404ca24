"""The stored results of MUSE. No other module knows the names of the entries.

The names are ``inputs``, ``point-of-round{iteration}-values``, and for the result of each optimization
``[displaced{simulation_count}-]round{iteration}-{warm or cold}-{source}``.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, MutableMapping
from typing import NamedTuple

import numpy as np

from fieldlens.argument_checks import require_format_version
from fieldlens.fields import Field
from fieldlens.io.paths import PathLike, as_path
from fieldlens.runtime.array_store import ArrayStore
from fieldlens.runtime.fingerprint import Fingerprint, Tolerance, verify_fingerprint

type Arrays = dict[str, np.ndarray]
# The index of a simulation, or the label of a dataset.
type SourceLabel = int | str

# Version 1 has no entry for the point of each iteration, and does not record its version.
LAYOUT_VERSION = 2
DATA_LABEL = "data"
_INPUTS_NAME = "inputs"
_FIELD_PREFIX = "start "
_RESULT_PATTERN = re.compile(r"(?:displaced(\d+)-)?round(\d+)-(warm|cold)-(\w+)")
_POINT_PATTERN = re.compile(r"point-of-round(\d+)-values")
_FINGERPRINT_TOLERANCE = Tolerance(relative=1e-5)


class ResultKey(NamedTuple):
    """The identifier of one optimization.

    Attributes:
        iteration: The index of the iteration.
        is_warm: Whether it starts from its result in the previous iteration.
        source: What was optimized.
        displaced_for: At a displaced point, the number of simulations that chose that point; otherwise None.
    """

    iteration: int
    is_warm: bool
    source: SourceLabel
    displaced_for: int | None = None

    @property
    def name(self) -> str:
        """The name of the entry. The first iteration has no previous one, so all of its results are cold."""
        prefix = "" if self.displaced_for is None else f"displaced{self.displaced_for}-"
        start = "warm" if self.is_warm and self.iteration else "cold"
        return f"{prefix}round{self.iteration}-{start}-{self.source}"

    @property
    def is_simulation(self) -> bool:
        """Whether the source is a simulation rather than a dataset."""
        return isinstance(self.source, int)


def make_dataset_label(data: Mapping[str, Field]) -> str:
    """Return the label of one element of ``more_data``, which contains a digest of its values."""
    content = b"".join(field.to_backend("cpu").array.tobytes() for field in data.values())
    return f"more{hashlib.sha256(content).hexdigest()[:16]}x"


def pack_mixed_fields(arrays: Arrays) -> Arrays:
    """Rename the arrays of mixed fields for inclusion in a result."""
    return {_FIELD_PREFIX + name: array for name, array in arrays.items()}


def _format_point_name(iteration: int) -> str:
    return f"point-of-round{iteration}-values"


def _parse_inputs(inputs: Arrays) -> Fingerprint:
    seed, _, entry_names = str(inputs["label"]).partition(" ")
    numbers = inputs["numbers"]
    return {"seed": seed, "parameters": entry_names, "model": numbers[:-1], "tolerance": numbers[-1]}


class MuseStore:
    """The results of a run, in the directory ``out``, or in memory if that is None.

    Attributes:
        entries: The arrays of each entry by name, to which a task runner adds results.
    """

    def __init__(self, out: PathLike | None) -> None:
        self.entries: MutableMapping[str, Arrays] = {} if out is None else ArrayStore(as_path(out))
        self._description = "the MUSE run" if out is None else f"{as_path(out)}: the stored MUSE run"

    def verify_inputs(
        self, model_values: list[float], tolerance: float, seed: int, entry_names: list[str]
    ) -> None:
        """Record the inputs of a new run, or raise ``InputError`` if the stored inputs differ."""
        current = {
            "numbers": np.array([*model_values, tolerance]),
            "label": np.array(f"{seed} {entry_names}"),
            "layout": np.array(LAYOUT_VERSION),
        }
        stored = self.entries.setdefault(_INPUTS_NAME, current)
        if "layout" in stored:
            require_format_version("the stored simulations", stored["layout"], LAYOUT_VERSION)
        verify_fingerprint(
            _parse_inputs(stored),
            _parse_inputs(current),
            self._description,
            tolerances={"model": _FINGERPRINT_TOLERANCE, "tolerance": _FINGERPRINT_TOLERANCE},
            descriptions={"model": "the model or the data (CHANGELOG.md lists corrections to the model)"},
        )

    def get_layout_version(self) -> int:
        return int(self.entries[_INPUTS_NAME].get("layout", 1))

    def set_layout_version(self, version: int) -> None:
        self.entries[_INPUTS_NAME] = self.entries[_INPUTS_NAME] | {"layout": np.array(version)}

    def get_point(self, iteration: int) -> np.ndarray | None:
        """Return the parameter values of an iteration after the first, if they have been chosen."""
        return self.entries.get(_format_point_name(iteration), {}).get("point")

    def set_point(self, iteration: int, point: np.ndarray) -> None:
        self.entries[_format_point_name(iteration)] = {"point": point}

    def has_result(self, key: ResultKey) -> bool:
        return key.name in self.entries

    def get_result(self, key: ResultKey) -> Arrays:
        return self.entries[key.name]

    def delete_result(self, key: ResultKey) -> None:
        del self.entries[key.name]

    def get_mixed_fields(self, key: ResultKey) -> Arrays:
        """Return the arrays of the mixed fields in a result; none if it is absent or has no fields."""
        return {
            name.removeprefix(_FIELD_PREFIX): array
            for name, array in self.entries.get(key.name, {}).items()
            if name.startswith(_FIELD_PREFIX)
        }

    def _iter_result_keys(self) -> Iterator[ResultKey]:
        for name in list(self.entries):
            if match := _RESULT_PATTERN.fullmatch(name):
                displaced_for, iteration, start, source = match.groups()
                yield ResultKey(
                    iteration=int(iteration),
                    is_warm=start == "warm",
                    source=int(source) if source.isdigit() else source,
                    displaced_for=None if displaced_for is None else int(displaced_for),
                )

    def _list_undisplaced_keys(self, iteration: int) -> list[ResultKey]:
        return [
            key for key in self._iter_result_keys() if (key.iteration, key.displaced_for) == (iteration, None)
        ]

    def has_iteration(self, iteration: int) -> bool:
        """Return whether any result was computed at the point of ``iteration``."""
        return bool(self._list_undisplaced_keys(iteration))

    def count_cold_simulations(self, iteration: int) -> int:
        return sum(key.is_simulation and not key.is_warm for key in self._list_undisplaced_keys(iteration))

    def delete_iterations_after(self, iteration: int) -> None:
        """Delete the results and the points of all later iterations."""
        for key in self._iter_result_keys():
            if key.iteration > iteration:
                self.delete_result(key)
        for name in list(self.entries):
            match = _POINT_PATTERN.fullmatch(name)
            if match and int(match[1]) > iteration:
                del self.entries[name]

    def delete_simulated_fields(self) -> None:
        """Remove the mixed fields from the results of simulations. They occupy most of the store."""
        for key in self._iter_result_keys():
            if not key.is_simulation:
                continue
            result = self.entries.get(key.name, {})
            remainder = {name: array for name, array in result.items() if not name.startswith(_FIELD_PREFIX)}
            if len(remainder) < len(result):
                self.entries[key.name] = remainder
