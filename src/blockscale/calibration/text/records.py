"""What one JSON record of a data set holds: documents, or conversations."""

import json
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from blockscale.tokenizer.chat_prompt import REASONING_FIELDS
from blockscale.tokenizer.vocabulary import SURROGATE

Turn = dict[str, Any]

_TEXT_FIELDS = ("text", "content", "body", "document", "article", "code")
_CHAT_FIELDS = ("messages", "conversations", "conversation", "chosen")
_REQUEST_FIELDS = ("instruction", "prompt", "question", "problem", "query", "context", "input")
_REPLY_FIELDS = ("output", "response", "completion", "answer", "solution", "chosen")
_LIST_FIELDS = ("data", "rows", "train", "examples")
_CALL_FIELDS = ("tool_calls", "function_call")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "developer": "system",
}


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: list[dict[str, Any]] | None = None

    @property
    def text(self) -> str:
        """All that is said, for where there is no template."""
        tools = [_as_json(self.tools)] if self.tools else []
        return "\n\n".join(tools + [part for turn in self.turns for part in parts_of(turn)])


def parts_of(turn: Turn) -> list[str]:
    """Its reasoning, its content and its calls of tools, as far as it has them."""
    reasoning = next((turn[name] for name in REASONING_FIELDS if turn.get(name)), None)
    parts = filter(None, (reasoning, turn.get("content"), *map(turn.get, _CALL_FIELDS)))
    return [part if isinstance(part, str) else _as_json(part) for part in parts]


def documents_in(record: Any) -> Iterator[str | Conversation]:
    if not isinstance(record, dict):
        yield from filter(None, [_text(record)])
        return
    fields = _fields(record)

    def texts(names: Iterable[str]) -> list[str]:
        return [text for name in names if (text := _text(fields.get(name)))]

    def listed(names: Iterable[str]) -> list[Any]:
        return next((own for name in names if isinstance(own := unpacked(fields.get(name)), list)), [])

    requests, replies = texts(_REQUEST_FIELDS), texts(_REPLY_FIELDS)
    messages = listed(_CHAT_FIELDS) or listed(["prompt"]) + listed(["completion"])
    turns = list(filter(None, map(turn_of, messages)))
    if not turns and (whole := texts(_TEXT_FIELDS)):
        yield whole[0]
    elif turns or (requests and replies):
        said = {"user": "\n\n".join(requests), "assistant": "".join(replies[:1])}
        turns = turns or [{"role": role, "content": content} for role, content in said.items()]
        if turns[0]["role"] != "system" and (system := texts(["system"])):
            turns.insert(0, {"role": "system", "content": system[0]})
        tools = [tool for tool in map(unpacked, listed(["tools", "functions"])) if isinstance(tool, dict)]
        yield Conversation(turns, _valid(tools) or None)
    elif requests or replies:
        yield "\n\n".join(requests + replies)
    else:
        for inner in listed(_LIST_FIELDS):
            yield from documents_in(inner)


def turn_of(message: Any) -> Turn | None:
    """With all its fields, since only the template knows which it reads. None if it says nothing."""
    if not isinstance(message := unpacked(message), dict):
        return None
    fields = _fields(message)
    role = _text(fields.pop("role", None) or fields.pop("from", None))
    role = unicodedata.normalize("NFKC", role).strip().rstrip(".:").lower()
    role, content = _ROLES.get(role, role), fields.pop("content", fields.pop("value", None))
    turn: Turn = {"role": role}
    if role == "tool" and not isinstance(content, str | None):  # a result may be any JSON value
        turn["content"] = _text(content) or _as_json(content)
    elif isinstance(content, str) or _text(content) or role != "assistant":
        turn["content"] = _text(content)
    calls = {name: unpacked(fields.pop(name)) for name in _CALL_FIELDS if name in fields}
    turn = _valid(turn | fields | {name: own for name, own in calls.items() if own})
    return turn if role and (parts_of(turn) or role == "tool") else None


def unpacked(value: Any) -> Any:
    """Tables often hold a list or an object as a string of JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in record.items() if value is not None}


def _text(value: Any) -> str:
    """Of a string, or of a list of strings or of parts such as {"type": "text", "text": ...}."""
    if isinstance(value, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in value)
        value = "\n".join(part for part in parts if isinstance(part, str))
    return SURROGATE.sub("\ufffd", value) if isinstance(value, str) and value.strip() else ""


def _as_json(value: Any) -> str:
    return SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False))


def _valid(value: Any) -> Any:
    """Without half surrogate pairs, which JSON allows and Unicode does not."""
    return json.loads(_as_json(value))
