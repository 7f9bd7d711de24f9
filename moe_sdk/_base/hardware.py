"""The cores and memory that this process can really use, container limits included."""

import logging
import os
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, slots=True)
class Hardware:
    cpu: str
    cores: int
    """The physical cores that this process may use."""
    instruction_sets: tuple[str, ...]
    """The CPU's instruction sets for which there are kernels, fastest first."""
    available_bytes: int
    """The memory that this process could take, when the plan was made."""

    def __str__(self) -> str:
        return (
            f"{self.cpu} ({', '.join(self.instruction_sets)}), {self.cores} cores, "
            f"{self.available_bytes / 2**30:.1f} GiB available"
        )


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            _log.debug("%s is ignored, since it cannot be read: %s", path, error.strerror)
        return ""


def _fields(path: Path) -> list[str]:
    return _text(path).split()


def _limit(path: Path) -> int | None:
    """The first number of a cgroup file; "max", -1 and a missing file all mean no limit."""
    fields = _fields(path)
    return int(fields[0]) if fields and fields[0].isdecimal() else None


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, any of which may hold a limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, _, rest = line.partition(":")
        controllers, _, name = rest.partition(":")
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, since a second thread on a core only competes for its vector units."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    for group in _groups(root, "cpu"):
        quota = _limit(group / "cpu.max") or _limit(group / "cpu.cfs_quota_us")
        period = _fields(group / "cpu.max")[1:] or _fields(group / "cpu.cfs_period_us")
        if quota and period:
            counts.append(quota // int(period[0]))
    return max(1, min(counts))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping. Page cache counts, as the system can drop it."""
    amounts = [psutil.virtual_memory().available]
    for group in _groups(root, "memory"):
        limit = _limit(group / "memory.max") or _limit(group / "memory.limit_in_bytes")
        if limit is None:
            continue
        used = _limit(group / "memory.current") or _limit(group / "memory.usage_in_bytes") or 0
        fields = _fields(group / "memory.stat")
        stat = dict(zip(fields[::2], fields[1::2], strict=False))
        cache = sum(
            int(stat.get(f"total_{kind}", stat.get(kind, 0)))
            for kind in ("active_file", "inactive_file")
        )
        amounts.append(limit - used + cache)
    return max(0, min(amounts))


def survey(instruction_sets: Sequence[str]) -> Hardware:
    named = re.search(r"^model name\s*: (.+)", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return Hardware(
        cpu=named[1] if named else platform.machine(),
        cores=usable_cores(),
        instruction_sets=tuple(instruction_sets),
        available_bytes=available_memory(),
    )
