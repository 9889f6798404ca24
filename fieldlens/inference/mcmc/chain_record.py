"""The draws of a chain, and the worker task that advances a chain and records them."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fieldlens.backends import Array, Backend
from fieldlens.fields import Basis, Field, dot
from fieldlens.inference.mcmc.chain_state import ChainState
from fieldlens.inference.mcmc.sampler import IterationInfo, Sampler
from fieldlens.inference.postprocessing.map_statistics import extract_large_scale_modes, list_monitored_fields

type Arrays = dict[str, np.ndarray]
# Maps the fields and parameters of a draw, by name, to derived fields and numbers.
type DerivedFunction = Callable[[Mapping[str, Any]], Mapping[str, Any]]


class PixelMoments(NamedTuple):
    """The sums of the pixels of a field, and of their squares, over ``draw_count`` draws."""

    draw_count: int
    total: Array
    squared_total: Array

    def convert_arrays(self, convert: Callable[[Array], Array]) -> "PixelMoments":
        """Return the moments with ``convert``, such as a transfer between devices, applied to each sum."""
        return PixelMoments(self.draw_count, convert(self.total), convert(self.squared_total))


@dataclass(frozen=True)
class ChainRecord:
    """The state and the draws of one chain or, on a GPU, of a batch of chains. It is never modified.

    Attributes:
        state: The state after the last iteration.
        sums: The sum of each latent field's pixels over all draws.
        parameters, statistics: Arrays with one entry per draw along the first axis.
        moments: The moments of each derived field.
    """

    state: ChainState
    sums: Arrays = field(default_factory=dict)
    parameters: Arrays = field(default_factory=dict)
    statistics: Arrays = field(default_factory=dict)
    moments: dict[str, PixelMoments] = field(default_factory=dict)

    @property
    def draw_count(self) -> int:
        """The length of ``parameters`` and ``statistics``."""
        return len(self.statistics.get("lp", ()))

    def append_record(self, later: "ChainRecord") -> "ChainRecord":
        """Return ``later`` with the draws of ``self`` before its own. Its sums already include them."""
        draw_counts = (self.draw_count, later.draw_count)
        return replace(
            later,
            parameters=_concatenate_draws((self.parameters, later.parameters), draw_counts),
            statistics=_concatenate_draws((self.statistics, later.statistics), draw_counts),
        )


def _concatenate_draws(segments: Sequence[Arrays], draw_counts: Sequence[int]) -> Arrays:
    """Concatenate the segments of a chain. A quantity is NaN in each segment that did not record it."""
    core_shapes = {name: array.shape[1:] for segment in segments for name, array in segment.items()}
    concatenated = {}
    for name, core_shape in core_shapes.items():
        arrays = [
            segment[name] if name in segment else np.full((draw_count, *core_shape), np.nan)
            for segment, draw_count in zip(segments, draw_counts, strict=True)
            if draw_count > 0
        ]
        concatenated[name] = np.concatenate(arrays)
    return concatenated


def _stack_draws(draws: Sequence[Mapping[str, Array]], device: Backend) -> Arrays:
    if not draws:
        return {}
    return {name: np.stack([device.to_host(draw[name]) for draw in draws]) for name in draws[0]}


class _DrawRecorder:
    """Accumulates the draws of one task on the device, starting from the sums of ``record``."""

    def __init__(self, sampler: Sampler, derived: DerivedFunction | None, record: ChainRecord) -> None:
        device = sampler.target.device
        self._device = device
        self._batch_shape = sampler.target.batch_shape
        self._monitored_fields = list_monitored_fields(sampler.posterior)
        self._derived = derived
        self._sums = {name: device.asarray(total, np.float64) for name, total in record.sums.items()}
        self._moments = {name: value.convert_arrays(device.asarray) for name, value in record.moments.items()}
        self._parameters: list[dict[str, Array]] = []
        self._statistics: list[dict[str, Array]] = []

    def record_draw(self, info: IterationInfo) -> dict[str, Field]:
        """Record the result of one iteration, and return its latent fields in the pixel basis."""
        values = info.point.values
        statistics = dict(info.statistics)
        maps = {name: values[name].to(Basis.STOKES_MAP) for name in values.field_names}
        for name, pixels in maps.items():
            self._sums[name] = self._sums.get(name, 0.0) + pixels.array.astype(np.float64)
            statistics[f"power_{name}"] = dot(pixels, pixels)
        for name in self._monitored_fields:
            statistics[f"modes_{name}"] = extract_large_scale_modes(values[name])
        derived_values = self._derived(values) if self._derived else {}
        for name, value in derived_values.items():
            if isinstance(value, Field):
                self._accumulate_moments(name, value)
            else:
                statistics[name] = np.broadcast_to(self._device.asarray(value), self._batch_shape)
        self._parameters.append({name: value for name, value in values.items() if name not in maps})
        self._statistics.append(statistics)
        return maps

    def _accumulate_moments(self, name: str, value: Field) -> None:
        pixels = value.to(Basis.STOKES_MAP).array.astype(np.float64)
        draw_count, total, squared_total = self._moments.get(name, PixelMoments(0, 0, 0))
        self._moments[name] = PixelMoments(draw_count + 1, total + pixels, squared_total + pixels**2)

    def build_record(self, state: ChainState) -> ChainRecord:
        """Return the recorded draws and sums on the host, with the chain's final ``state``."""
        to_host = self._device.to_host
        return ChainRecord(
            state=state,
            sums={name: to_host(total) for name, total in self._sums.items()},
            parameters=_stack_draws(self._parameters, self._device),
            statistics=_stack_draws(self._statistics, self._device),
            moments={name: value.convert_arrays(to_host) for name, value in self._moments.items()},
        )


def advance_chain(
    sampler: Sampler,
    thin: int,
    derived: DerivedFunction | None,
    record: ChainRecord,
    iteration_count: int,
    timeout_seconds: float,
) -> tuple[ChainRecord, dict[int, Arrays]]:
    """Iterate until the chain has ``iteration_count`` iterations or the timeout expires, and at least once.

    The draws do not depend on when the timeout expires. No argument is modified, so a lost task can be rerun.

    Returns:
        A record of the new draws, and the pixels of every ``thin``-th draw by sample index. A ``thin`` of 0
        selects no draws.
    """
    deadline = time.monotonic() + timeout_seconds
    state = replace(record.state, rng=copy.deepcopy(record.state.rng))
    recorder = _DrawRecorder(sampler, derived, record)
    to_host = sampler.target.device.to_host
    field_samples = {}
    while True:
        state, info = sampler.run_iteration(state)
        draw_count = state.iteration_count - sampler.warmup
        if draw_count > 0:
            maps = recorder.record_draw(info)
            if thin and draw_count % thin == 0:
                sample_index = draw_count // thin - 1
                field_samples[sample_index] = {name: to_host(pixels.array) for name, pixels in maps.items()}
        if state.iteration_count >= iteration_count or time.monotonic() >= deadline:
            return recorder.build_record(state), field_samples
