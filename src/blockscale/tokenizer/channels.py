"""Replies in channels, put in the form that other models write: `<think>`, reasoning, `</think>`, answer.

With headers, a reply is a run of messages. gpt-oss names a channel, and Muse Glimmer a recipient:

    <|start|>assistant<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.
    <|start|>assistant to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.

Gemma 4 brackets its reasoning alone, whose header is the first line: `<|channel>thought`, Hm., `<channel|>`.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from blockscale.tokenizer.tokenizer import Detokenizer, Tokenizer


class Channels(NamedTuple):
    start: str  # of a header
    body: str  # ends the header
    ends: tuple[str, ...]  # of a message
    labels: tuple[str, ...] = ()  # within a header


WITH_HEADERS = Channels("<|start|>", "<|message|>", ("<|end|>", "<|eom|>"), ("<|channel|>", "<|constrain|>"))
_BRACKETED = Channels("<|channel>", "\n", ("<channel|>",))

_LONGEST_HEADER = 256  # characters; a damaged model must not write on unseen
_OPENING, _CLOSING = "<think>\n", "\n</think>\n\n"
_LEADING_REASONING = re.compile(r"<think>\n?(.*?)(?:\n?</think>\n{0,2}|\Z)", re.S)
_REASONING_HEADER = re.compile(r"^thought|<\|channel\|>\s*analysis|\bto=self$")
_TOOL = re.compile(r"\bto=(?!(?:self|user)$)[^\s<]+")


def channels_of(template: str | None, tokenizer: Tokenizer) -> Channels | None:
    for own in WITH_HEADERS, _BRACKETED:
        if (
            template
            and own.start in tokenizer.added
            and own.start in template
            and own.body.strip() in template
        ):
            return own
    return None


def with_reasoning_apart(message: dict[str, Any]) -> dict[str, Any]:
    """The way back, since a template with channels reads reasoning from a field of its own."""
    match message:
        case {"role": "assistant", "content": str(text)} if found := _LEADING_REASONING.match(text):
            return {"reasoning": found[1]} | message | {"content": text[found.end() :]}
    return message


class ChannelDetokenizer(Detokenizer):
    """Of a header it shows only the tool that is called, if any."""

    def __init__(self, tokenizer: Tokenizer, channels: Channels, prompt: Sequence[int]) -> None:
        super().__init__(tokenizer, starts_text=False)
        self._channels = channels
        # A line feed is no mark, even where it is an added token.
        marks = channels.start, channels.body.strip(), *channels.ends, *channels.labels
        self._marks = {tokenizer.added[text]: text for text in marks if text in tokenizer.added}
        self._header: str | None = None  # so far, while one is being written
        self._is_reasoning = False
        self._was_reasoning: bool | None = None  # of the last text that was shown
        self._is_new_message = False

        # The prompt may end within a header, or within reasoning.
        breaks = {*tokenizer.control.values()} - self._marks.keys() | {tokenizer.added[channels.start]}
        start = next((i for i in reversed(range(len(prompt))) if prompt[i] in breaks), len(prompt))
        for token in prompt[start:]:
            self.push(token)
        self._was_reasoning = None

    def push(self, token: int) -> str:
        if (mark := self._marks.get(token)) is None:
            text = super().push(token)
            return self._shown(text) if self._header is None else self._add_to_header(text)
        rest = self.finish()
        if mark in self._channels.ends:
            self._header, self._is_reasoning, self._is_new_message = None, False, True
        elif mark == self._channels.start:
            self._header = ""
        elif self._header is not None or mark != self._channels.body:
            rest += self._add_to_header(mark)
        return rest

    def finish(self) -> str:
        rest = super().finish()
        self._decoder.reset()
        return self._shown(rest) if self._header is None else ""

    def _add_to_header(self, text: str) -> str:
        header, ended, body = ((self._header or "") + text).partition(self._channels.body)
        # A model may skip the header that its prompt began.
        written = header.removeprefix("assistant").lstrip()
        may_go_on = "to=".startswith(written[:3]) or "<|".startswith(written[:2])
        if (header.startswith("assistant") and not may_go_on) or len(header) > _LONGEST_HEADER:
            header, body = "", written + ended + body
        elif not ended:
            self._header = header
            return ""
        tool = _TOOL.search(header)
        self._header, self._is_new_message = None, True
        self._is_reasoning = not tool and bool(_REASONING_HEADER.search(header))
        return self._shown(f"{tool[0]}\n{body}" if tool else body)

    def _shown(self, text: str) -> str:
        """Tags come with the text that needs them, so an empty channel leaves no trace."""
        if not text:
            return ""
        before = "\n\n" if self._is_new_message and self._was_reasoning is not None else ""
        if self._is_reasoning and not self._was_reasoning:
            before += _OPENING
        elif self._was_reasoning and not self._is_reasoning:
            before = _CLOSING
        self._was_reasoning, self._is_new_message = self._is_reasoning, False
        return before + text
