"""A tokenizer.model, and the stages that transformers builds from it."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_bytes
from blockscale.tokenizer.checkpoint.source import Added, Source
from blockscale.tokenizer.checkpoint.tokenizer_json import Json
from blockscale.tokenizer.vocabulary import SPACE_MARK, TokenType

# Field numbers in sentencepiece_model.proto: of the model, a piece, the trainer and the normalizer.
PIECES, TRAINER, NORMALIZER = 1, 2, 3
TEXT, SCORE, TYPE = 1, 2, 3
ALGORITHM, SPACE_AS_SUFFIX, BYTE_FALLBACK = 3, 24, 35
SPECIAL_IDS = {"bos": (41, 1), "eos": (42, 2), "unk": (40, 0)}  # field and default
CHARACTER_MAP, DUMMY_PREFIX, SQUEEZE_SPACES, MARK_SPACES = 2, 3, 4, 5
BPE = 2

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
MARKING_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
PREPENDING_SPACE = {"type": "Prepend", "prepend": SPACE_MARK}
# Before a Metaspace stage, which adds no second space, this has the same effect.
DOUBLING_SPACE = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE_MARK}"}, "content": 2 * SPACE_MARK}


def metaspace(scheme: str) -> Json:
    return {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False}


def from_model_file(path: Path, *, legacy: bool) -> Source:
    """With `legacy`, the text after an added token gains a space, as the start of the text does."""
    with _parsing(path) as data:
        pieces, settings = [], {}
        for number, value in _fields(data):
            if number == PIECES:
                pieces.append(dict(_fields(value)))
            elif number in (TRAINER, NORMALIZER):
                settings[number] = dict(_fields(value))
        # The settings follow the pieces, so a file cut between two pieces fails here.
        trainer, normalizer = settings[TRAINER], settings[NORMALIZER]
        texts = [str(piece[TEXT], "utf-8") for piece in pieces]
        source = Source(path, {text: token for token, text in enumerate(texts)}, [])
        source.scores = [struct.unpack("<f", piece.get(SCORE, bytes(4)))[0] for piece in pieces]
        source.symbols = [
            Added(text, special=piece[TYPE] == TokenType.CONTROL)
            for text, piece in zip(texts, pieces, strict=True)
            if piece.get(TYPE) in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
        roles = {role: trainer.get(*field) for role, field in SPECIAL_IDS.items()}
        source.names = {f"{role}_token": texts[token] for role, token in roles.items() if token < len(texts)}
    source.options = {"byte_fallback": bool(trainer.get(BYTE_FALLBACK))}
    source.normalizers = [MARKING_SPACES]
    if normalizer.get(DUMMY_PREFIX, True):
        source.normalizers += [DOUBLING_SPACE] * legacy
        source.splitters = [metaspace("always" if legacy else "first")]
    unobeyed = {
        "an algorithm other than BPE": trainer.get(ALGORITHM) != BPE,
        "treat_whitespace_as_suffix": trainer.get(SPACE_AS_SUFFIX),
        "a normalization rule": normalizer.get(CHARACTER_MAP),
        "remove_extra_whitespaces": normalizer.get(SQUEEZE_SPACES, True),
        "escape_whitespaces=false": not normalizer.get(MARK_SPACES, True),
    }
    source.unobeyed = [name for name, is_set in unobeyed.items() if is_set]
    return source


def piece_texts(path: Path) -> list[str]:
    with _parsing(path) as data:
        return [str(next(_fields(value))[1], "utf-8") for number, value in _fields(data) if number == PIECES]


@contextmanager
def _parsing(path: Path) -> Iterator[bytes]:
    data = read_bytes(path)
    try:
        yield data
    except (ValueError, TypeError, IndexError, KeyError, StopIteration, struct.error) as error:
        raise BlockscaleError(f"{path} is not a whole SentencePiece model; download it again") from error


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's (field number, integer or bytes). This much spares two dependencies."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            value, position = _varint(message, position)
            yield number, value
            continue
        length, position = (
            _varint(message, position) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], position)
        )
        if position + length > len(message):
            raise ValueError("a field runs past the end")
        yield number, message[position : position + length]
        position += length


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("an integer is too long")
