"""The sums of squared inputs that an importance matrix holds."""

import copy
from functools import partial

import numpy as np

from blockscale.array_api import Array
from blockscale.backends.device import Algebra
from blockscale.backends.runner import Runner
from blockscale.evaluation.layerwise import Streams, Watcher, check_device, chunks_in_a_pass, walk
from blockscale.files.imatrix import Totals
from blockscale.models.ops import Parameter
from blockscale.models.tracer import Node, Trace
from blockscale.progress import Observer


def collect_squares(
    runner: Runner, chunks: np.ndarray, observer: Observer, process_output: bool = False
) -> Totals:
    """Tokens whose activations overflow are left out, with a warning."""
    structure, (count, length), algebra = runner.structure, chunks.shape, runner.device.algebra
    runner.network.check_context(length)
    chunks, totals, overflowed = runner.network.checked_tokens(chunks), Totals({}, {}, [], count), {}

    def add(totals: Totals, matrices: list[Parameter], x: Array, expert: int | None) -> None:
        sums, tokens = _column_squares(x, algebra)
        for name, shape in matrices:
            if name not in totals.sums:
                rows = 1 if expert is None else shape[0]
                totals.sums[name], totals.counts[name] = np.zeros((rows, shape[-1])), np.zeros(rows, np.int64)
            totals.sums[name][expert or 0] += sums
            totals.counts[name][expert or 0] += tokens
            if tokens < len(x):
                overflowed[name] = True

    def watchers(trace: Trace, totals: Totals) -> dict[Node, Watcher]:
        return {value: partial(add, totals, matrices) for value, matrices in trace.readers.items()}

    steps, done = len(structure.body) * length + sum(map(len, structure.mtp_heads)) * (length - 1), 0

    def collect_the_rest() -> None:
        nonlocal totals, done
        observer.started("collecting", done * steps, count * steps)
        while done < count:
            streams = Streams.embedded(runner, chunks[done:][: chunks_in_a_pass(runner, length)])
            more = copy.deepcopy(totals)  # a pass that runs out of memory must not count
            for trace, (own,) in walk(streams, mtp=True):
                own.advance(trace, watchers(trace, more), observer)
            if process_output:
                streams.watch(structure.head, watchers(structure.head, more))
            totals, done = more, done + len(streams.chunks)

    check_device([runner], chunks, observer)
    runner.device.persist(collect_the_rest)
    if overflowed:
        observer.warned(
            f"activations overflowed at {next(iter(overflowed))} and {len(overflowed) - 1} more tensors; "
            "those tokens are left out"
        )
    return totals


def _column_squares(x: Array, algebra: Algebra) -> tuple[np.ndarray, int]:
    """Their sums, and the number of tokens that could be counted."""
    with np.errstate(over="ignore", invalid="ignore"):
        total = algebra.column_squares(x)
        if np.isfinite(total).all():
            return total, len(x)
        return _column_squares(x[(abs(x) < 1e15).all(axis=1)], algebra)
