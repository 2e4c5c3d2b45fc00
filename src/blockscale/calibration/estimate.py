"""The time and memory that calibration will need, said before it starts."""

import math
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from blockscale.backends.choice import GPU_HINT
from blockscale.backends.device import Device
from blockscale.calibration.fitting.moments import Moments
from blockscale.calibration.fitting.problems import tokens_to_keep
from blockscale.calibration.sizing.survey import MIDDLE_SPANS, PROBE_TOKENS
from blockscale.files.model import Model
from blockscale.models.architecture import network_for
from blockscale.models.ops import Parameter
from blockscale.models.structure import Structure

# Roughly as seen on SmolLM2-135M, in forward passes at the rate of a float32 matmul.
_PASSES_TO_FIT, _PASSES_TO_WRITE, _TOKENS_TO_SURVEY = 6.0, 3.0, 80_000
_BASE_BYTES = 300e6
_STREAMS_PER_SPAN = 8
_SQUARES_AT_ONCE = 3  # a matrix's moments, their damped copy, and its factor. A survey has two factors
_LONG_SECONDS = 900


def estimate(
    model: Model, device: Device, tokens: int, writes_text: bool, surveys: bool
) -> tuple[float, float]:
    """Seconds, and the bytes of a run on the CPU."""
    structure = Structure(network_for(model))
    token_passes = tokens * (_PASSES_TO_FIT + _PASSES_TO_WRITE * writes_text) + _TOKENS_TO_SURVEY * surveys
    seconds = 2 * structure.multiply_adds * token_passes / device.persist(lambda: _flops_per_second(device))

    by_layer: Counter[int] = Counter()
    for trace in structure.sublayers:
        by_layer[trace.sublayer.layer] += _count(trace.matrices)
    head, widest = _count(structure.head.matrices), _widest_input(structure)
    streams = 3 * tokens + surveys * 2 * PROBE_TOKENS * _STREAMS_PER_SPAN * (MIDDLE_SPANS + 2)
    kept = min(tokens, tokens_to_keep(widest, device.limits))
    working = max(6 * max(by_layer.values()) + 4 * widest * (4 * widest + kept), 4 * head)
    copy = writes_text * (by_layer.total() + head)
    return seconds, _BASE_BYTES + max(4 * streams * structure.width + working, copy)


def _count(matrices: Iterable[Parameter]) -> int:
    return sum(math.prod(matrix.shape) for matrix in matrices)


def _widest_input(structure: Structure) -> int:
    return max(matrix.shape[-1] for trace in structure.sublayers for matrix in trace.matrices)


def least_device_bytes(structure: Structure, surveys: bool) -> int:
    """What no smaller batch can save: the squares of the widest input, a correction, and the tokens
    that wait to be added to them."""
    widest, width = _widest_input(structure), structure.width
    waiting = 2 * Moments.TOKENS_PER_PRODUCT * (widest + width)
    return 4 * (widest * ((_SQUARES_AT_ONCE + surveys) * widest + 2 * width) + waiting)


def _flops_per_second(device: Device) -> float:
    """A GPU needs a larger product to show its rate. A sum that comes down waits for its end."""
    size = 768 if device.name in ("cpu", "torch") else min(4096, device.limits.rows_to_round(4096))
    a, algebra, times = device.put(np.ones((size, size), np.float32)), device.algebra, []
    for _ in range(4):
        start = time.perf_counter()
        float(algebra.product(a, a)[0, 0])
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def describe(model: Model, device: Device, tokens: int, writes_text: bool, surveys: bool) -> str:
    seconds, size = estimate(model, device, tokens, writes_text, surveys)
    duration = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{max(1, round(seconds / 60))} min"
    if device.name != "cpu":  # reading and small launches come on top, and have not been measured
        return f"calibrating with --device {device.name}, whose products alone should take about {duration}"
    hint = f"; {GPU_HINT}" * (seconds > _LONG_SECONDS)
    return f"calibration should take about {duration} and {size / 1e9:.1f} GB of memory{hint}"
