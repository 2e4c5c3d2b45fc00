"""Byte-level BPE from a GGUF's tokens and merges."""

import functools
from collections.abc import Iterable

from tokenizers import Regex, pre_tokenizers

from blockscale.files.gguf.cursor import encode_text
from blockscale.tokenizer.byte_level import SPLITTING_RULES
from blockscale.tokenizer.merging import CACHED_WORDS, merged

# llama.cpp's other names for each set of splitting rules.
_SYNONYMS = {
    "gpt-2": "phi-2 mpt olmo jais gigachat mellum exaone4 trillion granite-docling",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 pixtral lfm2 dbrx smaug-bpe glm4 chatglm-bpe",
    "qwen2": "deepseek-r1-qwen stablelm2 megrez hunyuan",
    "gpt-4o": "llama4 minimax-m2",
}
RULES = (
    SPLITTING_RULES
    | {synonym: SPLITTING_RULES[name] for name, others in _SYNONYMS.items() for synonym in others.split()}
    | {"default": (r"[\p{P}$+<=>^~|]+", *SPLITTING_RULES["gpt-2"], r"\p{N}+", "[0-9]{3}")}
)
# These take a word that is a token as it stands, and start with BOS unless the file says otherwise.
LLAMA3_FAMILY = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "lfm2", "tekken"}

# Tokens spell a visible byte as its Latin-1 character, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class ByteLevelCodec:
    def __init__(self, ids: dict[str, int], merges: Iterable[str], pre: str) -> None:
        self._ids, self._whole_words = ids, pre in LLAMA3_FAMILY
        self._ranks = {merge: rank for rank, merge in enumerate(merges)}
        splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in RULES[pre]]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._splitter = pre_tokenizers.Sequence([*splits, to_bytes])
        self._encode_word = functools.lru_cache(CACHED_WORDS)(self._merge)

    def encode(self, text: str) -> list[int]:
        return [
            token for word, _ in self._splitter.pre_tokenize_str(text) for token in self._encode_word(word)
        ]

    def can_cut(self, pair: str) -> bool:
        """Every set of rules splits at the places that are offered."""
        return True

    def token_bytes(self, token: str) -> bytes:
        return b"".join(_BYTES.get(char) or encode_text(char) for char in token)

    def _merge(self, word: str) -> list[int]:
        """A byte that has no token is dropped, as in llama.cpp."""
        ids = self._ids
        if self._whole_words and word in ids:
            return [ids[word]]
        symbols = merged(word, lambda left, right: self._ranks.get(f"{left} {right}"))
        return [
            ids[part] for symbol in symbols for part in ([symbol] if symbol in ids else symbol) if part in ids
        ]
