"""The record of a pass over a fixed number of tokens: its buffers, and the launches between them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from blockscale.backends.cpu.caches import Caches
from blockscale.backends.cpu.weights import PackedWeights
from blockscale.kernels.reduce.launch import SHAPES, reduction_launches
from blockscale.simd.buffers import address_of, aligned_bytes
from blockscale.simd.cache import load_kernel
from blockscale.simd.pool import Launch, Program

VALUES_PER_GRAIN = 2**13
_TOKENS_WITHOUT_PAUSE = 16  # longer batches return to Python after each sublayer, so that Ctrl-C is heard

Action = Callable[[], object]


class Graph:
    """Its tokens come in runs of `run`, each with rising positions in one sequence.

    A value is [tokens, width], or a view of another as [tokens, heads, size].
    """

    def __init__(self, weights: PackedWeights, caches: Caches, tokens: int, run: int) -> None:
        self.weights, self.caches, self.tokens, self.run = weights, caches, tokens, run
        self.ids = np.zeros(tokens, np.int64)
        self.places = np.zeros((tokens, 2), np.int64)  # each token's sequence and position
        self.preparations: list[Action] = []  # run before all else
        self.shared: dict[Hashable, Any] = {}  # made once for the whole graph
        self.scoped: dict[Hashable, Any] = {}  # valid until the sublayer ends
        self._actions: list[Launch | Action | None] = []
        self._kept: list[object] = []
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)
        self._lent: list[np.ndarray] = []

    def buffer(self, *shape: int, dtype: type = np.float32) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._lent.append(self._free[size].pop() if self._free[size] else aligned_bytes(size))
        return self._lent[-1].view(dtype).reshape(shape)

    def end_sublayer(self, streams: Sequence[np.ndarray]) -> None:
        """Every buffer but the streams' may now be used again."""
        lent, self._lent = self._lent, []
        for room in reversed(lent):
            is_needed = any(np.may_share_memory(room, stream) for stream in streams)
            (self._lent if is_needed else self._free[room.size]).append(room)
        self.scoped.clear()
        if self.tokens > _TOKENS_WITHOUT_PAUSE:
            self._actions.append(None)

    def then(self, *actions: Launch | Action, keeping: object = None) -> None:
        """Launches hold only addresses, so `keeping` names the memory that is not one of our buffers."""
        self._actions += actions
        self._kept.append(keeping)

    def launch(self, builder: str, constants: tuple, items: int, *arguments: Any, grain: int = 1) -> None:
        """A kernel of kernels.layers. Arrays stand for their addresses."""
        values = tuple(address_of(value) if isinstance(value, np.ndarray) else value for value in arguments)
        kernel = load_kernel(f"kernels.layers.{builder}", *constants)
        self.then(Launch(kernel, items, values, max(grain, 1)), keeping=arguments)

    def reduce(self, kind: str, heads: np.ndarray, *options: Any) -> np.ndarray:
        """Of each head, as [tokens, width]. The options of a norm are its epsilon, weight and bias."""
        out = self.buffer(*heads.shape[:2], heads.shape[2] if SHAPES[kind][1] else 1)
        launches, memory = reduction_launches(out, kind, heads, (2,), *options)
        self.then(*launches, keeping=(memory, options))
        return out.reshape(len(out), -1)

    def combine(
        self, formula: str, x: np.ndarray, other: np.ndarray | float, function: str = "identity"
    ) -> np.ndarray:
        """Contiguous `x` becomes `formula(x, function(other))`.

        `other` has a number for each entry or for each run of them, and is a vector if all tokens share it.
        """
        if not isinstance(other, np.ndarray):
            other = np.full(1, other, np.float32)
        if other.ndim == 1:
            row = other.repeat(x[0].size // len(other)) if 1 < len(other) < x[0].size else other
            other = np.broadcast_to(row, (len(x), len(row)))
        if other[0].size not in (1, x[0].size):
            other = self.contiguous(other).reshape(-1, 1)
        elif other.ndim == 3 and other.strides[0] != other.shape[1] * other.strides[1]:
            other = self.copy(other)  # the kernel needs evenly spaced rows
        rows = math.prod(other.shape[:-1])
        arguments = x, x.size // rows, other, other.strides[-2] // other.itemsize, other.shape[-1]
        grain = VALUES_PER_GRAIN * rows // x.size
        self.launch("elementwise:combination", (formula, function), rows, *arguments, grain=grain)
        return x

    def copy(self, x: np.ndarray) -> np.ndarray:
        out = self.buffer(len(x), x[0].size)
        self.copy_into(out, x)
        return out

    def copy_into(self, target: np.ndarray, x: np.ndarray) -> None:
        """A target that is not contiguous must have the heads of `x`."""
        x = x if x.ndim == 3 else x[:, None]
        views = [(own, own.strides[0] // 4, own.strides[1] // 4) for own in (x, target.reshape(x.shape))]
        grain = VALUES_PER_GRAIN // x[0].size
        self.launch("elementwise:copier", (), len(x), *views[0], *views[1], *x.shape[1:], grain=grain)

    def contiguous(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), -1) if x.flags.c_contiguous else self.copy(x)

    def by_head(self, x: np.ndarray, size: int, *, adjacent: bool = False) -> np.ndarray:
        """[tokens, heads, size]: a view, unless that cannot be one, or its heads must be `adjacent`."""
        if x.ndim == 3 and (adjacent or x.shape[2] != size):
            x = self.contiguous(x)
        return x.reshape(len(x), -1, size)

    def compiled(self) -> list[Action]:
        actions = list(self.preparations)
        for are_launches, group in itertools.groupby(
            self._actions, lambda action: isinstance(action, Launch)
        ):
            listed: list[Any] = [action for action in group if action is not None]
            actions += [Program(listed, self.weights.threads)] if are_launches else listed
        return actions
