"""The stock types beside a recent llama.cpp built for this CPU: whole runs of quantizing, and running.

python benchmarks/stock_speed.py LLAMA_CPP/build/bin calibration.txt
"""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from measuring import TARGET_HEADER, THREADS, at_least, print_table, run_blockscale, run_process
from quantizing import OUT, ours, theirs
from stock_quality import LlamaCpp
from synthetic import GRANITE, gguf

WEIGHTED = "Q2_K Q2_K_S Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M IQ4_NL IQ4_XS IQ3_S".split()  # noqa: SIM905
PLAIN = "Q3_K_S", "Q4_K_M", "IQ4_XS"
TYPES = "q2_k", "q3_k", "iq3_xxs", "iq3_s", "iq4_xs", "iq4_nl"
PROMPT, DECODED = 128, 32


def whole_run(programs: Path, source: Path, preset: str, *flags: object) -> tuple:
    """The peer takes long enough to be timed once, between two runs of ours."""
    own = source, "-t", preset, *flags
    ours(*own)
    first, peer, last = ours(*own), theirs(programs / "llama-quantize", source, preset, *flags), ours(*own)
    seconds, what = statistics.mean((first.seconds, last.seconds)), f"{preset}, whole run"
    figures = f"{seconds:.2f} s", f"{peer.seconds:.2f} s", peer.seconds / seconds
    row = at_least(what + " with an imatrix" * bool(flags), *figures, 10 if "IQ4" in preset else 5)
    return (*row[:4], "", "") if "IQ3" in preset else row


def running(programs: Path, source: Path, kind: str) -> Iterator[tuple]:
    ours(source, "-t", "Q8_0", "--tensor-type", f"blk={kind}")
    counts = "-p", PROMPT, "-n", DECODED, "-r", 3
    own = json.loads(run_blockscale("bench", OUT, *counts, "--json").output.splitlines()[0])
    output = run_process(programs / "llama-bench", "-m", OUT, *counts, "-t", THREADS, "-o", "jsonl").output
    peer = [json.loads(line)["avg_ts"] for line in output.splitlines() if line.startswith("{")]
    for test, rate in zip(("prefill", "decode"), peer, strict=True):
        found = own[f"{test}_tps"]
        yield at_least(f"{kind.upper()}: {test}", f"{found:.1f} t/s", f"{rate:.1f} t/s", found / rate, 1)


def rows(programs: Path, calibration: Path) -> Iterator[tuple]:
    source = gguf(GRANITE, "BF16")
    imatrix = LlamaCpp(programs, source).imatrix(calibration)
    yield from (whole_run(programs, source, preset, "--imatrix", imatrix) for preset in WEIGHTED)
    yield from (whole_run(programs, source, preset) for preset in PLAIN)
    for kind in TYPES:
        yield from running(programs, source, kind)
    OUT.unlink()


if __name__ == "__main__":
    print_table(TARGET_HEADER, rows(*map(Path, sys.argv[1:])))
