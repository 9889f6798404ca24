"""The limits on memory and CPU time that a batch scheduler, a container or ``ulimit`` imposes."""

import math
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")


def _read_text(path: Path) -> str:
    """Return the contents of a kernel file, or nothing if this system or cgroup does not have it."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _read_integers(*paths: Path) -> list[int]:
    """Return the non-negative integers in the files. Cgroups write "max" or -1 for no limit."""
    return [int(token) for path in paths for token in _read_text(path).split() if token.isdigit()]


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups (v1 and v2) and their ancestors, whose limits apply too.

    Slurm limits the job's cgroup, not the task's. A container may mount its own cgroup as the root.
    """
    for line in _read_text(_CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _CGROUP_MOUNT / controller if controllers else _CGROUP_MOUNT
            cgroup = Path(cgroup_name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (cgroup, *cgroup.parents))


def read_cgroup_memory_limit() -> float:
    """Return the bytes that this process and its workers may use together, or infinity."""
    limits = (
        limit
        for directory in _iter_cgroup_directories("memory")
        for limit in _read_integers(directory / "memory.max", directory / "memory.limit_in_bytes")
    )
    return min(limits, default=math.inf)


@cache
def read_cgroup_core_limit() -> float:
    """Return the CPU quota in cores, rounded up, or infinity. Cached, since every large kernel needs it."""
    limit = math.inf
    for directory in _iter_cgroup_directories("cpu"):
        paths = (directory / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        match _read_integers(*paths):
            case [quota, period]:
                limit = min(limit, math.ceil(quota / period))
    return limit


def read_process_memory_limit() -> float:
    """Return the bytes that each process may allocate under ``ulimit -v`` and ``ulimit -d``, or infinity."""
    limits = (resource.getrlimit(name)[0] for name in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=math.inf)
