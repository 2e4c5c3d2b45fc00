"""The Ops, as launches that are recorded on buffers."""

import numpy as np

from blockscale.backends.cpu import mixers, products
from blockscale.backends.cpu.graph import Graph
from blockscale.models.ops import Activation, History, NGrams, Ops, Parameter

# These work in their first operand, which must be contiguous, and of no further use.
OVERWRITING = ("weigh", "shift", "add", "scale", "clamp", "activate", "gate", "cap", "convolve")
VIEWING = ("take", "spread", "split")  # the result shares the first operand's memory
ACCUMULATING = ("linear", "mix")  # they take `onto`, and add their result to that


class CpuOps(Graph, Ops):
    attend, select, convolve = mixers.attend, mixers.select, mixers.convolve
    scan, accumulate = mixers.scan, mixers.accumulate
    linear, experts = products.linear, products.experts
    route, spread, mix = products.route, products.spread, products.mix
    route_to_heads, split, gather = products.route_to_heads, products.split, products.gather

    def embed(self, table: Parameter, by_position: bool = False) -> np.ndarray:
        out, weights = self.buffer(self.tokens, table.shape[1]), self.weights
        rows = self.places[:, 1] if by_position else self.ids
        self.then(lambda: np.copyto(out, weights.look_up(table.name, rows)))
        return out

    def embed_ngrams(self, table: Parameter, ngrams: NGrams, cache: History) -> np.ndarray:
        out, weights = self.buffer(self.tokens * len(ngrams.sizes), table.shape[1]), self.weights
        ids, places = self.ids.reshape(-1, self.run), self.places[:: self.run]
        stored = self.caches.arrays[cache][0].reshape(-1, cache.length)

        def look_up() -> None:
            earlier = np.where(places[:, 1:] > 0, stored[places[:, 0]], 0)
            rows, stored[places[:, 0]] = ngrams.advance(earlier, ids)
            np.copyto(out, weights.look_up(table.name, rows))

        self.then(look_up)
        return out.reshape(self.tokens, -1)

    def norm(
        self, x: np.ndarray, epsilon: float, weight: Parameter, bias: Parameter | None, centred: bool
    ) -> np.ndarray:
        kind, heads = "layer_norm" if centred else "rms_norm", self.by_head(x, *weight.shape)
        return self.reduce(kind, heads, epsilon, *(self.weights.array(own) for own in (weight, bias) if own))

    def normalize(self, x: np.ndarray, epsilon: float, size: int) -> np.ndarray:
        return self.reduce("rms_norm", self.by_head(x, size), epsilon)

    def weigh(self, x: np.ndarray, weight: Parameter) -> np.ndarray:
        return self.combine("multiply", x, self.weights.array(weight))

    def shift(self, x: np.ndarray, bias: Parameter) -> np.ndarray:
        return self.combine("add", x, self.weights.array(bias))

    def add(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.combine("add", x, y)

    def scale(self, x: np.ndarray, factor: float) -> np.ndarray:
        return self.combine("multiply", x, factor)

    def clamp(self, x: np.ndarray, low: float, high: float, offset: float = 0.0) -> np.ndarray:
        for formula, number, idle in (
            ("at_least", low, -np.inf),
            ("at_most", high, np.inf),
            ("add", offset, 0),
        ):
            if number != idle:
                self.combine(formula, x, number)
        return x

    def activate(self, x: np.ndarray, function: Activation) -> np.ndarray:
        return self.combine("replace", x, x, function)

    def gate(self, x: np.ndarray, gates: np.ndarray, function: Activation) -> np.ndarray:
        return self.combine("multiply", x, gates, function)

    def total(self, x: np.ndarray, size: int) -> np.ndarray:
        return self.reduce("sum", self.by_head(x, size))

    def cap(self, x: np.ndarray, limit: float) -> np.ndarray:
        return self.scale(self.combine("replace", x, self.scale(x, 1 / limit), "tanh"), limit)

    def take(self, x: np.ndarray, start: int, size: int, heads: int = 1) -> np.ndarray:
        part = self.by_head(x, x[0].size // heads)[..., start : start + size]
        return part[:, 0] if heads == 1 else part

    def join(self, x: np.ndarray, y: np.ndarray, heads: int = 1) -> np.ndarray:
        parts = [self.by_head(own, own[0].size // heads) for own in (x, y)]
        out = self.buffer(len(x), x[0].size + y[0].size)
        targets = np.split(out.reshape(len(x), heads, -1), [parts[0].shape[2]], axis=2)
        for target, part in zip(targets, parts, strict=True):
            self.copy_into(target, part)
        return out

    def repeat(self, x: np.ndarray, times: int) -> np.ndarray:
        return self.copy(np.broadcast_to(self.by_head(x, x[0].size), (len(x), times, x[0].size)))
