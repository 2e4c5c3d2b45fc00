"""Tokens per second, measured as llama-bench does: random tokens, an empty cache and no sampling."""

import statistics
import time

import numpy as np

from blockscale.runtime.engine import Engine


def tokens_per_second(engine: Engine, count: int, batch: int, repetitions: int) -> float:
    """The median rate of feeding `count` tokens, `batch` at a time, with logits for each batch's last."""
    tokens = np.random.default_rng(0).integers(engine.network.vocabulary_size, size=count)
    session = engine.session(count)

    def seconds() -> float:
        session.reset()
        began = time.perf_counter()
        for start in range(0, count, batch):
            engine.logits(session.prefill(tokens[start : start + batch]))
        return time.perf_counter() - began

    seconds()  # compiles kernels and touches the cache's pages
    return count / statistics.median(seconds() for _ in range(repetitions))
