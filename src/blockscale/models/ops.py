"""The operations that a model is made of. An architecture is written once, over any implementation.

A value holds a vector of `shape[-1]` numbers for each token, and is never changed once it is made.
Heads lie side by side in that vector. How tokens are batched, and where values live, is the
implementation's business; it also knows each token's id, sequence and position.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

Value = Any
Routing = Any
Activation = Literal["gelu", "silu", "sigmoid"]

L2_NORM_EPSILON = 1e-6  # of a scan's queries and keys


class Parameter(NamedTuple):
    """A tensor that the model is known to have, in this shape."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Rotation:
    """Of the first entries of each head."""

    frequencies: np.ndarray  # radians per position, for each pair
    neighbours: bool = False  # are the pairs adjacent entries, rather than one from each half?
    gain: float = 1.0


NO_ROTATION = Rotation(np.zeros(0))


@dataclass(frozen=True, eq=False)
class KeyValues:
    """What attention remembers of each position. Sublayers that attend to the same ones share the record."""

    heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True, eq=False)
class History:
    """The last inputs of a convolution."""

    channels: int
    taps: int


@dataclass(frozen=True, eq=False)
class Memory:
    """The matrix that a scan keeps for each head."""

    heads: int
    key_size: int
    value_size: int


Cache = KeyValues | History | Memory


class Ops(Protocol):
    def embed(self, table: Parameter, by_position: bool = False, /) -> Value:
        """The row of each token's id, or of its position."""

    def linear(self, x: Value, weight: Parameter, bias: Parameter | None, /) -> Value:
        """`x @ weightᵀ + bias`."""

    def norm(
        self, x: Value, epsilon: float, weight: Parameter, bias: Parameter | None, centred: bool, /
    ) -> Value:
        """An RMS norm, or if `centred` a layer norm, of each run of entries as long as the weight."""

    def add(self, x: Value, y: Value, /) -> Value: ...

    def scale(self, x: Value, factor: float, /) -> Value: ...

    def activate(self, x: Value, function: Activation, /) -> Value: ...

    def gate(self, x: Value, gates: Value, function: Activation, /) -> Value:
        """`x * function(gates)`. There is a gate for each entry, or one for all."""

    def cap(self, x: Value, limit: float, /) -> Value:
        """`tanh(x / limit) * limit`."""

    def take(self, x: Value, start: int, size: int, heads: int = 1, /) -> Value:
        """`size` entries of each head, from `start`."""

    def join(self, x: Value, y: Value, heads: int = 1, /) -> Value:
        """Each head of `x`, followed by that of `y`."""

    def attend(
        self, q: Value, k: Value, v: Value, cache: KeyValues, rotation: Rotation, scale: float,
        window: int | None, /,
    ) -> Value:  # fmt: skip
        """Causal attention, over the last `window` positions. Neighbouring query heads share a key head."""

    def convolve(self, x: Value, weight: Parameter, cache: History, /) -> Value:
        """A causal convolution of each channel, then SiLU."""

    def scan(
        self, qk: Value, v: Value, alphas: Value, betas: Value, rates: Parameter, cache: Memory, /
    ) -> Value:
        """The gated delta rule. `qk` has queries, then keys, whose heads the value heads take in turn."""

    def route(self, logits: Value, used: int, /) -> Routing:
        """Each token's `used` best experts, weighted by the softmax of their logits."""

    def spread(self, x: Value, routing: Routing, /) -> Value:
        """For `experts` to read: a vector for each token and expert that it was routed to."""

    def experts(self, x: Value, routing: Routing, weight: Parameter, /) -> Value:
        """Each of those vectors times its own expert's matrix."""

    def mix(self, x: Value, routing: Routing, /) -> Value:
        """The weighted sum of each token's vectors."""


@dataclass(frozen=True, eq=False)
class Sublayer:
    """One step of a model: `function(ops, sublayer, *streams)` gives the next stream, or a tuple of them.

    Streams are all that passes between sublayers: the residual, and any value that a later one reads.
    """

    function: Callable[..., Value | tuple[Value, ...]]
    layer: int = -1  # the embedding and the head are in none
    caches: tuple[Any, ...] = ()  # each is a Cache

    @property
    def block(self) -> str:
        return f"blk.{self.layer}"

    def __call__(self, ops: Ops, *streams: Value) -> tuple[Value, ...]:
        result = self.function(ops, self, *streams)
        return result if isinstance(result, tuple) else (result,)
