"""The Ops that compute nothing, and write down what they were asked for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from blockscale.models.ops import (
    Activation,
    Cache,
    History,
    KeyValues,
    Memory,
    Parameter,
    Rotation,
    Sublayer,
)


@dataclass(frozen=True, eq=False)
class Node:
    """A value, as the call that makes it."""

    op: str
    arguments: tuple[Any, ...]
    shape: tuple[int]
    routing: "Node | None" = None  # if it has a vector for each token and expert

    @cached_property
    def operands(self) -> list["Node"]:
        return [argument for argument in self.arguments if isinstance(argument, Node)]

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The weight, then any bias."""
        return [argument for argument in self.arguments if isinstance(argument, Parameter)]

    @property
    def is_product(self) -> bool:
        return self.op in ("linear", "experts")

    @property
    def unspread(self) -> "Node":
        """The value that was spread to make this one, or else itself."""
        return self.operands[0] if self.op == "spread" else self


@dataclass(frozen=True, eq=False)
class Trace:
    sublayer: Sublayer
    inputs: tuple[Node, ...]
    nodes: tuple[Node, ...]  # in the order of the calls
    outputs: tuple[Node, ...]

    @cached_property
    def readers(self) -> dict[Node, list[Parameter]]:
        """The matrices, by the value that they multiply."""
        readers: dict[Node, list[Parameter]] = {}
        for node in self.nodes:
            if node.is_product:
                readers.setdefault(node.operands[0], []).append(node.parameters[0])
        return readers

    @property
    def matrices(self) -> list[Parameter]:
        return [matrix for own in self.readers.values() for matrix in own]

    def giving(self, *outputs: Node) -> "Trace":
        """Only as much as these values need."""
        needed = set(outputs)
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.operands)
        return replace(self, nodes=tuple(node for node in self.nodes if node in needed), outputs=outputs)

    def starting_from(self, value: Node) -> "Trace":
        """All that comes after this value, which must be all that it reads."""
        return replace(self, inputs=(value,), nodes=self.nodes[self.nodes.index(value) + 1 :])


def trace_of(sublayer: Sublayer, streams: tuple[Node, ...]) -> Trace:
    """`streams` are the outputs of the sublayer before."""
    tracer, inputs = Tracer(), tuple(Node("input", (), stream.shape) for stream in streams)
    outputs = sublayer(tracer, *inputs)
    used = {argument for node in tracer.nodes for argument in node.arguments if isinstance(argument, Cache)}
    assert used == set(sublayer.caches), f"{sublayer.function} must declare the caches that it uses"
    return Trace(sublayer, inputs, tuple(tracer.nodes), outputs)


class Tracer:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def embed(self, table: Parameter, by_position: bool = False) -> Node:
        return self._note("embed", (table, by_position), table.shape[-1])

    def linear(self, x: Node, weight: Parameter, bias: Parameter | None) -> Node:
        assert x.routing is None
        return self._note("linear", (x, weight, bias), weight.shape[-2])

    def norm(self, x: Node, epsilon: float, weight: Parameter, bias: Parameter | None, centred: bool) -> Node:
        return self._like("norm", x, epsilon, weight, bias, centred)

    def add(self, x: Node, y: Node) -> Node:
        assert x.shape == y.shape
        return self._like("add", x, y)

    def scale(self, x: Node, factor: float) -> Node:
        return self._like("scale", x, factor)

    def activate(self, x: Node, function: Activation) -> Node:
        return self._like("activate", x, function)

    def gate(self, x: Node, gates: Node, function: Activation) -> Node:
        assert gates.shape in (x.shape, (1,))
        return self._like("gate", x, gates, function)

    def cap(self, x: Node, limit: float) -> Node:
        return self._like("cap", x, limit)

    def take(self, x: Node, start: int, size: int, heads: int = 1) -> Node:
        assert (start + size) * heads <= x.shape[0]
        return self._note("take", (x, start, size, heads), heads * size, x.routing)

    def join(self, x: Node, y: Node, heads: int = 1) -> Node:
        return self._note("join", (x, y, heads), x.shape[0] + y.shape[0], x.routing)

    def attend(
        self,
        q: Node,
        k: Node,
        v: Node,
        cache: KeyValues,
        rotation: Rotation,
        scale: float,
        window: int | None,
    ) -> Node:
        assert (k.shape, v.shape) == ((cache.heads * cache.key_size,), (cache.heads * cache.value_size,))
        width = q.shape[0] // cache.key_size * cache.value_size
        return self._note("attend", (q, k, v, cache, rotation, scale, window), width)

    def convolve(self, x: Node, weight: Parameter, cache: History) -> Node:
        return self._like("convolve", x, weight, cache)

    def scan(self, qk: Node, v: Node, alphas: Node, betas: Node, rates: Parameter, cache: Memory) -> Node:
        return self._note("scan", (qk, v, alphas, betas, rates, cache), v.shape[0])

    def route(self, logits: Node, used: int) -> Node:
        return self._note("route", (logits, used), used)

    def spread(self, x: Node, routing: Node) -> Node:
        return self._note("spread", (x, routing), x.shape[0], routing)

    def experts(self, x: Node, routing: Node, weight: Parameter) -> Node:
        assert x.routing is routing
        return self._note("experts", (x, routing, weight), weight.shape[-2], routing)

    def mix(self, x: Node, routing: Node) -> Node:
        return self._note("mix", (x, routing), x.shape[0])

    def _like(self, op: str, x: Node, *others: Any) -> Node:
        return self._note(op, (x, *others), x.shape[0], x.routing)

    def _note(self, op: str, arguments: tuple[Any, ...], width: int, routing: Node | None = None) -> Node:
        self.nodes.append(Node(op, arguments, (width,), routing))
        return self.nodes[-1]
