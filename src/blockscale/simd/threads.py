"""How many threads to use."""

import functools
import math
import os
from pathlib import Path

from blockscale.errors import BlockscaleError


def default_threads() -> int:
    """BLOCKSCALE_THREADS, or else the CPUs that this process may use."""
    chosen = os.environ.get("BLOCKSCALE_THREADS", "").strip()
    if not chosen:
        return _usable_cpus()
    if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
        raise BlockscaleError(f"BLOCKSCALE_THREADS={chosen!r}: give a number from 1 to 1024, or unset it")
    return int(chosen)


def thread_count(threads: int | None) -> int:
    """The count that a caller asked for, checked, or else the default."""
    if threads is None:
        return default_threads()
    if not isinstance(threads, int) or not 1 <= threads <= 1024:
        raise BlockscaleError(f"cannot use {threads!r} threads; give a number from 1 to 1024")
    return threads


@functools.cache
def _usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:  # a container's quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cpus, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cpus
