"""Exclusive locks on output directories."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fieldlens.errors import InputError
from fieldlens.runtime.atomic_files import guard_writes, remove_partial_files

if TYPE_CHECKING:
    from filelock import SoftFileLease

LOCK_FILE = ".fieldlens-lock"
LEASE_FILE = ".fieldlens-lease"
LEASE_SECONDS = 30.0
_ATTEMPTS_PER_LEASE = 10  # each spans two renewals


def _make_busy_error(directory: Path, owner: str = "") -> InputError:
    return InputError(f"{directory}: another run is writing to it{owner}; wait, or choose another directory")


def _acquire_lease(lease: "SoftFileLease", directory: Path) -> None:
    """Wait until the lease is free or has expired, and raise ``InputError`` as soon as it is renewed."""
    from filelock import Timeout

    def read_renewal_time() -> int | None:
        # Opening the file makes an NFS client fetch its attributes again.
        with suppress(FileNotFoundError), (directory / LEASE_FILE).open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    initial_renewal_time = read_renewal_time()
    for attempt in range(_ATTEMPTS_PER_LEASE + 2):
        with suppress(Timeout):
            lease.acquire(timeout=LEASE_SECONDS / _ATTEMPTS_PER_LEASE)
            return
        owner = lease.owner
        owner_description = f" (process {owner.pid} on {owner.hostname.partition('?')[0]})" if owner else ""
        if read_renewal_time() not in (initial_renewal_time, None):
            break
        if attempt == 0:
            warnings.warn(
                f"{directory}: is locked by a job that seems to have been killed{owner_description}; "
                f"waiting up to {LEASE_SECONDS:g} s for its lock to expire",
                stacklevel=2,
            )
    else:
        owner_description += f", or a killed one has left {lease.lock_file}, which can then be deleted"
    raise _make_busy_error(directory, owner_description)


@contextmanager
def _lock_with_lease(directory: Path) -> Iterator[None]:
    """Acquire a lock file that a thread renews. Once renewals stop, a job on any host can acquire it."""
    from filelock import SoftFileLease

    lease = SoftFileLease(
        directory / LEASE_FILE,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / _ATTEMPTS_PER_LEASE / 2,
    )

    def require_lease(destination: Path, _: Path) -> None:
        if lease.compromise:
            raise InputError(
                f"{destination}: was not written, because this job lost its lock {lease.lock_file} "
                f"({lease.compromise.reason}); repeat the command once no other job uses {directory}"
            )

    _acquire_lease(lease, directory)
    try:
        with guard_writes(require_lease):
            yield
    finally:
        lease.release()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create a directory and lock it, with ``flock`` or, on a file system without that, with a lease."""
    from filelock import lock_descriptor, unlock_descriptor

    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = stack.enter_context((directory / LOCK_FILE).open("ab")).fileno()
            try:
                is_locked = lock_descriptor(descriptor, blocking=False)
            except OSError:  # ENOSYS, ENOLCK, EOPNOTSUPP or ENOTSUPP, depending on the file system
                stack.enter_context(_lock_with_lease(directory))
            else:
                if not is_locked:
                    raise _make_busy_error(directory)
                stack.callback(unlock_descriptor, descriptor)  # a forked worker may still have it open
        except OSError as error:
            raise InputError(
                f"{directory}: cannot be used as an output directory: {error.strerror}"
            ) from error
        remove_partial_files(directory)
        yield
