"""The processor and memory that this process may use. Free of torch."""

import ctypes
import math
import os
import platform
import re
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_LARGE_BLOCK = 2**25  # the highest threshold that glibc takes


def _numbers(*paths: Path) -> list[int]:
    """The positive numbers in control-group files; "max" and -1 there mean no limit."""
    words = [word for path in paths if path.exists() for word in path.read_text().split()]
    return [int(word) for word in words if word.isdigit()]


def thread_quota(cgroup: Path = CGROUP) -> int:
    """One thread per physical core, within the affinity mask and a container's limit."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    files = ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    match _numbers(*(cgroup / name for name in files)):
        case [quota, period]:
            limits.append(math.ceil(quota / period))
    return min(limits)


def memory_limit(cgroup: Path = CGROUP) -> int:
    limits = _numbers(cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def free_memory() -> int:
    return min(psutil.virtual_memory().available, memory_limit())


def own_memory() -> int:
    return psutil.Process().memory_info().rss


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def tune_allocator(*, frugal: bool) -> None:
    """Stop glibc from returning each activation to the kernel, to fault it in a layer later.

    A frugal process still returns the largest, as the holes between them would add up.
    It must be called before torch is imported.
    """
    if not frugal and Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(*((_M_MMAP_THRESHOLD, _LARGE_BLOCK) if frugal else (_M_MMAP_MAX, 0)))
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK if frugal else 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)  # other arenas cannot hold a block above 64 MB


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
