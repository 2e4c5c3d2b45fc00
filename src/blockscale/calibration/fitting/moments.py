"""What calibration learns of a matrix's inputs: their second moments, and their bearing on a miss."""

from collections import defaultdict

import numpy as np

from blockscale.formats import BF16
from blockscale.kernels.codec import encode_rows
from blockscale.models.tracer import Node
from blockscale.ops.matmul import product

_LARGEST_ENERGY = 1e30
_FULL_WEIGHT_UP_TO = 4  # times the median token's energy
_WILDEST_MISS = 1e4  # times the median energy; one such token would decide the whole correction


def token_weights(x: np.ndarray) -> np.ndarray:
    """A few tokens have activations hundreds of times the rest, and must not decide alone.

    A token that has overflowed gets 0.
    """
    with np.errstate(all="ignore"):
        energy = np.einsum("ij,ij->i", x, x)
        usable = energy < _LARGEST_ENERGY
        usual = np.median(energy[usable]) * _FULL_WEIGHT_UP_TO if usable.any() else 0
        return np.where(usable, np.where(energy > usual, usual / energy, 1), 0).astype(np.float32)


def _weighted(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """As bf16, which multiplies twice as fast on some CPUs, and errs far less than the weights will."""
    if not weights.all():
        x = np.where(weights[:, None] > 0, x, 0)
    return encode_rows(x * np.sqrt(weights)[:, None], BF16).data.view(BF16.dtype)


class Energies:
    """The weighted mean square of each column."""

    def __init__(self, columns: int) -> None:
        self.sums = np.zeros(columns)
        self.tokens = 0

    def add(self, x: np.ndarray) -> None:
        weights = token_weights(x)
        usable = x if weights.all() else np.where(weights[:, None] > 0, x, 0)
        self.sums += np.einsum("i,ij,ij->j", weights, usable, usable)
        self.tokens += int(np.count_nonzero(weights))


class ExpertEnergies:
    """Those of a value: for each expert if it is routed."""

    def __init__(self, value: Node) -> None:
        self._columns = value.shape[0]
        self._found: dict[int | None, Energies] = defaultdict(lambda: Energies(self._columns))

    def add(self, x: np.ndarray, expert: int | None) -> None:
        self._found[expert].add(x)

    def of(self, expert: int | None) -> Energies:
        """None stands for all tokens."""
        if expert is not None:
            return self._found[expert]
        total = Energies(self._columns)
        for own in self._found.values():
            total.sums += own.sums
            total.tokens += own.tokens
        return total


class Moments:
    """XᵀX and, if misses are given, XᵀR, with tokens weighted."""

    TOKENS_PER_PRODUCT = 2048

    def __init__(self, columns: int, threads: int) -> None:
        self.tokens = self.overflowed = 0
        self._columns, self.threads = columns, threads
        self._sums: list[np.ndarray] = []
        self._waiting: list[list[np.ndarray]] = []

    def add(self, x: np.ndarray, miss: np.ndarray | None = None) -> None:
        weights = token_weights(x)
        if miss is not None:
            with np.errstate(all="ignore"):
                missed = weights * np.einsum("ij,ij->i", miss, miss)
                weights[~(missed < _LARGEST_ENERGY)] = 0
                if (misses := missed[(weights > 0) & (missed > 0)]).size:
                    miss = np.where((missed > _WILDEST_MISS * np.median(misses))[:, None], 0, miss)
        self._waiting.append([_weighted(part, weights) for part in (x, miss) if part is not None])
        self.tokens += int(np.count_nonzero(weights))
        self.overflowed += len(x) - int(np.count_nonzero(weights))
        if sum(len(parts[0]) for parts in self._waiting) >= self.TOKENS_PER_PRODUCT:
            self._multiply()

    def totals(self) -> tuple[np.ndarray, np.ndarray | None]:
        self._multiply()
        sums = self._sums or [np.zeros((self._columns, self._columns), np.float32)]
        return sums[0], sums[1] if len(sums) > 1 else None

    def _multiply(self) -> None:
        parts, self._waiting = [np.concatenate(batches) for batches in zip(*self._waiting, strict=True)], []
        for number, part in enumerate(parts):
            term = product(parts[0].T, part, self.threads)
            if number < len(self._sums):
                self._sums[number] += term
            else:
                self._sums.append(term)
