"""SentencePiece BPE from a GGUF's tokens and scores.

`tokenizers` needs a list of merges, which takes seconds to derive for a large vocabulary and cannot
express equal scores. Merging by score needs no preparation.
"""

import functools
import heapq
import re
from collections.abc import Sequence

from blockscale.files.gguf_cursor import encode_text
from blockscale.tokenizer.vocabulary import SPACE_MARK

_CACHED_WORDS = 2**15


class SentencePieceCodec:
    def __init__(self, ids: dict[str, int], scores: Sequence[float], fallback: Sequence[int | None]) -> None:
        """`fallback` has the token for each byte of a character that the vocabulary lacks."""
        self._ids, self._scores, self._fallback = ids, scores, fallback
        self._all_tokens = "\0".join(ids)
        # Words merge apart from each other if no token reaches from one into the next.
        joining = {SPACE_MARK, *re.findall(f"([^\0])(?={SPACE_MARK})", self._all_tokens)}
        self._word_start = re.compile(f"(?<![{re.escape(''.join(joining))}])(?={SPACE_MARK})")
        self._encode_word = functools.lru_cache(_CACHED_WORDS)(self._merge)

    def encode(self, text: str) -> list[int]:
        words = self._word_start.split(text.replace(" ", SPACE_MARK))
        return [token for word in words for token in self._encode_word(word)]

    def can_cut(self, pair: str) -> bool:
        return pair.replace(" ", SPACE_MARK) not in self._all_tokens

    def token_bytes(self, token: str) -> bytes:
        return encode_text(token.replace(SPACE_MARK, " "))

    def _merge(self, word: str) -> list[int]:
        """Join the neighbours that make the best-scoring token, leftmost first, until none make one."""
        end_of = {start: start + 1 for start in range(len(word))}
        start_of = {end: start for start, end in end_of.items()}
        queue: list[tuple[float, int, int, int]] = []

        def offer(joint: int) -> None:
            if joint in start_of and joint in end_of:
                start, end = start_of[joint], end_of[joint]
                if (token := self._ids.get(word[start:end])) is not None:
                    heapq.heappush(queue, (-self._scores[token], start, joint, end))

        for joint in range(1, len(word)):
            offer(joint)
        while queue:
            _, start, joint, end = heapq.heappop(queue)
            if end_of.get(start) == joint and end_of.get(joint) == end:
                del end_of[joint], start_of[joint]
                end_of[start], start_of[end] = end, start
                offer(start)
                offer(end)
        return [token for start, end in end_of.items() for token in self._spell(word[start:end])]

    def _spell(self, symbol: str) -> list[int]:
        if symbol in self._ids:
            return [self._ids[symbol]]
        return [token for byte in symbol.encode() if (token := self._fallback[byte]) is not None]
