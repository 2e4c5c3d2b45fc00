"""Choose the mix of types with the least total cost that fits a size: a multiple-choice knapsack."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from blockscale.formats import Format


class Choice(NamedTuple):
    size: int  # bytes, padding included
    cost: float
    format: Format


Menus = Mapping[str, Sequence[Choice]]
Mix = dict[str, Choice]


def smallest_mix(menus: Menus) -> Mix:
    return {name: min(menu, key=lambda choice: choice[:2]) for name, menu in menus.items()}


def upgrades(menus: Menus, room: float) -> Iterator[Mix]:
    """From the smallest mix, make the change that saves most per byte, for as long as one fits in `room`.

    Gives the mix before the first change and after each: always the same object.
    """
    mix = smallest_mix(menus)
    queue: list[tuple[float, str, Choice]] = []
    room -= sum(choice.size for choice in mix.values())

    def offer(name: str) -> None:
        now = mix[name]
        better = [
            choice for choice in menus[name] if 0 < choice.size - now.size <= room and choice.cost < now.cost
        ]
        if better:
            rate, number = min(((c.cost - now.cost) / (c.size - now.size), i) for i, c in enumerate(better))
            heapq.heappush(queue, (rate, name, better[number]))

    for name in menus:
        offer(name)
    yield mix
    while queue:
        _, name, choice = heapq.heappop(queue)
        if choice.size - mix[name].size <= room:
            room -= choice.size - mix[name].size
            mix[name] = choice
            yield mix
        offer(name)


def best_mix(menus: Menus, room: int) -> Mix:
    """Greed misjudges a tensor that is a large part of the file, so each of its choices is tried in turn."""
    largest = sorted(menus, key=lambda name: -min(choice.size for choice in menus[name]))[:2]
    best = _greedy(menus, room)
    for name in largest:
        for choice in menus[name]:
            mix = _greedy({**menus, name: [choice]}, room)
            if sum(own.size for own in mix.values()) <= room and _cost(mix) < _cost(best):
                best = mix
        menus = {**menus, name: [best[name]]}
    return best


def _greedy(menus: Menus, room: int) -> Mix:
    *_, mix = upgrades(menus, room)
    return mix


def _cost(mix: Mix) -> float:
    return sum(choice.cost for choice in mix.values())
