"""Sources of workers: local processes, a Dask cluster, or the ranks of an MPI job."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from fieldlens.backends import get_backend, thread_count
from fieldlens.errors import InputError, WorkerError
from fieldlens.runtime.gpus import get_local_rank, select_gpu
from fieldlens.runtime.signals import defer_stop_signals, ignore_stop_signals
from fieldlens.runtime.worker_pool import Workers

if TYPE_CHECKING:
    from multiprocessing.queues import SimpleQueue

    from distributed import Client

_CONNECT_TIMEOUT_SECONDS = 20
_FIRST_WORKER_TIMEOUT_SECONDS = 600
# The number of ranks, as set by the launchers of Open MPI and of MPICH and its derivatives.
_MPI_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# By default loky treats a worker that grows by 300 MB as leaking memory, and replaces it.
_WORKER_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}


def _import_optional(module_name: str, extra_name: str) -> ModuleType:
    try:
        return import_module(module_name)
    except (ImportError, RuntimeError) as error:  # mpi4py raises RuntimeError if it finds no MPI library
        raise InputError(f"cannot import {module_name} ({error}): install fieldlens[{extra_name}]") from error


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(1)
    os._exit(1)


def _initialize_local_worker(
    parent_pid: int, gpu_indices: "SimpleQueue[int] | None", worker_count: int
) -> None:
    ignore_stop_signals()
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    if gpu_indices is not None:
        select_gpu(gpu_indices.get(), gpu_count=worker_count)


@contextmanager
def local_workers(max_workers: int, backend: str = "cpu") -> Iterator[Workers]:
    """Start one worker process per CPU core or GPU, for the duration of a ``with`` block.

    The threads of ``thread_count`` are divided equally among the workers. If there would be only one
    worker, no process is started and the tasks run in the calling process.

    Args:
        max_workers: The maximum number of worker processes.
        backend: ``"cpu"``, or ``"cuda"`` to assign one GPU to each worker.

    Yields:
        The ``Workers``, to pass as ``workers=`` to functions such as ``sample`` and ``muse``.

    Raises:
        InputError: If ``backend`` is unknown or unavailable.
    """
    worker_count = min(max_workers, get_backend(backend).count_devices())
    if worker_count == 1:
        yield Workers()
        return
    # Unlike the standard library's pool, loky's needs no __main__ guard in a script.
    from loky import ProcessPoolExecutor
    from loky.backend import get_context

    gpu_indices = None
    if backend != "cpu":
        gpu_indices = get_context().SimpleQueue()
        for index in range(worker_count):
            gpu_indices.put(index)
    executor = ProcessPoolExecutor(
        worker_count,
        initializer=_initialize_local_worker,
        initargs=(os.getpid(), gpu_indices, worker_count),
        env=dict(_WORKER_ENVIRONMENT),
    )
    try:
        with defer_stop_signals():
            executor.submit(int)  # the first task starts every worker
        yield Workers(executor, worker_count, threads=max(1, thread_count() // worker_count))
    except BaseException:
        executor.shutdown(kill_workers=True)
        raise
    executor.shutdown()


def open_workers(
    workers: Workers | None, max_workers: int, backend: str = "cpu"
) -> AbstractContextManager[Workers]:
    """Return a context manager of ``workers``, which it leaves open, or of new local workers if None."""
    return nullcontext(workers) if workers else local_workers(max_workers, backend)


class _DaskWorkers(Workers):
    """Workers whose count is read from the scheduler, since a batch queue starts them one by one."""

    def __init__(self, client: "Client") -> None:
        super().__init__(client.get_executor(pure=False), sum(client.nthreads().values()))
        self._client = client

    @property
    def count(self) -> int:
        # A lost scheduler is reported by the tasks. With no workers, one task waits in the queue for one.
        if self._client.status == "running":
            with suppress(OSError):
                self._count = max(1, sum(self._client.nthreads().values()))
        return self._count


@contextmanager
def dask_workers(address: str) -> Iterator[Workers]:
    """Connect to the workers of a Dask scheduler, for the duration of a ``with`` block.

    Each worker thread runs one task at a time. Workers may join later, and Dask resubmits the tasks of a
    worker that is killed.

    Args:
        address: The address of the scheduler, such as ``"tcp://node1:8786"``.

    Yields:
        The ``Workers``, to pass as ``workers=`` to functions such as ``sample`` and ``muse``.

    Raises:
        InputError: If Dask is not installed, the scheduler does not respond in 20 s, or no worker
            connects in 10 minutes.
        WorkerError: If a task repeatedly kills its worker, or the scheduler is lost during the block.
    """
    distributed = _import_optional("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot connect to a Dask scheduler at {address}: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise InputError(
                f"no worker connected to the Dask scheduler at {address} in {_FIRST_WORKER_TIMEOUT_SECONDS} s"
            ) from error
        try:
            yield _DaskWorkers(client)
        except distributed.KilledWorker as error:
            raise WorkerError(
                "Dask workers were repeatedly killed during the same task, possibly for lack of memory"
            ) from error
        except (
            CancelledError,
            distributed.comm.CommClosedError,
            distributed.client.ClosedClientError,
        ) as error:
            raise WorkerError(
                f"the Dask scheduler at {address} has disconnected, or has cancelled the tasks"
            ) from error


def is_under_mpi() -> bool:
    """Return whether a launcher such as ``mpirun`` has started this program with more than one rank."""
    return any(os.environ.get(name, "1") != "1" for name in _MPI_SIZE_VARIABLES)


@contextmanager
def mpi_workers(backend: str = "cpu") -> Iterator[Workers | None]:
    """Use the other ranks of an MPI job as the workers of rank 0, for the duration of a ``with`` block.

    Every rank must enter the block.

    Args:
        backend: ``"cpu"``, or ``"cuda"`` to assign one GPU to each rank. With ``"cuda"``, enter the block
            before anything initializes CUDA or MPI.

    Yields:
        On rank 0, the ``Workers``. The other ranks run tasks until rank 0 leaves the block, and then
        get None.

    Raises:
        InputError: If mpi4py or an MPI library is missing, or the job has fewer than 2 ranks.
    """
    local_rank = get_local_rank()
    if backend != "cpu" and local_rank is not None:
        select_gpu(local_rank)  # importing mpi4py.MPI calls MPI_Init, in which a CUDA-aware MPI starts CUDA
    mpi = _import_optional("mpi4py.MPI", "mpi")
    futures = _import_optional("mpi4py.futures", "mpi")
    world = mpi.COMM_WORLD
    if world.size < 2:
        raise InputError(
            "an MPI job needs at least 2 ranks, since rank 0 only distributes tasks; MPI_COMM_WORLD has 1. "
            "Launch with mpirun -n N, or with srun --mpi=pmix (srun --mpi=list shows the alternatives): "
            "without that option, each Slurm task may start as a separate MPI job"
        )
    if backend != "cpu" and local_rank is None:
        select_gpu(world.Split_type(mpi.COMM_TYPE_SHARED).rank)
    if world.rank != 0:
        ignore_stop_signals()
    with futures.MPICommExecutor(world, root=0) as executor:
        yield None if executor is None else Workers(executor, world.size - 1)
