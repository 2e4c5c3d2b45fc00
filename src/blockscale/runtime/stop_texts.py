"""Texts that end a generation, found where transformers' `stop_strings` are.

So they are looked for in all that the tokens spell, control tokens included, and may begin in the prompt.
"""

from collections.abc import Sequence

from blockscale.errors import BlockscaleError
from blockscale.tokenizer.tokenizer import Detokenizer, Tokenizer


class StopTexts:
    def __init__(self, stop: str | Sequence[str], tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self.found = False
        self._stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in self._stops):
            raise BlockscaleError("a stop string must be text, and not empty")
        self._detokenizer = Detokenizer(tokenizer, starts_text=False)
        self._control = {token: text for text, token in tokenizer.control.items()} if self._stops else {}
        # What could be the start of a stop text, and for each of its characters, what the reader is shown.
        most_tokens = 4 * max(map(len, self._stops), default=0)  # each may be one byte
        self._held = "".join(map(self._spelled, prompt[max(0, len(prompt) - most_tokens) :]))
        self._shown = [""] * len(self._held)

    def push(self, token: int, piece: str) -> str:
        """`piece` is the token's text for the reader. Gives what is now clear of every stop text."""
        if not self._stops:
            return piece
        spelled, old = self._spelled(token), len(self._held)
        if not spelled.endswith(piece):  # the prompt ended inside a character
            spelled = piece
        self._held = held = self._held + spelled
        self._shown += [""] * (len(spelled) - len(piece)) + list(piece)
        matches = [
            start for stop in self._stops if (start := held.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        self.found = bool(matches)
        possible = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self._stops))
        settled = min(matches) if matches else next(possible, len(held))
        text = "".join(self._shown[:settled])
        self._held, self._shown = held[settled:], self._shown[settled:]
        return text

    def finish(self) -> str:
        return "".join(self._shown)

    def _spelled(self, token: int) -> str:
        return self._detokenizer.push(token) or self._control.get(token, "")
