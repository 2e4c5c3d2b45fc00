"""A model in memory, and the sessions that run tokens through it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.model import Model
from blockscale.models.architecture import network_for
from blockscale.models.forward.graph import Graph, States
from blockscale.models.forward.network import EMBEDDING, Network
from blockscale.models.forward.weights import Weights
from blockscale.models.source import open_model
from blockscale.simd.threads import thread_count

Progress = Callable[[int, int], None]  # done, total

_BATCH = 256
_GRAPHS_KEPT = 3


def load_engine(
    source: str | Path,
    *,
    revision: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> "Engine":
    return Engine(open_model(source, revision), threads, progress)


def checked_tokens(tokens: Sequence[int] | np.ndarray, network: Network) -> np.ndarray:
    ids, size = np.asarray(tokens), network.vocabulary_size
    if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= size):
        raise BlockscaleError(
            f"{network.settings.source}: token ids must be whole numbers from 0 to {size - 1}"
        )
    return ids.astype(np.int64, copy=False)


def check_context(context: int, network: Network) -> None:
    if not 1 <= context <= (network.max_context or 2**24):
        raise BlockscaleError(
            f"{network.settings.source}: a context of {context} tokens is not possible; "
            f"choose 1 to {network.max_context or 2**24}"
        )


class Engine:
    """Loads and checks every weight. Sessions may run on different threads."""

    def __init__(self, model: Model, threads: int | None = None, progress: Progress | None = None) -> None:
        total, done = sum(tensor.nbytes for tensor in model.tensors), 0

        def on_loaded(size: int) -> None:
            nonlocal done
            done += size
            if progress:
                progress(done, total)

        self.model = model
        self.network = network = network_for(model, Weights(model, thread_count(threads), on_loaded))
        self.vocabulary_size, self.context_length = network.vocabulary_size, network.context_length
        self.max_context = network.max_context
        for name in (EMBEDDING, network.head_name):
            network.weights.matrix(name, self.vocabulary_size, network.width)
        _record(network, States(1, 1), 1, 1)
        on_loaded(total - done)

    def session(self, context: int, sequences: int = 1) -> "Session":
        check_context(context, self.network)
        return Session(self.network, context, sequences)

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        return self.network.logits(np.ascontiguousarray(hidden, np.float32).reshape(-1, self.network.width))


class _Pass(NamedTuple):
    graph: Graph
    x: np.ndarray
    hidden: np.ndarray


def _record(network: Network, states: States, tokens: int, run: int) -> _Pass:
    g = Graph(network.weights, states, tokens, run)
    x = g.buffer(tokens, network.width)
    for index in range(network.layers):
        network.block(g, index, x)
    return _Pass(g, x, network.final_norm(g, x))


class Session:
    """Sequences of up to `context` tokens each. Results are hidden states, for `Engine.logits`."""

    def __init__(self, network: Network, context: int, sequences: int) -> None:
        self.context, self.lengths = context, [0] * sequences
        self._network, self._states = network, States(sequences, context)
        self._passes: dict[tuple[int, int], _Pass] = {}

    def feed(self, tokens: Sequence[int] | np.ndarray, sequence: int = 0) -> np.ndarray:
        """Extend one sequence."""
        ids, start = checked_tokens(tokens, self._network), self.lengths[sequence]
        self._check_room(start + len(ids))
        hidden = np.empty((len(ids), self._network.width), np.float32)
        for first in range(0, len(ids), _BATCH):
            batch = ids[first : first + _BATCH]
            positions = np.arange(start + first, start + first + len(batch))
            hidden[first : first + _BATCH] = self._run(
                batch, sequence % len(self.lengths), positions, len(batch)
            )
            self.lengths[sequence] += len(batch)
        return hidden

    def step(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        """Extend every sequence by one token."""
        ids = checked_tokens(tokens, self._network).reshape(len(self.lengths))
        self._check_room(max(self.lengths) + 1)
        hidden = self._run(ids, np.arange(len(ids)), np.array(self.lengths), 1).copy()
        self.lengths = [length + 1 for length in self.lengths]
        return hidden

    def reset(self, sequence: int = 0) -> None:
        self.lengths[sequence] = 0

    def _check_room(self, length: int) -> None:
        if length > self.context:
            raise BlockscaleError(
                f"{length} tokens do not fit the context of {self.context}; choose a longer one"
            )

    def _run(
        self, tokens: np.ndarray, sequences: int | np.ndarray, positions: np.ndarray, run: int
    ) -> np.ndarray:
        key = len(tokens), run
        recorded = self._passes.pop(key, None)
        if recorded is None:
            if len(self._passes) >= _GRAPHS_KEPT:
                del self._passes[next(iter(self._passes))]
            recorded = _record(self._network, self._states, *key)
        self._passes[key] = recorded  # the most recently used is last
        recorded.graph.places[:, 0], recorded.graph.places[:, 1] = sequences, positions
        recorded.x[...] = self._network.embed(tokens, positions)
        recorded.graph()
        return recorded.hidden
