"""Byte-level BPE from a GGUF's tokens and merges."""

from collections.abc import Iterable

from tokenizers import Regex, pre_tokenizers

from blockscale.files.gguf.cursor import encode_text
from blockscale.tokenizer.checkpoint.byte_level import SPELLING, SPLITTING_RULES
from blockscale.tokenizer.merging import Codec, merged, rank_in

# llama.cpp's other names for each set of splitting rules.
_SYNONYMS = {
    "gpt-2": "phi-2 mpt olmo jais gigachat mellum exaone4 trillion granite-docling",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 pixtral lfm2 dbrx smaug-bpe glm4 chatglm-bpe",
    "qwen2": "deepseek-r1-qwen stablelm2 megrez hunyuan",
    "gpt-4o": "llama4 minimax-m2",
    "bailingmoe2": "bailingmoe",
}
RULES = (
    SPLITTING_RULES
    | {synonym: SPLITTING_RULES[name] for name, others in _SYNONYMS.items() for synonym in others.split()}
    | {"default": (r"[\p{P}$+<=>^~|]+", *SPLITTING_RULES["gpt-2"], r"\p{N}+", "[0-9]{3}")}
)
# These start with BOS unless the file says otherwise.
LLAMA3_FAMILY = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "lfm2", "tekken"}
TAKING_WHOLE_WORDS = {*LLAMA3_FAMILY, "glm4"}  # a word that is a token is not merged
_BYTES = {char: bytes([byte]) for byte, char in SPELLING.items()}


def token_bytes(token: str) -> bytes:
    return b"".join(_BYTES.get(char) or encode_text(char) for char in token)


class ByteLevelCodec(Codec):
    def __init__(self, ids: dict[str, int], merges: Iterable[str], pre: str) -> None:
        super().__init__()
        self._ids, self._whole_words = ids, pre in TAKING_WHOLE_WORDS
        self._rank = rank_in(merges)
        splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in RULES[pre]]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._splitter = pre_tokenizers.Sequence([*splits, to_bytes])

    def token_bytes(self, token: str) -> bytes:
        return token_bytes(token)

    def _words(self, text: str) -> list[str]:
        return [word for word, _ in self._splitter.pre_tokenize_str(text)]

    def _symbols(self, word: str) -> list[str]:
        if self._whole_words and word in self._ids:
            return [word]
        return merged(word, self._rank)

    def _spell(self, symbol: str) -> list[int]:
        """A byte that has no token is dropped, as in llama.cpp."""
        ids = self._ids
        return [ids[part] for part in ([symbol] if symbol in ids else symbol) if part in ids]
