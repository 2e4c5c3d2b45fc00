"""The Ops, as launches that are recorded on buffers."""

import numpy as np

from blockscale.backends.cpu import mixers, products
from blockscale.backends.cpu.graph import Graph
from blockscale.models.ops import Activation, Ops, Parameter

# These work in their first operand, which must be contiguous, and of no further use.
OVERWRITING = ("add", "scale", "activate", "gate", "cap", "convolve")
VIEWING = ("take", "spread")  # the result shares the first operand's memory
ACCUMULATING = ("linear", "mix")  # they take `onto`, and add their result to that


class CpuOps(Graph, Ops):
    attend, convolve, scan = mixers.attend, mixers.convolve, mixers.scan
    linear, experts = products.linear, products.experts
    route, spread, mix = products.route, products.spread, products.mix

    def embed(self, table: Parameter, by_position: bool = False) -> np.ndarray:
        out, weights = self.buffer(self.tokens, table.shape[1]), self.weights
        rows = self.places[:, 1] if by_position else self.ids
        self.then(lambda: np.copyto(out, weights.look_up(table.name, rows)))
        return out

    def norm(
        self, x: np.ndarray, epsilon: float, weight: Parameter, bias: Parameter | None, centred: bool
    ) -> np.ndarray:
        kind, heads = "layer_norm" if centred else "rms_norm", self.by_head(x, *weight.shape)
        arrays = [self.weights.array(own) for own in (weight, bias) if own]
        return self.normalize(kind, heads, epsilon, *arrays).reshape(len(x), -1)

    def add(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.combine("add", x, y)

    def scale(self, x: np.ndarray, factor: float) -> np.ndarray:
        return self.combine("multiply", x, np.full((len(x), 1), factor, np.float32))

    def activate(self, x: np.ndarray, function: Activation) -> np.ndarray:
        return self.combine(function, x, x)

    def gate(self, x: np.ndarray, gates: np.ndarray, function: Activation) -> np.ndarray:
        return self.combine(f"{function}_gate", x, gates)

    def cap(self, x: np.ndarray, limit: float) -> np.ndarray:
        self.then(lambda: np.multiply(np.tanh(x / limit), limit, out=x))
        return x

    def take(self, x: np.ndarray, start: int, size: int, heads: int = 1) -> np.ndarray:
        part = self.by_head(x, x[0].size // heads)[..., start : start + size]
        return part[:, 0] if heads == 1 else part

    def join(self, x: np.ndarray, y: np.ndarray, heads: int = 1) -> np.ndarray:
        parts = [self.by_head(own, own[0].size // heads) for own in (x, y)]
        out = self.buffer(len(x), x[0].size + y[0].size)
        self.then(lambda: np.concatenate(parts, axis=2, out=out.reshape(len(x), heads, -1)))
        return out
