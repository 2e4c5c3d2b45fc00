"""SentencePiece vocabularies, from tokenizer.model or from a tokenizer.json with byte fallback."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_bytes
from blockscale.tokenizer.tokenizer_json import Json, merge_pairs, stages, token_ids
from blockscale.tokenizer.vocabulary import SPACE_MARK, Token, TokenType, Vocabulary

# Field numbers in sentencepiece_model.proto: of the model, a piece, the trainer and the normalizer.
PIECES, TRAINER, NORMALIZER = 1, 2, 3
TEXT, SCORE, TYPE = 1, 2, 3
ALGORITHM, BYTE_FALLBACK = 3, 35
SPECIAL_IDS = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2)}  # field and default
CHARACTER_MAP, DUMMY_PREFIX = 2, 3
BPE = 2

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def from_model_file(path: Path) -> Vocabulary:
    data = read_bytes(path)
    try:
        return _parse_model(path, data)
    except (ValueError, TypeError, IndexError, KeyError, struct.error) as error:
        raise BlockscaleError(f"{path} is not a whole SentencePiece model; download it again") from error


def from_tokenizer_json(path: Path, definition: Json) -> Vocabulary:
    model = definition["model"]
    ids = token_ids(path, model.get("vocab"))
    pairs = merge_pairs(path, model.get("merges"), ids)
    # llama.cpp merges the pair whose result scores highest, so a token scores minus its first merge's rank.
    ranks: dict[str, int] = {}
    for left, right in pairs:
        ranks.setdefault(left + right, len(ranks))

    def type_of(text: str) -> TokenType:
        if text == model.get("unk_token"):
            return TokenType.UNKNOWN
        return TokenType.BYTE if BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL

    tokens = {i: Token(text, type_of(text), -float(ranks.get(text, len(ranks)))) for text, i in ids.items()}
    unknown = [i for i, token in tokens.items() if token.type == TokenType.UNKNOWN]
    preparation = [*stages(definition.get("normalizer")), *stages(definition.get("pre_tokenizer"))]
    space_prefix = any(map(_prepends_space, preparation))
    special_ids = {"unk": unknown[0]} if unknown else {}
    return Vocabulary("llama", "default", tokens, space_prefix=space_prefix, special_ids=special_ids)


def _prepends_space(stage: Json) -> bool:
    if stage.get("type") == "Metaspace":
        return stage.get("prepend_scheme") != "never" and stage.get("add_prefix_space") is not False
    return stage.get("prepend") == SPACE_MARK


def _parse_model(path: Path, data: bytes) -> Vocabulary:
    tokens: dict[int, Token] = {}
    settings: dict[int, dict[int, Any]] = {}
    for number, value in _fields(data):
        if number == PIECES:
            tokens[len(tokens)] = _token(dict(_fields(value)))
        elif number in (TRAINER, NORMALIZER):
            settings[number] = dict(_fields(value))
    # The settings follow the pieces, so a file cut between two pieces fails here.
    trainer, normalizer = settings[TRAINER], settings[NORMALIZER]

    vocabulary = Vocabulary("llama", "default", tokens, space_prefix=bool(normalizer.get(DUMMY_PREFIX, True)))
    vocabulary.special_ids = {role: trainer.get(*field) for role, field in SPECIAL_IDS.items()}
    if trainer.get(ALGORITHM) != BPE or not trainer.get(BYTE_FALLBACK) or normalizer.get(CHARACTER_MAP):
        vocabulary.notes.append(
            f"{path.name} is not plain BPE with byte fallback, as llama.cpp assumes: tokens may differ"
        )
    return vocabulary


def _token(piece: dict[int, Any]) -> Token:
    text = str(piece[TEXT], "utf-8")
    kind = TokenType(piece.get(TYPE, TokenType.NORMAL))
    if kind == TokenType.USER_DEFINED:
        return Token.added(text, special=False)
    return Token(text, kind, *struct.unpack("<f", piece.get(SCORE, bytes(4))))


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
