"""Chunks of text through one block at a time, so that only that block's weights are in memory."""

from collections.abc import Callable, Iterator

import numpy as np

from blockscale.models.forward.graph import Graph, States, Watcher
from blockscale.models.forward.network import Network

_BATCH = 512

# Records a computation on buffers of [tokens, width], and gives the buffer of its result.
Recorder = Callable[..., np.ndarray]


def embed_chunks(network: Network, chunks: np.ndarray) -> np.ndarray:
    """[chunks, length] token ids to [chunks, length, width]."""
    stream = np.empty((*chunks.shape, network.width), np.float32)
    for number, tokens in enumerate(chunks):
        stream[number] = network.embed(tokens, np.arange(len(tokens)))
    return stream


def run_batches(
    network: Network, record: Recorder, *streams: np.ndarray, watcher: Watcher | None = None
) -> Iterator[tuple[tuple[int, slice], np.ndarray]]:
    """Run `record(graph, *buffers)` on each chunk from an empty state. Gives batches' places and results."""
    length = streams[0].shape[1]
    states, recorded = States(1, length), {}
    for number in range(len(streams[0])):
        for first in range(0, length, _BATCH):
            tokens = min(_BATCH, length - first)
            if tokens not in recorded:
                g = Graph(network.weights, states, tokens, tokens, watcher)
                buffers = [g.buffer(tokens, stream.shape[2]) for stream in streams]
                recorded[tokens] = g, buffers, record(g, *buffers)
            g, buffers, result = recorded[tokens]
            place = number, slice(first, first + tokens)
            g.places[:, 1] = np.arange(first, first + tokens)
            for buffer, stream in zip(buffers, streams, strict=True):
                buffer[...] = stream[place]
            g()
            yield place, result


def run_chunks(
    network: Network,
    record: Recorder,
    *streams: np.ndarray,
    out: np.ndarray | None = None,
    watcher: Watcher | None = None,
    after_chunk: Callable[[], None] | None = None,
) -> None:
    """`out` may be one of the streams."""
    for place, result in run_batches(network, record, *streams, watcher=watcher):
        if out is not None:
            out[place] = result
        if after_chunk and place[1].stop == streams[0].shape[1]:
            after_chunk()


def block_recorder(network: Network, index: int) -> Recorder:
    """For a main block, it takes the residual stream; for an MTP block, the two inputs of `mtp_input`."""

    def record(g: Graph, *inputs: np.ndarray) -> np.ndarray:
        x = inputs[0] if index < network.layers else network.mtp_input(g, index, *inputs)
        network.block(g, index, x)
        return x

    return record


def mtp_streams(network: Network, chunks: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An MTP block pairs each position's final hidden state with the next token."""
    return embed_chunks(network, chunks[:, 1:]), hidden[:, :-1]
