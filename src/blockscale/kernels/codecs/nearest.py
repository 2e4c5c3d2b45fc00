"""The nearest of sixteen uneven levels, in a few instructions rather than fifteen comparisons."""

from collections.abc import Sequence

import numpy as np

from blockscale.simd.vector import F32, I32, U8, Vec, bitcast, convert, lookup, maximum, minimum, multiply_add


class Brackets:
    """A cubic in t gives the number of a level that, with the next, lies around t. Methods are traced.

    It is exact to within a small part of a step, so one of the two is the nearest to t, and to every
    value within `reach` times t.
    """

    def __init__(self, levels: Sequence[int], reach: float = 0.0) -> None:
        self._levels, middles = levels, (np.array(levels[:-1]) + levels[1:]) / 2
        self._ends = float(middles[0]), float(middles[-1])
        self._cubic = np.polyfit(levels[1:-1], range(1, len(levels) - 1), 3)
        for factor in (1 / (1 + reach), 1 / (1 - reach)):
            numbers = np.polyval(self._cubic, (middles * factor).clip(*self._ends))
            assert (abs(numbers - 0.5 - range(len(middles))) < 0.49).all()

    def number(self, t: Vec) -> Vec:
        """In the top byte of each lane. NaN gets the last."""
        t = maximum(minimum(t, self._ends[1]), self._ends[0])
        first, *others = (float(c) * 2**24 for c in self._cubic)
        value: Vec | float = first
        for c in others:
            value = multiply_add(t, value, c)
        assert isinstance(value, Vec)
        return convert(value, I32) & 0x0F000000

    def levels(self, number: Vec) -> tuple[Vec, Vec]:
        tables = self._levels, (*self._levels[1:], 0)
        low, high = (convert(bitcast(lookup(table, bitcast(number, U8)), I32) >> 24, F32) for table in tables)
        return low, high
