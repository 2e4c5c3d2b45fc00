"""SentencePiece BPE from a GGUF's tokens and scores."""

import functools
import re
from collections.abc import Sequence

from blockscale.files.gguf.cursor import encode_text
from blockscale.tokenizer.merging import CACHED_WORDS, merged
from blockscale.tokenizer.vocabulary import SPACE_MARK


class SentencePieceCodec:
    def __init__(self, ids: dict[str, int], scores: Sequence[float], fallback: Sequence[int | None]) -> None:
        """`fallback` has the token for each byte of a character that the vocabulary lacks."""
        self._ids, self._scores, self._fallback = ids, scores, fallback
        self._all_tokens = "\0".join(ids)
        # Words merge apart from each other if no token reaches from one into the next.
        joining = {SPACE_MARK, *re.findall(f"([^\0])(?={SPACE_MARK})", self._all_tokens)}
        self._word_start = re.compile(f"(?<![{re.escape(''.join(joining))}])(?={SPACE_MARK})")
        self._encode_word = functools.lru_cache(CACHED_WORDS)(self._merge)

    def encode(self, text: str) -> list[int]:
        words = self._word_start.split(text.replace(" ", SPACE_MARK))
        return [token for word in words for token in self._encode_word(word)]

    def can_cut(self, pair: str) -> bool:
        return pair.replace(" ", SPACE_MARK) not in self._all_tokens

    def token_bytes(self, token: str) -> bytes:
        return encode_text(token.replace(SPACE_MARK, " "))

    def _merge(self, word: str) -> list[int]:
        return [token for symbol in merged(word, self._rank) for token in self._spell(symbol)]

    def _rank(self, left: str, right: str) -> float | None:
        token = self._ids.get(left + right)
        return None if token is None else -self._scores[token]

    def _spell(self, symbol: str) -> list[int]:
        if symbol in self._ids:
            return [self._ids[symbol]]
        return [token for byte in symbol.encode() if (token := self._fallback[byte]) is not None]
