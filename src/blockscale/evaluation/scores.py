"""Perplexity by llama.cpp's method, and the distance from a base model's predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.evaluation.divergence import predictions
from blockscale.evaluation.tallies import Distribution, Mean
from blockscale.ops import reductions
from blockscale.progress import Observer
from blockscale.runtime.engine import Engine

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
    engines: Sequence[Engine], chunks: np.ndarray, base: Engine | None, observer: Observer
) -> dict[Engine, Score]:
    """The engines' scores and the base's, on the second half of each row of `chunks`.

    An engine that is given more than once, or is also the base, runs once.
    """
    scores = {engine: Score() for engine in filter(None, (base, *engines))}
    distinct, size = list(scores), chunks.shape[1]
    for engine in engines:
        if base and engine.network.vocabulary_size != base.network.vocabulary_size:
            raise BlockscaleError(
                f"{engine.model.name} predicts {engine.network.vocabulary_size:,} tokens and the base "
                f"{base.network.vocabulary_size:,}; give the model that it was made from as the base"
            )
    sessions = [engine.session(size) for engine in distinct]
    observer.started("evaluating", 0, len(chunks))
    for index, chunk in enumerate(chunks):
        for session in sessions:
            session.reset()
        hidden, targets = (
            [session.feed(chunk)[size // 2 : -1] for session in sessions],
            chunk[size // 2 + 1 :],
        )
        for part, number, own, reference in predictions(distinct, hidden):
            score, logs = scores[distinct[number]], own.log_probabilities
            if not np.isfinite(reductions.sum(logs, -1)).all():
                raise BlockscaleError(
                    f"{distinct[number].model.name} gives a NaN or Inf in chunk {index + 1}; "
                    "try `blockscale inspect --check`"
                )
            score.nll.add(-logs[np.arange(len(logs)), targets[part]], index)
            if base:
                score.same_top.add(own.top == reference.top, index)
                score.kld.add(kld := own.divergence_from(reference), index)
                score.kld_distribution.add(kld)
        observer.advanced(1)
    return scores
