"""The operations that look back along a sequence: attention, convolution and the gated delta rule."""

import math

import numpy as np

from blockscale.backends.cpu.graph import VALUES_PER_GRAIN, Graph
from blockscale.kernels.layers import KEY_BLOCK, padded_size
from blockscale.models.ops import L2_NORM_EPSILON, History, KeyValues, Memory, Parameter, Rotation

_NO_WINDOW = 2**40


def _turns(g: Graph, rotation: Rotation) -> np.ndarray:
    """[token][cosines, signed sines], for each rotated entry. Filled before each run."""
    if rotation not in g.shared:
        signed = np.stack([-rotation.frequencies, rotation.frequencies], int(rotation.neighbours)).ravel()
        g.shared[rotation] = turns = np.empty((g.tokens, 2, len(signed)), np.float32)
        positions = g.places[:, 1:]

        def fill() -> None:
            angles = positions * signed
            turns[:, 0], turns[:, 1] = np.cos(angles) * rotation.gain, np.sin(angles) * rotation.gain

        g.preparations.append(fill)
    return g.shared[rotation]


def attend(
    g: Graph, q: np.ndarray, k: np.ndarray, v: np.ndarray, cache: KeyValues, rotation: Rotation, scale: float,
    window: int | None,
) -> np.ndarray:  # fmt: skip
    sizes = cache.key_size, cache.value_size
    q = g.by_head(q, cache.key_size)
    k, v = g.by_head(k, cache.key_size, adjacent=True), g.by_head(v, cache.value_size, adjacent=True)
    heads, stored = (q.shape[1], cache.heads), (g.caches.capacity, *g.caches.arrays[cache])
    queries, out = g.buffer(*q.shape), g.buffer(g.tokens, q.shape[1] * cache.value_size)

    inputs = q, q.strides[0] // 4, q.strides[1] // 4, k, k.strides[0] // 4, v, v.strides[0] // 4
    form = *sizes, 2 * len(rotation.frequencies), rotation.neighbours
    arguments = *inputs, _turns(g, rotation), g.places, *heads, stored[0], queries, *stored[1:]
    # A block of keys goes to one thread, which would otherwise share its cache lines.
    g.launch("placement:placement", form, g.tokens, *arguments, grain=KEY_BLOCK // 2)

    run_rows = g.run * q.shape[1] // cache.heads
    tile = run_rows if run_rows <= 4 else 4 if run_rows in (7, 8) else 6
    items = g.tokens // g.run * cache.heads * -(-run_rows // tile)
    reach = g.run, scale, window or _NO_WINDOW
    g.launch("attention:attention", (*sizes, tile), items, queries, g.places, *heads, *reach, *stored, out)
    return out


def convolve(g: Graph, x: np.ndarray, weight: Parameter, cache: History) -> np.ndarray:
    by_tap = np.ascontiguousarray(g.weights.array(weight).T)
    arguments = x, g.tokens, cache.channels, by_tap, g.places, *g.caches.arrays[cache]
    grain = padded_size(max(256, VALUES_PER_GRAIN // (4 * g.tokens)))
    g.launch("delta:convolution", (cache.taps,), cache.channels, *arguments, grain=grain)
    return x


def scan(
    g: Graph, qk: np.ndarray, v: np.ndarray, alphas: np.ndarray, betas: np.ndarray, rates: Parameter,
    cache: Memory,
) -> np.ndarray:  # fmt: skip
    qk, v = g.by_head(qk, cache.key_size), g.by_head(v, cache.value_size, adjacent=True)
    to_unit_length = np.full(cache.key_size, 1 / math.sqrt(cache.key_size), np.float32)
    unit = g.normalize("rms_norm", qk, L2_NORM_EPSILON / cache.key_size, to_unit_length)
    out = g.buffer(g.tokens, v[0].size)

    inputs = unit, v, v.strides[0] // 4, g.contiguous(alphas), g.contiguous(betas), g.weights.array(rates)
    arguments = *inputs, g.tokens, qk.shape[1] // 2, cache.heads, g.places, *g.caches.arrays[cache], out
    g.launch("delta:delta_rule", (cache.key_size, cache.value_size), cache.heads, *arguments)
    return out
