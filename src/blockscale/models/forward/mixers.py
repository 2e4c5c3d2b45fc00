"""The layers that look back along a sequence: attention, and the gated delta net."""

import math
from dataclasses import dataclass

import numpy as np

from blockscale.kernels.layers import KEY_BLOCK, VALUE_PADDING
from blockscale.models.forward.graph import Graph
from blockscale.models.forward.layers import VALUES_PER_GRAIN, layer_step, normalize

_NO_WINDOW = 2**40
_L2_NORM_EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class Rotation:
    frequencies: np.ndarray  # radians per position, for each pair
    neighbours: bool = False  # are the pairs adjacent entries, rather than one from each half?
    gain: float = 1.0


NO_ROTATION = Rotation(np.zeros(0))


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _turns(g: Graph, rotation: Rotation) -> np.ndarray:
    """[token][cosines, signed sines], for each rotated entry. Filled before each run."""
    if rotation not in g.shared:
        signed = np.stack(
            [-rotation.frequencies, rotation.frequencies], axis=int(rotation.neighbours)
        ).ravel()
        g.shared[rotation] = turns = np.empty((g.tokens, 2, len(signed)), np.float32)
        positions = g.places[:, 1:]

        def fill() -> None:
            angles = positions * signed
            turns[:, 0], turns[:, 1] = np.cos(angles) * rotation.gain, np.sin(angles) * rotation.gain

        g.add_first(fill)
    return g.shared[rotation]


def attend(
    g: Graph,
    block: str,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    rotation: Rotation,
    scale: float | None = None,
    window: int | None = None,
) -> np.ndarray:
    """Causal attention for [tokens, heads, size] arrays, as [tokens, heads * size]."""
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    capacity = _padded(g.states.context, KEY_BLOCK)
    keys = g.states.array((block, "keys"), np.float16, kv_heads, capacity, size)
    values = g.states.array((block, "values"), np.float16, kv_heads, capacity, _padded(size, VALUE_PADDING))
    queries, out = g.buffer(tokens, heads, size), g.buffer(tokens, heads * size)

    inputs = q, q.strides[0] // 4, q.strides[1] // 4, k, k.strides[0] // 4, v, v.strides[0] // 4
    form = size, 2 * len(rotation.frequencies), rotation.neighbours
    arguments = *inputs, _turns(g, rotation), g.places, heads, kv_heads, capacity, queries, keys, values
    # A block of keys goes to one thread, which would otherwise share its cache lines.
    g.add(layer_step("placement:placement", form, tokens, *arguments, grain=KEY_BLOCK // 2))

    run_rows = g.run * heads // kv_heads
    tile = run_rows if run_rows <= 4 else 4 if run_rows in (7, 8) else 6
    items = tokens // g.run * kv_heads * -(-run_rows // tile)
    reach = scale or size**-0.5, window or _NO_WINDOW
    cache = capacity, keys, values
    g.add(
        layer_step(
            "attention:attention",
            (size, tile),
            items,
            queries,
            g.places,
            heads,
            kv_heads,
            g.run,
            *reach,
            *cache,
            out,
        )
    )
    return out


def convolve(g: Graph, block: str, x: np.ndarray, weights: np.ndarray) -> None:
    """A causal convolution of each channel with `weights` [channels, taps], then SiLU, in place."""
    channels, taps = weights.shape
    by_tap, states = (
        np.ascontiguousarray(weights.T),
        g.states.array((block, "history"), np.float32, taps - 1, channels),
    )
    grain = _padded(max(256, VALUES_PER_GRAIN // (4 * g.tokens)), 16)
    step = layer_step(
        "delta:convolution", (taps,), channels, x, g.tokens, channels, by_tap, g.places, states, grain=grain
    )
    g.add(step, keeping=by_tap)


def delta_rule(
    g: Graph,
    block: str,
    qk: np.ndarray,
    v: np.ndarray,
    alphas: np.ndarray,
    betas: np.ndarray,
    rates: np.ndarray,
) -> np.ndarray:
    """`qk` is [tokens, 2 * key heads, key size], and `v` and the result [tokens, heads, value size]."""
    (tokens, heads, value_size), key_size = v.shape, qk.shape[2]
    to_unit_length = np.full(key_size, 1 / math.sqrt(key_size), np.float32)
    unit = normalize(g, qk, _L2_NORM_EPSILON / key_size, to_unit_length)
    states = g.states.array(
        (block, "memory"), np.float32, heads, _padded(value_size, VALUE_PADDING), key_size
    )
    out = g.buffer(*v.shape)
    arguments = (
        unit,
        v,
        v.strides[0] // 4,
        alphas,
        betas,
        rates,
        tokens,
        qk.shape[1] // 2,
        heads,
        g.places,
        states,
        out,
    )
    g.add(layer_step("delta:delta_rule", (key_size, value_size), heads, *arguments), keeping=rates)
    return out
