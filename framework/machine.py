"""CPU and memory limits of this machine or container."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

import psutil

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_CONTAINER_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]

_run_core_limit: int | None = None


def get_memory_bytes() -> int:
    """In a container, psutil reports the host's memory."""
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def disable_heap_trimming() -> None:
    """glibc returns large freed blocks to the kernel, so each update would incur page faults to reuse them."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        mallopt(_M_MXFAST, 0)  # disables fastbins, which each large allocation would have to consolidate


def count_cores() -> int:
    from joblib import cpu_count  # unlike the standard library, it applies a container's CPU quota

    return cpu_count()


def limit_run_cores(core_count: int) -> None:
    """Sets the share of this process, when its runs are jobs that run beside others."""
    global _run_core_limit
    _run_core_limit = core_count


def count_run_cores() -> int:
    return _run_core_limit or count_cores()
