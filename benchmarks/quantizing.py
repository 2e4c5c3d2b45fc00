"""`blockscale quantize` and the encoders, beside a ROCmFPX fork built for this CPU. Needs 25 GB of disk.

python benchmarks/quantizing.py FORK/build/bin/llama-quantize
"""

import ctypes
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from measuring import (
    ROOT,
    TARGET_HEADER,
    THREADS,
    WORK,
    Run,
    at_least,
    at_most,
    medians,
    print_table,
    run_blockscale,
    run_process,
    use_two_threads,
)

use_two_threads()

import numpy as np
from synthetic import MEDIUM, SMALL, checkpoint, gguf, weights_in

import blockscale
from blockscale.formats import Q2_0_ROCMFPX, ROCM_FORMATS, Format
from blockscale.models.source import open_model

OUT = WORK / "out.gguf"
IMATRIX = ROOT / "tests" / "golden" / "smollm2-135m.imatrix.gguf"


def ours(source: Path, *options: str, **environment: str) -> Run:
    OUT.unlink(missing_ok=True)
    os.sync()
    return run_blockscale("quantize", source, "-o", OUT, *options, **environment)


def theirs(program: Path, source: Path, preset: str, *options: str) -> Run:
    OUT.unlink(missing_ok=True)
    os.sync()
    return run_process(program, *options, source, OUT, preset, THREADS)


def race(
    program: Path, what: str, source: Path, own: tuple, peer: tuple, rounds: int, target: float
) -> tuple:
    ours(source, *own)
    pairs = [(ours(source, *own).seconds, theirs(program, source, *peer).seconds) for _ in range(rounds)]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    return at_most(what, f"{first:.2f} s", f"{second:.2f} s", first / second, target)


def encoder_rates(program: Path, source: Path) -> list[tuple]:
    """In memory and on one thread each, from the same float32 rows to the same bytes."""
    quantize = ctypes.CDLL(str(next(program.parent.glob("libggml-base.*")))).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    matrices = [t for t in open_model(source).tensors if t.name.endswith("ffn_up.weight")][::8]
    x = np.concatenate([t.read(0, t.rows) for t in matrices]).astype(np.float32)
    vector = np.random.default_rng(0).lognormal(0, 1.5, x.shape[1]).astype(np.float32)

    def row(fmt: Format, importance: np.ndarray | None) -> tuple:
        encode = functools.partial(blockscale.encode, x, fmt.name, importance)
        out, address = np.empty_like(encode()), None if importance is None else importance.ctypes.data
        peer = functools.partial(quantize, fmt.ggml_id, x.ctypes.data, out.ctypes.data, 0, *x.shape, address)
        own, other = (x.size / seconds for seconds in medians({"ours": encode, "peer": peer}, 3).values())
        if not np.array_equal(out, encode()):
            sys.exit(f"the fork gives other bytes for {fmt.name}")
        target = (60 if importance is None else 40) if fmt.name == "q4_0_rocmfp4" else 20
        what = f"Encoder, {fmt.name}{'' if importance is None else ' with importance'}"
        return at_least(what, f"{own / 1e6:.0f} M/s", f"{other / 1e6:.1f} M/s", own / other, target)

    formats = [fmt for fmt in ROCM_FORMATS if fmt != Q2_0_ROCMFPX]  # only some forks have that one
    with mock.patch.dict(os.environ, BLOCKSCALE_THREADS="1"):
        return [row(fmt, importance) for fmt in formats for importance in (None, vector)]


def disk_bytes_per_second() -> float:
    block, start = os.urandom(2**24), time.perf_counter()
    with OUT.open("wb") as file:
        for _ in range(64):
            file.write(block)
        os.fsync(file.fileno())
    return 2**30 / (time.perf_counter() - start)


def rows(program: Path) -> Iterator[tuple]:
    small, medium, moe = gguf(SMALL, "BF16"), gguf(MEDIUM, "BF16"), checkpoint("large-moe")
    preset, weighted = ("Q4_0_ROCMFP4",), ("--imatrix", IMATRIX)
    for what, *case in (
        ("135M, default preset", small, (), preset, 3, 0.8),
        ("135M, default preset with an imatrix", small, weighted, (*preset, *weighted), 3, 0.8),
        ("360M, default preset", medium, (), preset, 1, 0.8),
    ):
        yield race(program, what, *case)
    yield from encoder_rates(program, medium)

    warm = ours(medium)
    yield at_most("Peak memory, 360M", "", "", warm.peak_bytes / 1e6, 500, " MB")
    yield at_most(
        "Peak memory, ten times that", "", "", ours(gguf("large-llama", "BF16")).peak_bytes / 1e6, 500, " MB"
    )
    with tempfile.TemporaryDirectory() as empty:
        cold = ours(medium, BLOCKSCALE_CACHE_DIR=empty)
    yield at_most("First run: extra time", "", "", cold.seconds - warm.seconds, 20, " s")
    yield at_most("First run: peak memory", "", "", cold.peak_bytes / 1e6, 500, " MB")
    yield at_most(
        "`--help`", "", "", statistics.median(run_blockscale("--help").seconds for _ in range(5)), 0.3, " s"
    )

    runs = [[ours(source) for source in (moe, checkpoint(MEDIUM))] for _ in range(3)]
    large, small = (statistics.median(run.seconds for run in column) for column in zip(*runs, strict=True))
    rates = weights_in(moe) / large, weights_in(medium) / small
    yield at_most("7 GB MoE checkpoint: peak memory", "", "", runs[-1][0].peak_bytes / 1e6, 600, " MB")
    what = "7 GB MoE / 360M checkpoint, weights per second"
    what += f" (the disk writes {disk_bytes_per_second() / 1e6:.0f} MB/s)"
    yield at_least(what, *(f"{rate / 1e6:.0f} M/s" for rate in rates), rates[0] / rates[1], 0.8)
    OUT.unlink()


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit(f"give the path of the fork's llama-quantize:\n{__doc__.splitlines()[-1]}")
    print_table(TARGET_HEADER, rows(Path(sys.argv[1])))
