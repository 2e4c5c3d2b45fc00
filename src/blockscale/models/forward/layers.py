"""Products, norms, gates and mixtures of experts. Names are tensors' names without ".weight"."""

from typing import NamedTuple

import numpy as np

from blockscale.kernels.linear.layout import TileShape, tile_shape
from blockscale.kernels.linear.matrix import PackedMatrix
from blockscale.kernels.reduce.launch import reduction_steps
from blockscale.models.forward.graph import Graph
from blockscale.simd.buffers import address_of
from blockscale.simd.cache import load_kernel
from blockscale.simd.isa import active_isa
from blockscale.simd.pool import Launch

VALUES_PER_GRAIN = 2**13


def layer_step(
    builder: str, constants: tuple, items: int, *arguments: np.ndarray | float, grain: int = 1
) -> Launch:
    """A kernel of kernels.layers. Arrays stand for their addresses."""
    values = tuple(address_of(value) if isinstance(value, np.ndarray) else value for value in arguments)
    return Launch(load_kernel(f"kernels.layers.{builder}", *constants), items, values, max(grain, 1))


def _activations(
    g: Graph, matrix: PackedMatrix, x: np.ndarray, shape: TileShape, order: np.ndarray | None = None
) -> np.ndarray:
    """Made once for the matrices that read the same input, which must not change between them."""
    key = address_of(x), matrix.activation_form, shape.tokens, address_of(order)
    if key not in g.scoped:
        g.scoped[key] = g.buffer(
            matrix.activation_bytes(len(x if order is None else order), shape), dtype=np.uint8
        )
        g.add(matrix.activation_step(x, shape, g.scoped[key], order))
    return g.scoped[key]


def linear(
    g: Graph,
    x: np.ndarray,
    name: str,
    rows: int | None = None,
    *,
    onto: np.ndarray | None = None,
    bias: str = "",
) -> np.ndarray:
    """`x @ Wᵀ`, plus the bias if the model has one. With `onto`, the result is added to that."""
    weight = f"{name}.weight"
    rows = (rows or g.weights.rows(weight)) if onto is None else onto.shape[1]
    matrix = g.weights.matrix(weight, rows, x.shape[1])  # checks `rows` before it sizes a buffer
    out = g.buffer(g.tokens, rows) if onto is None else onto
    offsets, shape = g.weights.optional(bias or f"{name}.bias", matrix.rows), tile_shape(g.tokens, matrix.isa)
    if watcher := g.watcher:
        g.add(lambda: watcher(weight, x, None))
    records = _activations(g, matrix, x, shape)
    g.add(matrix.product_step(records, shape, offsets, out, adds=onto is not None), keeping=(matrix, offsets))
    return out


def normalize(
    g: Graph,
    x: np.ndarray,
    epsilon: float,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    kind: str = "rms_norm",
) -> np.ndarray:
    """Over the last axis."""
    out = g.buffer(*x.shape)
    steps, memory = reduction_steps(out, kind, x, (x.ndim - 1,), epsilon, weight, bias)
    g.add(*steps, keeping=(memory, weight, bias))
    return out


def combine(g: Graph, formula: str, x: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Update contiguous `x` in place. `other` has its shape or a last axis of 1, and evenly spaced rows."""
    width, other_stride = x.shape[-1], other.strides[-2] // other.itemsize
    arguments = x, width, other, other_stride, other.shape[-1]
    g.add(
        layer_step(
            "elementwise:combination",
            (formula,),
            x.size // width,
            *arguments,
            grain=VALUES_PER_GRAIN // width,
        )
    )
    return x


def gated_ffn(
    g: Graph, x: np.ndarray, block: str, gate: str, *, suffix: str = "", onto: np.ndarray | None = None
) -> np.ndarray:
    gates = linear(g, x, f"{block}.ffn_gate{suffix}")
    hidden = combine(g, gate, linear(g, x, f"{block}.ffn_up{suffix}", gates.shape[1]), gates)
    return linear(g, hidden, f"{block}.ffn_down{suffix}", x.shape[1], onto=onto)


class _Routing(NamedTuple):
    experts: int
    shape: TileShape
    groups: np.ndarray  # [expert, first slot, tokens] for each expert that is in use, then zeros
    order: np.ndarray  # each slot's token


def mixture(g: Graph, x: np.ndarray, block: str, experts: int, used: int, onto: np.ndarray) -> None:
    """Add the weighted results of each token's `used` best experts to `onto`."""
    tokens, width = x.shape
    logits, shares = linear(g, x, f"{block}.ffn_gate_inp", experts), g.buffer(tokens, used)
    group_count, shape = min(experts, tokens * used), tile_shape(-(-tokens * used // experts), active_isa())
    slot_count = (tokens * used + group_count * (shape.tokens - 1)) // shape.tokens * shape.tokens
    # Spare slots keep whatever token they had before, so `order` must never hold anything else.
    order = g.shared.setdefault(("order", slot_count), np.zeros(slot_count, np.int64))
    routing = _Routing(experts, shape, g.buffer(group_count, 3, dtype=np.int64), order)
    choices, slots, cursors = (
        g.buffer(size, dtype=np.int64) for size in (tokens * used, tokens * used, experts)
    )
    g.add(layer_step("routing:chooser", (), tokens, logits, experts, used, choices, shares, grain=16))
    sizes = tokens, used, experts, shape.tokens
    g.add(
        layer_step(
            "routing:grouper", (), 1, choices, *sizes, cursors, routing.groups, group_count, order, slots
        )
    )

    size = g.weights.rows(f"{block}.ffn_gate_exps.weight")
    gates, hidden = (
        _experts(g, x, f"{block}.ffn_{part}_exps", size, routing, order) for part in ("gate", "up")
    )
    results = _experts(
        g, combine(g, "silu_gate", hidden, gates), f"{block}.ffn_down_exps", width, routing, None
    )
    g.add(layer_step("routing:mixer", (), tokens, results, width, slots, shares, used, onto, grain=4))


def _experts(
    g: Graph, x: np.ndarray, name: str, rows: int, routing: _Routing, order: np.ndarray | None
) -> np.ndarray:
    """`x` is in the order of the slots, or `order` puts it so."""
    weight = f"{name}.weight"
    matrix = g.weights.matrix(weight, rows, x.shape[1], routing.experts)
    out = g.buffer(len(routing.order), rows)
    if watcher := g.watcher:

        def show_each_expert() -> None:
            for expert, first, count in routing.groups.tolist():
                if count:
                    watcher(
                        weight,
                        x[first : first + count] if order is None else x[order[first : first + count]],
                        expert,
                    )

        g.add(show_each_expert)
    records = _activations(g, matrix, x, routing.shape, order)
    g.add(matrix.experts_step(records, routing.shape, routing.groups, out), keeping=matrix)
    return out
