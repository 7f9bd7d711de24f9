import os
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

import moe_sdk
from moe_sdk._base import hardware, validate

GIB = 1 << 30
VERSION_2 = {
    "proc/self/cgroup": "0::/pods/my app",
    "sys/fs/cgroup/pods/cpu.max": "765000 100000",
    "sys/fs/cgroup/pods/my app/cpu.max": "max 100000",
    "sys/fs/cgroup/pods/my app/memory.max": 8 * GIB,
    "sys/fs/cgroup/pods/my app/memory.current": 8 * GIB,
    "sys/fs/cgroup/pods/my app/memory.stat": f"anon 9\nactive_file {GIB}\ninactive_file {6 * GIB}",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/app\n3:cpu,cpuacct:/app",
    "sys/fs/cgroup/cpu/app/cpu.cfs_quota_us": 765000,
    "sys/fs/cgroup/cpu/app/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/app/memory.limit_in_bytes": 8 * GIB,
    "sys/fs/cgroup/memory/app/memory.usage_in_bytes": 8 * GIB,
    "sys/fs/cgroup/memory/app/memory.stat": f"total_inactive_file {7 * GIB}",
}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("files", "cores", "memory"), [(VERSION_2, 7, 7), (VERSION_1, 7, 7), ({}, 64, 200)]
)
async def test_defaults_follow_the_containers_limits(
    folder, tmp_path, monkeypatch, files, cores, memory
):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=200 * GIB))
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    for name in ("usable_cores", "available_memory"):
        monkeypatch.setattr(hardware, name, partial(getattr(hardware, name), tmp_path))
    async with moe_sdk.load(folder) as model:
        assert model.plan.threads == cores
        assert model.plan.hardware.available_bytes == memory * GIB
        assert memory * GIB / 2 < model.plan.budget_bytes < memory * GIB


@pytest.mark.parametrize(
    ("text", "size"),
    [("8G", 8 * GIB), ("8 gb", 8 * 10**9), ("1.5GiB", 3 * GIB // 2), (" 512 ", 512), (7, 7)],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert validate.size("memory", text) == size
