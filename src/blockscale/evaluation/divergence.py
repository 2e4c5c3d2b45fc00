"""What models predict from their hidden states, and how far that is from a base model's prediction."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from blockscale.backends.cpu.runner import Runner
from blockscale.evaluation.layerwise import Streams
from blockscale.evaluation.tallies import Mean
from blockscale.ops import reductions

_SLICE_LOGITS = 2**22
_FEWEST_TOKENS = 16  # in a slice, however large the vocabulary: each slice reads the whole head


class Prediction:
    def __init__(self, logits: np.ndarray) -> None:
        self.log_probabilities = reductions.log_softmax(logits, -1)

    @cached_property
    def top(self) -> np.ndarray:
        return self.log_probabilities.argmax(axis=-1)

    @cached_property
    def probabilities(self) -> np.ndarray:
        return np.exp(self.log_probabilities)

    def divergence_from(self, base: "Prediction") -> np.ndarray:
        """Each token's KL divergence. This uses up the log-probabilities, unless they are the base's."""
        terms = self.log_probabilities
        if self is base:
            return np.zeros(len(terms))
        np.subtract(base.log_probabilities, terms, out=terms)
        terms *= base.probabilities
        return np.maximum(reductions.sum(terms, -1), 0)  # rounding can leave it just below


def predictions(
    runners: Sequence[Runner], hidden: Sequence[np.ndarray]
) -> Iterator[tuple[slice, int, Prediction, Prediction]]:
    """For each slice of the tokens and each runner's number: its prediction, and the first runner's."""
    step = max(_FEWEST_TOKENS, _SLICE_LOGITS // max(runner.network.vocabulary_size for runner in runners))
    for first in range(0, len(hidden[0]), step):
        part = slice(first, first + step)
        for number, (runner, own) in enumerate(zip(runners, hidden, strict=True)):
            prediction = Prediction(runner.logits(own[part]))
            if number == 0:
                base = prediction
            yield part, number, prediction, base


def divergences(base: Streams, others: Sequence[Streams], first: int = 0) -> np.ndarray:
    """[others, tokens], from position `first` on, for streams that have reached the head. It uses them up.

    Tokens that overflow the base are left out.
    """
    return _divergences(base, others, first)[0]


def mean_divergences(base: Streams, others: Sequence[Streams], first: int = 0) -> list[Mean]:
    """The same, as a mean for each of the others."""
    found, chunk_of = _divergences(base, others, first)
    means = [Mean() for _ in others]
    for mean, own in zip(means, found, strict=True):
        for chunk in np.unique(chunk_of):
            mean.add(own[chunk_of == chunk], chunk)
    return means


def _divergences(base: Streams, others: Sequence[Streams], first: int) -> tuple[np.ndarray, np.ndarray]:
    """With each token's chunk."""
    everyone = [base, *others]
    for streams in everyone:
        streams.advance(streams.runner.structure.to_hidden)
    usable = np.isfinite(base.arrays[0]).all(axis=2) & (np.arange(base.chunks.shape[1]) >= first)
    hidden = [streams.arrays.pop()[usable] for streams in everyone]
    found = np.empty((len(everyone), usable.sum()))
    with np.errstate(invalid="ignore"):
        for part, number, own, reference in predictions([streams.runner for streams in everyone], hidden):
            found[number, part] = own.divergence_from(reference)
    return found[1:], usable.nonzero()[0]
