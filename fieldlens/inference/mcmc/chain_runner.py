"""Advances chains in parallel on workers, in short tasks, so that a run can be saved at any time."""

import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial

from fieldlens.inference.mcmc.chain_assembly import stack_groups
from fieldlens.inference.mcmc.chain_record import Arrays, ChainRecord, DerivedFunction, advance_chain
from fieldlens.inference.mcmc.run_state import RunState
from fieldlens.inference.mcmc.sampler import Sampler
from fieldlens.io.chains.zarr_store import ChainStore
from fieldlens.runtime import Workers
from fieldlens.runtime.worker_pool import report_worker_failures

SECONDS_PER_TASK = 3.0
_POLL_INTERVAL_SECONDS = 1.0

type _TaskResult = tuple[ChainRecord, dict[int, Arrays]]


class ChainRunner:
    """Submits one task at a time for each group of chains, and collects the results in ``state``.

    Args:
        sampler: The sampler of every chain.
        state: The state of the run from which to continue.
        workers: The workers that run the tasks.
        derived: The function that derives further quantities from each draw, if any.
        sample_store: The store for the fields of every ``thin``-th draw, if any.
        thin: The interval between stored field samples, or 0 for none.
    """

    def __init__(
        self,
        sampler: Sampler,
        state: RunState,
        workers: Workers,
        derived: DerivedFunction | None,
        sample_store: ChainStore | None,
        thin: int,
    ) -> None:
        self.sampler = sampler
        self.state = state
        self._sample_store = sample_store
        self._is_serial = workers.executor is None
        task = partial(advance_chain, sampler, thin if sample_store else 0, derived)
        self._submit = workers.build_submitter(task, state.plans)

    @property
    def iteration_counts(self) -> list[int]:
        """The number of iterations of each group, including warm-up."""
        return [record.state.iteration_count for record in self.state.records]

    @property
    def draw_counts(self) -> list[int]:
        """The number of iterations of each group after warm-up."""
        return [record.draw_count for record in self.state.records]

    def add_elapsed_time(self, stage: str, seconds: float) -> None:
        totals = {**self.state.seconds, stage: self.state.seconds[stage] + seconds}
        self.state = replace(self.state, seconds=totals)

    def advance_chains(self, iteration_count: int, report_progress: Callable[[], None]) -> None:
        """Run every chain to ``iteration_count``. Calls ``report_progress`` after each task or timeout."""
        stage = "sampling" if iteration_count > self.sampler.warmup else "warmup"
        if stage == "sampling" and not self.state.is_pooled:
            self.advance_chains(self.sampler.warmup, report_progress)
            self._pool_tuning()
        previous_time = time.monotonic()
        groups_by_task: dict[Future[_TaskResult], int] = {}
        while groups_by_task or min(self.iteration_counts) < iteration_count:
            with report_worker_failures():
                self._submit_tasks(groups_by_task, iteration_count)
                finished, _ = wait(groups_by_task, _POLL_INTERVAL_SECONDS, FIRST_COMPLETED)
                results = {groups_by_task.pop(task): task.result() for task in finished}
            for group, (record, field_samples) in results.items():
                self._write_samples(group, field_samples)
                self._append_record(group, record)
            current_time = time.monotonic()
            self.add_elapsed_time(stage, current_time - previous_time)
            previous_time = current_time
            report_progress()

    def _submit_tasks(self, groups_by_task: dict[Future[_TaskResult], int], iteration_count: int) -> None:
        """Add a task to ``groups_by_task`` for each idle, unfinished group, starting with the shortest."""
        counts = self.iteration_counts
        busy_groups = set(groups_by_task.values())
        groups = [
            group
            for group, count in enumerate(counts)
            if count < iteration_count and group not in busy_groups
        ]
        groups.sort(key=counts.__getitem__)
        if self._is_serial:  # an executor gets every task, since it has its own queue and may gain workers
            del groups[1:]
        for group in groups:
            record = replace(self.state.records[group], parameters={}, statistics={})
            groups_by_task[self._submit(record, iteration_count, SECONDS_PER_TASK)] = group

    def _write_samples(self, group: int, field_samples: dict[int, Arrays]) -> None:
        if self._sample_store is None:
            return
        group_size = math.prod(self.sampler.chain_batch_shape)
        chains = slice(group * group_size, (group + 1) * group_size)
        for sample_index, maps in field_samples.items():
            maps_by_chain = {name: stack_groups(self.sampler, [pixels]) for name, pixels in maps.items()}
            self._sample_store.write_sample(chains, sample_index, maps_by_chain)

    def _append_record(self, group: int, record: ChainRecord) -> None:
        records = list(self.state.records)
        records[group] = records[group].append_record(record)
        self.state = replace(self.state, records=tuple(records))

    def _pool_tuning(self) -> None:
        chain_states = self.sampler.pool_tuning([record.state for record in self.state.records])
        records = tuple(ChainRecord(chain_state) for chain_state in chain_states)
        self.state = replace(self.state, records=records, is_pooled=True)
