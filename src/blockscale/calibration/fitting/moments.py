"""What calibration learns of a matrix's inputs: their second moments, and their bearing on a miss."""

from collections import defaultdict
from functools import partial

import numpy as np

from blockscale.array_api import Array, beside, namespace
from blockscale.backends.device import Algebra
from blockscale.models.tracer import Node

_LARGEST_ENERGY = 1e30
_FULL_WEIGHT_UP_TO = 4  # times the median token's energy
_WILDEST_MISS = 1e4  # times the median energy; one such token would decide the whole correction


def token_weights(x: Array, algebra: Algebra) -> np.ndarray:
    """A few tokens have activations hundreds of times the rest, and must not decide alone.

    A token that has overflowed gets 0.
    """
    with np.errstate(all="ignore"):
        energy = algebra.row_squares(x)
        usable = energy < _LARGEST_ENERGY
        usual = np.median(energy[usable]) * _FULL_WEIGHT_UP_TO if usable.any() else 0
        return np.where(usable, np.where(energy > usual, usual / energy, 1), 0).astype(np.float32)


def _only(tokens: np.ndarray, x: Array) -> Array:
    """Zeros for the others, which may hold a NaN."""
    return x if tokens.all() else namespace(x).where(beside(x, tokens[:, None]), x, 0)


class Energies:
    """The weighted mean square of each column."""

    def __init__(self, columns: int, algebra: Algebra) -> None:
        self.sums, self._algebra = np.zeros(columns), algebra
        self.tokens = 0

    def add(self, x: Array) -> None:
        weights = token_weights(x, self._algebra)
        self.sums += self._algebra.column_squares(_only(weights > 0, x), weights)
        self.tokens += int(np.count_nonzero(weights))


class ExpertEnergies:
    """Those of a value: for each expert if it is routed."""

    def __init__(self, value: Node, algebra: Algebra) -> None:
        self._new = partial(Energies, value.shape[0], algebra)
        self._found: dict[int | None, Energies] = defaultdict(self._new)

    def add(self, x: Array, expert: int | None) -> None:
        self._found[expert].add(x)

    def of(self, expert: int | None) -> Energies:
        """None stands for all tokens."""
        if expert is not None:
            return self._found[expert]
        total = self._new()
        for own in self._found.values():
            total.sums += own.sums
            total.tokens += own.tokens
        return total


class Moments:
    """XᵀX and, if misses are given, XᵀR, with tokens weighted."""

    TOKENS_PER_PRODUCT = 2048

    def __init__(self, algebra: Algebra) -> None:
        self.algebra, self.tokens, self.overflowed = algebra, 0, 0
        self._sums: list[Array] = []
        self._waiting: list[list[Array]] = []

    def add(self, x: Array, miss: Array | None = None) -> None:
        weights = token_weights(x, self.algebra)
        if miss is not None:
            with np.errstate(all="ignore"):
                missed = weights * self.algebra.row_squares(miss)
                weights[~(missed < _LARGEST_ENERGY)] = 0
                if (misses := missed[(weights > 0) & (missed > 0)]).size:
                    miss = _only(~(missed > _WILDEST_MISS * np.median(misses)), miss)
        parts, roots = [x] if miss is None else [x, miss], beside(x, np.sqrt(weights)[:, None])
        self._waiting.append([self.algebra.narrowed(_only(weights > 0, part) * roots) for part in parts])
        self.tokens += int(np.count_nonzero(weights))
        self.overflowed += len(x) - int(np.count_nonzero(weights))
        if sum(len(parts[0]) for parts in self._waiting) >= self.TOKENS_PER_PRODUCT:
            self._multiply()

    def totals(self) -> tuple[Array, Array | None]:
        """Once some tokens have been added."""
        self._multiply()
        return self._sums[0], self._sums[1] if len(self._sums) > 1 else None

    def _multiply(self) -> None:
        parts, self._waiting = [namespace(own[0]).concat(own) for own in zip(*self._waiting, strict=True)], []
        for number, part in enumerate(parts):
            term = self.algebra.product(parts[0].T, part)
            if number < len(self._sums):
                self._sums[number] += term
            else:
                self._sums.append(term)
