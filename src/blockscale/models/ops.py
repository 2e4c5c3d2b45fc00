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
Selection = Any
Scoring = Literal["softmax", "sigmoid"]
Activation = Literal["identity", "gelu", "silu", "sigmoid", "softplus", "signed_root"]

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


class Router(NamedTuple):
    """How experts are chosen by their scores, which also weigh their results.

    They compete only within the best groups. A group counts as its best softmax, or its two best sigmoids.
    """

    used: int
    scoring: Scoring = "softmax"
    normalizes: bool = True  # so that the chosen ones' weights sum to 1
    scale: float = 1.0
    groups: int = 1
    groups_used: int = 1


@dataclass(frozen=True, eq=False)
class NGrams:
    """Hashes of the last 2, 3, ... tokens, each into several ranges of a table's rows."""

    multipliers: np.ndarray  # int64, for the newest token first
    firsts: np.ndarray  # of each range, by the n-gram's length
    sizes: np.ndarray
    separator: int  # no n-gram reaches back beyond this token, which stands in for all that is missing

    def advance(self, earlier: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every range's row for [runs, run] of ids, and what to keep of each run as the next `earlier`.

        That holds the last ids plus 1, and so zeros at a sequence's start.
        """
        history, count = np.hstack([earlier.astype(np.int64), ids + 1]), len(self.multipliers)
        latest = np.lib.stride_tricks.sliding_window_view(history - 1, count, 1).reshape(-1, count)[:, ::-1]
        is_cut = np.logical_or.accumulate((latest[:, 1:] == self.separator) | (latest[:, 1:] < 0), axis=1)
        tokens = np.hstack([latest[:, :1], np.where(is_cut, self.separator, latest[:, 1:])])
        hashes = np.bitwise_xor.accumulate(tokens * self.multipliers, axis=1)[:, 1:]
        rows = hashes.repeat(len(self.sizes) // (count - 1), axis=1) % self.sizes + self.firsts
        return rows.ravel(), history[:, 1 - count :].astype(np.float32)


@dataclass(frozen=True, eq=False)
class KeyValues:
    """What attention remembers of each position. Sublayers that attend to the same ones share the record."""

    heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True, eq=False)
class History:
    """The last inputs of a convolution, or with one channel, the last tokens."""

    channels: int
    taps: int
    dilation: int = 1  # positions from one tap to the next

    @property
    def length(self) -> int:
        return (self.taps - 1) * self.dilation


@dataclass(frozen=True, eq=False)
class Memory:
    """The matrix that a scan keeps for each head."""

    heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True, eq=False)
class BlockKeys:
    """A key for each block of neighbouring positions, by which blocks are selected."""

    size: int
    block: int


Cache = KeyValues | History | Memory | BlockKeys


class Ops(Protocol):
    def embed(self, table: Parameter, by_position: bool = False, /) -> Value:
        """The row of each token's id, or of its position."""

    def embed_ngrams(self, table: Parameter, ngrams: NGrams, cache: History, /) -> Value:
        """The rows of the n-grams that end at each token, side by side."""

    def linear(self, x: Value, weight: Parameter, bias: Parameter | None, /) -> Value:
        """`x @ weightᵀ + bias`."""

    def norm(
        self, x: Value, epsilon: float, weight: Parameter, bias: Parameter | None, centred: bool, /
    ) -> Value:
        """An RMS norm, or if `centred` a layer norm, of each run of entries as long as the weight."""

    def normalize(self, x: Value, epsilon: float, size: int, /) -> Value:
        """An RMS norm without a weight, of each run of `size` entries."""

    def weigh(self, x: Value, weight: Parameter, /) -> Value:
        """`x * weight`. There is a weight for each entry, or for each run of entries."""

    def shift(self, x: Value, bias: Parameter, /) -> Value: ...

    def add(self, x: Value, y: Value, /) -> Value: ...

    def scale(self, x: Value, factor: float, /) -> Value: ...

    def clamp(self, x: Value, low: float, high: float, offset: float = 0.0, /) -> Value:
        """The offset is added afterwards."""

    def activate(self, x: Value, function: Activation, /) -> Value: ...

    def gate(self, x: Value, gates: Value, function: Activation, /) -> Value:
        """`x * function(gates)`. There is a gate for each entry, or for each run of entries."""

    def total(self, x: Value, size: int, /) -> Value:
        """The sum of each run of `size` entries."""

    def cap(self, x: Value, limit: float, /) -> Value:
        """`tanh(x / limit) * limit`."""

    def take(self, x: Value, start: int, size: int, heads: int = 1, /) -> Value:
        """`size` entries of each head, from `start`."""

    def join(self, x: Value, y: Value, heads: int = 1, /) -> Value:
        """Each head of `x`, followed by that of `y`."""

    def repeat(self, x: Value, times: int, /) -> Value: ...

    def attend(
        self, q: Value, k: Value, v: Value, cache: KeyValues, rotation: Rotation, scale: float,
        window: int | None, sinks: Parameter | None = None, selection: Selection = None, /,
    ) -> Value:  # fmt: skip
        """Causal attention, over the last `window` positions. Neighbouring query heads share a key head.

        A head's sink is one more score, for a value of zero.
        """

    def select(self, q: Value, k: Value, cache: BlockKeys, rotation: Rotation, count: int, /) -> Selection:
        """The positions of each token's `count` best whole blocks, and of its unfinished one.

        A block has the key of its last position, rotated to its first. Its score is the sum of its
        positive products with the heads of `q`.
        """

    def convolve(
        self, x: Value, weight: Parameter | None, cache: History, function: Activation = "silu",
        bias: Parameter | None = None, /,
    ) -> Value:  # fmt: skip
        """A causal convolution of each channel, then the function. Without a weight, it takes the mean."""

    def scan(self, qk: Value, v: Value, decays: Value, betas: Value, cache: Memory, /) -> Value:
        """The gated delta rule. `qk` has queries, then keys, whose heads the value heads take in turn.

        `decays` are logarithms: one for each value head, or one for each entry of its key.
        """

    def accumulate(self, q: Value, k: Value, v: Value, decays: Value, cache: Memory, /) -> Value:
        """Mamba-2's scan: each head's memory decays, gains `k` times `v`, and is read by `q`.

        Neighbouring heads share a query and a key.
        """

    def route(self, logits: Value, router: Router, bias: Parameter | None = None, /) -> Routing:
        """Each token's experts. The bias is added to the scores for choosing, but not for weighing."""

    def spread(self, x: Value, routing: Routing, /) -> Value:
        """For `experts` to read: a vector for each token and expert that it was routed to."""

    def experts(
        self, x: Value, routing: Routing, weight: Parameter, bias: Parameter | None = None, /
    ) -> Value:
        """Each of those vectors times its own expert's matrix."""

    def route_to_heads(self, heads: int, /) -> Routing:
        """Every token goes to every expert. With `split` and `gather`, each head has its own matrix."""

    def split(self, x: Value, routing: Routing, /) -> Value:
        """As `spread`, but each expert is given its own head of `x`."""

    def gather(self, x: Value, routing: Routing, /) -> Value:
        """Each token's vectors side by side: the reverse of `split`."""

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
