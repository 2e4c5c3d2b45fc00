"""Conversations as tokens to calibrate on."""

from datetime import datetime
from typing import Any

from blockscale.calibration.text.records import Conversation, Turn, parts_of, unpacked
from blockscale.errors import Refusal
from blockscale.files.model import Metadata
from blockscale.tokenizer.channels import WITH_HEADERS
from blockscale.tokenizer.chat_prompt import ChatTemplate, RunawayTemplate
from blockscale.tokenizer.tokenizer import Tokenizer

_TODAY = datetime(2025, 1, 15, 12)  # for templates that write the date: the real one would change the output


class ConversationEncoder:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(metadata, tokenizer, _TODAY)
        self._runaway: RunawayTemplate | None = None

    def encode(self, conversation: Conversation) -> list[int]:
        """Raises a Refusal where there is no template, or where it fails."""
        try:
            return self._encode(conversation)
        except Refusal:
            if (mended := [_mended(turn) for turn in conversation.turns]) == conversation.turns:
                raise
        return self._encode(conversation._replace(turns=mended))

    def _encode(self, conversation: Conversation) -> list[int]:
        if self._runaway:
            raise self._runaway.with_traceback(None)
        (*before, last), tools = conversation
        is_reply = bool(before) and last["role"] == "assistant"
        needs_header = self._template.channels(tools is not None) is WITH_HEADERS
        try:
            if is_reply and not needs_header and parts_of(last) == [last.get("content")]:
                # It follows the template's prompt for it, as it does when the model writes it.
                return self._template.encode(before, tools) + self._tokenizer.encode(last["content"])
            return self._template.encode([*before, last], tools, prompts_reply=not is_reply)
        except RunawayTemplate as error:
            self._runaway = error
            raise


def _mended(turn: Turn) -> Turn:
    """OpenAI's way to write a call, in the form that most templates need: some content, and real objects."""

    def with_arguments(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: (unpacked if key == "arguments" else with_arguments)(own) for key, own in value.items()}

    calls = turn.get("tool_calls")
    mended = {"tool_calls": list(map(with_arguments, calls))} if isinstance(calls, list) else {}
    return {"content": ""} | turn | mended
