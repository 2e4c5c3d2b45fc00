"""The runtime's memory, and `imatrix` beside a native llama.cpp. Needs `pip install llama-cpp-python`."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from measuring import TARGET_HEADER, THREADS, at_least, at_most, print_table, run_blockscale, use_two_threads

use_two_threads()

import llama_cpp
import numpy as np
from synthetic import MEDIUM, PURE, SMALL, gguf

from blockscale.backends.cpu.device import Cpu
from blockscale.backends.runner import Runner
from blockscale.evaluation.squares import collect_squares
from blockscale.models.source import open_model
from blockscale.progress import Observer
from blockscale.runtime.engine import load_engine

CONTEXT, SHORT, LONG = 2304, 128, 2048
TOKENS = np.random.default_rng(0).integers(100, 40000, LONG, np.int32)


class Ours:
    def __init__(self, path: Path) -> None:
        self.engine = load_engine(path)
        self.session = self.engine.session(CONTEXT)
        self.reset = self.session.reset

    def feed(self, tokens: np.ndarray) -> None:
        self.engine.logits(self.session.prefill(tokens))


class Theirs:
    """Its C calls alone, with flash attention."""

    def __init__(self, path: Path) -> None:
        options = {"n_threads": THREADS, "n_threads_batch": THREADS, "n_ctx": CONTEXT, "n_batch": LONG}
        self.llama = llama_cpp.Llama(str(path), flash_attn=True, verbose=False, **options)

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.llama.ctx), False)

    def feed(self, tokens: np.ndarray) -> None:
        batch = llama_cpp.llama_batch_get_one(tokens.ctypes.data_as(llama_cpp.llama_token_p), len(tokens))
        if llama_cpp.llama_decode(self.llama.ctx, batch):
            sys.exit("llama_decode failed")


def prefill_rate(runner: Ours | Theirs, count: int) -> float:
    runner.reset()
    start = time.perf_counter()
    runner.feed(TOKENS[:count])
    return count / (time.perf_counter() - start)


def stepping_rate(runner: Ours | Theirs, count: int) -> float:
    start = time.perf_counter()
    for position in range(SHORT, SHORT + count):
        runner.feed(TOKENS[position : position + 1])
    return count / (time.perf_counter() - start)


def median_rates(measures: list[Callable[[], float]], rounds: int) -> list[float]:
    return [
        statistics.median(rates)
        for rates in zip(*([measure() for measure in measures] for _ in range(rounds)), strict=True)
    ]


def faster(what: str, own: float, peer: float, target: float) -> tuple:
    return at_least(what, f"{own:,.1f} t/s", f"{peer:,.1f} t/s", own / peer, target)


def cache_bytes(runner: Ours, tokens: int) -> int:
    """Keys and values in fp16, counting every layer as attention."""
    network = runner.engine.network
    return tokens * sum(network.kv_heads) * 2 * network.head_size * 2


def memory_row(name: str) -> tuple:
    path = gguf(name, "Q4_0_ROCMFP4", **PURE)
    run = [run_blockscale("run", path, "-p", " tide" * 500, "-n", 12) for _ in range(2)][1]
    allowed = 1.15 * path.stat().st_size + cache_bytes(Ours(path), 512) + 300e6
    what = f"{name.rpartition('/')[2].removesuffix('-Instruct')}, peak memory, 512 tokens"
    return at_most(what, "", "", run.peak_bytes / 1e6, allowed / 1e6, " MB")


def imatrix_row(name: str) -> tuple:
    """Loading each layer counts against us."""
    path, chunks = gguf(name, "BF16"), np.tile(TOKENS, 2).reshape(8, 512)

    def collecting_rate() -> float:
        start = time.perf_counter()
        collect_squares(Runner(open_model(path), Cpu(THREADS)), chunks, Observer())
        return chunks.size / (time.perf_counter() - start)

    own, peer = median_rates([collecting_rate, partial(prefill_rate, Theirs(path), 512)], 3)
    return faster(
        f"{name.rpartition('/')[2].removesuffix('-Instruct')}, `imatrix` / BF16 prefill", own, peer, 0.8
    )


def rows() -> Iterator[tuple]:
    for name in sys.argv[1:] or (SMALL, MEDIUM, "wide-qwen35"):
        yield memory_row(name)
        if "/" in name:
            yield imatrix_row(name)


if __name__ == "__main__":
    print_table(TARGET_HEADER, rows())
