"""Generated tokens as a stream of text."""

from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from typing import Literal

from blockscale.runtime.stop_texts import StopTexts
from blockscale.tokenizer.tokenizer import Detokenizer


class Generation:
    """Iterate for the text as it is made, or read `text` for all of it. Nothing runs until then."""

    def __init__(
        self,
        source: Generator[int, None, None],
        detokenizer: Detokenizer,
        stop_tokens: Collection[int],
        stop_texts: StopTexts,
        max_tokens: int | None,
    ) -> None:
        """`source` ends when the context is full."""
        self.tokens: list[int] = []  # so far, without the token that ended the turn
        self.stop_reason: Literal["end", "stop", "max_tokens", "context"] | None = None
        self._pieces: list[str] = []
        self._stream = self._decoded(source, detokenizer, stop_tokens, stop_texts, max_tokens)

    def __iter__(self) -> Iterator[str]:
        for piece in self._stream:
            if piece:
                self._pieces.append(piece)
                yield piece

    @property
    def text(self) -> str:
        self._pieces += self._stream
        return "".join(self._pieces)

    def _decoded(
        self,
        source: Generator[int, None, None],
        detokenizer: Detokenizer,
        stop_tokens: Collection[int],
        stop_texts: StopTexts,
        max_tokens: int | None,
    ) -> Generator[str, None, None]:
        with closing(source):
            while len(self.tokens) != max_tokens:
                token = next(source, None)
                if token is None or token in stop_tokens:
                    self.stop_reason = "context" if token is None else "end"
                    break
                self.tokens.append(token)
                yield stop_texts.push(token, detokenizer.push(token))
                if stop_texts.found:
                    self.stop_reason = "stop"
                    return
            else:
                self.stop_reason = "max_tokens"
        yield stop_texts.finish() + detokenizer.finish()
