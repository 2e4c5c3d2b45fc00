"""What models predict from their hidden states, and how far that is from a base model's prediction."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from blockscale.array_api import Array, beside, namespace, on_host
from blockscale.backends.device import Algebra
from blockscale.backends.runner import Runner
from blockscale.evaluation.layerwise import FEWEST_TOKENS, Streams
from blockscale.evaluation.tallies import Mean


class Prediction:
    """The distributions stay on the device. What comes down is a number for each token."""

    def __init__(self, logits: Array, algebra: Algebra) -> None:
        self._algebra, self._xp, self._logs = algebra, namespace(logits), algebra.log_softmax(logits)

    @cached_property
    def top(self) -> np.ndarray:
        return on_host(self._logs.argmax(axis=-1))

    @cached_property
    def _probabilities(self) -> Array:
        return self._xp.exp(self._logs)

    def surprise(self, tokens: np.ndarray) -> np.ndarray:
        """Minus the log-probability of each; NaN where any token's is not finite."""
        rows, columns = (beside(self._logs, own) for own in (np.arange(len(tokens)), tokens))
        return np.where(
            np.isfinite(self._algebra.row_sums(self._logs)), -on_host(self._logs[rows, columns]), np.nan
        )

    def divergence_from(self, base: "Prediction") -> np.ndarray:
        """Each token's KL divergence. This uses up the log-probabilities, unless they are the base's."""
        terms = self._logs
        if self is base:
            return np.zeros(len(terms))
        self._xp.subtract(base._logs, terms, out=terms)
        terms *= base._probabilities
        return np.maximum(self._algebra.row_sums(terms), 0)  # rounding can leave it just below


def predictions(
    runners: Sequence[Runner], hidden: Sequence[Array]
) -> Iterator[tuple[slice, int, Prediction, Prediction]]:
    """For each slice of the tokens and each runner's number: its prediction, and the first runner's."""
    device = runners[0].device
    step = max(
        FEWEST_TOKENS, device.limits.logits // max(runner.network.vocabulary_size for runner in runners)
    )
    for first in range(0, len(hidden[0]), step):
        part = slice(first, first + step)
        for number, (runner, own) in enumerate(zip(runners, hidden, strict=True)):
            prediction = Prediction(runner.logits(own[part]), device.algebra)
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
    is_finite = on_host(namespace(base.arrays[0]).isfinite(base.arrays[0]).all(axis=2))
    chunk_of, places = np.nonzero(is_finite & (np.arange(base.chunks.shape[1]) >= first))
    hidden = [
        own[beside(own, chunk_of), beside(own, places)]
        for own in (streams.arrays.pop() for streams in everyone)
    ]
    found = np.empty((len(everyone), len(places)))
    with np.errstate(invalid="ignore"):
        for part, number, own, reference in predictions([streams.runner for streams in everyone], hidden):
            found[number, part] = own.divergence_from(reference)
    return found[1:], chunk_of
