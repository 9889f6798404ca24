"""The exceptions and warnings of fieldlens."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FieldlensError(Exception):
    """The base class of the exceptions of fieldlens. The message is written for the user."""


class InputError(FieldlensError, ValueError):
    """An argument, setting or file is invalid."""


class MissingOptionError(InputError):
    """A file is ambiguous unless the caller sets some reader options.

    Args:
        message: The error message.
        option_names: The keyword arguments that would resolve the ambiguity, such as ``"unit"``. They are
            stored as a tuple in the attribute of the same name.
    """

    def __init__(self, message: str, option_names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.option_names = tuple(option_names)


class SingularError(FieldlensError, ValueError):
    """The inverse of a singular operator, which has null modes, was requested."""


class LensError(FieldlensError, ValueError):
    """A lensing potential is outside the weak-lensing regime."""


class ConvergenceError(FieldlensError, RuntimeError):
    """An iterative method did not reach its tolerance."""


class NotPositiveError(ConvergenceError):
    """A method that requires a positive-definite operator found that its operator is not."""


class WorkerError(FieldlensError, RuntimeError):
    """A worker process was killed during a task, or the connection to its scheduler was lost."""


class TransferError(FieldlensError, RuntimeError):
    """An array was copied between the host and a GPU inside ``forbid_transfers``."""


class ConvergenceWarning(UserWarning):
    """An iterative computation, such as MCMC or MUSE, stopped before it met its convergence criterion."""


@contextmanager
def prefix_errors_with(*names: object) -> Iterator[None]:
    """Start the message of any ``InputError`` in the block with ``names``, such as the paths of its files.

    A ``MissingOptionError`` keeps its class and its ``option_names``.
    """
    prefix = ", ".join(map(str, names))
    try:
        yield
    except MissingOptionError as error:
        raise MissingOptionError(f"{prefix}: {error}", error.option_names) from error
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from error
