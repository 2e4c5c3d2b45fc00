"""Perplexity by llama.cpp's method, and the distance from a base model's predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.evaluation.tallies import Distribution, Mean
from blockscale.ops import reductions
from blockscale.runtime.engine import Engine, Progress

_SLICE_LOGITS = 2**22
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
    engines: Sequence[Engine],
    chunks: np.ndarray,
    base: Engine | None = None,
    progress: Progress | None = None,
) -> tuple[list[Score], Score | None]:
    """The engines' scores and the base's, on the second half of each row of `chunks`.

    An engine that is given more than once, or is also the base, runs once.
    """
    distinct = list({id(engine): engine for engine in ([base] if base else []) + list(engines)}.values())
    for engine in engines:
        if base and engine.vocabulary_size != base.vocabulary_size:
            raise BlockscaleError(
                f"{engine.model.name} predicts {engine.vocabulary_size:,} tokens and the base "
                f"{base.vocabulary_size:,}; give the model that it was made from as the base"
            )
    scores = {id(engine): Score() for engine in distinct}
    size = chunks.shape[1]
    sessions = [engine.session(size) for engine in distinct]
    rows = max(1, _SLICE_LOGITS // max(engine.vocabulary_size for engine in distinct))
    for index, chunk in enumerate(chunks):
        hidden = []
        for session in sessions:
            session.reset()
            hidden.append(session.feed(chunk)[size // 2 : -1])
        targets = chunk[size // 2 + 1 :]
        for start in range(0, len(targets), rows):
            part, reference = slice(start, start + rows), None
            for engine, states in zip(distinct, hidden, strict=True):
                prediction = _Prediction(engine, states[part], index)
                scores[id(engine)].nll.add(prediction.nll(targets[part]))
                if engine is base:
                    reference = prediction
                    probabilities = np.exp(reference.log_probabilities)
                if reference:
                    _compare(scores[id(engine)], prediction, reference, probabilities)
        if progress:
            progress(index + 1, len(chunks))
    return [scores[id(engine)] for engine in engines], scores[id(base)] if base else None


class _Prediction:
    def __init__(self, engine: Engine, hidden: np.ndarray, chunk: int) -> None:
        logits = engine.logits(hidden)
        if not np.isfinite(reductions.sum(logits, -1)).all():
            raise BlockscaleError(
                f"{engine.model.name} gives a NaN or Inf in chunk {chunk + 1}; "
                "try `blockscale inspect --check`"
            )
        self.top = logits.argmax(axis=-1)
        self.log_probabilities = reductions.log_softmax(logits, -1)

    def nll(self, targets: np.ndarray) -> np.ndarray:
        return -self.log_probabilities[np.arange(len(targets)), targets]


def _compare(score: Score, prediction: _Prediction, base: _Prediction, probabilities: np.ndarray) -> None:
    """Uses up the prediction's log-probabilities, unless it is the base's."""
    if prediction is base:
        kld = np.zeros(len(base.top))
    else:
        terms = np.subtract(
            base.log_probabilities, prediction.log_probabilities, out=prediction.log_probabilities
        )
        terms *= probabilities
        kld = np.maximum(reductions.sum(terms, -1), 0)  # rounding can leave it just below
    score.kld.add(kld)
    score.kld_distribution.add(kld)
    score.same_top.add(prediction.top == base.top)
