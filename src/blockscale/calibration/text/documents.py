"""A user's calibration file, plain or JSON, as a stream of short passages and conversations."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from blockscale.errors import BlockscaleError
from blockscale.files.plain_text import text_blocks
from blockscale.progress import Observer

Conversation = list[dict[str, str]]

_PASSAGE = 1024  # characters
_LARGEST_RECORD = 2**24
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff]|(?://|#|```).*\n)*+")  # comments and Markdown fences too
_SURROGATE = re.compile("[\ud800-\udfff]")

_TEXT_FIELDS = ("text", "content", "body", "document", "article", "code")
_CHAT_FIELDS = ("messages", "conversations", "conversation", "chosen")
_REQUEST_FIELDS = ("instruction", "prompt", "question", "problem", "query", "context", "input")
_REPLY_FIELDS = ("output", "response", "completion", "answer", "solution", "chosen")
_LIST_FIELDS = ("data", "rows", "train", "examples")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
}


class Passage(NamedTuple):
    content: str | Conversation
    starts_document: bool

    @property
    def characters(self) -> int:
        content = self.content
        return len(content) if isinstance(content, str) else sum(len(turn["content"]) for turn in content)


def read_passages(path: Path, observer: Observer) -> Iterator[Passage]:
    blocks = text_blocks(path, observer)
    first = next(blocks, "")
    whole = itertools.chain([first], blocks)
    named_json = path.suffix.lower() in _JSON_SUFFIXES and first.lstrip().startswith(
        ("{", "[", '"', "//", "#", "```")
    )
    if not (named_json or _JSON_START.match(first)):
        yield from _cut(whole)
        return
    found = skipped = 0
    for record in _conversations_joined(_records(itertools.chain(whole, ["\n"]), path)):
        documents = list(_documents(record))
        found, skipped = found + len(documents), skipped + (not documents)
        for document in documents:
            yield from _cut([document]) if isinstance(document, str) else [Passage(document, True)]
    if skipped and not found:
        raise BlockscaleError(f'{path} has no record with text; give each a "text" or a "messages" field')
    if skipped:
        observer.warned(f'{path}: records with no "text" or "messages" were left out: {skipped:,}')


def _cut(blocks: Iterable[str]) -> Iterator[Passage]:
    """Before a space where there is one, which is where a token starts."""
    text, is_first = "", True
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > _PASSAGE:
            space = text.rfind(" ", start + 1, start + _PASSAGE)
            stop = space if space > 0 else start + _PASSAGE
            yield Passage(text[start:stop], is_first)
            start, is_first = stop, False
        text = text[start:]
    if text.strip():
        yield Passage(text, is_first)


def _records(blocks: Iterator[str], path: Path) -> Iterator[Any]:
    """The values of JSON Lines, or the items of arrays, however they are indented. None ends an array.

    ijson cannot do this: it refuses the NaN that Python writes, raw tabs, spare commas and code fences.
    """
    decoder, text, place, lines = json.JSONDecoder(strict=False), "", 0, 1
    while True:
        place = between.end() if (between := _BETWEEN_RECORDS.match(text, place)) else place
        if text.startswith(("[", "]"), place):
            place += 1
            yield None
            continue
        try:
            record, place = decoder.raw_decode(text, place)
        except (ValueError, RecursionError):
            lines, text, place = lines + text.count("\n", 0, place), text[place:], 0
            more = "".join(itertools.islice(blocks, 1 + len(text) // 2**16))
            if not (text or more):
                return
            if not more or len(text) > _LARGEST_RECORD:
                cause = "is not valid JSON" + (f", or is over {_LARGEST_RECORD:,} characters" if more else "")
                raise BlockscaleError(
                    f"{path}: the record at line {lines:,} {cause}; mend or remove it"
                ) from None
            text += more
        else:
            yield record


def _conversations_joined(records: Iterable[Any]) -> Iterator[Any]:
    """Messages that stand alone, or in a bare array, make up a conversation."""
    turns: list[Any] = []
    size = 0
    for record in records:
        turn = _turn(record) if isinstance(record, dict) and "role" in record else None
        if turns and (turn is None or (size > 8 * _PASSAGE and turn["role"] != "assistant")):
            yield {"messages": turns}
            turns, size = [], 0
        if turn:
            turns.append(turn)
            size += len(turn["content"]) + 1
        elif record is not None:
            yield record
    if turns:
        yield {"messages": turns}


def _documents(record: Any) -> Iterator[str | Conversation]:
    if not isinstance(record, dict):
        yield from filter(None, [_text(record)])
        return
    fields = {name.strip().lower(): value for name, value in record.items()}

    def texts(names: Iterable[str]) -> list[str]:
        return [text for name in names if (text := _text(fields.get(name)))]

    def listed(names: Iterable[str]) -> list[Any]:
        return next((fields[name] for name in names if isinstance(fields.get(name), list)), [])

    turns = listed(_CHAT_FIELDS) or listed(["prompt"]) + listed(["completion"])
    requests, replies = texts(_REQUEST_FIELDS), texts(_REPLY_FIELDS)
    if conversation := list(filter(None, map(_turn, turns))):
        yield conversation
    elif whole := texts(_TEXT_FIELDS):
        yield whole[0]
    elif requests and replies:
        said = {"system": _text(fields.get("system")), "user": "\n\n".join(requests), "assistant": replies[0]}
        yield [{"role": role, "content": content} for role, content in said.items() if content]
    elif requests or replies:
        yield "\n\n".join(requests + replies)
    else:
        for inner in listed(_LIST_FIELDS):
            yield from _documents(inner)


def _turn(message: Any) -> dict[str, str] | None:
    if not isinstance(message, dict):
        return None
    role = _text(message.get("role", message.get("from"))).strip().lower()
    content = _text(message.get("content", message.get("value")))
    return {"role": _ROLES.get(role, role), "content": content} if role and content else None


def _text(value: Any) -> str:
    """Of a string, or of a list of strings or of parts such as {"type": "text", "text": ...}."""
    if isinstance(value, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in value)
        value = "\n".join(part for part in parts if isinstance(part, str))
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) and value.strip() else ""
