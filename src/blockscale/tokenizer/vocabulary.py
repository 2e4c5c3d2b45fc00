"""What the writer and the reader of a GGUF's token list have in common."""

from enum import IntEnum

PREFIX = "tokenizer.ggml."
STOP_TEXTS_KEY = "tokenizer.blockscale.stop_strings"
SPACE_MARK = "\u2581"  # SentencePiece's stand-in for a space


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6
