"""The loop that runs independent tasks on workers, with a progress bar, signals and stored results."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fieldlens.backends import NO_PLANS, FftPlans
from fieldlens.runtime.executors import open_workers
from fieldlens.runtime.progress import create_progress_bar
from fieldlens.runtime.signals import handle_interrupts
from fieldlens.runtime.worker_pool import TaskArguments, Workers

if TYPE_CHECKING:
    from tqdm import tqdm


@dataclass(frozen=True)
class TaskRunner[Result]:
    """Runs each named task once. ``open_task_runner`` builds it.

    Attributes:
        workers: Where the tasks run.
        store: The results by task name, or None to store nothing.
        progress: The progress bar. A caller that adds tasks raises its ``total``.
        raise_if_interrupted: Raises if SIGINT or SIGTERM has been received.
    """

    workers: Workers
    store: MutableMapping[str, Result] | None
    progress: "tqdm"
    raise_if_interrupted: Callable[[], None]

    def run_tasks(
        self,
        function: Callable[..., Result],
        tasks: Mapping[str, TaskArguments],
        *,
        fft_plans: FftPlans | None = NO_PLANS,
        progress_step: int = 1,
    ) -> Iterator[tuple[str, Result]]:
        """Yield each task's name and result: stored results first, then the others as they finish.

        Args:
            function: Called on a worker with the arguments of one task. It is serialized once.
            tasks: The arguments by task name. An entry is read only when a worker is free for it.
            fft_plans: From ``export_plans``, so that every worker rounds identically. None lets each
                worker use its own plans.
            progress_step: How far each result advances the progress bar.
        """
        pending_names = []
        for name in tasks:
            if self.store is not None and (stored := self.store.get(name)) is not None:
                self.progress.update(progress_step)
                yield name, stored
            else:
                pending_names.append(name)
        for name, result in self.workers.map_unordered(
            function, pending_names, tasks.__getitem__, self.raise_if_interrupted, fft_plans
        ):
            if self.store is not None:
                self.store[name] = result
            self.progress.update(progress_step)
            yield name, result


@contextmanager
def open_task_runner[Result](
    description: str,
    *,
    task_count: int,
    store: MutableMapping[str, Result] | None = None,
    workers: Workers | None = None,
    max_workers: int | None = None,
    backend: str = "cpu",
    show_progress: bool = False,
) -> Iterator[TaskRunner[Result]]:
    """Start workers, handle SIGINT and SIGTERM, and show a progress bar for the duration of the block.

    Args:
        description: The label of the progress bar.
        task_count: The total of the progress bar.
        store: Receives each result, and supplies the results of an earlier call.
        workers: The caller's workers, which stay open. By default local ones are started.
        max_workers: The largest number of local workers; by default ``task_count``.
        backend: The device of local workers.
        show_progress: Whether to show the progress bar.
    """
    worker_limit = max(1, task_count if max_workers is None else max_workers)
    with (
        open_workers(workers, worker_limit, backend) as pool,
        handle_interrupts() as raise_if_interrupted,
        create_progress_bar(description, task_count, show_progress and task_count > 0) as progress,
    ):
        yield TaskRunner(pool, store, progress, raise_if_interrupted)
