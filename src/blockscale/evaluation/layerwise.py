"""Chunks of text through one sublayer at a time, so that only that sublayer's weights are in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blockscale.backends.cpu.caches import Caches
from blockscale.backends.cpu.runner import Runner
from blockscale.models.tracer import Node, Trace
from blockscale.progress import Observer

_BATCH = 512

Batch = tuple[int, slice]  # a chunk, and some of its positions
# Is shown a value's [tokens, width], which is valid during the call, and if it is routed, for which expert.
Watcher = Callable[[np.ndarray, int | None], None]


@dataclass
class Streams:
    """Chunks at some point on their way through a model. Each starts from empty caches."""

    runner: Runner
    chunks: np.ndarray  # [chunks, length] of token ids
    arrays: list[np.ndarray]  # each [chunks, length, width]

    @staticmethod
    def embedded(runner: Runner, chunks: np.ndarray) -> "Streams":
        return Streams(runner, chunks, []).after(runner.structure.embedding)

    def copy(self) -> "Streams":
        return replace(self, arrays=[array.copy() for array in self.arrays])

    def batches(self, trace: Trace) -> Iterator[tuple[Batch, list[Any]]]:
        """The trace's outputs for each batch, which are valid until the next."""
        length = self.chunks.shape[1]
        caches, passes = Caches([trace], 1, length), {}
        for number, ids in enumerate(self.chunks):
            for first in range(0, length, _BATCH):
                tokens = min(_BATCH, length - first)
                if tokens not in passes:
                    passes[tokens] = self.runner.record([trace], caches, tokens, tokens)
                batch, positions = (number, slice(first, first + tokens)), np.arange(first, first + tokens)
                inputs = (array[batch] for array in self.arrays)
                yield batch, passes[tokens](*inputs, ids=ids[positions], positions=positions)

    def after(self, trace: Trace, watchers: Mapping[Node, Watcher] = {}) -> "Streams":
        return replace(self, arrays=self._run(trace, watchers, [], Observer()))

    def advance(
        self, trace: Trace, watchers: Mapping[Node, Watcher] = {}, observer: Observer | None = None
    ) -> None:
        """The same in place. The observer hears of the tokens that are done."""
        self.arrays = self._run(trace, watchers, self.arrays, observer or Observer())

    def watch(self, trace: Trace, watchers: Mapping[Node, Watcher]) -> None:
        self.after(replace(trace, outputs=()), watchers)

    def _run(
        self, trace: Trace, watchers: Mapping[Node, Watcher], spare: Sequence[np.ndarray], observer: Observer
    ) -> list[np.ndarray]:
        shapes = [(*self.chunks.shape, *value.shape) for value in trace.outputs]
        fits = shapes == [array.shape for array in spare]
        arrays = list(spare) if fits else [np.empty(shape, np.float32) for shape in shapes]
        wanted = [*trace.outputs, *watchers, *{value.routing for value in watchers if value.routing}]
        for batch, results in self.batches(trace.giving(*wanted)):
            values = dict(zip(wanted, results, strict=True))
            for array, output in zip(arrays, trace.outputs, strict=True):
                array[batch] = values[output]
            for value, watcher in watchers.items():
                x = values[value]
                for expert, own in values[value.routing].by_expert(x) if value.routing else [(None, x)]:
                    watcher(own, expert)
            observer.advanced(len(self.chunks[batch]))
        return arrays


def walk(*groups: Streams, mtp: bool = False) -> Iterator[tuple[Trace, Sequence[Streams]]]:
    """Each sublayer up to the head, with the streams that the caller is to take through it.

    Those are `groups`; but for an MTP head, copies that pair each position with the next token.
    """
    runner = groups[0].runner

    def through(traces: list[Trace], groups: Sequence[Streams]) -> Iterator[tuple[Trace, Sequence[Streams]]]:
        for trace in traces:
            yield trace, groups
            runner.weights.unload()

    yield from through(runner.structure.body, groups)
    for traces in runner.structure.mtp_heads if mtp and groups[0].chunks.shape[1] > 1 else ():
        paired = [
            Streams(runner, own.chunks[:, 1:], [x[:, :-1] for x in own.arrays]).copy() for own in groups
        ]
        yield from through(traces, paired)


def through_body(runner: Runner, chunks: np.ndarray) -> Streams:
    streams = Streams.embedded(runner, chunks)
    for trace, _ in walk(streams):
        streams.advance(trace)
    return streams
