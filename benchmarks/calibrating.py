"""What calibration costs: beside `imatrix` on the same tokens, and against the depth of a model.

python benchmarks/calibrating.py calibration.txt
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from measuring import TARGET_HEADER, WORK, Run, at_most, print_table, run_blockscale, use_two_threads

use_two_threads()

from synthetic import SMALL, gguf

TOKENS = 16384
OUT = WORK / "calibrated.gguf"
KINDS = {
    "`--calibrate`": (("--pure", "--token-embedding-type", "q8_0"), 5),
    "`--target-bpw`": (("--target-bpw", 5.349), 12),
}


def calibrate(model: Path, text: str, tokens: int, options: tuple) -> Run:
    flags = "--calibration-text", text, "--calibration-tokens", tokens, *options
    return run_blockscale("quantize", model, "-o", OUT, "--force", *flags)


def against_depth(text: str) -> Iterator[tuple]:
    shallow, deep = gguf("shallow-llama", "BF16"), gguf("deep-llama", "BF16")
    for kind, (options, _) in KINDS.items():
        calibrate(shallow, text, 2048, options)  # compiles
        few, many = (calibrate(model, text, 2048, options) for model in (shallow, deep))
        times = f"{many.seconds:.1f} s", f"{few.seconds:.1f} s"
        yield at_most(f"{kind}, 60 layers / 6: time", *times, many.seconds / few.seconds, 10)
        sizes = (f"{run.peak_bytes / 1e6:.0f} MB" for run in (many, few))
        yield at_most(f"{kind}, 60 layers / 6: peak memory", *sizes, many.peak_bytes / few.peak_bytes, 1.1)


def against_imatrix(text: str) -> Iterator[tuple]:
    model = gguf(SMALL, "BF16")
    collect = "imatrix", model, "--text", text, "-o", OUT, "--force", "--chunks"
    run_blockscale(*collect, 1)  # compiles
    peer = run_blockscale(*collect, TOKENS // 512).seconds
    for kind, (options, target) in KINDS.items():
        run = calibrate(model, text, TOKENS, options)
        OUT.replace(WORK / f"{kind.strip('`-')}.gguf")  # for quality.py to judge
        what = f"{kind} / `imatrix`, {TOKENS:,} tokens"
        yield at_most(
            what,
            f"{run.seconds:.0f} s, {run.peak_bytes / 1e6:.0f} MB",
            f"{peer:.1f} s",
            run.seconds / peer,
            target,
        )


if __name__ == "__main__":
    print_table(
        TARGET_HEADER, (row for rows in (against_depth, against_imatrix) for row in rows(sys.argv[1]))
    )
