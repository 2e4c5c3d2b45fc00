"""The merge loop of byte-pair encoding.

The BPE model of `tokenizers` would copy a 250,000-token vocabulary at every start, at a cost of over
100 MB, and cannot express SentencePiece's scores. With words cached, this loop is quick enough.
"""

import heapq
from collections.abc import Callable

CACHED_WORDS = 2**15


def merged(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Starting from characters, join the neighbours of lowest rank, leftmost first, until none has one."""
    end_of = {start: start + 1 for start in range(len(word))}
    start_of = {end: start for start, end in end_of.items()}
    queue: list[tuple[float, int, int, int]] = []

    def offer(joint: int) -> None:
        if joint in start_of and joint in end_of:
            start, end = start_of[joint], end_of[joint]
            if (order := rank(word[start:joint], word[joint:end])) is not None:
                heapq.heappush(queue, (order, start, joint, end))

    for joint in range(1, len(word)):
        offer(joint)
    while queue:
        _, start, joint, end = heapq.heappop(queue)
        if end_of.get(start) == joint and end_of.get(joint) == end:
            del end_of[joint], start_of[joint]
            end_of[start], start_of[end] = end, start
            offer(start)
            offer(end)
    return [word[start:end] for start, end in end_of.items()]
