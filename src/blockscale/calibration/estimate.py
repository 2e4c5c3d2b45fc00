"""The time and memory that calibration will need, said before it starts."""

import math
import time
from collections import Counter

import numpy as np

from blockscale.calibration.sizing.survey import MIDDLE_SPANS, PROBE_TOKENS
from blockscale.files.model import Model
from blockscale.models.architecture import network_for
from blockscale.models.forward.weights import Weights
from blockscale.ops.matmul import product
from blockscale.planning.roles import block_of

# Roughly as seen on SmolLM2-135M, in forward passes at the rate of a float32 matmul.
_PASSES_TO_FIT, _PASSES_TO_WRITE, _TOKENS_TO_SURVEY = 9.0, 4.0, 100_000
_BASE_BYTES = 300e6
_STREAMS_PER_SPAN = 8


def estimate(
    model: Model, threads: int, tokens: int, writes_text: bool, surveys: bool
) -> tuple[float, float]:
    """Seconds and bytes."""
    network = network_for(model, Weights(model, threads))
    tensors = [tensor for tensor in network.weights.tensors.values() if len(tensor.shape) > 1]
    share = network.experts_used / network.experts if network.experts else 1
    active = sum(
        math.prod(t.shape) * (share if len(t.shape) > 2 else 1)
        for t in tensors
        if block_of(t.name) is not None
    )
    token_passes = tokens * (_PASSES_TO_FIT + _PASSES_TO_WRITE * writes_text) + _TOKENS_TO_SURVEY * surveys
    seconds = 2 * active * token_passes / _flops_per_second(network.weights.threads)

    by_block: Counter[int | None] = Counter()
    for tensor in tensors:
        by_block[block_of(tensor.name)] += math.prod(tensor.shape)
    tables, widest = by_block.pop(None, 0), max(tensor.columns for tensor in tensors)
    streams = 3 * tokens + surveys * 2 * PROBE_TOKENS * _STREAMS_PER_SPAN * (MIDDLE_SPANS + 2)
    working = max(6 * max(by_block.values(), default=0) + 16 * widest**2, 4 * tables)
    copy = writes_text * sum(math.prod(tensor.shape) for tensor in tensors)
    return seconds, _BASE_BYTES + max(4 * streams * network.width + working, copy)


def _flops_per_second(threads: int) -> float:
    a, times = np.ones((768, 768), np.float32), []
    for _ in range(4):
        start = time.perf_counter()
        product(a, a, threads)
        times.append(time.perf_counter() - start)
    return 2 * len(a) ** 3 / min(times)


def describe(seconds: float, size: float) -> str:
    duration = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{max(1, round(seconds / 60))} min"
    return f"calibration should take about {duration} and {size / 1e9:.1f} GB of memory"
