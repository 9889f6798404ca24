import math
import os

import pytest

from fieldlens.backends import count_available_cores, limits
from fieldlens.backends.memory import read_machine_memory_limit

MIB = 2**20
# The process's membership, the files under the mount, and the expected bytes and cores.
CGROUP_CASES = {
    "v2, limits on the Slurm job": (
        "0::/slurm/job/task\n",
        {
            "slurm/memory.max": 900 * MIB,
            "slurm/job/memory.max": 300 * MIB,
            "slurm/job/cpu.max": "250000 100000",
            "slurm/job/task/memory.max": "max",
            "slurm/job/task/cpu.max": "max 100000",
            "slurm/other_job/memory.max": MIB,
        },
        300 * MIB,
        3,
    ),
    "v1, container mounted as the root": (
        "4:memory:/docker/abc\n3:cpuset:/other\n2:cpu,cpuacct:/docker/abc\n",
        {
            "memory/memory.limit_in_bytes": 200 * MIB,
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
        },
        200 * MIB,
        1,
    ),
    "v1, unlimited": (
        "4:memory:/\n2:cpu:/\n",
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
        },
        math.inf,
        8,
    ),
    "no cgroups": (None, {}, math.inf, 8),
}


@pytest.mark.parametrize("case", CGROUP_CASES)
def test_cgroup_limits_cap_memory_and_cores(case, tmp_path, monkeypatch, request):
    membership, files, expected_bytes, expected_cores = CGROUP_CASES[case]
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    if membership:
        (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(limits, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(limits, "_CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    limits.read_cgroup_core_limit.cache_clear()
    request.addfinalizer(limits.read_cgroup_core_limit.cache_clear)

    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert read_machine_memory_limit() == min(expected_bytes, physical_bytes)
    assert count_available_cores() == expected_cores
