"""What the benchmarks share: interleaved timing, whole-process measurement, peers and tables."""

import compileall
import functools
import importlib.util
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

THREADS = 2
ROOT = Path(__file__).parent.parent
# Models that take long to make are kept here between runs.
WORK = Path(os.environ.get("BLOCKSCALE_BENCHMARK_DIR", ROOT / "build" / "benchmarks"))

# A child's peak memory starts from its parent's, so a parent that holds nothing stands between.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def use_two_threads() -> None:
    """Call this before NumPy or torch is imported. A forced OpenBLAS core type would hold NumPy back."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    for name in ("BLOCKSCALE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(THREADS)


def samples(
    calls: Mapping[str, Callable[[], object]], rounds: int, repeats: int = 1, settle: float = 0.0
) -> dict[str, list[float]]:
    """Seconds per call, in rounds of random order, so that drift hits all alike.

    `settle` lets one library's threads stop spinning before the next is timed; a warm-up call follows it.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    shuffler = random.Random(0)
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            if settle:
                time.sleep(settle)
                calls[name]()
            start = time.perf_counter()
            for _ in range(repeats):
                calls[name]()
            times[name].append((time.perf_counter() - start) / repeats)
    return times


def medians(
    calls: Mapping[str, Callable[[], object]], rounds: int, repeats: int = 1, settle: float = 0.0
) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in samples(calls, rounds, repeats, settle).items()}


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def run_process(*command: object, **environment: str) -> Run:
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(
        launch,
        capture_output=True,
        text=True,
        errors="replace",
        stdin=subprocess.DEVNULL,
        env=os.environ | environment,
    )
    if done.returncode:
        sys.exit(f"{' '.join(launch[4:])} failed:\n{done.stderr[-2000:]}")
    seconds, peak = done.stdout.split()[-2:]
    return Run(float(seconds), int(peak), done.stdout + done.stderr)


@functools.cache
def _compile_to_bytecode() -> None:
    """As pip does. In a checkout, PYTHONDONTWRITEBYTECODE would make every process do it anew."""
    compileall.compile_dir(Path(importlib.util.find_spec("blockscale").origin).parent, quiet=1)


def run_blockscale(*arguments: object, **environment: str) -> Run:
    _compile_to_bytecode()
    return run_process(Path(sys.executable).with_name("blockscale"), *arguments, **environment)


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


TARGET_HEADER = "What", "blockscale", "Peer", "Result", "Target", "Met"


def at_least(what: str, ours: str, peer: str, ratio: float, target: float) -> tuple[str, ...]:
    return what, ours, peer, f"{ratio:.2f}×", f"≥ {target}×", "yes" if ratio >= target else "**no**"


def at_most(what: str, ours: str, peer: str, value: float, target: float, unit: str = "×") -> tuple[str, ...]:
    digits = 0 if value >= 100 else 4 if value < 0.3 and not unit else 2
    return (
        what,
        ours,
        peer,
        f"{value:.{digits}f}{unit}",
        f"≤ {target:.4g}{unit}",
        "yes" if value <= target else "**no**",
    )
