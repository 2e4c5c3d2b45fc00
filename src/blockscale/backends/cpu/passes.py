"""From traces, in which no value ever changes, to a pass that works in place wherever that cannot be seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockscale.backends.cpu.caches import Caches
from blockscale.backends.cpu.ops import ACCUMULATING, OVERWRITING, VIEWING, CpuOps
from blockscale.backends.cpu.weights import PackedWeights
from blockscale.models.tracer import Node, Trace


class Pass:
    def __init__(
        self, traces: Sequence[Trace], weights: PackedWeights, caches: Caches, tokens: int, run: int
    ) -> None:
        self._ops = ops = CpuOps(weights, caches, tokens, run)
        self._inputs = streams = [ops.buffer(tokens, *value.shape) for value in traces[0].inputs]
        for trace in traces[:-1]:
            streams = _record(ops, trace, streams)
            ops.end_sublayer(streams)
        self._outputs, self._actions = _record(ops, traces[-1], streams), ops.compiled()

    def __call__(
        self, *streams: np.ndarray, ids: Any = 0, sequences: Any = 0, positions: Any = 0
    ) -> list[Any]:
        self._ops.ids[:], self._ops.places[:, 0], self._ops.places[:, 1] = ids, sequences, positions
        for buffer, stream in zip(self._inputs, streams, strict=True):
            buffer[...] = stream
        for action in self._actions:
            action()
        return self._outputs


def _record(ops: CpuOps, trace: Trace, streams: Sequence[np.ndarray]) -> list[Any]:
    values: dict[Node, Any] = dict(zip(trace.inputs, streams, strict=True))
    uses = _uses(trace)

    def to_overwrite(value: Node, user: Node, *also_read: Node) -> np.ndarray:
        is_free = value.op not in VIEWING and uses[value][-1] is user and value not in map(_owner, also_read)
        return values[value][...] if is_free else ops.copy(values[value])  # either way, a new object

    for node, following in zip(trace.nodes, (*trace.nodes[1:], None), strict=False):
        if node in values:  # a sum that its term has made
            continue
        arguments = [values[own] if isinstance(own, Node) else own for own in node.arguments]
        if node.op in OVERWRITING:
            arguments[0] = to_overwrite(node.operands[0], node, *node.operands[1:])
        elif node.op in ACCUMULATING and following and following.op == "add" and uses[node] == [following]:
            total, term = following.operands
            if term is node:
                onto = to_overwrite(total, following, *node.operands)
                values[following] = getattr(ops, node.op)(*arguments, onto)
                continue
        values[node] = getattr(ops, node.op)(*arguments)

    # The next sublayer may overwrite any stream, so each needs memory of its own.
    return [
        ops.copy(values[value]) if value.op == "take" or value in trace.outputs[:place] else values[value]
        for place, value in enumerate(trace.outputs)
    ]


def _owner(value: Node) -> Node:
    return _owner(value.operands[0]) if value.op in VIEWING else value


def _uses(trace: Trace) -> dict[Node, list[Node | None]]:
    """Who reads each value or a view of it, in order. None is whoever takes the outputs."""
    uses: dict[Node, list[Node | None]] = {value: [] for value in (*trace.inputs, *trace.nodes)}
    for node in trace.nodes:
        for value in node.operands:
            uses[_owner(value)].append(node)
    for value in trace.outputs:
        uses[_owner(value)].append(None)
    return uses
