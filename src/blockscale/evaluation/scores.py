"""Perplexity by llama.cpp's method, and the distance from a base model's predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from blockscale.array_api import Array, copied
from blockscale.backends.runner import Runner
from blockscale.errors import BlockscaleError
from blockscale.evaluation.divergence import predictions
from blockscale.evaluation.layerwise import check_device, chunks_in_a_pass, through_body
from blockscale.evaluation.tallies import Distribution, Mean
from blockscale.progress import Observer

_LARGEST_EXPONENT = 700  # of e, in float64


@dataclass
class Score:
    """Over the scored tokens. All but `nll` stay empty without a base."""

    nll: Mean = field(default_factory=Mean)
    kld: Mean = field(default_factory=Mean)
    kld_distribution: Distribution = field(default_factory=Distribution)
    same_top: Mean = field(default_factory=Mean)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.nll.value, _LARGEST_EXPONENT))


def evaluate(
    runners: Sequence[Runner], chunks: np.ndarray, base: Runner | None, observer: Observer
) -> dict[Runner, Score]:
    """The runners' scores and the base's, on the second half of each row of `chunks`. They share a device.

    A runner that is given more than once, or is also the base, runs once.
    """
    scores = {runner: Score() for runner in filter(None, (base, *runners))}
    distinct, (count, size), done = list(scores), chunks.shape, 0
    for runner in distinct:
        runner.network.check_context(size)
        chunks = runner.network.checked_tokens(chunks)
        if base and runner.network.vocabulary_size != base.network.vocabulary_size:
            raise BlockscaleError(
                f"{runner.model.name} predicts {runner.network.vocabulary_size:,} tokens and the base "
                f"{base.network.vocabulary_size:,}; give the model that it was made from as the base"
            )
    check_device(distinct, chunks, observer)
    steps = size * sum(len(runner.structure.body) for runner in distinct)

    def score_the_rest() -> None:
        nonlocal done
        observer.started("evaluating", done * steps, count * steps)
        while done < count:
            some = chunks[done:][: chunks_in_a_pass(distinct[0], size, 1 + len(distinct) / 2)]
            for runner, figures in zip(distinct, _measure(distinct, some, bool(base), observer), strict=True):
                for index, (nll, same_top, kld) in enumerate(figures, done):
                    if not np.isfinite(nll).all():
                        raise BlockscaleError(
                            f"{runner.model.name} gives a NaN or Inf in chunk {index + 1}; "
                            "try `blockscale inspect --check`"
                        )
                    scores[runner].nll.add(nll, index)
                    if base:
                        scores[runner].same_top.add(same_top, index)
                        scores[runner].kld.add(kld, index)
                        scores[runner].kld_distribution.add(kld)
            done += len(some)

    distinct[0].device.persist(score_the_rest)
    return scores


def _measure(runners: Sequence[Runner], chunks: np.ndarray, compares: bool, observer: Observer) -> np.ndarray:
    """[runner, chunk, figure, token]: surprise, whether the top token is the first runner's, and KLD."""
    half = chunks.shape[1] // 2

    def scored_states(runner: Runner) -> Array:
        streams = through_body(runner, chunks, observer)
        streams.advance(runner.structure.to_hidden)
        return copied(streams.arrays[0][:, half:-1]).reshape(-1, streams.arrays[0].shape[2])

    targets = chunks[:, half + 1 :].ravel()
    found = np.zeros((len(runners), 3, len(targets)), np.float32)
    with np.errstate(invalid="ignore"):
        for part, number, own, reference in predictions(runners, list(map(scored_states, runners))):
            found[number, 0, part] = own.surprise(targets[part])
            if compares:
                found[number, 1:, part] = own.top == reference.top, own.divergence_from(reference)
    for runner in runners:
        runner.weights.unload()
    return found.reshape(len(runners), 3, len(chunks), -1).swapaxes(1, 2)
