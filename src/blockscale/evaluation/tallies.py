"""Statistics of a stream of numbers, in memory that does not grow with it."""

import math

import numpy as np

_DROPPED_BITS = 12  # of float32's 23, which leaves bins 0.05 % wide


class Mean:
    def __init__(self) -> None:
        self.count = 0
        self._sum = self._squares = 0.0

    def add(self, values: np.ndarray) -> "Mean":
        wide = values.astype(np.float64)
        self.count += len(wide)
        self._sum += float(wide.sum())
        self._squares += float((wide * wide).sum())
        return self

    @property
    def value(self) -> float:
        return self._sum / self.count

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return math.sqrt(max(0, self._squares / self.count - self.value**2) / max(1, self.count - 1))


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
