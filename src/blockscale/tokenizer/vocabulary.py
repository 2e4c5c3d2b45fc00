"""What the writer and the reader of a GGUF's token list have in common."""

import re
from enum import IntEnum

PREFIX = "tokenizer.ggml."
STOP_TEXTS_KEY = "tokenizer.blockscale.stop_strings"
MERGED_PIECES = "gemma4"  # the tokenizer.ggml.model that has SentencePiece's tokens and a list of merges
SPACE_MARK = "\u2581"  # SentencePiece's stand-in for a space
SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one, but no token can
# transformers' names, and GGUF's (with its spelling).
ROLES = {
    "bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator",
    "pad": "padding", "cls": "cls", "mask": "mask",
}  # fmt: skip


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6
