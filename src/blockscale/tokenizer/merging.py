"""The merge loop of byte-pair encoding.

The BPE model of `tokenizers` would copy a 250,000-token vocabulary at every start, at a cost of over
100 MB, and cannot express SentencePiece's scores. With words cached, this loop is quick enough.
"""

import functools
import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

# Of two neighbouring symbols; None if they do not merge.
Rank = Callable[[str, str], float | None]

_CACHED_WORDS = 2**15
_LONGEST_CACHED = 2**7
# Text that follows can move the starts of this many words: "we", "'" and "l" become "we" and "'ll".
_UNSETTLED_WORDS = 3
# It reaches into a word only through a chain of merges in falling order, of which none is nearly this long.
_UNSETTLED_CHARACTERS = 2**10


class Codec(ABC):
    """Text is split into words, spelled as the tokens are, and each word is merged on its own."""

    def __init__(self) -> None:
        self._cached = functools.lru_cache(_CACHED_WORDS)(self._encode_word)

    def encode(self, text: str, *, is_whole: bool) -> tuple[list[int], str]:
        """The ids that no later text can change, and the text that remains."""
        words, symbols = self._words(text), list[str]()
        if is_whole or not words:
            held = ""
        elif len(words[-1]) > 2 * _UNSETTLED_CHARACTERS:
            symbols, held = self._symbols(words.pop()), ""
            while symbols and (len(held) < _UNSETTLED_CHARACTERS or not self._starts_character(held)):
                held = symbols.pop() + held
        else:
            words, held = words[:-_UNSETTLED_WORDS], "".join(words[-_UNSETTLED_WORDS:])
        ids = [
            token
            for word in words
            for token in (self._cached if len(word) <= _LONGEST_CACHED else self._encode_word)(word)
        ]
        ids += [token for symbol in symbols for token in self._spell(symbol)]
        return ids, text[len(text) - len(self.token_bytes(held).decode()) :]

    @abstractmethod
    def token_bytes(self, token: str) -> bytes: ...

    @abstractmethod
    def _words(self, text: str) -> list[str]: ...

    @abstractmethod
    def _symbols(self, word: str) -> list[str]: ...

    @abstractmethod
    def _spell(self, symbol: str) -> list[int]: ...

    def _starts_character(self, spelling: str) -> bool:
        return self.token_bytes(spelling[0])[0] & 0xC0 != 0x80

    def _encode_word(self, word: str) -> list[int]:
        return [token for symbol in self._symbols(word) for token in self._spell(symbol)]


def rank_in(merges: Iterable[str]) -> Rank:
    """`merges` are a GGUF's, each with a space between its halves."""
    ranks = {merge: rank for rank, merge in enumerate(merges)}
    return lambda left, right: ranks.get(f"{left} {right}")


def merged(word: str, rank: Rank) -> list[str]:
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
