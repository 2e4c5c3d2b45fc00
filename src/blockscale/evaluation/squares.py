"""The sums of squared inputs that an importance matrix holds."""

from functools import partial

import numpy as np

from blockscale.backends.cpu.runner import Runner
from blockscale.evaluation.layerwise import Streams, Watcher, walk
from blockscale.files.imatrix import Totals
from blockscale.models.ops import Parameter
from blockscale.models.tracer import Node, Trace
from blockscale.progress import Observer

_STREAM_BYTES = 2**28  # of hidden states; a longer text takes several passes over the model


def collect_squares(
    runner: Runner, chunks: np.ndarray, observer: Observer, process_output: bool = False
) -> Totals:
    """Tokens whose activations overflow are left out, with a warning."""
    structure, (count, length) = runner.structure, chunks.shape
    runner.network.check_context(length)
    chunks, totals, overflowed = runner.network.checked_tokens(chunks), Totals({}, {}, [], count), {}

    def add(matrices: list[Parameter], x: np.ndarray, expert: int | None) -> None:
        sums, tokens = _column_squares(x)
        for name, shape in matrices:
            if name not in totals.sums:
                rows = 1 if expert is None else shape[0]
                totals.sums[name], totals.counts[name] = np.zeros((rows, shape[-1])), np.zeros(rows, np.int64)
            totals.sums[name][expert or 0] += sums
            totals.counts[name][expert or 0] += tokens
            if tokens < len(x):
                overflowed[name] = True

    def watchers(trace: Trace) -> dict[Node, Watcher]:
        return {value: partial(add, matrices) for value, matrices in trace.readers.items()}

    in_mtp_heads = sum(map(len, structure.mtp_heads)) * (length - 1)
    observer.started("collecting", 0, count * (len(structure.body) * length + in_mtp_heads))
    per_pass = max(1, _STREAM_BYTES // (4 * length * sum(own.shape[0] for own in structure.head.inputs)))
    for first in range(0, count, per_pass):
        streams = Streams.embedded(runner, chunks[first : first + per_pass])
        for trace, (own,) in walk(streams, mtp=True):
            own.advance(trace, watchers(trace), observer)
        if process_output:
            streams.watch(structure.head, watchers(structure.head))
    if overflowed:
        observer.warned(
            f"activations overflowed at {next(iter(overflowed))} and {len(overflowed) - 1} more tensors; "
            "those tokens are left out"
        )
    return totals


def _column_squares(x: np.ndarray) -> tuple[np.ndarray, int]:
    """Their sums, and the number of tokens that could be counted."""
    with np.errstate(over="ignore", invalid="ignore"):
        total = np.einsum("ij,ij->j", x, x)
        if np.isfinite(total).all():
            return total, len(x)
        return _column_squares(x[(np.abs(x) < 1e15).all(axis=1)])
