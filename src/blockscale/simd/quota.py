"""The CPU time that Linux's control groups allow this process, as containers and job schedulers set it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# By the type of the mount: the files that hold a quota and then its period.
_LIMIT_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """In CPUs, rounded up: the least of the process's group and of those above it."""
    try:
        limits = [_limit(folder, kind) for folder, kind in _groups(process)]
    except (OSError, ValueError):  # another system
        return None
    return min(filter(None, limits), default=None)


def _groups(process: Path) -> Iterator[tuple[Path, str]]:
    own = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        mount, _, system = line.partition(" - ")
        kind = system.partition(" ")[0]
        if kind in own:  # the hierarchies of other controllers lack the files
            root, folder = map(_unescaped, mount.split(" ")[3:5])
            # A container's mount starts at its own group, which the process may know by another path.
            below = own[kind].relative_to(root).parts if own[kind].is_relative_to(root) else ()
            for depth in range(1 if ".." in below else len(below) + 1):
                yield Path(folder, *below[:depth]), kind


def _limit(folder: Path, kind: str) -> int | None:
    try:
        words = " ".join((folder / name).read_text() for name in _LIMIT_FILES[kind]).split()
        quota, period = map(int, words)
    except (OSError, ValueError):  # no such controller here, or "max"
        return None
    return -(-quota // period) if min(quota, period) > 0 else None


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
