"""Generated tokens as a stream of text."""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from typing import Literal

from blockscale.errors import BlockscaleError
from blockscale.tokenizer.tokenizer import Detokenizer


class Generation:
    """Iterate for the text as it is made, or read `text` for all of it. Nothing runs until then."""

    def __init__(
        self,
        source: Generator[int, None, None],
        detokenizer: Detokenizer,
        stop_tokens: Collection[int],
        stop: str | Sequence[str],
        max_tokens: int | None,
    ) -> None:
        """`source` ends when the context is full."""
        self.tokens: list[int] = []  # so far, without the token that ended the turn
        self.stop_reason: Literal["end", "stop", "max_tokens", "context"] | None = None
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in self._stops):
            raise BlockscaleError("a stop string must be text, and not empty")
        self._pieces: list[str] = []
        self._stream = self._until_stop(self._decoded(source, detokenizer, stop_tokens, max_tokens))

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
        max_tokens: int | None,
    ) -> Generator[str, None, None]:
        with closing(source):
            while len(self.tokens) != max_tokens:
                token = next(source, None)
                if token is None or token in stop_tokens:
                    self.stop_reason = "context" if token is None else "end"
                    break
                self.tokens.append(token)
                yield detokenizer.push(token)
            else:
                self.stop_reason = "max_tokens"
        yield detokenizer.finish()

    def _until_stop(self, pieces: Generator[str, None, None]) -> Iterator[str]:
        """Text that could be the start of a stop string is held back until that is settled."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(stop) for stop in self._stops if stop in held]:
                pieces.close()
                self.stop_reason, held = "stop", held[: min(found)]
                break
            starts = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self._stops))
            settled = next(starts, len(held))
            yield held[:settled]
            held = held[settled:]
        yield held
