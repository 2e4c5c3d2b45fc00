"""The walks of a running sum, which never falls on adding a positive number, and stays on adding zero.

Rounding keeps those two only if every sum builds on the very number that was stored before it. So a
segment adds its `running` sum to the `offset` of those before it, and its first pass adds in the same order.
"""

from collections.abc import Callable

from blockscale.kernels.reduce.formulas import Sweep
from blockscale.kernels.reduce.geometry import LANE_SIZE, LANE_STRIDE, PIECE
from blockscale.kernels.reduce.walks import AcrossWalker, AlongWalker
from blockscale.simd.vector import (
    F64,
    Ptr,
    Vec,
    any_lane,
    compiled,
    is_finite,
    lane,
    lane_numbers,
    minimum,
    native_lanes,
    prefetch,
    shuffle,
    splat,
    traced,
    where,
)

_ELEMENTS_AHEAD = 2048


@traced
def _running_sums(v: Vec) -> Vec:
    """Sklansky's scan: in groups of 2, 4, ..., the upper half adds the last sum of the lower."""
    for half in (2**i for i in range(v.lanes.bit_length() - 1)):
        lasts = (i - i % half - 1 if i & half else v.lanes + i for i in range(v.lanes))
        v += shuffle(v, splat(0.0, F64), lasts)
    return v


@traced
def _one_by_one(start: Vec, v: Vec) -> Vec:
    for i in range(v.lanes):
        start = where(lane_numbers() >= i, start + lane(v, i), start)
    return start


@traced
def _last(v: Vec) -> Vec:
    return splat(lane(v, v.lanes - 1), F64)


class AlongScanner(AlongWalker):
    def accumulator(self, sweep: Sweep) -> Callable[..., None]:
        fetch, lanes = self.fetch, native_lanes()

        @compiled
        def accumulate(x: Ptr, record: Ptr, _: int, first: int, last: int, found: tuple, totals: Ptr) -> None:
            """Whole vectors only: no segment follows the slice's last elements."""
            total, stop = splat(0.0, F64), minimum(last * PIECE, record[LANE_SIZE])
            for i in range(first * PIECE, stop - stop % lanes, lanes):
                prefetch(x + (i + _ELEMENTS_AHEAD))
                total += _last(_running_sums(fetch(x, record[LANE_STRIDE], i, None)))
            totals[0] = total

        return accumulate

    def mapper(self) -> Callable[..., Vec]:
        offsets, running, can_overflow = (
            self.slot("offset"),
            self.slot("running"),
            bool(self.operation.rescue),
        )

        @compiled
        def mapped(v: Vec, found: tuple, j: int) -> Vec:
            offset, before, within = found[offsets][j], found[running][j], _running_sums(v)
            sums, after = offset + (before + within), before + _last(within)
            if can_overflow:  # noqa: SIM102  (a branch on a lone constant is dropped before typing)
                if any_lane(~is_finite(sums)):
                    sums = _one_by_one(offset + before, v)
                    after = where(is_finite(after), after, _last(sums))
            found[running][j] = after
            return sums

        return mapped


class AcrossScanner(AcrossWalker):
    terms = 2**62

    def mapper(self) -> Callable[..., Vec]:
        offsets, running = self.slot("offset"), self.slot("running")

        def mapped(v: Vec, found: tuple, j: Vec) -> Vec:
            v = found[running][j] = found[running][j] + v
            return found[offsets][j] + v

        return mapped
