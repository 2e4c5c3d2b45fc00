"""The levels of eight neighbours at once, for formats in which four share an entry of a grid.

Their targets are the values that would lose nothing. Each quad then takes the best of the few entries
that are listed for the cell of its targets.
"""

from collections.abc import Callable

from blockscale.formats.iq3 import Iq3Format
from blockscale.formats.quads import SHORTLIST, SHORTLIST_MESH
from blockscale.kernels.codecs.iq3 import byte_of, parity_flips
from blockscale.kernels.codecs.tile import union
from blockscale.simd.vector import (
    I32,
    INFINITY,
    Ptr,
    Vec,
    clamp,
    convert,
    minimum,
    multiply_add,
    splat,
    take,
    traced,
    where,
)


def run_rounder(fmt: Iq3Format) -> Callable[..., None]:
    table, cells_per_level = fmt.shortlists.view("<i4"), 1 / fmt.magnitudes[0]

    def best_entry(magnitudes: list[Vec], costs: list[Vec]) -> Vec:
        places = [convert(clamp(own * cells_per_level, 0, SHORTLIST_MESH - 1), I32) for own in magnitudes]
        first = union([place * (SHORTLIST * SHORTLIST_MESH**i) for i, place in enumerate(places)])
        words = [take(table, first + n) for n in range(SHORTLIST)]
        best, least = words[0], splat(INFINITY)
        for word in words:
            error = splat(0.0)
            for i, (magnitude, cost) in enumerate(zip(magnitudes, costs, strict=True)):
                miss = byte_of(word, i) - magnitude
                error = multiply_add(miss * cost, miss, error)
            best, least = where(error < least, word, best), minimum(error, least)
        return best

    @traced
    def round_run(
        aims: Ptr, w: Ptr, feedback: Ptr, width: Vec, costs: Ptr, inverse: Vec, levels: Ptr
    ) -> None:
        targets, own_costs = [aims[i] for i in range(8)], [costs[i] for i in range(8)]
        for i in range(8):
            for j in range(i + 1, 8):
                targets[j] = multiply_add(w[i] - targets[i], feedback[i * width + j], targets[j])
        targets = [target * inverse for target in targets]
        negative = [target < 0 for target in targets]
        if fmt.has_parity:
            flips = parity_flips(
                negative, [abs(t) * cost for t, cost in zip(targets, own_costs, strict=True)]
            )
            negative = [own ^ flip for own, flip in zip(negative, flips, strict=True)]
        magnitudes = [where(own, -target, target) for own, target in zip(negative, targets, strict=True)]
        for first in (0, 4):
            word = best_entry(magnitudes[first:][:4], own_costs[first:][:4])
            for i in range(4):
                levels[first + i] = where(negative[first + i], -byte_of(word, i), byte_of(word, i))

    return round_run
