"""The options that several commands share, and the annotations from which cyclopts derives their flags.

A field of an options dataclass becomes a flag of the same name. Its default is the field's default, and its
help is the field's entry under ``Attributes:``.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from inspect import Signature
from typing import Annotated

from cyclopts import Parameter

from fieldlens.backends import BACKENDS
from fieldlens.errors import InputError
from fieldlens.runtime import Workers, dask_workers, is_under_mpi, mpi_workers

ConfigPath = Annotated[str, Parameter(help="The configuration file, such as analysis.toml.")]
OutputDirectory = Annotated[str, Parameter(metavar="DIR", help="The output directory.")]
Quiet = Annotated[bool, Parameter(help="Show no progress bars.")]


def expand_fields(*, exclude: tuple[str, ...] = ()) -> Parameter:
    """Return the annotation that turns each field of a dataclass argument into a flag, except ``exclude``."""
    return Parameter(name="*", parse=f"^(?!({'|'.join(exclude)})$)")


def accept_list(metavar: str) -> Parameter:
    """Return the annotation of a flag that takes one or more values, as in ``--bins 100 200 300``."""
    return Parameter(consume_multiple=1, metavar=f"{metavar}...")


def format_default(value: object) -> str | None:
    """Format a default as it would be typed. Return None for an unset option or flag, to show no default."""
    if isinstance(value, tuple):
        return " ".join(f"{element:g}" for element in value) or None
    if value is None or value is False or value is Signature.empty:
        return None
    return str(value)


@dataclass(frozen=True)
class ExecutionOptions:
    """Where and how a run executes.

    Attributes:
        backend: ``"cpu"`` or ``"cuda"``.
        workers: The workers for independent tasks. By default a local process per core or GPU is started.
        progress: Whether to show progress bars.
        check: Whether a fatal mismatch between the maps and the model stops the run.
    """

    backend: str = "cpu"
    workers: Workers | None = None
    progress: bool = True
    check: bool = True


@dataclass(frozen=True)
class ExecutionFlags:
    """The command-line form of ``ExecutionOptions``.

    Attributes:
        backend: The device to compute on.
        scheduler: Run the tasks on the Dask cluster with this scheduler.
        mpi: Run the tasks on MPI ranks. Implied under mpirun.
        no_check: Run even if the maps do not match the model.
    """

    backend: Annotated[str, Parameter(choices=BACKENDS)] = ExecutionOptions.backend
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS")] = None
    mpi: bool = False
    no_check: bool = False
    quiet: Quiet = False

    @contextmanager
    def open_execution(self) -> Iterator[ExecutionOptions | None]:
        """Connect to the workers. An MPI rank other than 0 serves as a worker, and then receives None."""
        if self.scheduler and self.mpi:
            raise InputError("--scheduler and --mpi are mutually exclusive; give only one")
        uses_mpi = not self.scheduler and (self.mpi or is_under_mpi())
        connection: AbstractContextManager[Workers | None] = nullcontext()
        if self.scheduler:
            connection = dask_workers(self.scheduler)
        elif uses_mpi:
            connection = mpi_workers(self.backend)
        with connection as workers:
            if uses_mpi and workers is None:
                yield None
            else:
                yield ExecutionOptions(
                    self.backend, workers, progress=not self.quiet, check=not self.no_check
                )
