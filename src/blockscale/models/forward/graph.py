"""The record of a forward pass over a fixed number of tokens: its buffers, and the steps between them."""

import contextlib
import itertools
import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.models.forward.weights import Weights
from blockscale.simd.buffers import aligned_bytes
from blockscale.simd.pool import Launch, Program

# (weight name, its input [tokens, columns], and for experts: which one). The input is valid during the call.
Watcher = Callable[[str, np.ndarray, int | None], None]

_TOKENS_WITHOUT_PAUSE = 16  # longer batches return to Python after each block, so that Ctrl-C is heard


class States:
    """What the layers remember of each sequence. Memory is only touched as it is used."""

    def __init__(self, sequences: int, context: int) -> None:
        self.sequences, self.context = sequences, context
        self._arrays: dict[Hashable, np.ndarray] = {}

    def array(self, key: Hashable, dtype: type, *shape: int) -> np.ndarray:
        """[sequences, *shape], zeroed at first."""
        if key not in self._arrays:
            size = self.sequences * math.prod(shape) * np.dtype(dtype).itemsize
            try:
                self._arrays[key] = np.frombuffer(mmap.mmap(-1, max(size, 4), flags=mmap.MAP_PRIVATE), dtype)
            except (OSError, OverflowError):
                raise BlockscaleError(
                    f"no memory for a context of {self.context} tokens; choose a shorter one"
                ) from None
        return self._arrays[key]


class Graph:
    """Its tokens come in runs of `run`, each with rising positions in one sequence."""

    def __init__(
        self, weights: Weights, states: States, tokens: int, run: int, watcher: Watcher | None = None
    ) -> None:
        self.weights, self.states, self.tokens, self.run, self.watcher = weights, states, tokens, run, watcher
        self.places = np.zeros((tokens, 2), np.int64)  # each token's sequence and position
        self.shared: dict[Hashable, Any] = {}  # made once for the whole graph
        self.scoped: dict[Hashable, Any] = {}  # valid until the scope ends
        self._actions: list[Launch | Callable[[], object] | None] = []
        self._first: list[Callable[[], object]] = []
        self._compiled: list[Callable[[], object]] | None = None
        self._kept: list[object] = []
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)
        self._lent: list[np.ndarray] = []

    def buffer(self, *shape: int, dtype: type = np.float32) -> np.ndarray:
        """Room that is reused once the enclosing scope has ended."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not self._free[size]:
            self._free[size].append(aligned_bytes(size))
            self._free[size][0].fill(0)
        self._lent.append(self._free[size].pop())
        return self._lent[-1].view(dtype).reshape(shape)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        mark = len(self._lent)
        yield
        while len(self._lent) > mark:
            self._free[self._lent[-1].size].append(self._lent.pop())
        self.scoped.clear()
        if self.tokens > _TOKENS_WITHOUT_PAUSE:
            self._actions.append(None)

    def add(self, *actions: Launch | Callable[[], object], keeping: object = None) -> None:
        """Steps hold only addresses, so `keeping` names the memory that is not one of our buffers."""
        self._actions += actions
        self._kept.append(keeping)

    def add_first(self, action: Callable[[], object]) -> None:
        self._first.append(action)

    def __call__(self) -> None:
        if self._compiled is None:
            self._compiled = list(self._first)
            for are_steps, actions in itertools.groupby(
                self._actions, lambda action: isinstance(action, Launch)
            ):
                listed: list[Any] = [action for action in actions if action is not None]
                self._compiled += [Program(listed, self.weights.threads)] if are_steps else listed
        for action in self._compiled:
            action()
