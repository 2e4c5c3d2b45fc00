"""Which scales can move between a sublayer's tensors without changing its function.

Each entry of a norm's or a product's result is proportional to one row of its weight and bias. That
row may be divided by any scale if every use of the entry is a column of a matrix, which is multiplied
by it. Entries are followed through the few operations that are listed here as keeping the proportion.
Any other use pins them, so a new operation can cost a fold, but never spoil one.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from blockscale.models.tracer import Node, Trace


class Fold(NamedTuple):
    source: Node  # a norm, a weighing or a product
    rows: np.ndarray  # those of its weight and bias that take a scale
    feeds: dict[Node, np.ndarray]  # for each value that matrices read: which of `rows` each entry comes from


def folds_of(trace: Trace, shared: Collection[str]) -> list[Fold]:
    """In the order of their sources. The tensors in `shared` must not change."""
    origins: dict[Node, tuple[Node, np.ndarray]] = {}  # a value's source, and the row behind each entry
    pinned: dict[Node, list[np.ndarray]] = defaultdict(list)
    read: dict[Node, dict[Node, np.ndarray]] = defaultdict(dict)

    def pin(values: Collection[Node]) -> None:
        for source, rows in (origins[value] for value in values if value in origins):
            pinned[source].append(rows)

    for node in trace.nodes:
        operands, may_change = list(node.operands), all(own.name not in shared for own in node.parameters)
        place, entries = _carried(node)
        if node.is_product and may_change and operands[0] in origins:
            source, rows = origins[operands[0]]
            read[source][operands.pop(0)] = rows
        elif entries is not None and operands[place] in origins:
            source, rows = origins[operands.pop(place)]
            origins[node] = source, rows[entries]
        pin(operands)
        if may_change and (own_rows := _rows_behind(node)) is not None:
            origins[node] = node, own_rows
    pin(trace.outputs)

    folds = []
    for source in filter(read.__contains__, trace.nodes):
        rows = np.unique(np.concatenate(list(read[source].values())))
        if not any(np.isin(own, rows).any() for own in pinned[source]):
            folds.append(
                Fold(source, rows, {value: rows.searchsorted(own) for value, own in read[source].items()})
            )
    return folds


def _rows_behind(node: Node) -> np.ndarray | None:
    """The row of the node's own parameters to which each of its entries is proportional."""
    entries = np.arange(node.shape[0])
    if node.op == "norm":
        return entries % node.parameters[0].shape[0]
    if node.op == "weigh":
        return entries // (node.shape[0] // node.parameters[0].shape[0])
    return entries if node.is_product else None


def _carried(node: Node) -> tuple[int, np.ndarray | None]:
    """The operand that the result is proportional to, and that operand's entry behind each of its own."""
    entries = np.arange(node.shape[0])
    match node.op, node.arguments:
        case "scale" | "gate" | "spread", _:
            return 0, entries
        case "take", (x, start, size, heads):
            return 0, entries // size * (x.shape[0] // heads) + start + entries % size
        case "attend", (_, _, v, cache, *_):
            head, within = np.divmod(entries, cache.value_size)
            return 2, head // (node.shape[0] // v.shape[0]) * cache.value_size + within
    return 0, None
