"""Products with one matrix, and with experts that each have their own tokens."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from blockscale.backends.cpu.graph import Graph
from blockscale.kernels.layers import padded_size
from blockscale.kernels.linear.layout import token_tile
from blockscale.kernels.linear.matrix import Activations, PackedMatrix
from blockscale.models.ops import Parameter, Router
from blockscale.simd.isa import active_isa


class Spread(NamedTuple):
    """`x[order]`, which is gathered as it is packed for a product."""

    x: np.ndarray
    order: np.ndarray


class Slots(NamedTuple):
    """A routing. Each token has a slot for each of its experts, and an expert's slots are neighbours."""

    tile: int  # an expert's first slot is a multiple of it
    groups: np.ndarray  # [expert, first slot, tokens] for each expert that is in use, then zeros
    order: np.ndarray  # each slot's token
    chosen: np.ndarray  # [tokens, used]: the slots
    shares: np.ndarray  # [tokens, used]

    def by_expert(self, x: np.ndarray | Spread) -> Iterator[tuple[int, np.ndarray]]:
        """Once the pass has run."""
        for expert, first, count in self.groups.tolist():
            if count:
                own = slice(first, first + count)
                yield expert, x.x[x.order[own]] if isinstance(x, Spread) else x[own]


def _activations(g: Graph, matrix: PackedMatrix, value: np.ndarray | Spread, tile: int) -> Activations:
    """Made once for the matrices that read the same value."""
    key = id(value), matrix.activation_form, tile
    if key not in g.scoped:
        x, order = value if isinstance(value, Spread) else (value, None)
        room = matrix.activations(len(x if order is None else order), tile, partial(g.buffer, dtype=np.uint8))
        g.then(matrix.activation_launch(g.contiguous(x), room, order))
        g.scoped[key] = room, value  # while the value lives, no other has its id
    return g.scoped[key][0]


def linear(
    g: Graph, x: np.ndarray, weight: Parameter, bias: Parameter | None, onto: np.ndarray | None = None
) -> np.ndarray:
    matrix, offsets = g.weights.matrix(weight), g.weights.array(bias) if bias else None
    tile, out = token_tile(len(x), matrix.isa), g.buffer(len(x), matrix.rows) if onto is None else onto
    product = matrix.product_launch(_activations(g, matrix, x, tile), offsets, out, onto is not None)
    g.then(product, keeping=(matrix, offsets))
    return out


def route(g: Graph, logits: np.ndarray, router: Router, bias: Parameter | None = None) -> Slots:
    logits, used = g.contiguous(logits), router.used
    tokens, experts = logits.shape
    group_count, tile = min(experts, tokens * used), token_tile(-(-tokens * used // experts), active_isa())
    slot_count = (tokens * used + group_count * (tile - 1)) // tile * tile
    # Spare slots keep whatever token they had before, so `order` must never hold anything else.
    order, shares = np.zeros(slot_count, np.int64), g.buffer(tokens, used)
    groups, choices, chosen, cursors = (
        g.buffer(*sizes, dtype=np.int64)
        for sizes in ((group_count, 3), (tokens, used), (tokens, used), (experts,))
    )
    rule = used, g.weights.array(bias) if bias else 0, router.scale, router.groups, router.groups_used
    arguments = logits, experts, *rule, g.buffer(tokens, 3 * experts + 1), choices, shares
    g.launch(
        "routing:chooser", (router.scoring == "softmax", router.normalizes), tokens, *arguments, grain=16
    )
    counts = tokens, used, experts, tile
    g.launch("routing:grouper", (), 1, choices, *counts, cursors, groups, group_count, order, chosen)
    return Slots(tile, groups, order, chosen, shares)


def spread(g: Graph, x: np.ndarray, slots: Slots) -> Spread:
    return Spread(g.contiguous(x), slots.order)


def route_to_heads(g: Graph, heads: int) -> Slots:
    """Its order counts the heads of all tokens, and it mixes nothing."""
    tile = token_tile(g.tokens, active_isa())
    height, numbers = padded_size(g.tokens, tile), np.arange(heads, dtype=np.int64)
    groups = np.column_stack([numbers, numbers * height, np.full_like(numbers, g.tokens)])
    order = (np.arange(height).clip(max=g.tokens - 1) * heads + numbers[:, None]).ravel()
    g.then(keeping=(groups, order))
    return Slots(tile, groups, order, np.empty(0), np.empty(0))


def split(g: Graph, x: np.ndarray, slots: Slots) -> Spread:
    return Spread(g.contiguous(x).reshape(g.tokens * len(slots.groups), -1), slots.order)


def gather(g: Graph, x: np.ndarray, slots: Slots) -> np.ndarray:
    by_head = g.contiguous(x).reshape(len(slots.groups), -1, x[0].size)
    return g.copy(by_head[:, : g.tokens].swapaxes(0, 1))


def experts(
    g: Graph, x: np.ndarray | Spread, slots: Slots, weight: Parameter, bias: Parameter | None = None
) -> np.ndarray:
    matrix, offsets = g.weights.matrix(weight), g.weights.array(bias) if bias else None
    room, out = _activations(g, matrix, x, slots.tile), g.buffer(len(slots.order), matrix.rows)
    g.then(matrix.experts_launch(room, slots.groups, offsets, out), keeping=(matrix, offsets))
    return out


def mix(g: Graph, x: np.ndarray, slots: Slots, onto: np.ndarray | None = None) -> np.ndarray:
    x = g.contiguous(x)
    if onto is None:
        onto = g.combine("replace", g.buffer(g.tokens, x.shape[1]), 0.0)
    arguments = x, x.shape[1], slots.chosen, slots.shares, slots.shares.shape[1], onto
    g.launch("routing:mixer", (), g.tokens, *arguments, grain=4)
    return onto
