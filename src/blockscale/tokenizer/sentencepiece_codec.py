"""SentencePiece BPE from a GGUF's tokens, and its scores or merges."""

import re
from collections.abc import Sequence

from blockscale.files.gguf.cursor import encode_text
from blockscale.tokenizer.merging import Codec, Rank, merged
from blockscale.tokenizer.vocabulary import SPACE_MARK


def rank_by_score(ids: dict[str, int], scores: Sequence[float]) -> Rank:
    return lambda left, right: None if (token := ids.get(left + right)) is None else -scores[token]


class SentencePieceCodec(Codec):
    def __init__(self, ids: dict[str, int], rank: Rank, fallback: Sequence[int | None]) -> None:
        """`fallback` has the token for each byte of a character that the vocabulary lacks."""
        super().__init__()
        self._ids, self._rank, self._fallback = ids, rank, fallback
        # Words merge apart from each other if no token reaches from one into the next.
        joining = {SPACE_MARK, *re.findall(f"([^\0])(?={SPACE_MARK})", "\0".join(ids))}
        self._word_start = re.compile(f"(?<![{re.escape(''.join(joining))}])(?={SPACE_MARK})")

    def token_bytes(self, token: str) -> bytes:
        return encode_text(token.replace(SPACE_MARK, " "))

    def _words(self, text: str) -> list[str]:
        return self._word_start.split(text.replace(" ", SPACE_MARK))

    def _symbols(self, word: str) -> list[str]:
        return merged(word, self._rank)

    def _spell(self, symbol: str) -> list[int]:
        if symbol in self._ids:
            return [self._ids[symbol]]
        return [token for byte in symbol.encode() if (token := self._fallback[byte]) is not None]
