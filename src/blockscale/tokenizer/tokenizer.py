"""A working tokenizer from a GGUF's metadata."""

import codecs
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.cursor import encode_text
from blockscale.files.model import Model, ValueType
from blockscale.tokenizer.byte_level_codec import LLAMA3_FAMILY, RULES, ByteLevelCodec
from blockscale.tokenizer.sentencepiece_codec import SentencePieceCodec
from blockscale.tokenizer.vocabulary import TokenType

_END_OF_TURN = (
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>",
    "<end_of_turn>", "<eos>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip
_SURROGATE = re.compile("[\ud800-\udfff]")
# Before a space between letters, or after a lone line break that a letter follows.
_CUT = re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])|(?<=\S\n)(?=[^\W\d_])")
_CUT_SEARCH = 2**12  # characters at the end of a block
_LONGEST_UNCUT = 2**20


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
        ordinary = by_type[TokenType.NORMAL]
        ordinary.update(self._user_defined)

        sentencepiece = kind == "llama"
        self.bos = self._token_id("bos", 1 if sentencepiece else None)
        self.eos = self._token_id("eos", 2 if sentencepiece else None)
        adds_bos = self._value("add_bos_token", bool, sentencepiece or pre in LLAMA3_FAMILY)
        self.prefix = [self.bos] if adds_bos and self.bos is not None else []
        self.suffix = [self.eos] if self._value("add_eos_token", bool) and self.eos is not None else []
        self.space_prefix = sentencepiece and self._value("add_space_prefix", bool, True)
        named = (self.control.get(text, self._user_defined.get(text)) for text in _END_OF_TURN)
        closing = self.control.get("</s>")  # Gemma's user-defined one is the HTML tag
        ends = (self.eos, self._token_id("eot"), self._token_id("eom"), closing, *named)
        self.stop_tokens = frozenset(token for token in ends if token is not None)

        spelled = [by_type[TokenType.BYTE].get(f"<0x{byte:02X}>") for byte in range(256)]
        self._bytes = {token: bytes([byte]) for byte, token in enumerate(spelled) if token is not None}
        self._codec: ByteLevelCodec | SentencePieceCodec
        if sentencepiece:
            unknown = self._token_id("unknown", 0)
            fallback = [unknown if token is None else token for token in spelled]
            self._codec = SentencePieceCodec(
                ordinary, self._per_token("scores", ValueType.FLOAT32, 0), fallback
            )
        else:
            self._codec = ByteLevelCodec(ordinary, self._array("merges", ValueType.STRING), pre)

    def encode(self, text: str, *, special: bool = False, stand_ins: Mapping[int, str] = {}) -> list[int]:
        """Without `prefix` and `suffix`. Only with `special` does a control token's text become that token.

        `stand_ins` is a translation that is applied once the control tokens have been found.
        """
        return self._encode(text, special, stand_ins, continued=False)

    def with_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.prefix else self.prefix + ids

    def encode_blocks(self, blocks: Iterable[str], *, special: bool = False) -> Iterator[list[int]]:
        """The ids of a long text, a part at a time. It is cut only where that changes no token."""
        added = "\0".join([*self._user_defined, *self.control])
        text, continued = "", False
        for block in blocks:
            text += block
            places = [match.start() for match in _CUT.finditer(text, max(0, len(text) - _CUT_SEARCH))]
            pairs = ((place, text[place - 1 : place + 1]) for place in reversed(places))
            safe = (place for place, pair in pairs if pair not in added and self._codec.can_cut(pair))
            if cut := next(safe, len(text) if len(text) > _LONGEST_UNCUT else 0):
                ids = self._encode(text[:cut], special, {}, continued)
                continued = not ids or self._types[ids[-1]] in (TokenType.NORMAL, TokenType.BYTE)
                text = text[cut:]
                yield ids
        yield self._encode(text, special, {}, continued)

    def token_bytes(self, token: int) -> bytes:
        """Nothing for a control token, or for a row that only pads the embedding."""
        token_type = self._types[token] if token < len(self.tokens) else TokenType.UNUSED
        if token_type == TokenType.NORMAL:
            return self._codec.token_bytes(self.tokens[token])
        if token_type == TokenType.USER_DEFINED:
            return encode_text(self.tokens[token])
        return self._bytes.get(token, b"")

    def _encode(self, text: str, special: bool, stand_ins: Mapping[int, str], continued: bool) -> list[int]:
        if _SURROGATE.search(text):
            raise BlockscaleError("the text is not valid Unicode; give it as UTF-8")
        ids: list[int] = []
        for outer in _partition(text, self.control if special else {}):
            parts = (
                [outer]
                if isinstance(outer, int)
                else _partition(outer.translate(stand_ins), self._user_defined)
            )
            for part in parts:
                if isinstance(part, int):
                    ids.append(part)
                else:
                    ids += self._codec.encode(" " + part if self.space_prefix and not continued else part)
                continued = False
        return ids

    def _check_supported(self, kind: str | None, pre: str) -> None:
        if kind in (None, "none", "no_vocab"):
            raise BlockscaleError(
                f"{self.name} holds no tokenizer; convert the model again with its tokenizer"
            )
        if kind not in ("gpt2", "llama"):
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


def _partition(text: str, tokens: Mapping[str, int]) -> list[str | int]:
    parts = re.split(f"({pattern_for(tokens, text)})", text)
    return [tokens[part] if index % 2 else part for index, part in enumerate(parts) if part]
