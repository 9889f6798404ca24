"""Workers, progress bars, signal handling, directory locks and checkpoints."""

from fieldlens.runtime.atomic_files import (
    guard_writes,
    remove_partial_files,
    report_write_errors,
    write_atomically,
)
from fieldlens.runtime.checkpoints import CheckpointStore, CheckpointWarning
from fieldlens.runtime.executors import dask_workers, is_under_mpi, local_workers, mpi_workers, open_workers
from fieldlens.runtime.locks import lock_directory
from fieldlens.runtime.progress import create_progress_bar
from fieldlens.runtime.signals import Terminated, handle_interrupts
from fieldlens.runtime.worker_pool import Workers

__all__ = [
    "CheckpointStore",
    "CheckpointWarning",
    "Terminated",
    "Workers",
    "create_progress_bar",
    "dask_workers",
    "guard_writes",
    "handle_interrupts",
    "is_under_mpi",
    "local_workers",
    "lock_directory",
    "mpi_workers",
    "open_workers",
    "remove_partial_files",
    "report_write_errors",
    "write_atomically",
]
