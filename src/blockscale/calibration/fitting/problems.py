"""From streams of activations to rounding problems: what each matrix of a sublayer should aim at.

A matrix is fitted on the inputs that the already quantized layers give it, towards the outputs of
the original model. So it also makes up for some of the error before it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blockscale.calibration.fitting.folding import fold
from blockscale.calibration.fitting.moments import Energies, Moments
from blockscale.calibration.fitting.rounding import Hessian, floored
from blockscale.calibration.fitting.sublayer import Sublayer, is_routed
from blockscale.calibration.tensors import matrices_of
from blockscale.evaluation.layerwise import Recorder, run_batches, run_chunks
from blockscale.models.forward.network import EMBEDDING, Network

_EXPERT_MOMENTS_BYTES = 2**29  # more experts than fit in this take several passes
_LOOK_UP_SHARE = 0.3  # of the median input energy, added to a tied head's Hessian
_PRIOR_TOKENS = 32  # an expert's own input sizes count once it has seen more than about this


@dataclass(frozen=True)
class Problem:
    """One matrix. The aim is `W + W @ transform + shift`."""

    name: str
    matrix: int = 0
    hessian: Hessian | None = None  # None: nothing is known of its inputs
    gains: np.ndarray | None = None  # the sizes of this expert's inputs, relative to the Hessian's
    transform: np.ndarray | None = None
    shift: np.ndarray | None = None


class Original(NamedTuple):
    """The original model's residual stream around a sublayer."""

    before: np.ndarray
    after: np.ndarray


def run_and_fold(
    sublayer: Sublayer, original: Original, may_change: Callable[[Collection[str]], bool] = lambda _: True
) -> list[str]:
    """Fill `original.after`. Then fold scales into the weights, and name those that changed."""
    energies: dict[tuple[str, int | None], Energies] = {}
    watched = {
        *sublayer.exits,
        next(name for name in sublayer.entries if not is_routed(name) and "inp_" not in name),
    }

    def watch(name: str, x: np.ndarray, expert: int | None) -> None:
        if name in watched:
            energies.setdefault((name, expert), Energies(x.shape[1])).add(x)

    run_chunks(sublayer.network, sublayer.record, original.before, out=original.after, watcher=watch)
    changed = fold(sublayer, energies)
    if not may_change(changed):
        return []
    for tensor in changed.values():
        sublayer.network.weights.replace(tensor)
    return list(changed)


def stages(
    sublayer: Sublayer, stream: np.ndarray, original: Original | None = None
) -> Iterator[list[Problem]]:
    """Each stage is measured when it is asked for, with the weights as the caller has left them."""
    network = sublayer.network
    hessian, transform = _normed_inputs(network, sublayer.record_norm, stream, original and original.before)
    yield [Problem(name, 0, hessian, None, transform) for name in sublayer.entries if not is_routed(name)]
    if routed := [name for name in sublayer.entries if is_routed(name)]:
        yield _routed_entries(sublayer, routed, stream, hessian)
    del hessian, transform
    for name in sublayer.exits:
        if is_routed(name):
            yield from _routed_exits(sublayer, name, stream)
        else:
            aim = original.after if original and sublayer.exit_adds_directly else None
            yield [watched_problem(network, sublayer.record, name, stream, aim=aim)]


def head_problem(network: Network, stream: np.ndarray, original: np.ndarray | None = None) -> Problem:
    """A tied head is also looked up, so every direction counts, and it must stay near its weights."""
    if network.head_name != EMBEDDING:
        hessian, transform = _normed_inputs(network, network.final_norm, stream, original)
        return Problem(network.head_name, 0, hessian, None, transform)
    return Problem(EMBEDDING, 0, _normed_inputs(network, network.final_norm, stream, None, _LOOK_UP_SHARE)[0])


def watched_problem(
    network: Network, record: Recorder, name: str, *streams: np.ndarray, aim: np.ndarray | None = None
) -> Problem:
    """With `aim`, the matrix is to close the gap between that and what `record` gives."""
    moments, inputs = Moments(network.weights.tensors[name].columns, network.weights.threads), {}
    for place, result in run_batches(
        network, record, *streams, watcher=lambda name, x, _: inputs.update({name: x})
    ):
        with np.errstate(all="ignore"):
            moments.add(inputs[name], None if aim is None else aim[place] - result)
    hessian, solution = _solved(moments)
    return Problem(name, 0, hessian, shift=None if solution is None else solution.T)


def _solved(moments: Moments, uniform: float = 0.0) -> tuple[Hessian | None, np.ndarray | None]:
    if not moments.tokens:
        return None, None
    squares, bearing = moments.totals()
    if uniform:
        squares[np.diag_indices_from(squares)] += uniform * np.median(squares.diagonal())
    hessian = Hessian(squares, moments.tokens, moments.overflowed)
    return hessian, None if bearing is None else hessian.solve(bearing)


def _normed_inputs(
    network: Network, record: Recorder, stream: np.ndarray, original: np.ndarray | None, uniform: float = 0.0
) -> tuple[Hessian | None, np.ndarray | None]:
    moments = Moments(network.width, network.weights.threads)
    originals = None if original is None else run_batches(network, record, original)
    for _, x in run_batches(network, record, stream):
        with np.errstate(all="ignore"):
            moments.add(x, None if originals is None else next(originals)[1] - x)
    hessian, solution = _solved(moments, uniform)
    return hessian, None if solution is None else solution.T


def _routed_entries(
    sublayer: Sublayer, names: list[str], stream: np.ndarray, shared: Hessian | None
) -> list[Problem]:
    """The experts share the correlations of all tokens, which bounds the memory, and have their own sizes."""
    network = sublayer.network
    seen: dict[int | None, Energies] = defaultdict(lambda: Energies(network.width))
    run_chunks(
        network,
        sublayer.record,
        stream,
        watcher=lambda name, x, expert: seen[expert].add(x) if name == names[0] else None,
    )
    tokens = sum(own.tokens for own in seen.values())
    usual = floored(sum((own.sums for own in seen.values()), np.zeros(network.width)) / max(1, tokens))
    problems = []
    for expert in range(network.experts):
        own = seen[expert]
        gains = np.sqrt((own.sums / usual + _PRIOR_TOKENS) / (own.tokens + _PRIOR_TOKENS))
        problems += [Problem(name, expert, shared if own.tokens else None, gains) for name in names]
    return problems


def _routed_exits(sublayer: Sublayer, name: str, stream: np.ndarray) -> Iterator[list[Problem]]:
    network, tensor = sublayer.network, sublayer.network.weights.tensors[name]
    at_once = max(
        1, _EXPERT_MOMENTS_BYTES // (4 * tensor.columns * (tensor.columns + Moments.TOKENS_PER_PRODUCT))
    )
    for first in range(0, matrices_of(tensor), at_once):
        experts = range(first, min(first + at_once, matrices_of(tensor)))
        moments: dict[int | None, Moments] = {
            expert: Moments(tensor.columns, network.weights.threads) for expert in experts
        }

        def watch(watched: str, x: np.ndarray, expert: int | None, moments: dict = moments) -> None:
            if watched == name and expert in moments:
                moments[expert].add(x)

        run_chunks(network, sublayer.record, stream, watcher=watch)
        yield [Problem(name, expert, _solved(moments.pop(expert))[0]) for expert in experts]
