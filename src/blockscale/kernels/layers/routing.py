"""A mixture's routing: each token goes to slots, one for each of its experts, grouped by expert."""

from collections.abc import Callable

from blockscale.kernels.layers.elementwise import sigmoid
from blockscale.simd.vector import (
    F32,
    I64,
    INFINITY,
    Ptr,
    address,
    compiled,
    exp_of_negative,
    lane_numbers,
    load_first,
    maximum,
    multiply_add,
    native_lanes,
    pointer,
    splat,
    store_first,
    sum_lanes,
    where,
)


def chooser(is_softmax: bool, normalizes: bool) -> Callable[..., None]:
    lanes = native_lanes()

    @compiled
    def score(logits: Ptr, experts: int, bias: Ptr, scores: Ptr, ranks: Ptr) -> None:
        largest, totals = logits[0], splat(0.0)
        for expert in range(experts if is_softmax else 0):
            largest = maximum(largest, logits[expert])
        for i in range(0, experts, lanes):
            x = load_first(logits + i, experts - i)
            own = (
                where(lane_numbers() < experts - i, exp_of_negative(x - largest), 0.0)
                if is_softmax
                else sigmoid(x)
            )
            store_first(scores + i, own, experts - i)
            totals += own
        for i in range(0, experts, lanes):
            own = load_first(scores + i, experts - i)
            if is_softmax:
                own /= sum_lanes(totals)
                store_first(scores + i, own, experts - i)
            store_first(
                ranks + i, own + load_first(bias + i, experts - i) if address(bias) else own, experts - i
            )

    @compiled
    def keep_best_groups(ranks: Ptr, size: int, groups: int, groups_used: int, merits: Ptr) -> None:
        for group in range(groups):
            merits[group], merits[groups] = -INFINITY, -INFINITY  # its best, and its second best
            for expert in range(group * size, (group + 1) * size):
                merits[groups] = maximum(merits[groups], min(ranks[expert], merits[group]))
                merits[group] = maximum(merits[group], ranks[expert])
            if not is_softmax and size > 1:
                merits[group] += merits[groups]
        for group in range(groups):
            ahead = 0
            for other in range(groups):
                if merits[other] > merits[group] or (merits[other] == merits[group] and other < group):
                    ahead += 1
            for expert in range(group * size, (group + 1) * size if ahead >= groups_used else 0):
                ranks[expert] = -INFINITY

    def choose(
        start: int, stop: int, logits: Ptr, experts: int, used: int, bias: Ptr, scale: float, groups: int,
        groups_used: int, scratch: Ptr, choices: Ptr, weights: Ptr,
    ) -> None:  # fmt: skip
        """For each token the `used` best experts, best first, and their weights.

        `bias` may be null. `scratch` has three numbers for each token and expert, and one more.
        """
        for token in range(start, stop):
            scores = pointer(scratch, F32) + token * (3 * experts + 1)
            ranks = scores + experts
            score(pointer(logits, F32) + token * experts, experts, pointer(bias, F32), scores, ranks)
            if groups_used < groups:
                keep_best_groups(ranks, experts // groups, groups, groups_used, ranks + experts)
            best, shares = pointer(choices, I64) + token * used, pointer(weights, F32) + token * used
            for expert in range(experts):
                rank = min(expert, used)
                while rank > 0 and ranks[expert] > ranks[best[rank - 1]]:
                    if rank < used:
                        best[rank] = best[rank - 1]
                    rank -= 1
                if rank < used:
                    best[rank] = expert
            total = 1e-20 if normalizes else 1.0
            for rank in range(used if normalizes else 0):
                total += scores[best[rank]]
            for rank in range(used):
                shares[rank] = scores[best[rank]] / total * scale

    return choose


def grouper() -> Callable[..., None]:
    def group(
        start: int, stop: int, choices: Ptr, tokens: int, used: int, experts: int, tile: int, cursors: Ptr,
        groups: Ptr, group_count: int, order: Ptr, slots: Ptr,
    ) -> None:  # fmt: skip
        """One item. Groups start at whole tiles. `order` gets each slot's token; `slots`, each choice's."""
        chosen, cursor, listed = pointer(choices, I64), pointer(cursors, I64), pointer(groups, I64)
        for expert in range(experts):
            cursor[expert] = 0
        for i in range(tokens * used):
            cursor[chosen[i]] += 1
        number, first = 0, 0
        for expert in range(experts):
            count, cursor[expert] = cursor[expert], first
            if count:
                listed[3 * number], listed[3 * number + 1], listed[3 * number + 2] = expert, first, count
                number, first = number + 1, first + (count + tile - 1) // tile * tile
        for i in range(3 * number, 3 * group_count):
            listed[i] = 0
        for i in range(tokens * used):
            pointer(slots, I64)[i], pointer(order, I64)[cursor[chosen[i]]] = cursor[chosen[i]], i // used
            cursor[chosen[i]] += 1

    return group


def mixer() -> Callable[..., None]:
    lanes = native_lanes()

    def mix(
        start: int, stop: int, results: Ptr, width: int, slots: Ptr, weights: Ptr, used: int, x: Ptr
    ) -> None:
        """Add to each token its experts' weighted results."""
        for token in range(start, stop):
            for i in range(0, width, lanes):
                total = splat(0.0)
                for choice in range(token * used, (token + 1) * used):
                    result = load_first(
                        pointer(results, F32) + (pointer(slots, I64)[choice] * width + i), width - i
                    )
                    total = multiply_add(result, pointer(weights, F32)[choice], total)
                place = pointer(x, F32) + (token * width + i)
                store_first(place, load_first(place, width - i) + total, width - i)

    return mix
