"""A mixture's routing: each token goes to slots, one for each of its experts, grouped by expert."""

from collections.abc import Callable

from blockscale.simd.vector import (
    F32,
    I64,
    Ptr,
    exp_of_negative,
    load_first,
    multiply_add,
    native_lanes,
    pointer,
    splat,
    store_first,
)


def chooser() -> Callable[..., None]:
    def choose(
        start: int, stop: int, logits: Ptr, experts: int, used: int, choices: Ptr, weights: Ptr
    ) -> None:
        """For each token the `used` best experts, best first, and the softmax of their logits."""
        for token in range(start, stop):
            own = pointer(logits, F32) + token * experts
            best, shares = pointer(choices, I64) + token * used, pointer(weights, F32) + token * used
            for expert in range(experts):
                rank = min(expert, used)
                while rank > 0 and own[expert] > own[best[rank - 1]]:
                    if rank < used:
                        best[rank] = best[rank - 1]
                    rank -= 1
                if rank < used:
                    best[rank] = expert
            total = 0.0
            for rank in range(used):
                shares[rank] = exp_of_negative(own[best[rank]] - own[best[0]])
                total += shares[rank]
            for rank in range(used):
                shares[rank] /= total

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
