"""The accumulation of the simulations' statistics in groups, each of which a jackknife can omit."""

from collections.abc import Mapping

import numpy as np

_GROUP_COUNT = 40
# These statistics have one row for each simulation. The others are means over a set.
_PER_SIMULATION_NAMES = ("auto", "realized_n0", "powers")


class JackknifeAccumulator:
    """Accumulates the statistics of sets of simulations, in a fixed number of groups."""

    def __init__(self) -> None:
        self._set_counts = np.zeros(_GROUP_COUNT)
        self._sums: dict[str, np.ndarray] = {}
        self._rows: dict[str, list[np.ndarray]] = {name: [] for name in _PER_SIMULATION_NAMES}
        self._row_groups: list[np.ndarray] = []

    @property
    def is_populated(self) -> np.ndarray:
        """For each group, whether it contains a set."""
        return self._set_counts > 0

    def add_set(self, set_index: int, statistics: Mapping[str, np.ndarray]) -> None:
        """Add a result of ``BiasSimulator`` to its group."""
        group = set_index % _GROUP_COUNT
        self._set_counts[group] += 1
        self._row_groups.append(np.full(len(statistics["auto"]), group))
        for name, value in statistics.items():
            if name in _PER_SIMULATION_NAMES:
                self._rows[name].append(value)
                continue
            if name not in self._sums:
                self._sums[name] = np.zeros((_GROUP_COUNT, *value.shape), value.dtype)
            self._sums[name][group] += value

    def compute_mean(self, name: str, is_included: np.ndarray) -> np.ndarray:
        """Return the mean of a statistic over the sets in the included groups."""
        return self._sums[name][is_included].sum(axis=0) / self._set_counts[is_included].sum()

    def select_rows(self, name: str, is_included: np.ndarray) -> np.ndarray:
        """Return a per-simulation statistic for the simulations in the included groups."""
        return np.concatenate(self._rows[name])[is_included[np.concatenate(self._row_groups)]]

    def list_leave_one_out_selections(self) -> list[np.ndarray]:
        """Return, for each populated group, the ``is_included`` that selects all the others."""
        groups = np.arange(_GROUP_COUNT)
        return [self.is_populated & (groups != omitted) for omitted in groups[self.is_populated]]
