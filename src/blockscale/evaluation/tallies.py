"""Statistics of a number for each token, without keeping those numbers."""

import math
from collections import defaultdict

import numpy as np

_DROPPED_BITS = 12  # of float32's 23, which leaves bins 0.05 % wide


class Mean:
    def __init__(self) -> None:
        self.count = 0
        self._sum = self._squares = 0.0
        self._by_chunk: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))  # tokens, and their sum

    def add(self, values: np.ndarray, chunk: int) -> None:
        wide = values.astype(np.float64)
        self.count += len(wide)
        self._sum += (total := float(wide.sum()))
        self._squares += float((wide * wide).sum())
        self._by_chunk[chunk] += len(wide), total

    @property
    def value(self) -> float:
        return self._sum / self.count

    @property
    def chunk_means(self) -> np.ndarray:
        return np.array([total / tokens for tokens, total in self._by_chunk.values()])

    @property
    def error(self) -> float:
        """The standard error of the mean. The samples are chunks, since a chunk's tokens go together.

        One chunk shows no spread of chunks, so there its tokens have to stand in.
        """
        if (chunks := len(self._by_chunk)) < 2:
            return math.sqrt(max(0, self._squares / self.count - self.value**2) / max(1, self.count - 1))
        tokens, sums = np.transpose(list(self._by_chunk.values()))
        return math.sqrt(np.square(sums - tokens * self.value).sum() * chunks / (chunks - 1)) / self.count


class Distribution:
    """A histogram of numbers from 0 up, binned by the leading bits of their float32 form."""

    def __init__(self) -> None:
        self._bins = np.zeros(2 ** (31 - _DROPPED_BITS), np.int64)
        self.largest = 0.0

    def add(self, values: np.ndarray) -> None:
        bits = np.abs(values, dtype=np.float32).view(np.uint32)
        np.add.at(self._bins, (bits + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS, 1)
        self.largest = max(self.largest, float(values.max()))

    def percentile(self, percent: float) -> float:
        """Interpolated linearly between the two nearest values."""
        ranks = self._bins.cumsum()
        position = percent / 100 * (int(ranks[-1]) - 1)
        bins = ranks.searchsorted([math.floor(position), math.ceil(position)], "right")
        low, high = (bins.astype(np.uint32) << _DROPPED_BITS).view(np.float32).tolist()
        return min(low + (high - low) * (position % 1), self.largest)
