"""`blockscale quantize` and the encoders, beside conda-forge's llama-quantize. Needs 25 GB of disk."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from measuring import (
    TARGET_HEADER,
    THREADS,
    WORK,
    Run,
    at_least,
    at_most,
    llama_tool,
    medians,
    print_table,
    run_blockscale,
    run_process,
    use_two_threads,
)

use_two_threads()

import numpy as np
from synthetic import MEDIUM, checkpoint, gguf, weights_in

import blockscale
from blockscale.formats import ROCM_FORMATS
from blockscale.models.source import open_model

OUT = WORK / "out.gguf"


def ours(source: Path, *options: str, **environment: str) -> Run:
    OUT.unlink(missing_ok=True)
    os.sync()
    return run_blockscale("quantize", source, "-o", OUT, *options, **environment)


def theirs(source: Path, preset: str, *options: str) -> Run:
    OUT.unlink(missing_ok=True)
    os.sync()
    return run_process(llama_tool("llama-quantize"), *options, source, OUT, preset, THREADS)


def race(
    what: str, source: Path, options: tuple[str, ...], peer: tuple[str, ...], rounds: int, target: float
) -> tuple:
    ours(source, *options)
    pairs = [(ours(source, *options).seconds, theirs(source, *peer).seconds) for _ in range(rounds)]
    own, other = map(statistics.median, zip(*pairs, strict=True))
    return at_most(what, f"{own:.2f} s", f"{other:.2f} s", own / other, target)


def encoder_rates(source: Path) -> Iterator[tuple]:
    peer = weights_in(source) / theirs(source, "IQ4_NL", "--pure").seconds
    matrices = [t.read(0, t.rows) for t in open_model(source).tensors if len(t.shape) == 2]
    count = sum(matrix.size for matrix in matrices)
    importance = np.random.default_rng(0).lognormal(0, 1.5, 4096)
    for fmt in ROCM_FORMATS:
        for weighted in (False, True):

            def encode_all(name: str = fmt.name, weighted: bool = weighted) -> None:
                for matrix in matrices:
                    blockscale.encode(matrix, name, importance[: matrix.shape[1]] if weighted else None)

            rate = count / medians({"": encode_all}, 3)[""]
            target = (40 if weighted else 60) if fmt.name == "q4_0_rocmfp4" else 20
            what = f"Encoder, {fmt.name}{' with importance' * weighted} / `--pure IQ4_NL`"
            yield at_least(what, f"{rate / 1e6:.0f} M/s", f"{peer / 1e6:.1f} M/s", rate / peer, target)


def disk_bytes_per_second() -> float:
    block, start = os.urandom(2**24), time.perf_counter()
    with OUT.open("wb") as file:
        for _ in range(64):
            file.write(block)
        os.fsync(file.fileno())
    return 2**30 / (time.perf_counter() - start)


def rows() -> Iterator[tuple]:
    medium, wide, moe = gguf(MEDIUM, "BF16"), gguf("wide-llama", "BF16"), checkpoint("large-moe")
    yield race("360M, `--pure` ROCmFP4 / `--pure Q4_0`", medium, ("--pure",), ("Q4_0", "--pure"), 7, 2)
    yield race("360M, preset ROCmFP4 / `Q4_K_M`", medium, (), ("Q4_K_M",), 3, 0.8)
    yield race("Wide 1.1B, preset ROCmFP4 / `Q4_K_M`", wide, (), ("Q4_K_M",), 1, 0.4)
    yield from encoder_rates(medium)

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
    print_table(TARGET_HEADER, rows())
