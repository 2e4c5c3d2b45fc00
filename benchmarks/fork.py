"""Our files, as they are, in a ROCmFPX fork of llama.cpp: its perplexity beside `blockscale eval`'s.

python benchmarks/fork.py FORK/build/bin/llama-perplexity eval.txt calibration.txt
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from measuring import TARGET_HEADER, THREADS, at_most, print_table, run_blockscale
from variants import Variants

import blockscale
from blockscale.planning.presets import PRESETS


class Chunks(NamedTuple):
    number: int
    context: int


CALIBRATED = {"calibrated": "`--calibrate`", "91.73MB": "`--target-size 91.73MB`"}
# The fork runs ROCm types slowly on a CPU, so the presets get few tokens.
FOR_CALIBRATED, FOR_A_PRESET = Chunks(12, 512), Chunks(2, 128)


def in_the_fork(program: str, file: Path, text: Path, chunks: Chunks) -> float | None:
    """None if it does not load the file."""
    command = [program, "-m", file, "-f", text, "--chunks", chunks.number, "-t", THREADS]
    command += "-c", chunks.context, "-b", chunks.context
    for _ in range(5):  # it can exit before its last lines are written
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        if done.returncode:
            return None
        if found := re.search(rf"\[{chunks.number}\]([\d.]+),", done.stdout):
            return float(found[1])
    sys.exit(f"{program} gave no perplexity for {file}")


def compared(what: str, program: str, file: Path, text: Path, chunks: Chunks, target: float) -> tuple:
    options = "--chunks", chunks.number, "-c", chunks.context, "--json"
    output = run_blockscale("eval", file, "--text", text, *options).output
    ours, theirs = json.loads(output.splitlines()[0])["ppl"], in_the_fork(program, file, text, chunks)
    if theirs is None:
        return what, f"{ours:.3f}", "does not load it", "", "", "**no**"
    return at_most(what, f"{ours:.3f}", f"{theirs:.3f}", 100 * abs(theirs / ours - 1), target, " %")


def rows(program: str, text: Path, variants: Variants, scratch: Path) -> Iterator[tuple]:
    for name, label in CALIBRATED.items():
        yield compared(f"In the fork: {label}", program, variants.made(name), text, FOR_CALIBRATED, 0.5)
    for name in PRESETS:
        options = {"imatrix": variants.made("imatrix"), "force": True}
        result = blockscale.quantize_model(variants.base, scratch / "preset.gguf", name, **options)
        has_fp6 = any(tensor.type == "Q6_0_ROCMFPX" for tensor in result.tensors)
        label = f"`{name}`{', with FP6' * has_fp6}"
        yield compared(label, program, result.files[0], text, FOR_A_PRESET, 2)


if __name__ == "__main__":
    if len(sys.argv) != 4 or not Path(sys.argv[1]).is_file():
        sys.exit(f"give the path of the fork's llama-perplexity, and two texts:\n{__doc__.splitlines()[-1]}")
    with tempfile.TemporaryDirectory() as folder:
        variants = Variants(Path(sys.argv[3]))
        print_table(TARGET_HEADER, rows(sys.argv[1], Path(sys.argv[2]), variants, Path(folder)))
