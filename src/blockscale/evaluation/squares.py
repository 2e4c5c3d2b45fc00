"""The sums of squared inputs that an importance matrix holds."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from blockscale.evaluation.layerwise import block_recorder, embed_chunks, mtp_streams, run_chunks
from blockscale.files.model import Model
from blockscale.models.architecture import network_for
from blockscale.models.forward.weights import Weights
from blockscale.runtime.engine import Progress, check_context, checked_tokens
from blockscale.simd.threads import thread_count

_STREAM_BYTES = 2**28  # of hidden states; a longer text takes several passes over the model


@dataclass
class Squares:
    """By weight name, with a row for each expert."""

    sums: dict[str, np.ndarray] = field(default_factory=dict)  # float64 [m, columns]
    counts: dict[str, np.ndarray] = field(default_factory=dict)  # int64 [m]
    warnings: list[str] = field(default_factory=list)


def _column_squares(x: np.ndarray) -> tuple[np.ndarray, int]:
    """Their sums, and the number of tokens that could be counted."""
    with np.errstate(over="ignore", invalid="ignore"):
        total = np.einsum("ij,ij->j", x, x)
        if np.isfinite(total).all():
            return total, len(x)
        return _column_squares(x[(np.abs(x) < 1e15).all(axis=1)])


def collect_squares(
    model: Model,
    chunks: np.ndarray,
    *,
    process_output: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Squares:
    """Tokens whose activations overflow are left out, and reported."""
    network = network_for(model, Weights(model, thread_count(threads)))
    check_context(chunks.shape[1], network)
    chunks, squares = checked_tokens(chunks, network), Squares()
    blocks = network.layers + (network.mtp_layers if chunks.shape[1] > 1 else 0)
    done, overflowed, latest = 0, {}, SimpleNamespace(x=None)

    def watch(name: str, x: np.ndarray, expert: int | None) -> None:
        if name not in squares.sums:
            rows = 1 if expert is None else network.experts
            squares.sums[name], squares.counts[name] = np.zeros((rows, x.shape[1])), np.zeros(rows, np.int64)
        if x is not latest.x or name in latest.names:  # Q, K and V read one input, as gate and up do
            latest.x, latest.names, (latest.total, latest.count) = x, set(), _column_squares(x)
        latest.names.add(name)
        if latest.count < len(x):
            overflowed[name] = True
        squares.sums[name][expert or 0] += latest.total
        squares.counts[name][expert or 0] += latest.count

    def after_chunk() -> None:
        nonlocal done
        done += 1
        if progress:
            progress(done, blocks * len(chunks))

    per_pass = max(1, _STREAM_BYTES // (4 * chunks.shape[1] * network.width))
    for first in range(0, len(chunks), per_pass):
        some = chunks[first : first + per_pass]
        stream = embed_chunks(network, some)
        for index in range(network.layers):
            run_chunks(
                network,
                block_recorder(network, index),
                stream,
                out=stream,
                watcher=watch,
                after_chunk=after_chunk,
            )
            network.weights.unload()
        run_chunks(network, network.final_norm, stream, out=stream)
        if process_output:
            for hidden in stream:
                watch(network.head_name, hidden, None)
        for index in range(network.layers, blocks):
            inputs = mtp_streams(network, some, stream)
            run_chunks(
                network, block_recorder(network, index), *inputs, watcher=watch, after_chunk=after_chunk
            )
            network.weights.unload()
    if overflowed:
        squares.warnings.append(
            f"activations overflowed at {next(iter(overflowed))} and {len(overflowed) - 1} more tensors; "
            "those tokens are left out"
        )
    return squares
