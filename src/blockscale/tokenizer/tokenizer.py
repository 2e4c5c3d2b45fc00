"""A working tokenizer from a GGUF's metadata."""

import codecs
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any

from tokenizers import normalizers

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.cursor import encode_text
from blockscale.files.model import Model, ValueType
from blockscale.tokenizer.byte_level_codec import LLAMA3_FAMILY, RULES, ByteLevelCodec
from blockscale.tokenizer.merging import Codec, rank_in
from blockscale.tokenizer.sentencepiece_codec import SentencePieceCodec, rank_by_score
from blockscale.tokenizer.vocabulary import MERGED_PIECES, SPACE_MARK, SURROGATE, TokenType

_END_OF_TURN = (
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<eos>", "<EOT>",
    "<turn|>", "<|tool_response>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip
_WINDOW = 2**13  # characters that are split and merged at a time


class _Place(Enum):
    """What lies before a piece of text."""

    START = auto()
    ADDED_TOKEN = auto()
    TEXT = auto()


class Tokenizer:
    def __init__(self, model: Model) -> None:
        self.name = model.name
        self._metadata = model.metadata
        kind, pre = self._value("model", str), self._value("pre", str) or "default"
        self._check_supported(kind, pre)
        self.tokens: list[str] = self._array("tokens", ValueType.STRING)
        self._types = self._per_token("token_type", ValueType.INT32, TokenType.NORMAL)
        by_type: dict[int, dict[str, int]] = {token_type: {} for token_type in (*TokenType, *self._types)}
        for token, (text, token_type) in enumerate(zip(self.tokens, self._types, strict=True)):
            by_type[token_type][text] = token
        self.control = by_type[TokenType.CONTROL] | by_type[TokenType.UNKNOWN]
        self._user_defined = by_type[TokenType.USER_DEFINED]
        self.added = self._user_defined | self.control
        ordinary = by_type[TokenType.NORMAL]
        ordinary.update(self._user_defined)

        self._is_sentencepiece = sentencepiece = kind != "gpt2"
        is_llama = kind == "llama"
        self.bos = self._token_id("bos", 1 if is_llama else None)
        self.eos = self._token_id("eos", 2 if is_llama else None)
        # llama.cpp overrules the key for Gemma 4, whose first files had it wrong.
        adds_bos = kind == MERGED_PIECES or self._value(
            "add_bos_token", bool, is_llama or pre in LLAMA3_FAMILY
        )
        self.prefix = [self.bos] if adds_bos and self.bos is not None else []
        self.suffix = [self.eos] if self._value("add_eos_token", bool) and self.eos is not None else []
        self.space_prefix = is_llama and self._value("add_space_prefix", bool, True)
        self._scheme = self._value("metaspace.prepend_scheme", str)
        self._nfc = self._value("normalizer.nfc", bool)
        self.stop_tokens = frozenset(self._listed_ids("eos_token_ids")) or self._usual_ends()
        self.suppressed = [i for i in self._listed_ids("suppress_tokens") if 0 <= i < len(self.tokens)]

        spelled = [by_type[TokenType.BYTE].get(f"<0x{byte:02X}>") for byte in range(256)]
        self._bytes = {token: bytes([byte]) for byte, token in enumerate(spelled) if token is not None}
        self._codec: Codec
        if sentencepiece:
            unknown = self._token_id("unknown", 0 if is_llama else None)
            fallback = [unknown if token is None else token for token in spelled]
            if is_llama:
                rank = rank_by_score(ordinary, self._per_token("scores", ValueType.FLOAT32, 0))
            else:
                rank = rank_in(self._array("merges", ValueType.STRING))
            self._codec = SentencePieceCodec(ordinary, rank, fallback)
        else:
            self._codec = ByteLevelCodec(ordinary, self._array("merges", ValueType.STRING), pre)

    def encode(self, text: str, *, special: bool = False, stand_ins: Mapping[int, str] = {}) -> list[int]:
        """Without `prefix` and `suffix`. Only with `special` does a control token's text become that token.

        `stand_ins` is a translation that is applied once the control tokens have been found.
        """
        return self._encode_parts(self._parts(text, special, stand_ins), _Place.START)[0]

    def with_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.prefix else self.prefix + ids

    def encode_blocks(self, blocks: Iterable[str], *, special: bool = False) -> Iterator[list[int]]:
        """The ids of a long text, a part at a time. What later text could change is held back."""
        # A user-defined token may end where a control token turns out to begin.
        margin = 2 * max(map(len, self.added), default=0)
        text, place, enough = "", _Place.START, margin
        for window in (window for block in blocks for window in _windows(block)):
            text += window
            if len(text) <= enough:
                continue
            parts, held = self._parts(text, special, {}), ""
            while parts and len(held) < margin:
                last, missing = parts.pop(), margin - len(held)
                if isinstance(last, str) and len(last) > missing:
                    parts.append(last[:-missing])
                    last = last[-missing:]
                held = (last if isinstance(last, str) else self.tokens[last]) + held
            ids, rest, place = self._encode_parts(parts, place, is_whole=False)
            text = rest + held
            enough = 2 * len(text)  # so the time is linear, however much is held back
            yield ids
        yield self._encode_parts(self._parts(text, special, {}), place)[0]

    def token_bytes(self, token: int) -> bytes:
        """Nothing for a control token, or for a row that only pads the embedding."""
        token_type = self._types[token] if token < len(self.tokens) else TokenType.UNUSED
        if token_type == TokenType.NORMAL or (
            token_type == TokenType.USER_DEFINED and self._is_sentencepiece
        ):
            return self._codec.token_bytes(self.tokens[token])
        if token_type == TokenType.USER_DEFINED:
            return encode_text(self.tokens[token])
        return self._bytes.get(token, b"")

    def _parts(self, text: str, special: bool, stand_ins: Mapping[int, str]) -> list[str | int]:
        """The added tokens, and the normalized text between them."""
        if SURROGATE.search(text):
            raise BlockscaleError("the text is not valid Unicode; give it as UTF-8")
        parts = _partition([text], self.control if special else {})
        parts = [self._normalized(p.translate(stand_ins)) if isinstance(p, str) else p for p in parts]
        return _partition(parts, self._user_defined)

    def _normalized(self, text: str) -> str:
        if not self._nfc or unicodedata.is_normalized("NFC", text):
            return text
        return normalizers.NFC().normalize_str(text)  # whose tables are older than Python's, as in training

    def _encode_parts(
        self, parts: list[str | int], place: _Place, *, is_whole: bool = True
    ) -> tuple[list[int], str, _Place]:
        """The ids; and unless the text is whole, its end that is yet to be encoded, and the place of that."""
        ids: list[int] = []
        rest, first_place = "", place
        for number, part in enumerate(parts, 1):
            if isinstance(part, int):
                ids.append(part)
                place = _Place.ADDED_TOKEN
                continue
            rest, enough = " " * self._gains_space(part, place), 0
            remaining = len(part)
            for window in _windows(part):
                rest, remaining = rest + window, remaining - len(window)
                if len(rest) > enough or not remaining:
                    ends = not remaining and (is_whole or number < len(parts))
                    settled, rest = self._codec.encode(rest, is_whole=ends)
                    ids += settled
                    enough = 2 * len(rest)
            place = _Place.TEXT
            if len(rest) > len(part):  # the space that it gained is no part of the text
                rest, place = part, _Place.ADDED_TOKEN if number > 1 else first_place
        return ids, rest, place

    def _gains_space(self, text: str, place: _Place) -> bool:
        if not self.space_prefix or place is _Place.TEXT:
            return False
        if self._scheme not in ("first", "always"):
            return True
        return not text.startswith((" ", SPACE_MARK)) and (self._scheme == "always" or place is _Place.START)

    def reply_ends(self, template: str) -> frozenset[int]:
        """Fine-tunes often keep their base model's list, which lacks the token that closes a turn."""
        # A model that ends with <|end|> lists it. In others it parts the reasoning from the answer.
        closing = (
            t for t in self._usual_ends() if self.tokens[t] in template and self.tokens[t] != "<|end|>"
        )
        return self.stop_tokens | {*closing, *([] if self.eos is None else [self.eos])}

    def _listed_ids(self, key: str) -> list[int]:
        listed = self._metadata.get(f"tokenizer.ggml.{key}")
        if listed and listed.item_type in (ValueType.INT32, ValueType.UINT32):
            return list(map(int, listed.value))
        return []

    def _usual_ends(self) -> frozenset[int]:
        """Guessed as llama.cpp does."""
        added = self.added
        # With these, <|end|> only closes one channel of a reply.
        has_channels = "<|call|>" in added or "<|calls|>" in added or "<|channel|>" in added
        named = (added.get(text) for text in _END_OF_TURN if text != "<|end|>" or not has_channels)
        closing = self.control.get("</s>")  # Gemma's user-defined one is the HTML tag
        ends = (self.eos, self._token_id("eot"), self._token_id("eom"), closing, *named)
        return frozenset(token for token in ends if token is not None)

    def _check_supported(self, kind: str | None, pre: str) -> None:
        if kind in (None, "none", "no_vocab"):
            raise BlockscaleError(
                f"{self.name} holds no tokenizer; convert the model again with its tokenizer"
            )
        if kind not in ("gpt2", "llama", MERGED_PIECES):
            raise BlockscaleError(
                f"{self.name} has a tokenizer of the kind {kind!r}, and only byte-level BPE and "
                "SentencePiece can be run; use `blockscale export` and llama.cpp"
            )
        if kind == "gpt2" and pre not in RULES:
            raise BlockscaleError(
                f"{self.name} splits text by the rules {pre!r} (tokenizer.ggml.pre), which are unknown; "
                "use `blockscale export` and llama.cpp"
            )

    def _damaged(self, key: str, cause: str) -> BlockscaleError:
        return BlockscaleError(f"{self.name}: tokenizer.ggml.{key} {cause}; download or convert it again")

    def _value(self, key: str, kind: type, default: Any = None) -> Any:
        entry = self._metadata.get(f"tokenizer.ggml.{key}")
        if entry and type(entry.value) is not kind:
            raise self._damaged(key, "has the wrong type")
        return entry.value if entry else default

    def _array(self, key: str, item_type: ValueType) -> list[Any]:
        entry = self._metadata.get(f"tokenizer.ggml.{key}")
        if not entry or entry.item_type != item_type:
            raise self._damaged(key, "has the wrong type" if entry else "is missing")
        return list(entry.value)

    def _per_token(self, key: str, item_type: ValueType, default: float) -> list[Any]:
        if f"tokenizer.ggml.{key}" not in self._metadata:
            return [default] * len(self.tokens)
        if len(values := self._array(key, item_type)) != len(self.tokens):
            raise self._damaged(key, f"has {len(values):,} items for {len(self.tokens):,} tokens")
        return values

    def _token_id(self, role: str, default: int | None = None) -> int | None:
        """Like llama.cpp, this ignores an id outside the vocabulary."""
        choices = self._value(f"{role}_token_id", int), default
        return next((token for token in choices if token is not None and 0 <= token < len(self.tokens)), None)


class Detokenizer:
    """Text from tokens as they come. A character that is split over tokens waits for its last byte."""

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = starts_text and tokenizer.space_prefix

    def push(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        if data and self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


def pattern_for(texts: Collection[str], within: str) -> str:
    """Matches any of `texts`, the longest first. Of thousands, only those that occur are compiled."""
    present = sorted((text for text in texts if text and text in within), key=len, reverse=True)
    return "|".join(map(re.escape, present)) or "(?!)"


def _partition(parts: list[str | int], tokens: Mapping[str, int]) -> list[str | int]:
    pattern = re.compile(f"({pattern_for(tokens, chr(0).join(p for p in parts if isinstance(p, str)))})")
    found: list[str | int] = []
    for part in parts:
        if isinstance(part, int):
            found.append(part)
        else:
            found += [tokens[text] if i % 2 else text for i, text in enumerate(pattern.split(part)) if text]
    return found


def _windows(text: str) -> Iterator[str]:
    return (text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW))
