"""The sizes of this CPU's data caches, and a name under which to remember what was tuned on it."""

import functools
from pathlib import Path

import llvmlite.binding as llvm

_TYPICAL = {1: 32 * 1024, 2: 512 * 1024}


@functools.cache
def cache_bytes(level: int) -> int:
    """Of level 1 or 2; a typical size where the system does not say."""
    try:
        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            found, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return max(int(size.removesuffix("K")) * 1024, _TYPICAL[level] // 2)
    except (OSError, ValueError):
        pass
    return _TYPICAL[level]


def cpu_name() -> str:
    return f"{llvm.get_host_cpu_name()}-{cache_bytes(1) // 1024}K-{cache_bytes(2) // 1024}K"
