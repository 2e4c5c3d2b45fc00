"""A user's calibration file, plain or JSON, as a stream of short passages and conversations."""

import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from blockscale.calibration.text.records import Conversation, documents_in, parts_of, turn_of
from blockscale.errors import BlockscaleError
from blockscale.files.piped_text import rereadable
from blockscale.files.plain_text import text_blocks
from blockscale.progress import Observer

_PASSAGE = 1024  # characters
_LARGEST_RECORD = 2**24
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff]|(?://|#|```).*\n)*+")  # comments and Markdown fences too
_SPARE_COMMA = re.compile(r",\s*[]}]")
# A line that starts a record, ends one or names a field, or that holds one item of an indented array.
_JSON_LINE = re.compile(r'[\s\[,]*+(?:\{\s*(?:"|\}|$)|[\]}]|"[^"]*"\s*:|(?:".*"|[-\w.]+,)?,?\s*$)')
_WORDS_AFTER_JSON = re.compile(r'\}[\s,.:;]++\w[^"{}]*$')


class Passage(NamedTuple):
    content: str | Conversation
    starts_document: bool

    @property
    def characters(self) -> int:
        content = self.content
        return len(content) if isinstance(content, str) else len(content.text)


def read_passages(path: Path, observer: Observer) -> Iterator[Passage]:
    path = rereadable(path)
    if not _is_json(path):
        yield from _cut(text_blocks(path, observer))
        return
    found = skipped = 0
    try:
        for record in _conversations_joined(_records(path, observer)):
            documents = list(documents_in(record))
            found, skipped = found + len(documents), skipped + (not documents)
            for document in documents:
                yield from _cut([document]) if isinstance(document, str) else [Passage(document, True)]
    except RecursionError:
        raise BlockscaleError(f"{path} has a record that is nested too deeply; remove it") from None
    if skipped and not found:
        raise BlockscaleError(f'{path} has no record with text; give each a "text" or a "messages" field')
    if skipped:
        observer.warned(f'{path}: records with no "text" or "messages" were left out: {skipped:,}')


def _is_json(path: Path) -> bool:
    """Prose may start with JSON, and JSON may be damaged. Most of the first lines tell which it is."""
    start = next(text_blocks(path, Observer()), "")
    opening = _BETWEEN_RECORDS.sub("", start + "\n", count=1)
    is_named = path.suffix.lower() in _JSON_SUFFIXES
    if is_named and (not opening or opening.startswith(("{", "[", '"'))):
        return True
    if not (is_named or _JSON_START.match(opening)):
        return False
    lines = [line for line in start.split("\n") if line.strip()]
    json_lines = [line for line in lines if _JSON_LINE.match(line) and not _WORDS_AFTER_JSON.search(line)]
    if 2 * len(json_lines) > len(lines) and 2 * sum(map(len, json_lines)) > len(start):
        return True
    try:
        deque(_records(path, Observer()), maxlen=0)
    except BlockscaleError:
        return False
    return True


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


def _records(path: Path, observer: Observer) -> Iterator[Any]:
    """The values of JSON Lines, or the items of arrays, however they are indented. None ends an array.

    ijson cannot do this: it refuses the NaN that Python writes, raw tabs, spare commas and code fences.
    """
    blocks = itertools.chain(text_blocks(path, observer), ["\n"])
    decoder, text, place, lines = json.JSONDecoder(strict=False), "", 0, 1
    while True:
        place = between.end() if (between := _BETWEEN_RECORDS.match(text, place)) else place
        if text.startswith(("[", "]"), place):
            place += 1
            yield None
            continue
        try:
            record, place = decoder.raw_decode(text, place)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and (comma := _spare_comma(text, place, error.pos)):
                text = f"{text[:comma]} {text[comma + 1 :]}"
                continue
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


def _spare_comma(text: str, start: int, failure: int) -> int | None:
    """The place of a comma before a closing bracket, if the decoder failed at either."""
    near = max(start, text.rfind(",", start, failure + 1))
    match = _SPARE_COMMA.match(text, near)
    return near if match and failure < match.end() else None


def _conversations_joined(records: Iterable[Any]) -> Iterator[Any]:
    """Messages that stand alone, or in a bare array, make up a conversation."""
    turns: list[Any] = []
    size = 0
    for record in records:
        turn = turn_of(record) if isinstance(record, dict) and "role" in map(str.lower, record) else None
        if turns and (turn is None or (size > 8 * _PASSAGE and turn["role"] not in ("assistant", "tool"))):
            yield {"messages": turns}
            turns, size = [], 0
        if turn:
            turns.append(turn)
            size += sum(map(len, parts_of(turn))) + 1
        elif record is not None:
            yield record
    if turns:
        yield {"messages": turns}
