"""The time and memory that calibration will need, said before it starts."""

import math
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from blockscale.calibration.sizing.survey import MIDDLE_SPANS, PROBE_TOKENS
from blockscale.files.model import Model
from blockscale.models.architecture import network_for
from blockscale.models.ops import Parameter
from blockscale.models.structure import Structure
from blockscale.ops.matmul import product

# Roughly as seen on SmolLM2-135M, in forward passes at the rate of a float32 matmul.
_PASSES_TO_FIT, _PASSES_TO_WRITE, _TOKENS_TO_SURVEY = 9.0, 4.0, 100_000
_BASE_BYTES = 300e6
_STREAMS_PER_SPAN = 8


def estimate(
    model: Model, threads: int, tokens: int, writes_text: bool, surveys: bool
) -> tuple[float, float]:
    """Seconds and bytes."""
    structure = Structure(network_for(model))
    products = [node for trace in structure.sublayers for node in trace.nodes if node.is_product]
    # A routing is as wide as the number of experts that a token uses.
    active = sum(
        node.shape[0] * node.operands[0].shape[0] * (node.routing.shape[0] if node.routing else 1)
        for node in products
    )
    token_passes = tokens * (_PASSES_TO_FIT + _PASSES_TO_WRITE * writes_text) + _TOKENS_TO_SURVEY * surveys
    seconds = 2 * active * token_passes / _flops_per_second(threads)

    by_layer: Counter[int] = Counter()
    for trace in structure.sublayers:
        by_layer[trace.sublayer.layer] += _count(trace.matrices)
    tables, widest = (
        _count({*structure.tables, *structure.head.matrices}),
        max(own.operands[0].shape[0] for own in products),
    )
    streams = 3 * tokens + surveys * 2 * PROBE_TOKENS * _STREAMS_PER_SPAN * (MIDDLE_SPANS + 2)
    width = sum(stream.shape[0] for stream in structure.head.inputs)
    working = max(6 * max(by_layer.values()) + 16 * widest**2, 4 * tables)
    copy = writes_text * (by_layer.total() + tables)
    return seconds, _BASE_BYTES + max(4 * streams * width + working, copy)


def _count(matrices: Iterable[Parameter]) -> int:
    return sum(math.prod(matrix.shape) for matrix in matrices)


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
