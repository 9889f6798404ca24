"""Submits tasks to a ``concurrent.futures`` executor, with the same FFT plans on every worker."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any

from fieldlens.backends import NO_PLANS, FftPlans, thread_count, use_plans, using_threads
from fieldlens.errors import WorkerError

type TaskArguments = tuple[Any, ...]

_INTERRUPT_POLL_SECONDS = 1.0


@lru_cache(maxsize=1)
def _deserialize_function(payload: bytes) -> Callable[..., Any]:
    """Unpickle a task function. It is cached, so its own caches persist from one task to the next."""
    return pickle.loads(payload)


def _run_task(payload: bytes, fft_plans: FftPlans | None, threads: int, *arguments: object) -> Any:
    with use_plans(fft_plans), using_threads(threads):
        return _deserialize_function(payload)(*arguments)


@contextmanager
def report_worker_failures() -> Iterator[None]:
    """Convert a ``BrokenExecutor`` in the block to a ``WorkerError``."""
    try:
        yield
    except BrokenExecutor as error:
        raise WorkerError("a worker process was killed, possibly for lack of memory") from error


class Workers:
    """An executor and its capacity, to pass as ``workers=`` to functions such as ``sample`` and ``muse``.

    ``local_workers``, ``dask_workers`` and ``mpi_workers`` create the common ones.

    Args:
        executor: Any ``concurrent.futures`` executor, or None to run tasks in the calling process.
        count: The number of tasks that the executor runs concurrently. On GPUs, the number of GPUs.
        threads: The maximum number of threads per task. The default is 1, or ``thread_count()`` if
            ``executor`` is None.
    """

    def __init__(self, executor: Executor | None = None, count: int = 1, threads: int | None = None) -> None:
        self.executor = executor
        self._count = count
        self.threads = threads or (thread_count() if executor is None else 1)

    @property
    def count(self) -> int:
        """The number of concurrent tasks. On a Dask cluster it changes as workers join and leave."""
        return self._count

    @property
    def core_count(self) -> int:
        """The number of threads of all workers together."""
        return self.count * self.threads

    def build_submitter[Result](
        self, function: Callable[..., Result], fft_plans: FftPlans | None
    ) -> Callable[..., Future[Result]]:
        """Serialize ``function`` once, for many submissions.

        Args:
            function: The function to call on the workers.
            fft_plans: FFTW wisdom that every call uses, so that all workers round identically. An empty
                tuple selects SciPy's FFTs, and None lets each worker use its own plans.

        Returns:
            A function that takes the positional arguments of one call and returns its ``Future``.
        """
        executor = self.executor
        if executor is None:

            def call_in_process(*arguments: object) -> Future[Result]:
                future: Future[Result] = Future()
                with use_plans(fft_plans), using_threads(self.threads):
                    future.set_result(function(*arguments))
                return future

            return call_in_process

        import cloudpickle  # unlike pickle, it serializes classes that are defined in a notebook

        payload = cloudpickle.dumps(function)
        return lambda *arguments: executor.submit(_run_task, payload, fft_plans, self.threads, *arguments)

    def map_unordered[Key, Result](
        self,
        function: Callable[..., Result],
        keys: Iterable[Key],
        get_arguments: Callable[[Key], TaskArguments],
        raise_if_interrupted: Callable[[], None],
        fft_plans: FftPlans | None = NO_PLANS,
    ) -> Iterator[tuple[Key, Result]]:
        """Run one task per key, with at most ``count`` in progress.

        Args:
            function: The function to call on the workers.
            keys: The identifiers of the tasks.
            get_arguments: Returns the positional arguments for a key. It is called only when a worker is
                free for that task.
            raise_if_interrupted: Called about once per second while the workers run. It can end the
                iteration by raising an exception.
            fft_plans: As in ``build_submitter``.

        Yields:
            ``(key, result)`` in order of completion.

        Raises:
            WorkerError: If a worker process is killed.
        """
        submit = self.build_submitter(function, fft_plans)
        pending_keys = iter(keys)
        keys_by_future: dict[Future[Result], Key] = {}
        with report_worker_failures():
            while True:
                free_worker_count = max(0, self.count - len(keys_by_future))
                for key in islice(pending_keys, free_worker_count):
                    keys_by_future[submit(*get_arguments(key))] = key
                if not keys_by_future:
                    return
                finished, _ = wait(keys_by_future, _INTERRUPT_POLL_SECONDS, return_when=FIRST_COMPLETED)
                for future in finished:
                    yield keys_by_future.pop(future), future.result()
                raise_if_interrupted()

    def map_ordered[Result](
        self, function: Callable[..., Result], tasks: Iterable[TaskArguments]
    ) -> Iterator[Result]:
        """Run tasks in order with SciPy's FFTs, and prefetch up to two results per worker.

        Args:
            function: The function to call on the workers.
            tasks: The positional arguments of each call.

        Yields:
            The results in the order of ``tasks``.

        Raises:
            WorkerError: If a worker process is killed.
        """
        submit = self.build_submitter(function, NO_PLANS)
        futures: deque[Future[Result]] = deque()
        with report_worker_failures():
            for arguments in tasks:
                futures.append(submit(*arguments))
                prefetch_count = 2 * self.count if self.executor else 0
                if len(futures) > prefetch_count:
                    yield futures.popleft().result()
            for future in futures:
                yield future.result()
